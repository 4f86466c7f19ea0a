"""Estimates the variance of a matrix's quantization error, without quantizing it."""

from collections.abc import Iterable

import torch
from torch import Tensor

from snugfit.quant.channels import INPUT_POWER
from snugfit.quant.rtn import extent, grouped
from snugfit.spec.scheme import Scheme

RUN_WEIGHTS = 2**18


def rounding_noise(slabs: Iterable[Tensor], inputs: Tensor | None, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """With one step over each group's range, an error's variance is about by_row[row] * by_col[col] / 12."""
    stretch = torch.ones(())
    if inputs is not None and scheme.channel_scales:
        energy = inputs.square().mean(0)
        stretch = (energy / energy.mean().clamp(min=1e-30) + 1e-3) ** INPUT_POWER
    by_row = []
    for slab in slabs:
        for rows in slab.split(max(RUN_WEIGHTS // slab.shape[1], 1)):
            low, high = extent(grouped(rows.float() * stretch.to(rows.device), scheme))
            by_row.append((high - low).square().mean((1, 2)).cpu())
    return torch.cat(by_row), stretch**-2
