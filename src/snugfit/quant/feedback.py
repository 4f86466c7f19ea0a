"""Error feedback: columns are rounded in turn, and each makes up for the errors of those before it.

This is GPTQ (arXiv 2210.17323) in the LDL form of QuIP (arXiv 2307.13304), which needs no matrix inverse.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugfit.quant.groups import grouped
from snugfit.quant.packed import Grid
from snugfit.quant.ranges import search_ranges
from snugfit.quant.statistics import Statistics
from snugfit.spec.scheme import Scheme
from snugfit.spec.settings import FEEDBACK_COLS
from snugfit.spec.sizes import ceil_div

BLOCK_COLS = 64  # rounded one by one between two matrix products
DAMPING = 0.2
DAMPING_FLOOR = 0.005


@dataclass(frozen=True)
class Panel:
    """A run of columns whose errors feed each other."""

    order: Tensor  # column numbers, in the order of rounding
    carry: Tensor  # [n, n]; carry[j, i] is the share of column i's error that column j takes, for i < j
    costs: Tensor  # [n]; of each column's own error, which no later column can make up for


def factor(statistics: Statistics, channel_scales: Tensor, device: torch.device) -> list[Panel]:
    cols = len(channel_scales)
    width = ceil_div(cols, ceil_div(cols, FEEDBACK_COLS))
    return [_panel(statistics, channel_scales, at, min(at + width, cols), device) for at in range(0, cols, width)]


def _panel(statistics: Statistics, channel_scales: Tensor, start: int, stop: int, device: torch.device) -> Panel:
    moments, scales = statistics.moments(), channel_scales[start:stop]
    order = (moments.energy[start:stop] * scales.square()).argsort(stable=True)  # reversed below
    gram = torch.zeros(len(order), len(order), device=device)
    units = (scales[order] / (statistics.level * statistics.tokens) ** 0.5).to(device)
    for inputs in statistics.inputs:
        x = inputs[:, start + order].to(device) * units
        gram.addmm_(x.T, x)
    gram = gram.cpu()  # not every accelerator can factor
    spread = (moments.spread[start:stop] * scales.square())[order]
    gram.diagonal().add_(DAMPING * spread + DAMPING_FLOOR * spread.mean())
    while (failed := torch.linalg.cholesky_ex(gram))[1]:  # rounding broke it
        gram.diagonal().mul_(1.1)
    lower = failed[0]
    del gram, failed
    pivots = lower.diagonal().clone()
    carry = lower.div_(pivots).T.flip(0, 1).contiguous()
    return Panel((start + order.flip(0)).to(device), carry.to(device), pivots.square().flip(0).to(device))


def round_with_feedback(weight: Tensor, panels: list[Panel], scheme: Scheme) -> tuple[Grid, float]:
    """The grid, and the cost of its errors."""
    cols, importance = weight.shape[1], weight.new_empty(weight.shape[1])
    for panel in panels:
        importance[panel.order] = panel.costs
    found = [
        search_ranges(grouped(rows, scheme), grouped(importance, scheme), scheme)
        for rows in weight.split(max(2**18 // cols, 1))
    ]
    scales, zeros = (torch.cat(column).squeeze(-1) for column in zip(*found, strict=True))
    codes, cost = torch.empty(cols, len(weight), dtype=torch.uint8, device=weight.device), 0.0
    for panel in panels:
        cost += _round_panel(weight.T[panel.order], panel, scales.T.contiguous(), zeros.T.contiguous(), codes, scheme)
    return Grid(codes.T, scales, zeros), cost


def _round_panel(errors: Tensor, panel: Panel, scales: Tensor, zeros: Tensor, codes: Tensor, scheme: Scheme) -> float:
    """`errors` is [n, rows]. Each of its lines holds a column's weights until that column has been rounded."""
    cost = 0.0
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
        cost += float(wanted.addcmul_(steps, scale, value=-1).square_().sum(1) @ panel.costs[block])
        codes[panel.order[block]] = steps.add_(zero).to(torch.uint8)
    return cost
