"""The product of a frozen stack and tokens that are sorted by expert, as one step of autograd with its LoRA."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from snugfit.weights.matrix import Matrix
from snugfit.weights.wrapper import Wrapper


def grouped_product(stack: Matrix, x: Tensor, counts: Sequence[int]) -> Tensor:
    """Each expert in turn takes its count of x's rows."""
    if isinstance(stack, Wrapper):
        return stack.delegate(x, lambda inner, own: grouped_product(inner, own, counts))
    halves = (stack.adapter.down, stack.adapter.up) if stack.adapter else (None, None)
    y: Tensor = _GroupedProduct.apply(x, *halves, stack, counts)
    return y


class _GroupedProduct(torch.autograd.Function):
    """A CPU multiplies by the adapter in float32: for 16 bits, oneDNN would compile code for each count of tokens."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, down: Tensor | None, up: Tensor | None, stack: Matrix, counts: list[int]
    ) -> Tensor:
        y, scale = x.new_empty(len(x), stack.param.rows), stack.adapter.scale if stack.adapter else 0.0
        ctx.product, dtype = (stack, counts, scale), _adapter_dtype(x)
        for expert, rows in _groups(stack, counts):
            inputs = x[rows] if down is None else x[rows].to(dtype)
            own = stack.multiply(inputs if stack.param.scheme else x[rows], None, expert)
            if down is not None and up is not None:
                low = inputs @ down[expert].T.to(dtype)
                own = own.to(dtype).addmm_(low, up[expert].T.to(dtype), alpha=scale)
            y[rows] = own
        ctx.save_for_backward(None if down is None else x, down, up)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (stack, counts, scale), (x, down, up), dtype = ctx.product, ctx.saved_tensors, _adapter_dtype(gradient)
        for_x = gradient.new_empty(len(gradient), stack.param.cols) if ctx.needs_input_grad[0] else None
        for_down, for_up = (None if half is None else torch.zeros_like(half) for half in (down, up))
        for expert, rows in _groups(stack, counts):
            own = gradient[rows] if down is None else gradient[rows].to(dtype)
            back = (
                None
                if for_x is None
                else stack.multiply_reversed(own if stack.param.scheme else gradient[rows], expert)
            )
            if for_down is not None and for_up is not None:
                inputs, first = x[rows].to(dtype), down[expert].to(dtype)
                for_low = own @ up[expert].to(dtype) * scale
                for_down[expert], for_up[expert] = for_low.T @ inputs, own.T @ (inputs @ first.T * scale)
                back = None if back is None else back.to(dtype).addmm_(for_low, first)
            if for_x is not None and back is not None:
                for_x[rows] = back
        return for_x, for_down, for_up, None, None


def _adapter_dtype(x: Tensor) -> torch.dtype:
    return torch.float32 if x.is_cpu or x.is_meta else x.dtype


def _groups(stack: Matrix, counts: Sequence[int]) -> Iterator[tuple[int, slice]]:
    if stack.on_use:
        stack.on_use()
    for expert, (start, stop) in enumerate(pairwise(accumulate(counts, initial=0))):
        if stop > start:
            yield expert, slice(start, stop)
