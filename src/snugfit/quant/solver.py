"""Quantizes one matrix, a run of rows at a time, by any of the methods."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from math import sqrt
from typing import TypeVar

import torch
from torch import Tensor

from snugfit.quant import gptq, ranges
from snugfit.quant.cancel import plan_stages, round_in_stages
from snugfit.quant.channels import channel_scales, column_squares
from snugfit.quant.hqq import half_quadratic
from snugfit.quant.packed import Grid, pack
from snugfit.quant.rtn import round_to_nearest
from snugfit.quant.statistics import Moments, Statistics, white_noise
from snugfit.spec.anatomy import Param
from snugfit.spec.errors import InputError
from snugfit.spec.scheme import TILE_ROWS, Scheme
from snugfit.system.workers import CALLER, Workers

RUN_WEIGHTS = 2**18  # small enough for the processor's cache
STAGED_RUN_WEIGHTS = 2**19  # each stage takes a part of them
DEVICE_RUN_WEIGHTS = 2**20  # the same on an accelerator, where launches cost more
GPTQ_RUN_WEIGHTS = 2**21  # GPTQ goes column by column, so it needs many rows to be fast
GPTQ_MIN_TOKENS = 64  # an expert that saw fewer tokens gets the default solver

T = TypeVar("T")
Read = Callable[[int, int], Tensor]  # rows from start to stop
Round = Callable[[Tensor], tuple[Grid, float]]  # also gives the squared output error


class Solver:
    """Each run of rows is a job for `workers`. `round_groups` may be a faster twin of the one in torch."""

    def __init__(
        self,
        param: Param,
        method: str,
        device: torch.device,
        workers: Workers = CALLER,
        round_groups: ranges.RoundGroups = ranges.round_groups,
    ) -> None:
        assert param.scheme is not None
        self._param, self._scheme, self._method, self._device = param, param.scheme, method, device
        self._workers, self._round_groups = workers, round_groups
        self._error_sq = self._output_sq = 0.0

    @property
    def error(self) -> float:
        """The root-mean-square error of the output, relative to the output, over all that has been solved."""
        return float(f"{sqrt(self._error_sq / self._output_sq):.4g}") if self._output_sq else 0.0

    def include(self, other: "Solver") -> None:
        """Counts what `other` has solved in `error`."""
        self._error_sq, self._output_sq = self._error_sq + other._error_sq, self._output_sq + other._output_sq

    def solve(self, read: Read, statistics: Statistics | None) -> Iterator[tuple[str, Tensor]]:
        """Pieces of each part of the packed matrix, in order. Call it once for each expert."""
        if statistics and not statistics.finite:
            raise InputError(f"The inputs of {self._param.name} are not finite, so the weights before it are broken.")
        moments = statistics.moments() if statistics else white_noise(self._param.cols)
        scales = torch.ones(self._param.cols)
        if self._scheme.channel_scales:
            squares = sum(self._each_run(column_squares, read, RUN_WEIGHTS), torch.zeros((), dtype=torch.float64))
            scales = channel_scales(self._finite(squares / self._param.rows), moments.spread)
            yield "channel_scales", scales
        # Unit-free from here on, so that very small or large weights neither underflow nor overflow.
        units = scales / scales.mean()
        moments = moments.scaled(units)
        round_rows, run_weights = self._rounder(statistics, moments, units)
        moments, scales = moments.to(self._device), scales.to(self._device)

        def solve_run(rows: Tensor) -> tuple[dict[str, Tensor], float, float]:
            rows = rows / scales if self._scheme.channel_scales else rows
            grid, error_sq = round_rows(rows)
            host = Grid(grid.codes.cpu(), self._finite(grid.scales.cpu()), grid.zeros.cpu())
            return pack(host, self._unscaled).parts(), error_sq, moments.cost(rows)

        with closing(self._each_run(solve_run, read, run_weights)) as runs:
            for parts, error_sq, output_sq in runs:
                self._error_sq, self._output_sq = self._error_sq + error_sq, self._output_sq + output_sq
                yield from parts.items()

    @property
    def _unscaled(self) -> Scheme:
        return replace(self._scheme, channel_scales=False)

    def _each_run(self, work: Callable[[Tensor], T], read: Read, weights: int) -> Generator[T, None, None]:
        def job(start: int, stop: int) -> T:
            return work(read(start, stop).to(self._device).float().contiguous())

        step = max(weights // self._param.cols // TILE_ROWS, 1) * TILE_ROWS
        return self._workers.results(partial(job, *rows) for rows in self._param.slabs(step))

    def _rounder(self, statistics: Statistics | None, moments: Moments, units: Tensor) -> tuple[Round, int]:
        """The method, and how many weights to give it at a time."""
        if self._method in ("hqq", "rtn"):
            return partial(self._round_plainly, moments.to(self._device)), RUN_WEIGHTS
        if statistics and statistics.inputs and statistics.level and statistics.tokens >= GPTQ_MIN_TOKENS:
            panels = gptq.factor(statistics, moments, units, self._scheme, self._device)
            return partial(gptq.round_gptq, panels=panels, scheme=self._scheme), GPTQ_RUN_WEIGHTS
        stages = plan_stages(moments, self._scheme, self._device)
        staged = partial(round_in_stages, stages=stages, scheme=self._scheme, round_groups=self._round_groups)
        return staged, STAGED_RUN_WEIGHTS if self._device.type == "cpu" else DEVICE_RUN_WEIGHTS

    def _round_plainly(self, moments: Moments, weight: Tensor) -> tuple[Grid, float]:
        grid = (half_quadratic if self._method == "hqq" else round_to_nearest)(weight, self._scheme)
        return grid, moments.cost(grid.dequantize(self._scheme.group_cols(self._param.cols)).sub_(weight))

    def _finite(self, values: Tensor) -> Tensor:
        if not values.isfinite().all():
            raise InputError(f"{self._param.name} holds NaN, infinity or values too large to quantize.")
        return values
