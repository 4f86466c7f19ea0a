"""Gives a model that trains on the CPU the compiled causal attention, wherever its own code asks torch for that."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from snugfit.kernels.cpu import causal_attention
from snugfit.kernels.dispatch import vector_kernel
from snugfit.system.host import has_matrix_unit


def attend_natively(model: nn.Module) -> None:
    if kernel := vector_kernel():
        for module in model.modules():
            if getattr(module, "is_causal", False):
                vars(module)["forward"] = partial(_forward, module.forward, kernel)


def _forward(forward: Callable[..., Any], kernel: str, /, *args: Any, **options: Any) -> Any:
    with _NativeAttention(kernel):
        return forward(*args, **options)


class _NativeAttention(TorchFunctionMode):
    def __init__(self, kernel: str) -> None:
        super().__init__()
        self._kernel = kernel

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._attend(*args, **kwargs or {}) if func is scaled_dot_product_attention else None
        return func(*args, **kwargs or {}) if result is None else result

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor | None:
        """None leaves it to torch, which is the faster one with AMX."""
        plain = is_causal and attn_mask is None and not dropout_p and causal_attention.takes(query, key, value)
        if not plain or (query.dtype == torch.bfloat16 and has_matrix_unit()):
            return None
        return causal_attention.attend(query, key, value, scale, self._kernel)
