"""Calibration statistics: a diagonal plus low-rank approximation of the Hessian X.T @ X of a matrix's inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

PRIOR_TOKENS = 4  # of white noise as a prior: a channel that was zero in a few tokens may not be in others
TRUSTED_SHARE = 0.9  # of the energy along the principal directions, that is assumed to recur in other text
PIECE_VALUES = 2**19  # of inputs, widened at a time

Keep = Callable[[Tensor], Callable[[], Tensor]]  # stores a tensor, and returns a function that loads it


@dataclass(frozen=True)
class Moments:
    """A row of errors e costs sum(spread * e^2) + |directions @ e|^2 at the output."""

    spread: Tensor  # [cols]
    directions: Tensor  # [rank, cols]

    def cost(self, rows: Tensor) -> float:
        return float((rows.square() @ self.spread).sum() + (rows @ self.directions.T).square().sum())

    def scaled(self, factors: Tensor) -> "Moments":
        return Moments(self.spread * factors.square(), self.directions * factors)

    def to(self, device: torch.device) -> "Moments":
        return Moments(self.spread.to(device), self.directions.to(device))


def white_noise(cols: int) -> Moments:
    return Moments(torch.ones(cols), torch.zeros(0, cols))


@dataclass(frozen=True)
class Sample:
    """The inputs X of one forward pass. Matrices that share their input share this."""

    tokens: int
    squares: Tensor  # [cols]
    sketch: Tensor  # [cols, rank]: X.T @ X @ probes
    inputs: Callable[[], Tensor] | None  # loads X itself, for GPTQ


def take_sample(x: Tensor, rank: int, keep: Keep | None = None) -> Sample:
    x = x.detach().reshape(-1, x.shape[-1])
    probes = _probes(x.shape[1], rank).to(x.device)
    squares, sketch = probes.new_zeros(len(probes)), probes.new_zeros(rank, len(probes))
    for tokens in x.split(max(PIECE_VALUES // x.shape[1], 1)):
        wide = tokens.to(torch.float32, copy=True)
        sketch.addmm_((wide @ probes).float().T, wide)  # autocast may have narrowed it
        squares += wide.square_().sum(0)
    inputs = keep(x.to("cpu", torch.bfloat16, copy=True)) if keep else None
    return Sample(len(x), squares.cpu(), sketch.cpu().T, inputs)


class Statistics:
    """Sums over the tokens that went into one matrix, on the host."""

    def __init__(self, cols: int, rank: int) -> None:
        self.tokens = 0
        self.inputs: list[Callable[[], Tensor]] = []
        self._squares = torch.zeros(cols, dtype=torch.float64)
        self._sketch = torch.zeros(cols, rank)

    def add(self, sample: Sample) -> None:
        self.tokens += sample.tokens
        self._squares += sample.squares
        self._sketch += sample.sketch
        if sample.inputs:
            self.inputs.append(sample.inputs)

    @property
    def finite(self) -> bool:
        return bool(self._squares.isfinite().all() and self._sketch.isfinite().all())

    @property
    def level(self) -> float:
        """The mean square of an input value."""
        return float(self._squares.mean()) / max(self.tokens, 1)

    def moments(self) -> Moments:
        """In units of `level`. The directions are a Nystrom approximation, which never exceeds X.T @ X."""
        if not self.level:
            return white_noise(len(self._squares))
        count = self.tokens + PRIOR_TOKENS
        sketch = self._sketch.double() / self.level / count
        probes = _probes(*sketch.shape).double()
        values, vectors = torch.linalg.eigh(probes.T @ sketch)
        # Weak directions are float32 noise, and those seen in few tokens may be chance.
        shares = TRUSTED_SHARE * self.tokens / (self.tokens + len(values)) / (values.abs() + 1e-5 * values.max())
        directions = (sketch @ vectors * shares.nan_to_num(posinf=0).sqrt()).T
        energy = self._squares / self.level / count
        spread = (energy - directions.square().sum(0)).clamp_(min=0) + PRIOR_TOKENS / count
        return Moments(spread.float(), directions.float().contiguous())


@lru_cache(4)
def _probes(cols: int, rank: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.randn(cols, rank, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
