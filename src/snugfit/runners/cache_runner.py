"""Runs the engine's steps for one sequence on a transformers cache, which `model.generate` or its caller owns."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from snugfit.modeling.kv_cache import PreallocatedLayer, record_past
from snugfit.modeling.probe import forward_options
from snugfit.modeling.skeleton import quiet
from snugfit.runners.device_step import Caches
from snugfit.runners.graph_trial import graph_decoder
from snugfit.runners.guard import Guard
from snugfit.runners.kv_storage import move_tokens
from snugfit.runners.native import NativeRunner
from snugfit.runners.slot_states import SequenceState
from snugfit.runners.step import Span, Step


class CacheRunner:
    """It owns the cache until `close`. The model is examined once, so it must not change meanwhile."""

    def __init__(self, guard: Guard, cache: Any) -> None:
        self._guard, self._cache, self._length = guard, cache, int(cache.get_seq_length())
        self._buffers: dict[int, tuple[Tensor, Tensor]] = {}
        self._native = self._open(NativeRunner.of(guard))
        self._state: SequenceState | None = None  # while the native runner has what is outside the KV pool
        whole = all(isinstance(layer, PreallocatedLayer) for layer in cache.layers)
        self._decoder = graph_decoder(guard) if whole else None
        self._caches: Caches | None = None
        record_past(cache.layers)

    @property
    def takes_branches(self) -> bool:
        return self._native is not None and self._native.slots is None

    @property
    def all_native(self) -> bool:
        return self._native is not None and not self._native.calls_modules

    def refresh(self, give_back: Callable[[], bool]) -> bool:
        return False

    def execute(self, step: Step) -> list[Tensor]:
        (span,), model = step.spans, self._guard.model
        for move in step.moves:
            move_tokens(self._buffers.values(), *move)
        if self._native:
            logits = self._run_natively(self._native, span)
        elif (decoded := self._decode(span)) is not None:
            logits = decoded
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
            move_tokens(self._buffers.values(), *move)
        for index in self._buffers:
            self._cache.layers[index].resize(length)  # the kernel wrote to its buffers without telling it
        if self._native and self._state:
            self._state.give_to(self._cache, length, self._native.dtype)
        if not self._native:
            self._crop(length)
        record_past(self._cache.layers, False)

    def _run_natively(self, native: NativeRunner, span: Span) -> Tensor:
        if native.slots and self._state is None:
            length, self._length = self._length, 0  # until all of it has moved
            self._state = native.slots.states[span.slot] = native.new_state()
            self._state.take_from(self._cache, length)
        # Recurrent state cannot be taken back to before a step that raises, so then nothing is left.
        self._length = span.past if self._guard.plan.anatomy.rewinds else 0
        try:
            return native.forward([span])[0]
        finally:
            self._state = native.slots.states.get(span.slot) if native.slots else None

    def _decode(self, span: Span) -> Tensor | None:
        """None unless a graph takes the span, and the cache is in its buffers with room for it."""
        layers, context = self._cache.layers, self._guard.plan.workload.context
        if not (self._decoder and self._decoder.choose([span])):
            return None
        if self._caches is None:
            held: list[Any] = [layer.live_buffers() if layer.capacity >= context else None for layer in layers]
            if not all(pair and len(pair[0]) == 1 for pair in held):
                self._decoder = None
                return None
            self._caches = Caches(dict(enumerate(held)))
        with torch.inference_mode(), quiet(), self._guard.planned_forward(1, 1):
            return self._decoder.decode([span], self._caches)[0]

    def _crop(self, length: int) -> None:
        if self._caches:  # graphs write to its buffers without telling it
            for layer in self._cache.layers:
                layer.resize(self._length)
        # A sliding layer that has held nothing cannot be cropped, and recurrent state never.
        if self._length and self._guard.plan.anatomy.rewinds:
            self._cache.crop(length - self._length)
        self._length = length

    def _open(self, native: NativeRunner | None) -> NativeRunner | None:
        """None unless the pooled layers are preallocated for one sequence of the planned context."""
        layers, usual = self._cache.layers, DynamicCache(config=self._guard.model.config).layers
        if native is None or len(layers) != len(usual):
            return None
        found = {}
        for index, layer in enumerate(layers):
            if not (spec := native.pooled.get(index)):
                if type(layer) is not type(usual[index]) or getattr(layer, "record_past", False):
                    return None
                continue
            roomy = isinstance(layer, PreallocatedLayer) and layer.capacity >= self._guard.plan.workload.context
            if not (roomy and layer.grow((1, spec.kv_heads, 0, spec.head_size), native.dtype)):
                return None
            found[index] = layer.buffers
        self._buffers = found
        native.use_cache(lambda index, _: found[index])
        return native
