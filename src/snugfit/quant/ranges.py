"""Clipping search: the scale of each group that minimizes its error, weighted by the size of its inputs."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from snugfit.quant.packed import Grid, group_units, levels_of
from snugfit.quant.rtn import cover, extent, grouped
from snugfit.quant.scales import SMALLEST_SCALE, scale_range, storable
from snugfit.spec.scheme import Scheme

# Shares of a group's full range to try. The fewer the bits, the more it pays to clip the extremes.
SHRINKS = {
    2: (0.95, 0.83, 0.71, 0.59, 0.47),
    3: (1.0, 0.91, 0.82, 0.73, 0.64),
    4: (1.02, 0.96, 0.9, 0.84, 0.78),
    5: (1.02, 0.99, 0.96, 0.93, 0.9),
    6: (1.015, 1.0, 0.985, 0.97, 0.955),
    8: (1.0, 1.03),
}
# The same where the outer levels lie further apart, and so clip less.
TABLE_SHRINKS = {2: (1.05, 0.92, 0.8, 0.69), 3: (1.12, 1.02, 0.93, 0.84, 0.75), 4: (1.12, 1.05, 0.99, 0.93, 0.87)}
FLOAT_HEADROOM = 2  # above a row's largest 8-bit float, since error feedback moves weights
_TINY = 1e-30


def shrinks(scheme: Scheme) -> tuple[float, ...]:
    return (TABLE_SHRINKS if scheme.table else SHRINKS)[scheme.bits]


def end_levels(scheme: Scheme) -> tuple[float, float]:
    """Of a scheme with levels."""
    levels = scheme.table or (-scheme.middle_code, scheme.middle_code - 1)
    return min(levels), max(levels)


def empty_grid(weight: Tensor, scheme: Scheme) -> Grid:
    """For those weights, with only its block scales chosen: they leave room for each block's largest group."""
    (rows, cols), groups = weight.shape, scheme.group_count(weight.shape[1])
    grid = Grid(weight.new_zeros(rows, cols, dtype=torch.uint8), *weight.new_zeros(2, rows, groups))
    if scheme.scale_type == "float16":
        return grid
    low, high = extent(grouped(weight, scheme))
    if scheme.mins:
        needs = torch.cat([(high - low) / scheme.max_code, -low], -1)
    else:
        needs = torch.maximum(high, -low) / -end_levels(scheme)[0]
    each = scheme.block_cols(cols) // scheme.group_cols(cols)
    largest = pad(needs, (0, 0, 0, -groups % each)).unflatten(1, (-1, each)).amax(2)
    room = scale_range(scheme)[1] / (1 if scheme.scale_type == "int8" else FLOAT_HEADROOM)
    return replace(grid, block_scales=(largest / room).clamp_(min=SMALLEST_SCALE).half().float())


def units_of(grid: Grid, scheme: Scheme) -> Tensor:
    """What each group's scale, and its min, count in: [rows, groups, 1 or 2]."""
    if grid.block_scales is None:
        return grid.scales.new_ones(()).expand(*grid.scales.shape, 1)
    return group_units(grid.block_scales, scheme, grid.codes.shape[1])


def search_grid(weight: Tensor, importance: Tensor, scheme: Scheme) -> Grid:
    """The grid of [rows, cols] weights with the best scale for each group, and each weight's nearest code."""
    grid, groups = empty_grid(weight, scheme), grouped(weight, scheme)
    units = units_of(grid, scheme)
    scales, zeros = search_ranges(groups, grouped(importance, scheme), units, scheme)
    codes = nearest(groups, scales, zeros, units, scheme)[0].flatten(1)[:, : weight.shape[1]]
    return Grid(codes.to(torch.uint8), scales.squeeze(-1), zeros.squeeze(-1), grid.block_scales)


def search_ranges(groups: Tensor, importance: Tensor, units: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """Scales and zeros, [..., 1] each, for weights [..., cols] with that `importance` and those `units`.

    Each range that is tried gives codes, and then the least-squares scale for those codes.
    """

    def total(values: Tensor) -> Tensor:
        return (values * importance).sum(-1, keepdim=True)

    tried, unit = [], units[..., :1]
    count, mass = importance.sum(-1, keepdim=True).clamp(min=_TINY), total(groups)
    for scales, zeros in _candidates(groups, units, scheme):
        steps = levels_of(nearest(groups, scales, zeros, units, scheme)[0], scheme)
        steps = steps if scheme.mins else steps.sub_(zeros)
        overlap, norm, offset = total(steps * groups), total(steps.square()), torch.zeros_like(mass)
        if scheme.mins:
            first = total(steps)
            spread = norm - first * first / count
            slope = torch.where(spread > 1e-6 * norm, (overlap - first * mass / count) / spread, scales * unit)
            zeros = storable((storable(slope / unit, scheme) * unit * first - mass) / count / units[..., 1:], scheme)
            least = zeros * units[..., 1:]
            overlap, offset = overlap + least * first, least * (least * count + 2 * mass)
        fitted = torch.where(norm > 0, storable(overlap / norm.clamp(min=_TINY) / unit, scheme), scales)
        tried.append((fitted * unit * (fitted * unit * norm - 2 * overlap) + offset, fitted, zeros))
    errors, scales, zeros = (torch.cat(column, dim=-1) for column in zip(*tried, strict=True))
    best = errors.argmin(-1, keepdim=True)
    return scales.gather(-1, best) + 0 * mass, zeros.gather(-1, best)  # NaN for a group that is not finite


def nearest(values: Tensor, scales: Tensor, zeros: Tensor, units: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """Each value's nearest code, and what that stands for."""
    step = scales * units[..., :1]
    least = zeros * units[..., 1:] if scheme.mins else 0.0
    wanted = ((values + least) * torch.where(step == 0, 0, step.reciprocal())).nan_to_num_(0)
    if scheme.table:
        levels, order = values.new_tensor(scheme.table).sort(stable=True)
        codes = order[torch.bucketize(wanted.contiguous(), (levels[1:] + levels[:-1]) / 2, right=True)]
        return codes, levels_of(codes, scheme).mul_(step)
    middle = scheme.middle_code if scheme.levels else 0 if scheme.mins else zeros
    codes = wanted.add_(middle).round_().clamp_(0, scheme.max_code)
    return codes, (codes - middle).mul_(step).sub_(least)


def _candidates(groups: Tensor, units: Tensor, scheme: Scheme) -> Iterator[tuple[Tensor, Tensor]]:
    (low, high), unit = extent(groups), units[..., :1]
    for shrink in shrinks(scheme):
        if scheme.levels:  # the largest weight goes to either end, as the scale's sign decides
            largest = torch.where(high > -low, high, low) * shrink
            yield from ((storable(largest / end / unit, scheme), torch.zeros_like(low)) for end in end_levels(scheme))
        elif scheme.mins:
            for other in shrinks(scheme)[:3]:
                step = (high * shrink - low * other) / scheme.max_code
                yield storable(step / unit, scheme), storable(-low * other / units[..., 1:], scheme)
        else:
            yield cover(low * shrink, high * shrink, scheme)
