"""Quantizes one matrix, a run of rows at a time, by any of the methods."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from math import sqrt
from typing import TypeVar

import torch
from torch import Tensor

from snugfit.quant import gptq, stage
from snugfit.quant.channels import channel_scales, column_squares
from snugfit.quant.hessian import Grams, low_rank_panels
from snugfit.quant.hqq import half_quadratic
from snugfit.quant.packed import Grid, pack
from snugfit.quant.rotation import random_signs, rotate
from snugfit.quant.rtn import round_to_nearest
from snugfit.quant.statistics import Moments, Statistics, white_noise
from snugfit.spec.anatomy import Param
from snugfit.spec.errors import InputError
from snugfit.spec.scheme import TILE_ROWS
from snugfit.system.workers import CALLER, Workers

RUN_WEIGHTS = 2**18  # small enough for the processor's cache
GPTQ_RUN_WEIGHTS, GPTQ_RUN_ROWS = 3 * 2**18, 384  # at most. Each stage takes a few columns of them.
GPTQ_MIN_TOKENS = 64  # an expert that saw fewer tokens gets the default method
CORRECTED_SHARE = 0.8  # of the correction that holds all over the calibration text, which is unlike most text

T = TypeVar("T")
Read = Callable[[int, int], Tensor]  # rows from start to stop


@dataclass(frozen=True)
class Shortfall:
    """R.T @ X, where R is what a matrix's outputs should add for the inputs X."""

    read: Read
    sample: Tensor  # some of its rows
    chance: Tensor  # the same with every other window's R negated, which cancels all that the windows agree on


class Solver:
    """Each run of rows is a job for `workers`. `round_stage` may be a faster twin of the one in torch.

    hqq and rtn work on `device`. The others go column by column, which suits the host.
    """

    def __init__(
        self,
        param: Param,
        method: str,
        device: torch.device,
        workers: Workers = CALLER,
        round_stage: stage.RoundStage = stage.round_stage,
        grams: Grams | None = None,
    ) -> None:
        assert param.scheme is not None
        self._param, self._scheme, self._method = param, param.scheme, method
        self._plain = method in ("hqq", "rtn")
        self._device = device if self._plain else torch.device("cpu")
        self._workers, self._round_stage, self._grams = workers, round_stage, grams or Grams(workers)
        self._error_sq = self._output_sq = 0.0

    @property
    def error(self) -> float:
        """The root-mean-square error of the output, relative to the output, over all that has been solved."""
        return float(f"{sqrt(self._error_sq / self._output_sq):.4g}") if self._output_sq else 0.0

    def include(self, other: "Solver") -> None:
        """Counts what `other` has solved in `error`."""
        self._error_sq, self._output_sq = self._error_sq + other._error_sq, self._output_sq + other._output_sq

    def solve(
        self, read: Read, statistics: Statistics | None, shortfall: Shortfall | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """Pieces of each part of the packed matrix, in order. Call it once for each expert."""
        if statistics and not statistics.finite:
            raise InputError(f"The inputs of {self._param.name} are not finite, so the weights before it are broken.")
        moments = statistics.moments() if statistics else white_noise(self._param.cols)
        scales = torch.ones(self._param.cols)
        if self._scheme.channel_scales:
            runs = self._each_run(lambda *rows: column_squares(self._read(read, *rows)), RUN_WEIGHTS)
            squares = self._finite(sum(runs, torch.zeros((), dtype=torch.float64)) / self._param.rows)
            scales = channel_scales(squares, moments.spread)
            yield "channel_scales", (scales := scales * random_signs(len(scales)) if self._scheme.rotated else scales)
        # Unit-free from here on, so that very small or large weights neither underflow nor overflow.
        size = float(scales.abs().median())
        moments = moments.scaled(units := scales / size)
        panels = [] if self._plain else self._panels(statistics, moments, units)
        pulls = units * (statistics.unit / size if statistics else 0)
        share = self._corrected_share(shortfall, pulls, panels) if shortfall else 0.0
        moments, scales, statistics = moments.to(self._device), scales.to(self._device), None  # which frees its sketch

        def solve_run(start: int, stop: int) -> tuple[dict[str, Tensor], float, float]:
            rows = self._read(read, start, stop).div_(scales)
            output_sq, rows = moments.cost(rows), self._rotated(rows)
            if shortfall and share:
                gptq.divide(panels, moves := self._rotated(shortfall.read(start, stop) * pulls))
                rows.add_(moves, alpha=share)
                del moves
            if panels:
                grid, error_sq = gptq.round_gptq(rows, panels, self._scheme, self._round_stage)
            else:
                grid, error_sq = self._round_plainly(moments, rows)
            del rows
            host = Grid(**{name: self._finite(part.cpu()) for name, part in vars(grid).items() if part is not None})
            return pack(host, replace(self._scheme, channel_scales=False)).parts(), error_sq, output_sq

        weights = min(GPTQ_RUN_WEIGHTS, GPTQ_RUN_ROWS * self._param.cols) if panels else RUN_WEIGHTS
        with closing(self._each_run(solve_run, weights)) as solved:
            for parts, error_sq, output_sq in solved:
                self._error_sq, self._output_sq = self._error_sq + error_sq, self._output_sq + output_sq
                yield from parts.items()

    def _corrected_share(self, shortfall: Shortfall, pulls: Tensor, panels: list[gptq.Panel]) -> float:
        """How much of the least-squares correction to make: the James-Stein shrinkage, for the part that is chance."""

        def explained(rows: Tensor) -> float:
            wanted = self._rotated(rows * pulls)
            gptq.divide(panels, moves := wanted.clone())
            return float((moves * wanted).sum())

        whole, chance = explained(shortfall.sample), explained(shortfall.chance)
        return CORRECTED_SHARE * (1 - chance / whole) if whole > chance >= 0 else 0.0

    def _read(self, read: Read, start: int, stop: int) -> Tensor:
        """A copy, in float32."""
        return read(start, stop).to(self._device).to(torch.float32, copy=True, memory_format=torch.contiguous_format)

    def _rotated(self, rows: Tensor) -> Tensor:
        """In place."""
        for some in rows.split(max(RUN_WEIGHTS // 4 // rows.shape[1], 1)) if self._scheme.rotated else ():
            some.copy_(rotate(some))
        return rows

    def _each_run(self, job: Callable[[int, int], T], weights: int) -> Generator[T, None, None]:
        step = max(weights // self._param.cols // TILE_ROWS, 1) * TILE_ROWS
        return self._workers.results(partial(job, *rows) for rows in self._param.slabs(step))

    def _panels(self, statistics: Statistics | None, moments: Moments, units: Tensor) -> list[gptq.Panel]:
        if statistics and statistics.inputs and statistics.unit and statistics.tokens >= GPTQ_MIN_TOKENS:
            return self._grams.panels(statistics, moments, units, self._scheme)
        return low_rank_panels(moments, self._scheme)

    def _round_plainly(self, moments: Moments, weight: Tensor) -> tuple[Grid, float]:
        grid = (half_quadratic if self._method == "hqq" else round_to_nearest)(weight, self._scheme)
        return grid, moments.cost(grid.dequantize(self._scheme).sub_(weight))

    def _finite(self, values: Tensor) -> Tensor:
        if values.is_floating_point() and not values.isfinite().all():
            raise InputError(f"{self._param.name} holds NaN, infinity or values too large to quantize.")
        return values
