"""Quantizes values that have been quantized before, and so may lie on an even grid that is not known."""

import torch
from torch import Tensor

from snugfit.quant.packed import Grid
from snugfit.quant.rtn import grouped, snap
from snugfit.quant.scales import storable
from snugfit.spec.scheme import Scheme

SEARCHED_BITS = 4  # with more, the finest grid loses little


def fit_lattice(weight: Tensor, scheme: Scheme) -> Grid:
    """Divides each group's range into the count of steps that loses least. The scheme has fractional zero-points."""
    groups = grouped(weight, scheme)
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    span = torch.maximum(high - low, low.abs() / 16)  # or the zero-point of a constant group would overflow
    best = least = torch.full_like(low, torch.inf)
    for steps in range(1 if scheme.bits <= SEARCHED_BITS else scheme.max_code, scheme.max_code + 1):
        scales = storable(span / steps, scheme)
        codes = (groups - low).div_(scales)
        error = codes.sub_(codes.round()).square_().sum(-1, keepdim=True) * scales.square()
        best, least = scales.where(~(error >= least), best), torch.minimum(error, least)
    return snap(groups, best, (-low / best).half().float(), scheme, weight.shape[1])
