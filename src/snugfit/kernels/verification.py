"""Random operands and a tolerance for checking a kernel against the reference. torch's global RNG is untouched."""

import torch
from torch import Tensor

from snugfit.quant.packed import Grid, PackedWeight, pack
from snugfit.quant.rotation import random_signs
from snugfit.quant.scales import scale_range, storable
from snugfit.spec.scheme import Scheme
from snugfit.spec.sizes import ceil_div

TOLERANCE = 0.025  # of the result's norm. bfloat16 and int8 activations each cost under a third of this.


def random_inputs(tokens: int, cols: int) -> Tensor:
    return torch.randn(tokens, cols, generator=torch.Generator().manual_seed(1), dtype=torch.float32, device="cpu")


def random_weight(scheme: Scheme, rows: int, cols: int) -> PackedWeight:
    """Every code, scale, zero-point and channel differs, so that any mix-up shows."""
    source = torch.Generator().manual_seed(0)

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=source, dtype=torch.float32, device="cpu")

    groups, signed = scheme.group_count(cols), bool(scheme.levels)
    codes = torch.randint(scheme.max_code + 1, (rows, cols), generator=source, dtype=torch.uint8, device="cpu")
    zeros = (uniform(rows, groups) + 0.5) * scheme.max_code / 2
    scales, blocks = (uniform(rows, groups) + 0.5) / (2 * max(scheme.table, default=0) or scheme.max_code), None
    if scheme.scale_type != "float16":
        most, count = scale_range(scheme)[1], ceil_div(cols, scheme.block_cols(cols))
        blocks = (uniform(rows, count, 1 + scheme.mins) + 0.5) * scales.mean() * 2 / most
        blocks[..., 1:] *= scheme.middle_code
        scales, zeros = (storable(uniform(rows, groups) * most, scheme) for _ in range(2))
    scales = torch.where(uniform(rows, groups) < 0.5, -scales, scales) if signed else scales
    grid = Grid(codes, scales, zeros if scheme.float_zeros else zeros.round(), blocks)
    channels = (uniform(cols) + 0.5) / 16 * (random_signs(cols) if scheme.rotated else 1)
    if scheme.permuted:
        return pack(grid, scheme, channels.argsort().int())
    return pack(grid, scheme, channels if scheme.channel_scales else None)


def relative_error(found: Tensor, expected: Tensor) -> float:
    found, expected = found.detach().float(), expected.detach().float()
    return float((found - expected).norm() / expected.norm().clamp(min=1e-30))


def disagreement(found: Tensor, expected: Tensor) -> str | None:
    if found.shape != expected.shape:
        return f"its result is {tuple(found.shape)}, not {tuple(expected.shape)}"
    error = relative_error(found, expected)
    return None if error <= TOLERANCE else f"its result is off by {error:.1%}"
