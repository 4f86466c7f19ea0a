"""One stage of error feedback: a few columns are rounded in turn, and each makes up for the errors before it."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from snugfit.quant.packed import Grid
from snugfit.quant.ranges import nearest, search_ranges, units_of
from snugfit.spec.scheme import Scheme


@dataclass(frozen=True)
class Stage:
    columns: Tensor  # [n] int64, in the order of rounding
    carry: Tensor  # [n, n]; carry[j, i] is the share of column i's error that column j takes, for i < j
    costs: Tensor  # [n]; of each column's own error, which no later column can make up for
    searches: bool  # it holds whole groups, one after another, and chooses their scales


RoundStage = Callable[[Tensor, Tensor, Stage, Grid, Scheme], float]


def round_stage(weight: Tensor, shifts: Tensor, stage: Stage, grid: Grid, scheme: Scheme) -> float:
    """Rounds the stage's columns of `weight`, moved by `shifts` [n, rows], into `grid`. Returns the cost of that.

    `shifts` is replaced by the errors: each weight less its rounded value.
    """
    own, units, width = weight.T[stage.columns], units_of(grid, scheme), scheme.group_cols(weight.shape[1])
    errors, cost, start = own + shifts, torch.zeros(()), 0  # a line holds the target until it has been rounded
    for group, members in groupby((stage.columns // width).tolist()):
        lines = slice(start, start := start + len([*members]))
        if stage.searches:
            found = search_ranges(errors[lines].T, stage.costs[lines], units[:, group], scheme)
            grid.scales[:, group], grid.zeros[:, group] = (part[:, 0] for part in found)
        chosen = grid.scales[:, group, None], grid.zeros[:, group, None], units[:, group]
        for line in range(lines.start, lines.stop):
            wanted = torch.addmv(errors[line], errors[:line].T, stage.carry[line, :line])
            codes, values = (part[:, 0] for part in nearest(wanted[:, None], *chosen, scheme))
            grid.codes[:, stage.columns[line]] = codes
            errors[line] -= values
            torch.sub(own[line], values, out=shifts[line])
            cost += stage.costs[line] * (wanted - values).square().sum()
    return float(cost)
