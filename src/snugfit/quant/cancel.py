"""The default solver: a clipping search, with low-rank error compensation along the inputs' principal directions.

Columns are rounded in a few stages. Before each, the weights still to come are moved by the least amount that undoes
what the earlier stages have added to the output along those directions.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugfit.quant.packed import Grid
from snugfit.quant.ranges import RoundGroups
from snugfit.quant.statistics import Moments
from snugfit.spec.scheme import Scheme
from snugfit.spec.sizes import ceil_div

STAGES = 12


@dataclass(frozen=True)
class Stage:
    cols: slice  # whole groups
    spread: Tensor  # [n]
    directions: Tensor  # [rank, n]
    gain: Tensor  # [rank, n]: how far each weight moves for each unit of drift


def plan_stages(moments: Moments, scheme: Scheme, device: torch.device) -> list[Stage]:
    (rank, cols), stages = moments.directions.shape, []
    width = scheme.group_cols(cols)
    step = ceil_div(ceil_div(cols, width), STAGES) * width
    reach = torch.eye(rank, dtype=torch.float64)  # I + M D^-1 M.T, over the columns from a stage on
    for start in reversed(range(0, cols, step)):
        own = slice(start, start + step)
        spread, directions = moments.spread[own], moments.directions[:, own]
        freedom = directions.double() / spread
        reach += freedom @ directions.double().T
        gain = torch.linalg.solve(reach, freedom).float()
        stages.append(Stage(own, spread.to(device), directions.to(device), gain.to(device)))
    return stages[::-1]


def round_in_stages(
    weight: Tensor, stages: list[Stage], scheme: Scheme, round_groups: RoundGroups
) -> tuple[Grid, float]:
    """Returns the grid, and its squared output error."""
    drift, costs, grids = weight.new_zeros(len(weight), len(stages[0].gain)), weight.new_zeros(len(weight)), []
    for stage in stages:
        own = weight[:, stage.cols]
        grid, rounded = round_groups(torch.addmm(own, drift, stage.gain, alpha=-1), stage.spread, scheme)
        errors = rounded.sub_(own)
        drift.addmm_(errors, stage.directions.T)
        costs.addmv_(errors.square_(), stage.spread)
        grids.append(grid)
    parts = (torch.cat([getattr(grid, part) for grid in grids], 1) for part in ("codes", "scales", "zeros"))
    return Grid(*parts), float(costs.sum() + drift.square().sum())
