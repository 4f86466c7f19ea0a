"""Runs the engine's steps for one sequence on a transformers cache, which `model.generate` or its caller owns."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from snugfit.modeling.kv_cache import PreallocatedLayer, record_past
from snugfit.modeling.probe import forward_options
from snugfit.runners.guard import Guard
from snugfit.runners.kv_storage import move_tokens
from snugfit.runners.native import NativeRunner
from snugfit.runners.step import Step


class CacheRunner:
    """It owns the cache until `close`. The model is examined once, so it must not change meanwhile."""

    def __init__(self, guard: Guard, cache: Any) -> None:
        self._guard, self._cache, self._length = guard, cache, int(cache.get_seq_length())
        self._native = NativeRunner.of(guard)
        self._buffers = self._open(self._native) if self._native else []
        if self._native and self._buffers:
            self._native.use_cache(self._buffers)
        record_past(cache.layers)

    @property
    def takes_branches(self) -> bool:
        return bool(self._buffers)

    def refresh(self, give_back: Callable[[], bool]) -> bool:
        return False

    def execute(self, step: Step) -> list[Tensor]:
        (span,), model = step.spans, self._guard.model
        for move in step.moves:
            move_tokens(self._buffers, *move)
        if self._native and self._buffers:
            self._length = span.past
            logits = self._native.forward([span])[0]
        else:
            self._crop(span.past)
            ids = torch.tensor([span.tokens], device=model.device)
            logits = model(input_ids=ids, **forward_options(model, self._cache, span.outputs)).logits[
                0, -span.outputs :
            ]
        self._length = span.length
        return [logits]

    def close(self, length: int, moves: list[tuple[int, int, int]]) -> None:
        """Leaves the first `length` tokens in the cache, after the `moves` that no step has made."""
        length = min(length, self._length)  # a step that raised has cached nothing
        for move in moves:
            move_tokens(self._buffers, *move)
        for layer in self._cache.layers if self._buffers else ():
            layer.resize(length)  # the kernel wrote to its buffers without telling it
        if not self._buffers:
            self._crop(length)
        record_past(self._cache.layers, False)

    def _crop(self, length: int) -> None:
        if self._length:  # a sliding layer that has held nothing cannot be cropped
            self._cache.crop(length - self._length)
        self._length = length

    def _open(self, native: NativeRunner) -> list[tuple[Tensor, Tensor]]:
        """Every layer's buffers, if all are preallocated for one sequence of the planned context."""
        plan, layers = self._guard.plan, self._cache.layers
        shape, dtype = (1, native.shape.kv_heads, 0, native.shape.head_size), getattr(torch, plan.anatomy.dtype)
        roomy = [
            each for each in layers if isinstance(each, PreallocatedLayer) and each.capacity >= plan.workload.context
        ]
        found = [layer.buffers for layer in roomy if layer.grow(shape, dtype) and layer.buffers]
        return found if len(found) == len(layers) == len(plan.anatomy.blocks) else []
