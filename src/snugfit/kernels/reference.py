"""Matrix products in plain torch, on any device. They are the reference for every faster path."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from snugfit.quant.packed import PackedWeight
from snugfit.spec.scheme import TILE_ROWS
from snugfit.system.host import multiplies_fast

PIECE_WEIGHTS = 2**19  # unpacked at a time


def pieces(weight: PackedWeight, count: int = PIECE_WEIGHTS) -> list[PackedWeight]:
    step = max(count // weight.cols // TILE_ROWS, 1) * TILE_ROWS
    return [weight.slab(start, start + step) for start in range(0, weight.rows, step)]


def matmul(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    """[..., cols] to [..., rows], in x's dtype."""
    wide, y, start = x.float(), x.new_empty((*x.shape[:-1], weight.rows)), 0
    for piece in pieces(weight):
        rows = slice(start, start + piece.rows)
        y[..., rows] = linear(wide, piece.dequantize(), None if bias is None else bias[rows].float())
        start += piece.rows
    return y


def in_rows(x: Tensor) -> Tensor:
    """Returns x with the strides of a fresh tensor, also along dimensions of size 1.

    torch treats any other x, such as a prompt's last position, as a batched matmul, and then oneDNN copies the whole
    weight for each.
    """
    return x.flatten().view(x.shape) if x.dim() > 2 else x


def dense_matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`matmul` for a dense weight. Many tokens go through float32 where the CPU would emulate x's dtype."""
    emulated = x.is_cpu and not multiplies_fast(x.dtype) and x.numel() > 8 * x.shape[-1]
    dtype = torch.float32 if emulated else x.dtype
    return linear(in_rows(x.to(dtype)), weight.to(dtype), None if bias is None else bias.to(dtype)).to(x.dtype)
