"""The blocks of the Hessian that GPTQ factors, for columns that have been scaled and perhaps rotated."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from snugfit.quant.gptq import Panel, factor
from snugfit.quant.rotation import rotate
from snugfit.quant.statistics import Moments, Statistics
from snugfit.spec.scheme import ROTATED_COLS, Scheme
from snugfit.spec.settings import GPTQ_PANEL_COLS
from snugfit.system.workers import Workers

DAMPING = 0.3  # times the energy off the principal directions: calibration text is short, and unlike most text
GRAM_JOB_ROWS = 256

AddProduct = Callable[[Tensor, Tensor, Tensor], None]  # total += a.T @ b, in float32


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    total += a.float().T @ b.float()


def low_rank_panels(moments: Moments, scheme: Scheme) -> list[Panel]:
    """For the default method. `moments` already includes the channel scales."""
    return _factor(moments, lambda columns: _spread_block(moments.spread[columns], scheme), 0, scheme)


@dataclass
class Grams:
    """Makes X.T @ X from kept inputs. The last one is held for matrices that share their input, such as q, k and v."""

    workers: Workers
    add_product: AddProduct = add_product
    _last: tuple[list[Callable[[], Tensor]], Tensor] | None = None

    def panels(self, statistics: Statistics, moments: Moments, scales: Tensor, scheme: Scheme) -> list[Panel]:
        """For `best`. `moments` already includes the channel `scales`."""

        def block(columns: Tensor) -> Tensor:
            factors, own = scales[columns] * statistics.unit**0.5, moments.directions[: statistics.rank, columns]
            gram = self._gram(statistics, columns).mul(factors).mul_(factors[:, None]).addmm_(own.T, own, alpha=-1)
            # The fewer tokens there are for each column, the more of the matrix is chance.
            gram.diagonal().add_(moments.spread[columns], alpha=DAMPING + len(columns) / statistics.tokens)
            for _ in range(2 * scheme.rotated):
                gram = rotate(gram).T.contiguous()
            return gram

        return _factor(moments, block, GPTQ_PANEL_COLS, scheme)

    def _gram(self, statistics: Statistics, columns: Tensor) -> Tensor:
        whole = len(columns) == len(statistics.squares)
        if whole and self._last and self._last[0] == statistics.inputs:
            return self._last[1]
        self._last, gram = None, torch.zeros(len(columns), len(columns))
        for inputs in statistics.inputs:
            x = inputs() if whole else inputs().index_select(1, columns)
            spans = ((at, at + GRAM_JOB_ROWS) for at in range(0, len(columns), GRAM_JOB_ROWS))
            self.workers.run(partial(self.add_product, gram[a:b, a:], x[:, a:b], x[:, a:]) for a, b in spans)
        gram.triu_().add_(gram.triu(1).T)
        self._last = (statistics.inputs, gram) if whole else None
        return gram


def _factor(moments: Moments, block: Callable[[Tensor], Tensor], panel_cols: int, scheme: Scheme) -> list[Panel]:
    """`block` takes its columns sorted."""

    def ordered(columns: Tensor) -> Tensor:
        in_order, places = columns.sort()
        back = places.argsort()
        return block(in_order).index_select(0, back).index_select(1, back)

    directions = rotate(moments.directions) if scheme.rotated else moments.directions
    return factor(moments.spread + directions.square().sum(0), directions, ordered, panel_cols, scheme)


def _spread_block(spread: Tensor, scheme: Scheme) -> Tensor:
    if not scheme.rotated or len(spread) < ROTATED_COLS:
        return spread.diag()
    return rotate(rotate(spread.diag()).T)
