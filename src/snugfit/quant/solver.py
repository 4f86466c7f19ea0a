"""Quantizes one matrix, a run of rows at a time, by any of the methods."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import sqrt

import torch
from torch import Tensor

from snugfit.quant import gptq
from snugfit.quant.cancel import plan_stages, round_in_stages
from snugfit.quant.channels import channel_scales, column_energy
from snugfit.quant.hqq import half_quadratic
from snugfit.quant.packed import Grid, pack
from snugfit.quant.rtn import round_to_nearest
from snugfit.quant.statistics import Moments, Statistics, white_noise
from snugfit.spec.anatomy import Param
from snugfit.spec.errors import InputError
from snugfit.spec.scheme import TILE_ROWS, Scheme

RUN_WEIGHTS = 2**18  # small enough for the processor's cache
STAGED_RUN_WEIGHTS = 2**20  # each stage takes a part of them
GPTQ_RUN_WEIGHTS = 2**21  # GPTQ goes column by column, so it needs many rows to be fast
GPTQ_MIN_TOKENS = 64  # an expert that saw fewer tokens gets the default solver

Read = Callable[[int, int], Tensor]  # rows from start to stop
Round = Callable[[Tensor], tuple[Grid, float]]  # also gives the squared output error


class Solver:
    def __init__(self, param: Param, method: str, device: torch.device) -> None:
        assert param.scheme is not None
        self._param, self._scheme, self._method, self._device = param, param.scheme, method, device
        self._error_sq = self._output_sq = 0.0

    @property
    def error(self) -> float:
        """The root-mean-square error of the output, relative to the output, over all that has been solved."""
        return float(f"{sqrt(self._error_sq / self._output_sq):.4g}") if self._output_sq else 0.0

    def solve(self, read: Read, statistics: Statistics | None) -> Iterator[tuple[str, Tensor]]:
        """Pieces of each part of the packed matrix, in order. Call it once for each expert."""
        if statistics and not statistics.finite:
            raise InputError(f"The inputs of {self._param.name} are not finite, so the weights before it are broken.")
        moments = statistics.moments() if statistics else white_noise(self._param.cols)
        scales = torch.ones(self._param.cols)
        if self._scheme.channel_scales:
            scales = channel_scales(self._finite(column_energy(self._runs(read, RUN_WEIGHTS))), moments.spread)
            yield "channel_scales", scales
        # Unit-free from here on, so that very small or large weights neither underflow nor overflow.
        units = scales / scales.mean()
        moments = moments.scaled(units)
        round_rows, run_weights = self._rounder(statistics, moments, units)
        moments, scales = moments.to(self._device), scales.to(self._device)
        for rows in self._runs(read, run_weights):
            rows = rows / scales if self._scheme.channel_scales else rows
            grid, error_sq = round_rows(rows)
            self._error_sq, self._output_sq = (self._error_sq + error_sq, self._output_sq + moments.cost(rows))
            host = Grid(grid.codes.cpu(), self._finite(grid.scales.cpu()), grid.zeros.cpu())
            yield from pack(host, self._unscaled).parts().items()

    @property
    def _unscaled(self) -> Scheme:
        return replace(self._scheme, channel_scales=False)

    def _runs(self, read: Read, weights: int) -> Iterator[Tensor]:
        step = max(weights // self._param.cols // TILE_ROWS, 1) * TILE_ROWS
        for start in range(0, self._param.rows, step):
            yield read(start, min(start + step, self._param.rows)).to(self._device).float().contiguous()

    def _rounder(self, statistics: Statistics | None, moments: Moments, units: Tensor) -> tuple[Round, int]:
        """The method, and how many weights to give it at a time."""
        if self._method in ("hqq", "rtn"):
            return partial(self._round_plainly, moments.to(self._device)), RUN_WEIGHTS
        if statistics and statistics.inputs and statistics.level and statistics.tokens >= GPTQ_MIN_TOKENS:
            panels = gptq.factor(statistics, moments, units, self._scheme, self._device)
            return partial(gptq.round_gptq, panels=panels, scheme=self._scheme), GPTQ_RUN_WEIGHTS
        stages = plan_stages(moments, self._scheme, self._device)
        return partial(round_in_stages, stages=stages, scheme=self._scheme), STAGED_RUN_WEIGHTS

    def _round_plainly(self, moments: Moments, weight: Tensor) -> tuple[Grid, float]:
        grid = (half_quadratic if self._method == "hqq" else round_to_nearest)(weight, self._scheme)
        return grid, moments.cost(grid.dequantize(self._scheme.group_cols(self._param.cols)).sub_(weight))

    def _finite(self, values: Tensor) -> Tensor:
        if not values.isfinite().all():
            raise InputError(f"{self._param.name} holds NaN, infinity or values too large to quantize.")
        return values
