"""GPTQ (arXiv 2210.17323): columns are rounded in turn, and each compensates for the errors of those before it.

The Hessian is modelled as a few principal directions, which join all columns, plus a block for each panel of columns.
The default method's panels are single stages, and their blocks only the inputs' spread. Those of `best` are wide, and
hold the inputs' whole covariance. Within a panel this is the LDL form of QuIP (arXiv 2307.13304). Between panels only
the drift along the principal directions is handed on.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import lcm

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from snugfit.quant.packed import Grid
from snugfit.quant.ranges import empty_grid, search_grid
from snugfit.quant.stage import RoundStage, Stage
from snugfit.spec.scheme import ROTATED_COLS, Scheme
from snugfit.spec.sizes import ceil_div, round_up

STAGE_COLS = 64  # rounded one by one between two matrix products, unless a group is wider
WIDEST_STAGE = 256  # the scales of wider groups are chosen beforehand

Block = Callable[[Tensor], Tensor]  # what the directions leave of the Hessian between those columns


@dataclass(frozen=True)
class Panel:
    """Its Hessian, given that later panels will undo what they can of its drift, is carry.T @ diag(costs) @ carry."""

    columns: Tensor  # [n], in the order of rounding
    directions: Tensor  # [rank, n]
    gain: Tensor  # [n, rank]: how far each weight moves for each unit of drift
    carry: Tensor  # [n, n], unit lower triangular
    costs: Tensor  # [n]
    stages: list[Stage]


def factor(energy: Tensor, directions: Tensor, block: Block, panel_cols: int, scheme: Scheme) -> list[Panel]:
    """Panels of at most `panel_cols`, or of one stage. Columns with more `energy` are rounded earlier."""
    width = scheme.group_cols(len(energy))
    searches = width <= WIDEST_STAGE
    step = max(STAGE_COLS // width, 1) * width if searches else STAGE_COLS
    unit = lcm(step, ROTATED_COLS) if scheme.rotated else step  # a panel holds whole ones
    order = _order(energy, unit if scheme.rotated else width if searches else 1, width)
    count = ceil_div(len(order), max(panel_cols // unit, 1) * unit)
    weights, panels = torch.eye(len(directions), dtype=torch.float64), []  # of drift, in the cost of what follows
    for columns in reversed(order.split(round_up(ceil_div(len(order), count), unit))):
        own = directions[:, columns]
        weighted = weights @ own.double()
        carry, costs = _decompose(block(columns).addmm_(own.T, weighted.float()))
        whitened = _whiten(carry, costs, weighted.T.float())
        weights -= whitened.double().T @ whitened.double()
        spans = (slice(start, start + step) for start in range(0, len(columns), step))
        stages = [Stage(columns[at], carry[at, at].contiguous(), costs[at], searches) for at in spans]
        panels.append(Panel(columns, own, _unwhiten(carry, costs, whitened), carry, costs, stages))
    return panels[::-1]


def _order(energy: Tensor, run: int, width: int) -> Tensor:
    """Runs of columns stay together, and so do the groups in them. A short last run stays last."""
    cols = torch.arange(len(energy))
    totals = torch.zeros(ceil_div(len(energy), run)).index_add_(0, cols // run, energy)
    totals[len(energy) // run :] = -1
    order = energy.argsort(descending=True, stable=True)
    order = order[(order // min(width, run)).argsort(stable=True)]
    return order[totals[order // run].argsort(descending=True, stable=True)]


def _decompose(hessian: Tensor) -> tuple[Tensor, Tensor]:
    hessian = hessian.flip(0, 1)
    while (cholesky := torch.linalg.cholesky_ex(hessian))[1]:  # float32 error made it indefinite
        if not hessian.isfinite().all():
            raise ArithmeticError("the Hessian is not finite")
        hessian.diagonal().abs_().add_(1e-30).mul_(1.1)
    del hessian
    pivots = cholesky[0].diagonal().clone()
    return cholesky[0].div_(pivots).T.flip(0, 1).contiguous(), pivots.square().flip(0)


def _whiten(carry: Tensor, costs: Tensor, values: Tensor) -> Tensor:
    """With `_unwhiten` after it, this divides by the panel's Hessian."""
    whitened: Tensor = solve_triangular(carry.T, values, upper=True, unitriangular=True)
    return whitened.mul_(costs.rsqrt()[:, None])


def _unwhiten(carry: Tensor, costs: Tensor, values: Tensor) -> Tensor:
    solved: Tensor = solve_triangular(carry, values * costs.rsqrt()[:, None], upper=False, unitriangular=True)
    return solved


def divide(panels: list[Panel], rows: Tensor) -> None:
    """Multiplies [rows, cols] by the inverse of the Hessian, in place."""
    pull = rows.new_zeros(len(panels[0].directions), len(rows))
    for panel in reversed(panels):
        wanted = torch.addmm(rows.T[panel.columns], panel.directions.T, pull)
        pull.addmm_(panel.gain.T, wanted, alpha=-1)
        rows.T[panel.columns] = _unwhiten(panel.carry, panel.costs, _whiten(panel.carry, panel.costs, wanted))
    drift = pull.zero_()
    for panel in panels:
        rows.T[panel.columns] = moved = torch.addmm(rows.T[panel.columns], panel.gain, drift, alpha=-1)
        drift.addmm_(panel.directions, moved)


def round_gptq(weight: Tensor, panels: list[Panel], scheme: Scheme, round_stage: RoundStage) -> tuple[Grid, float]:
    """Returns the grid, and its squared output error."""
    if panels[0].stages[0].searches:
        grid = empty_grid(weight, scheme)
    else:
        order, costs = torch.cat([each.columns for each in panels]), torch.cat([each.costs for each in panels])
        grid = search_grid(weight, costs[order.argsort()], scheme)
    drift, cost = weight.new_zeros(len(panels[0].directions), len(weight)), 0.0
    for panel in panels:
        shifts, start = panel.gain @ drift, 0
        # Of the panel's targets, which are the weights plus those shifts.
        errors = shifts.clone() if len(panel.stages) > 1 else None
        for stage in panel.stages:
            lines = slice(start, start + len(stage.columns))
            if start:
                assert errors is not None
                earlier = panel.carry[lines, :start] @ errors[:start]
                shifts[lines] += solve_triangular(stage.carry, earlier, upper=False, unitriangular=True)
            cost += round_stage(weight, shifts[lines], stage, grid, scheme)
            if errors is not None:
                errors[lines] += shifts[lines]
            start = lines.stop
        drift.addmm_(panel.directions, shifts)
    return grid, cost
