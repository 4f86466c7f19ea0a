"""Runs the engine's steps on one rank: natively or as captured graphs where it can, and else with transformers."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from snugfit.backends.survey import explaining_out_of_memory
from snugfit.modeling.skeleton import quiet
from snugfit.runners.graph_decoder import GraphDecoder
from snugfit.runners.graph_trial import graph_decoder
from snugfit.runners.guard import Guard
from snugfit.runners.kv_storage import KVStorage
from snugfit.runners.module_state import fingerprint
from snugfit.runners.native import NativeRunner
from snugfit.runners.step import Step
from snugfit.runners.transformers_runner import OwnCacheRunner, TransformersRunner
from snugfit.spec.blocks import Attention


class ModelRunner:
    """Both runners keep the KV pool in the same tensors."""

    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self._fingerprint: list[object] = []

    def __getstate__(self) -> dict[str, Any]:
        return {"guard": self.guard, "_fingerprint": []}  # a copy must not use this one's addresses

    @property
    def takes_branches(self) -> bool:
        return self._native is not None and self._native.slots is None

    @property
    def all_native(self) -> bool:
        return self._native is not None and not self._native.calls_modules

    def refresh(self, give_back: Callable[[], bool] = lambda: False) -> bool:
        self._give_back = give_back
        return self.guard.kv_memory.claim(self._let_go) | self._model_changed()

    def _let_go(self) -> bool:
        if granted := self._give_back():
            for name in ("_storage", "_native", "_general", "_decoder"):
                vars(self).pop(name, None)
        return granted

    def _model_changed(self) -> bool:
        """Whether a weight, module, hook or PEFT adapter is not what it was at the last call."""
        native = self.guard.compiled.native
        found = [native and native.programs.refresh(), *fingerprint(self.guard.model)]
        changed, self._fingerprint = found != self._fingerprint, found
        if changed:
            vars(self).pop("_native", None)
            vars(self).pop("_decoder", None)
            vars(self).pop("_general", None)  # the plan has room for one runner's sliding windows
        return changed

    def execute(self, step: Step) -> list[Tensor]:
        with torch.inference_mode(), explaining_out_of_memory(self.guard.plan.accelerator_peaks):
            for move in step.moves:
                self._storage.move(*move)
            if self._native:
                if self._native.slots:
                    self._native.slots.prepare(step)
                return self._native.forward(step.spans)
            self._general.prepare(step)
            with quiet():
                return self._general.forward(step.spans, self._decoder)

    @cached_property
    def _storage(self) -> KVStorage:
        return KVStorage(self.guard.kv_memory, self.guard.plan.kv_tokens, self.guard.plan.workload.batch)

    @cached_property
    def _general(self) -> TransformersRunner | OwnCacheRunner:
        standard = self.guard.plan.anatomy.standard_cache
        return TransformersRunner(self.guard, self._storage) if standard else OwnCacheRunner(self.guard)

    @cached_property
    def _native(self) -> NativeRunner | None:
        if runner := NativeRunner.of(self.guard):
            runner.use_cache(self._pooled_layer)
        return runner

    @cached_property
    def _decoder(self) -> GraphDecoder | None:
        return graph_decoder(self.guard)

    def _pooled_layer(self, index: int, spec: Attention) -> tuple[Tensor, Tensor]:
        dtype = getattr(torch, self.guard.plan.anatomy.dtype)
        like = self.guard.kv_memory.layer_type.stored_like(1, spec.kv_heads, spec.head_size, dtype)
        return self._storage.tensors(index, like, like)
