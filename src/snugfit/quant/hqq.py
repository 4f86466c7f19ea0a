"""HQQ, half-quadratic quantization (Badri and Shaji, 2023): fits zero-points under an l_p loss, with no data."""

import torch
from torch import Tensor

from snugfit.quant.packed import Grid
from snugfit.quant.rtn import cover, extent, grouped, snap
from snugfit.spec.scheme import Scheme

NORM = 0.7
BETA = 10.0
ITERATIONS = 20
# The shrinkage operator gives zero for any error below this, and nearly all errors are.
DEAD_ZONE = BETA ** (-1 / (2 - NORM))


def half_quadratic(weight: Tensor, scheme: Scheme) -> Grid:
    groups = grouped(weight, scheme)
    low, high = extent(groups)
    scales, zeros = cover(low, high, scheme)
    if scheme.bits != 4:  # the authors start from a whole number at 4 bits only
        zeros = -low / scales
    steps, least = groups / scales, float("inf")
    shrinks = bool(scales.max() > DEAD_ZONE)
    for _ in range(ITERATIONS):
        exact = steps + zeros
        errors = exact.sub_(exact.round().clamp_(0, scheme.max_code))  # in steps
        outliers = _shrink(errors * scales) / scales if shrinks else None
        zeros = zeros - (errors if outliers is None else errors - outliers).mean(-1, keepdim=True)
        loss = float((errors.abs_().sum(-1, keepdim=True) * scales).sum())
        if loss >= least:
            break
        least = loss
    return snap(groups, scales, zeros.half().float(), scheme, weight.shape[1])


def _shrink(errors: Tensor) -> Tensor:
    """The generalized soft threshold of the l_p norm."""
    sizes = errors.abs()
    return torch.sign(errors) * (sizes - sizes.clamp(min=DEAD_ZONE) ** (NORM - 1) / BETA).clamp_(min=0)
