"""Runs the engine's steps on one rank, with the native runner where it applies and else with transformers'."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from snugfit.backends.survey import explaining_out_of_memory
from snugfit.modeling.skeleton import quiet
from snugfit.runners.guard import Guard
from snugfit.runners.kv_storage import KVStorage
from snugfit.runners.native import NativeRunner
from snugfit.runners.step import Step
from snugfit.runners.transformers_runner import OwnCacheRunner, TransformersRunner
from snugfit.spec.blocks import Attention
from snugfit.weights.weight_tensor import WeightTensor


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
            for name in ("_storage", "_native", "_general"):
                vars(self).pop(name, None)
        return granted

    def _model_changed(self) -> bool:
        """Whether a weight, module, hook or PEFT adapter is not what it was at the last call."""
        native = self.guard.compiled.native
        found: list[object] = [native and native.programs.refresh()]
        for path, module in self.guard.model.named_modules():
            own = vars(module)
            found += id(module), module.training, *module._forward_hooks, *module._forward_pre_hooks
            found += id(own.get("forward")), repr([own[name] for name in _PEFT_SWITCHES if name in own])
            for tensor in filter(torch.is_tensor, module._parameters.values()):
                found += id(tensor), *_contents(tensor, sampled="lora_" in path)
        changed, self._fingerprint = found != self._fingerprint, found
        if changed:
            vars(self).pop("_native", None)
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
                return self._general.forward(step.spans)

    @cached_property
    def _storage(self) -> KVStorage:
        return KVStorage(self.guard.kv_memory, self.guard.plan.kv_tokens)

    @cached_property
    def _general(self) -> TransformersRunner | OwnCacheRunner:
        standard = self.guard.plan.anatomy.standard_cache
        return TransformersRunner(self.guard, self._storage) if standard else OwnCacheRunner(self.guard)

    @cached_property
    def _native(self) -> NativeRunner | None:
        if runner := NativeRunner.of(self.guard):
            runner.use_cache(self._pooled_layer)
        return runner

    def _pooled_layer(self, index: int, spec: Attention) -> tuple[Tensor, Tensor]:
        dtype = getattr(torch, self.guard.plan.anatomy.dtype)
        like = self.guard.kv_memory.layer_type.stored_like(1, spec.kv_heads, spec.head_size, dtype)
        return self._storage.tensors(index, like, like)


_PEFT_SWITCHES = ("_active_adapter", "_disable_adapters", "scaling")


def _contents(tensor: Any, sampled: bool) -> list[object]:
    """Writes through `.data` leave no trace, so an adapter, which PEFT may swap in that way, has values `sampled`."""
    if isinstance(tensor, WeightTensor):
        return []
    found = [tensor.data_ptr(), tensor.dtype, tensor.is_inference() or tensor._version]
    return [*found, tensor.detach().flatten()[:: max(tensor.numel() // 8, 1)].tolist()] if sampled else found
