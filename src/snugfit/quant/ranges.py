"""Clipping search: the range of each group that minimizes its error, weighted by the size of its inputs."""

from collections.abc import Callable

import torch
from torch import Tensor

from snugfit.quant.packed import Grid
from snugfit.quant.rtn import cover, extent, grouped, snap, storable
from snugfit.spec.scheme import Scheme

# Shares of a group's full range to try. The fewer the bits, the more it pays to clip the extremes.
SHRINKS = {
    2: (0.95, 0.83, 0.71, 0.59, 0.47),
    3: (1.0, 0.91, 0.82, 0.73, 0.64),
    4: (1.02, 0.96, 0.9, 0.84, 0.78),
    5: (1.02, 0.99, 0.96, 0.93, 0.9),
    6: (1.015, 1.0, 0.985, 0.97, 0.955),
    8: (1.0,),
}
_TINY = 1e-30

RoundGroups = Callable[[Tensor, Tensor, Scheme], tuple[Grid, Tensor]]


def round_groups(weight: Tensor, importance: Tensor, scheme: Scheme) -> tuple[Grid, Tensor]:
    """The grid of [rows, cols] weights with the best range for each group, and their rounded values."""
    groups = grouped(weight, scheme)
    grid = snap(groups, *search_ranges(groups, grouped(importance, scheme), scheme), scheme, weight.shape[1])
    return grid, grid.dequantize(groups.shape[-1])


def search_ranges(
    groups: Tensor, importance: Tensor, scheme: Scheme, tries: int | None = None
) -> tuple[Tensor, Tensor]:
    """Scales and zero-points, [rows, groups, 1], for weights [rows, groups, cols] and `importance` [groups, cols]."""
    low, high = extent(groups)
    if len(SHRINKS[scheme.bits]) == 1:
        return cover(low, high, scheme)
    weighted, tried = groups * importance, []
    for shrink in SHRINKS[scheme.bits][:tries]:
        scales, zeros = cover(low * shrink, high * shrink, scheme)
        steps = _steps(groups, scales, zeros, scheme)
        overlap = (weighted * steps).sum(-1, keepdim=True)
        norm = steps.square_().mul_(importance).sum(-1, keepdim=True)
        # With the least-squares scale for these codes, the error is a constant minus overlap^2 / norm.
        fitted = torch.where(norm > 0, overlap / norm.clamp(min=_TINY), scales)
        tried.append((overlap * fitted, fitted, zeros))
    scores, scales, zeros = (torch.cat(column, dim=-1) for column in zip(*tried, strict=True))
    best = scores.argmax(-1, keepdim=True)
    return storable(scales.gather(-1, best), scheme), zeros.gather(-1, best)


def _steps(groups: Tensor, scales: Tensor, zeros: Tensor, scheme: Scheme) -> Tensor:
    """Each value's nearest code, minus the zero-point."""
    return (groups * scales.reciprocal()).add_(zeros).round_().clamp_(0, scheme.max_code).sub_(zeros)
