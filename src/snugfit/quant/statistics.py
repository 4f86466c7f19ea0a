"""Calibration statistics: a diagonal plus low-rank approximation of the Hessian X.T @ X of a matrix's inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from snugfit.quant.channels import column_squares

PRIOR_TOKENS = 4  # of white noise as a prior: a channel that was zero in a few tokens may not be in others
POOL_TOKENS = 64  # that the inputs of all the experts together count for, in each one's
TRUSTED_SHARE = 0.9  # of the energy along the principal directions, that is assumed to recur in other text
LEAST_ENERGY = 1e-25  # below it, float32 sums have lost their digits
PIECE_VALUES = 2**19  # of inputs, widened at a time
# Every later token attends to a window's first, the attention sink, whose errors therefore count for more. One that has
# massive activations counts for enough already.
SINK_WEIGHT, SINK_MOST_TOKENS = 64, 256

Keep = Callable[[Tensor], Callable[[], Tensor]]  # stores a tensor, and returns a function that loads it


@dataclass(frozen=True)
class Moments:
    """A row of errors e costs sum(spread * e^2) + |directions @ e|^2 at the output."""

    spread: Tensor  # [cols]
    directions: Tensor  # [rank, cols]

    def cost(self, rows: Tensor) -> float:
        return float(column_squares(rows).to(self.spread) @ self.spread + (rows @ self.directions.T).square().sum())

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
    inputs: Callable[[], Tensor] | None  # loads X itself


def token_weights(x: Tensor) -> Tensor:
    """[tokens, 1] factors for x of [windows, tokens, cols]. In any other shape all tokens count alike."""
    weights = torch.ones(*x.shape[:-1], 1, dtype=torch.float32, device=x.device)
    if x.dim() == 3 and x.shape[1] > 1:
        first, others = (part.float().square().sum(-1) for part in (x[:, :1], x[:, 1 :: max(x.shape[1] // 16, 1)]))
        share = SINK_MOST_TOKENS * others.cpu().median().item() / first.clamp(min=1e-30)
        weights[:, 0] = share.clamp(1, min(SINK_WEIGHT, max(x.shape[1] / 4, 1))).sqrt()
    return weights.view(-1, 1)


def take_sample(x: Tensor, rank: int, keep: Keep | None = None) -> Sample:
    weights, x = token_weights(x.detach()), x.detach().reshape(-1, x.shape[-1])
    probes, step = _probes(x.shape[1], rank).to(x.device), max(PIECE_VALUES // x.shape[1], 1)
    squares, sketch = probes.new_zeros(len(probes)), probes.new_zeros(rank, len(probes))
    kept = torch.empty(x.shape if keep else 0, dtype=torch.bfloat16, device="cpu")
    for start in range(0, len(x), step):
        wide = x[start : start + step].to(torch.float32, copy=True).mul_(weights[start : start + step])
        sketch.addmm_((wide @ probes).float().T, wide)  # autocast may have narrowed it
        if keep:
            kept[start : start + step] = wide
        squares += wide.square_().sum(0)
    return Sample(len(x), squares.cpu(), sketch.cpu().T, keep(kept) if keep else None)


class Statistics:
    """Sums over the tokens that went into one matrix, on the host."""

    def __init__(self, cols: int, rank: int) -> None:
        self.tokens, self.rank = 0, rank
        self.inputs: list[Callable[[], Tensor]] = []
        self.squares = torch.zeros(cols, dtype=torch.float64)
        self.pool: Moments | None = None  # of an expert: those of the inputs that all experts share
        self._sketch = torch.zeros(cols, rank)

    def add(self, sample: Sample) -> None:
        self.tokens += sample.tokens
        self.squares += sample.squares
        self._sketch += sample.sketch
        if sample.inputs:
            self.inputs.append(sample.inputs)

    @property
    def finite(self) -> bool:
        return bool(self.squares.isfinite().all() and self._sketch.isfinite().all())

    @property
    def unit(self) -> float:
        """Takes sums over the tokens to `moments`, where a typical channel's energy is about 1. 0 if it has none."""
        # A few channels may have thousands of times the energy of all the others. The floor keeps float32 in range.
        usual, floor = self.squares.clamp(max=self.squares.quantile(0.95)).mean(), 1e-9 * self.squares.max()
        typical = max(float(usual), float(floor))
        prior = POOL_TOKENS if self.pool else PRIOR_TOKENS
        return self.tokens / (self.tokens + prior) / typical if typical > LEAST_ENERGY else 0.0

    def moments(self) -> Moments:
        """The first `rank` directions are a Nystrom approximation, which never exceeds X.T @ X."""
        if not (unit := self.unit):
            return self.pool or white_noise(len(self.squares))
        sketch = self._sketch * unit
        values, vectors = torch.linalg.eigh((_probes(*sketch.shape).T @ sketch).double())
        # Weak directions are float32 noise, and those seen in few tokens may be chance.
        shares = TRUSTED_SHARE * self.tokens / (self.tokens + len(values)) / (values.abs() + 1e-5 * values.max())
        directions = (vectors * shares.nan_to_num(posinf=0).sqrt()).T.float() @ sketch.T
        spread = ((self.squares * unit).float() - directions.square().sum(0)).clamp_(min=0)
        if self.pool is None:
            return Moments(spread + PRIOR_TOKENS / (self.tokens + PRIOR_TOKENS), directions)
        spread += self.pool.spread * POOL_TOKENS / (self.tokens + POOL_TOKENS)
        return Moments(spread, torch.cat([directions, self.pool.directions]))


@lru_cache(4)
def _probes(cols: int, rank: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.randn(cols, rank, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
