"""What a matrix's inputs look like, and so what its rounding errors cost."""

from dataclasses import dataclass

import torch
from torch import Tensor

PRIOR_TOKENS = 4  # of featureless input: a channel that was silent in a few tokens may not be in others
MEAN_SHARE = 0.9  # of the mean that is trusted to recur in other text


@dataclass(frozen=True)
class Moments:
    """A row of errors e costs sum(spread * e^2) + (mean . e)^2 at the output. [cols] each."""

    spread: Tensor
    mean: Tensor

    @property
    def energy(self) -> Tensor:
        return self.spread + self.mean.square()

    def cost(self, rows: Tensor) -> float:
        return float((rows.square() @ self.spread).sum() + (rows @ self.mean).square().sum())

    def scaled(self, factors: Tensor) -> "Moments":
        return Moments(self.spread * factors.square(), self.mean * factors)

    def to(self, device: torch.device) -> "Moments":
        return Moments(self.spread.to(device), self.mean.to(device))


def featureless(cols: int) -> Moments:
    return Moments(torch.ones(cols), torch.zeros(cols))


class Statistics:
    """Sums over the tokens that went into one matrix, on the host."""

    def __init__(self, cols: int, keep_inputs: bool = False) -> None:
        self.tokens = 0
        self.inputs: list[Tensor] = []  # [tokens, cols] each
        self._keep_inputs = keep_inputs
        self._sums = torch.zeros(cols, dtype=torch.float64)
        self._squares = torch.zeros(cols, dtype=torch.float64)

    def add(self, x: Tensor) -> None:
        x = x.detach().reshape(-1, len(self._sums))
        wide = x.float()
        self.tokens += len(x)
        self._sums += wide.sum(0).cpu()
        self._squares += wide.square().sum(0).cpu()
        if self._keep_inputs and len(x):
            self.inputs.append(x.to("cpu", torch.bfloat16))

    @property
    def finite(self) -> bool:
        return bool(self._squares.isfinite().all())

    @property
    def level(self) -> float:
        """The mean square of an input value."""
        return float(self._squares.mean()) / max(self.tokens, 1)

    def moments(self) -> Moments:
        """In units of `level`."""
        if not self.level:
            return featureless(len(self._sums))
        count = self.tokens + PRIOR_TOKENS
        energy = self._squares / self.level / count + PRIOR_TOKENS / count
        mean = self._sums * (MEAN_SHARE / self.level) ** 0.5 / count
        return Moments((energy - mean.square()).float(), mean.float())
