"""Estimates the variance of a matrix's quantization error, without quantizing it."""

import torch
from torch import Tensor

from snugfit.quant.channels import INPUT_POWER
from snugfit.quant.rtn import extent, grouped
from snugfit.spec.scheme import Scheme


def stretches(inputs: Tensor, scheme: Scheme) -> Tensor:
    """What channel scaling would multiply each column's weights by, given these inputs of [tokens, cols]."""
    if not scheme.channel_scales:
        return torch.ones(())
    energy = inputs.square().mean(0)
    return (energy / energy.mean().clamp(min=1e-30) + 1e-3) ** INPUT_POWER


def row_noise(rows: Tensor, stretch: Tensor, scheme: Scheme) -> Tensor:
    """With one step over each group's range, an error's variance is about row_noise[row] / stretch[col]^2 / 12."""
    low, high = extent(grouped(rows.to(torch.float32, copy=True).mul_(stretch.to(rows.device)), scheme))
    return (high - low).square().mean((1, 2)).cpu()
