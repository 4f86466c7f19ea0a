"""Quantizes one matrix, a run of rows at a time, by any of the methods."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import sqrt

import torch
from torch import Tensor

from snugfit.quant import feedback
from snugfit.quant.channels import channel_scales, column_energy
from snugfit.quant.groups import round_to_nearest
from snugfit.quant.hqq import half_quadratic
from snugfit.quant.packed import Grid, pack
from snugfit.quant.ranges import fit_ranges
from snugfit.quant.statistics import Moments, Statistics, featureless
from snugfit.spec.anatomy import Param
from snugfit.spec.errors import InputError
from snugfit.spec.scheme import TILE_ROWS, Scheme

RUN_WEIGHTS = 2**18  # small enough for the processor's cache
FEEDBACK_RUN_WEIGHTS = 2**21  # feedback goes column by column, so it needs many rows to be fast
FEEDBACK_TOKENS = 64  # with fewer, an expert is solved without feedback

Read = Callable[[int, int], Tensor]  # rows from start to stop


class Solver:
    def __init__(self, param: Param, method: str, device: torch.device) -> None:
        assert param.scheme is not None
        self._param, self._scheme, self._method, self._device = param, param.scheme, method, device
        self._lost = self._signal = 0.0

    @property
    def error(self) -> float:
        """The root-mean-square error of the output, relative to the output, over all that has been solved."""
        return float(f"{sqrt(self._lost / self._signal):.4g}") if self._signal else 0.0

    def solve(self, read: Read, statistics: Statistics | None) -> Iterator[tuple[str, Tensor]]:
        """Pieces of each part of the packed matrix, in order. Call it once for each expert."""
        if statistics and not statistics.finite:
            raise InputError(f"The inputs of {self._param.name} are not finite, so the weights before it are broken.")
        moments = statistics.moments() if statistics else featureless(self._param.cols)
        scales, panels = torch.ones(self._param.cols), []
        if self._scheme.channel_scales:
            scales = channel_scales(self._finite(column_energy(self._runs(read, RUN_WEIGHTS))), moments.energy)
            yield "channel_scales", scales
        # Unit-free from here on, so that very small or large weights neither underflow nor overflow.
        units = scales / scales.mean()
        if (
            self._method == "best"
            and statistics
            and statistics.inputs
            and statistics.level
            and statistics.tokens >= FEEDBACK_TOKENS
        ):
            panels = feedback.factor(statistics, units, self._device)
        moments, scales = moments.scaled(units).to(self._device), scales.to(self._device)
        for rows in self._runs(read, FEEDBACK_RUN_WEIGHTS if panels else RUN_WEIGHTS):
            grid = self._grid(rows / scales if self._scheme.channel_scales else rows, moments, panels)
            host = Grid(grid.codes.cpu(), self._finite(grid.scales.cpu()), grid.zeros.cpu())
            yield from pack(host, self._unscaled).parts().items()

    @property
    def _unscaled(self) -> Scheme:
        return replace(self._scheme, channel_scales=False)

    def _runs(self, read: Read, weights: int) -> Iterator[Tensor]:
        step = max(weights // self._param.cols // TILE_ROWS, 1) * TILE_ROWS
        for start in range(0, self._param.rows, step):
            yield read(start, min(start + step, self._param.rows)).to(self._device).float().contiguous()

    def _grid(self, weight: Tensor, moments: Moments, panels: list[feedback.Panel]) -> Grid:
        self._signal += moments.cost(weight)
        if panels:
            grid, lost = feedback.round_with_feedback(weight, panels, self._scheme)
            self._lost += lost
            return grid
        if self._method == "hqq":
            grid = half_quadratic(weight, self._scheme)
        elif self._method == "rtn":
            grid = round_to_nearest(weight, self._scheme)
        else:
            grid = fit_ranges(weight, moments, self._scheme)
        self._lost += moments.cost(grid.dequantize(self._scheme.group_cols(self._param.cols)).sub_(weight))
        return grid

    def _finite(self, values: Tensor) -> Tensor:
        if not values.isfinite().all():
            raise InputError(f"{self._param.name} holds NaN, infinity or values too large to quantize.")
        return values
