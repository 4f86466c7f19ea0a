"""The product of a frozen stack and tokens that are sorted by expert, as one step of autograd with its LoRA."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snugfit.weights.expert_groups import expert_groups
from snugfit.weights.matrix import Matrix
from snugfit.weights.wrapper import Wrapper


def grouped_product(stack: Matrix, x: Tensor, counts: Sequence[int], tokens: int) -> Tensor:
    """Each expert in turn takes its count of x's rows, which is at most `tokens`."""
    if isinstance(stack, Wrapper):
        return stack.delegate(x, lambda inner, own: grouped_product(inner, own, counts, tokens))
    halves = (stack.adapter.down, stack.adapter.up) if stack.adapter else (None, None)
    y: Tensor = _GroupedProduct.apply(x, *halves, stack, counts, tokens)
    return y


class _GroupedProduct(torch.autograd.Function):
    """A CPU multiplies by the adapter in float32: for 16 bits, oneDNN would compile code for each count of tokens."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, down: Tensor | None, up: Tensor | None, stack: Matrix, counts: list[int], tokens: int
    ) -> Tensor:
        y, scale = x.new_empty(len(x), stack.param.rows), stack.adapter.scale if stack.adapter else 0.0
        ctx.product, dtype = (stack, counts, tokens, scale), _adapter_dtype(x)
        for group in expert_groups(stack, x, counts, tokens):
            taken = group.take(x)
            inputs = taken if down is None else taken.to(dtype)
            own = group.multiply(inputs if stack.param.scheme else taken)
            if down is not None and up is not None:
                low = inputs @ down[group.experts].mT.to(dtype)
                own = _add_product(own.to(dtype), low, up[group.experts].mT.to(dtype), scale)
            group.put(y, own)
        ctx.save_for_backward(None if down is None else x, down, up)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (stack, counts, tokens, scale), (x, down, up), dtype = ctx.product, ctx.saved_tensors, _adapter_dtype(gradient)
        for_x = gradient.new_empty(len(gradient), stack.param.cols) if ctx.needs_input_grad[0] else None
        for_down, for_up = (None if half is None else torch.zeros_like(half) for half in (down, up))
        for group in expert_groups(stack, gradient, counts, tokens):
            taken, experts = group.take(gradient), group.experts
            own = taken if down is None else taken.to(dtype)
            back = None if for_x is None else group.multiply_reversed(own if stack.param.scheme else taken)
            if for_down is not None and for_up is not None:
                inputs, first = group.take(x).to(dtype), down[experts].to(dtype)
                for_low = own @ up[experts].to(dtype) * scale
                for_down[experts], for_up[experts] = for_low.mT @ inputs, own.mT @ (inputs @ first.mT * scale)
                back = None if back is None else _add_product(back.to(dtype), for_low, first)
            if for_x is not None and back is not None:
                group.put(for_x, back)
        return for_x, for_down, for_up, None, None, None


def _add_product(total: Tensor, left: Tensor, right: Tensor, scale: float = 1.0) -> Tensor:
    return (total.addmm_ if total.dim() == 2 else total.baddbmm_)(left, right, alpha=scale)


def _adapter_dtype(x: Tensor) -> torch.dtype:
    return torch.float32 if x.is_cpu or x.is_meta else x.dtype
