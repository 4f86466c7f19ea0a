"""The default solver: the range of each group that loses least, given what its inputs look like."""

import torch
from torch import Tensor

from snugfit.quant.groups import cover, extent, grouped, storable
from snugfit.quant.packed import Grid
from snugfit.quant.statistics import Moments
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


def search_ranges(groups: Tensor, importance: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """Scales and zero-points, [rows, groups, 1], for weights of [rows, groups, cols] and their [groups, cols]."""
    low, high = extent(groups)
    if len(SHRINKS[scheme.bits]) == 1:
        return cover(low, high, scheme)
    weighted, tried = groups * importance, []
    for shrink in SHRINKS[scheme.bits]:
        scales, zeros = cover(low * shrink, high * shrink, scheme)
        steps = _steps(groups, scales, zeros, scheme)
        overlap = (weighted * steps).sum(-1, keepdim=True)
        norm = steps.square_().mul_(importance).sum(-1, keepdim=True)
        # With the least-squares scale for these codes, the error is a constant minus overlap^2 / norm.
        fitted = torch.where(norm > 0, overlap / norm.clamp(min=_TINY), scales)
        tried.append((overlap * fitted, fitted, zeros))
    scores, scales, zeros = (torch.cat(column, dim=-1) for column in zip(*tried, strict=True))
    best = scores.argmax(-1, keepdim=True)
    return storable(scales.gather(-1, best)), zeros.gather(-1, best)


def fit_ranges(weight: Tensor, moments: Moments, scheme: Scheme) -> Grid:
    """The inputs' mean turns a row's errors into a constant bias, so they are also made to cancel along it."""
    groups, spread, mean = (grouped(tensor, scheme) for tensor in (weight, moments.spread, moments.mean))
    scales, zeros = search_ranges(groups, spread, scheme)
    steps = _steps(groups, scales, zeros, scheme)
    target = (weight @ moments.mean)[:, None, None]
    scales = _refit(groups, steps, spread, mean, target, scales)
    codes = steps.add_(zeros).to(torch.uint8).flatten(1)[:, : weight.shape[1]]
    return Grid(codes, scales.squeeze(-1), zeros.squeeze(-1))


def _refit(groups: Tensor, steps: Tensor, spread: Tensor, mean: Tensor, target: Tensor, scales: Tensor) -> Tensor:
    """The exact least-squares scales of each row, by Sherman-Morrison."""
    weighted = steps * spread
    norm = (weighted * steps).sum(-1, keepdim=True)
    inverse = torch.where(norm > 0, 1 / norm.clamp(min=_TINY), 0)
    alone = torch.where(norm > 0, (weighted * groups).sum(-1, keepdim=True) * inverse, scales)
    pull = (steps * mean).sum(-1, keepdim=True)
    bias = _total(alone * pull) - target
    return storable(alone - bias * pull * inverse / (1 + _total(pull.square() * inverse)))


def _steps(groups: Tensor, scales: Tensor, zeros: Tensor, scheme: Scheme) -> Tensor:
    """Each value's nearest code, minus the zero-point."""
    return (groups * scales.reciprocal()).add_(zeros).round_().clamp_(0, scheme.max_code).sub_(zeros)


def _total(by_group: Tensor) -> Tensor:
    return by_group.sum(1, keepdim=True)
