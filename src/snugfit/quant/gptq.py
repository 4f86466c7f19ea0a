"""GPTQ, the `best` method: columns are rounded in turn, and each compensates for the errors of those before it.

It is arXiv 2210.17323 in the LDL form of QuIP (arXiv 2307.13304), which needs no matrix inverse.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugfit.quant.packed import Grid
from snugfit.quant.polish import descend, refit_scales
from snugfit.quant.ranges import search_ranges
from snugfit.quant.rtn import grouped
from snugfit.quant.statistics import Moments, Statistics
from snugfit.spec.scheme import Scheme
from snugfit.spec.settings import GPTQ_PANEL_COLS
from snugfit.spec.sizes import ceil_div, round_up

BLOCK_COLS = 64  # rounded one by one between two matrix products
RANGES = 3  # only the widest clipping ranges: compensation pushes weights outwards, where they would clip
DAMPING = 0.5  # times the energy off the principal directions: calibration text is short, and unlike most text
DAMPING_FLOOR = 0.005


@dataclass(frozen=True)
class Panel:
    """A diagonal block of the Hessian: columns that compensate for each other's errors."""

    cols: slice  # whole groups, unless a group is wider than a panel
    gram: Tensor  # [n, n]; the damped Hessian X.T @ X, in the columns' own order
    order: Tensor  # column numbers, in the order of rounding
    carry: Tensor  # [n, n]; carry[j, i] is the share of column i's error that column j takes, for i < j
    costs: Tensor  # [n]; of each column's own error, which no later column can make up for


def factor(
    statistics: Statistics, moments: Moments, channel_scales: Tensor, scheme: Scheme, device: torch.device
) -> list[Panel]:
    """Cholesky-factors each panel's Hessian. `moments` already includes the channel scales."""
    cols = len(channel_scales)
    width = ceil_div(cols, ceil_div(cols, GPTQ_PANEL_COLS))
    if (group_cols := scheme.group_cols(cols)) <= GPTQ_PANEL_COLS:
        width = min(round_up(width, group_cols), GPTQ_PANEL_COLS // group_cols * group_cols)
    return [_panel(statistics, moments, channel_scales, slice(at, at + width), device) for at in range(0, cols, width)]


def _panel(statistics: Statistics, moments: Moments, scales: Tensor, cols: slice, device: torch.device) -> Panel:
    order = cols.start + moments.spread[cols].argsort(stable=True)  # reversed below
    gram = torch.zeros(len(order), len(order), device=device)
    units = (scales[order] / (statistics.level * statistics.tokens) ** 0.5).to(device)
    for inputs in statistics.inputs:
        x = inputs()[:, order].to(device) * units
        gram.addmm_(x.T, x)
    gram = gram.cpu()  # not every accelerator can factor
    spread = moments.spread[order]
    gram.diagonal().add_(DAMPING * spread + DAMPING_FLOOR * spread.mean())
    while (cholesky := torch.linalg.cholesky_ex(gram))[1]:  # float32 error made it indefinite
        gram.diagonal().mul_(1.1)
    lower = cholesky[0]
    back = order.argsort()
    gram = gram[back[:, None], back].to(device)
    del cholesky
    pivots = lower.diagonal().clone()
    carry = lower.div_(pivots).T.flip(0, 1).contiguous()
    return Panel(cols, gram, order.flip(0).to(device), carry.to(device), pivots.square().flip(0).to(device))


def round_gptq(weight: Tensor, panels: list[Panel], scheme: Scheme) -> tuple[Grid, float]:
    """Returns the grid, and its squared output error."""
    cols, importance = weight.shape[1], weight.new_empty(weight.shape[1])
    for panel in panels:
        importance[panel.order] = panel.costs
    found = [
        search_ranges(grouped(rows, scheme), grouped(importance, scheme), scheme, RANGES)
        for rows in weight.split(max(2**18 // cols, 1))
    ]
    scales, zeros = (torch.cat(column).squeeze(-1) for column in zip(*found, strict=True))
    codes, cost = torch.empty(cols, len(weight), dtype=torch.uint8, device=weight.device), 0.0
    for panel in panels:
        _round_panel(weight.T[panel.order], panel, scales.T.contiguous(), zeros.T.contiguous(), codes, scheme)
        cost += _polish_panel(weight, panel, Grid(codes.T, scales, zeros), scheme)
    return Grid(codes.T, scales, zeros), cost


def _polish_panel(weight: Tensor, panel: Panel, grid: Grid, scheme: Scheme) -> float:
    """Refines `grid` in place, and returns the panel's squared output error."""
    width = scheme.group_cols(weight.shape[1])
    group_of = torch.arange(weight.shape[1], device=weight.device)[panel.cols] // width
    groups, own = slice(int(group_of[0]), int(group_of[-1]) + 1), weight[:, panel.cols]
    zeros = grid.zeros.T[group_of]
    steps = grid.codes.T[panel.cols] - zeros
    for last in (False, True):
        if width <= GPTQ_PANEL_COLS:
            grid.scales[:, groups] = refit_scales(own, steps.T, grid.scales[:, groups], panel.gram, width, scheme)
        if not last:
            descend(own.T, steps, grid.scales.T[group_of], zeros, panel.gram, scheme.max_code)
    grid.codes.T[panel.cols] = (steps + zeros).to(torch.uint8)
    errors = steps.mul_(grid.scales.T[group_of]).sub_(own.T)
    return float((panel.gram @ errors).mul_(errors).sum())


def _round_panel(errors: Tensor, panel: Panel, scales: Tensor, zeros: Tensor, codes: Tensor, scheme: Scheme) -> None:
    """`errors` is [n, rows]. Each of its lines holds a column's weights until that column has been rounded."""
    for start in range(0, len(errors), BLOCK_COLS):
        block = slice(start, start + BLOCK_COLS)
        groups = panel.order[block] // scheme.group_cols(len(codes))
        scale, zero, own, carry = scales[groups], zeros[groups], errors[block], panel.carry[block, block]
        wanted = torch.addmm(own, panel.carry[block, :start], errors[:start])
        steps, lowest, highest = torch.empty_like(wanted), -zero, scheme.max_code - zero
        lines = zip(wanted, own, steps, scale, lowest, highest, carry, strict=True)
        for index, (want, error, step, size, low, high, shares) in enumerate(lines):
            if index:
                want.addmv_(own[:index].T, shares[:index])
            torch.div(want, size, out=step).round_().clamp_(low, high)
            error.addcmul_(step, size, value=-1)
        codes[panel.order[block]] = steps.add_(zero).to(torch.uint8)
