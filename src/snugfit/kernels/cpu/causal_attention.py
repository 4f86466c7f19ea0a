"""Causal attention for training on the CPU. torch's scores the hidden half of up to 512 keys too, in both passes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from snugfit.kernels.cpu import native
from snugfit.spec.sizes import round_up

LARGEST_HEAD = 256  # as in csrc/causal_attention.h


def takes(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """They are [batch, heads, tokens, size], and the keys and values may have fewer heads."""
    if not all(type(each) is Tensor and each.is_cpu and each.dim() == 4 for each in (query, key, value)):
        return False
    (batch, heads, tokens, size), key_heads = query.shape, key.shape[1]
    alike = key.shape == value.shape == (batch, key_heads, tokens, size) and query.dtype == key.dtype == value.dtype
    fits = query.numel() > 0 and key_heads > 0 and not (heads % key_heads or size % 16) and size <= LARGEST_HEAD
    return alike and fits and query.dtype in native.DTYPES and all(each.stride(3) == 1 for each in (query, key, value))


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None, instruction_set: str) -> Tensor:
    """As `scaled_dot_product_attention` with `is_causal`, with any instruction set but the scalar one."""
    if not takes(query, key, value):
        raise ValueError(f"cannot attend from {tuple(query.shape)} to {tuple(key.shape)} and {tuple(value.shape)}")
    out: Tensor = _Attention.apply(
        query, key, value, query.shape[3] ** -0.5 if scale is None else scale, instruction_set
    )
    return out


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, instruction_set: str) -> Tensor:
        out, log_sums = _empty_like(query), query.new_empty(query.shape[:3], dtype=torch.float32)
        ctx.settings = scale, instruction_set
        _run((query, key, value, out), log_sums, None, *ctx.settings)
        ctx.save_for_backward(query, key, value, out, log_sums)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *operands, out, log_sums = ctx.saved_tensors
        (batch, heads, tokens, size), found = out.shape, [*map(_empty_like, operands)]
        sums = log_sums.new_empty(2, batch, heads, round_up(tokens, 4), size)
        gradient = gradient if gradient.stride(3) == 1 else gradient.contiguous()
        _run((*operands, out, gradient, *found), log_sums, sums, *ctx.settings)
        return *found, None, None


def _empty_like(heads: Tensor) -> Tensor:
    """With each token's heads side by side, as the projections have them."""
    return heads.new_empty(heads.transpose(1, 2).shape).transpose(1, 2)


def _run(tensors: Sequence[Tensor], log_sums: Tensor, sums: Tensor | None, scale: float, instruction_set: str) -> None:
    from snugfit.kernels.cpu import _native

    (batch, heads, tokens, size), key_heads = tensors[0].shape, tensors[1].shape[1]
    _native.causal_attention(
        (batch, heads, key_heads, tokens, size, scale, native.DTYPES[tensors[0].dtype]),
        (torch.get_num_threads(), instruction_set != "avx2"),
        (log_sums.data_ptr(), 0 if sums is None else sums.data_ptr()),
        *((each.data_ptr(), *each.stride()[:3]) for each in tensors),
    )
