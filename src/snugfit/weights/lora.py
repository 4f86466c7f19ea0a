"""LoRA: a low-rank update beside a frozen matrix (arXiv 2106.09685), and DoRA's lengths of rows (arXiv 2402.09353)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout, linear


@dataclass(eq=False)
class Dora:
    """Each row of the adapted matrix is scaled to its magnitude. As in the paper, its norm gets no gradient."""

    magnitudes: Tensor  # [rows]
    norms: Tensor | None  # of the rows of W + scale * up @ down. None once those halves have changed.
    squares: Tensor | None = None  # of W's rows, while it trains
    total: Callable[[Tensor], object] = lambda part: None  # sums in place over the ranks that share the columns


@dataclass(eq=False)
class LoraBranch:
    """The update `scale * up @ down`. Both are float32, and are cast to the dtype of each input."""

    down: Tensor  # [rank, cols]: PEFT's lora_A. For a stack, [experts, rank, cols].
    up: Tensor  # [rows, rank]: its lora_B. For a stack, [experts, rows, rank].
    scale: float
    dropout: float = 0.0  # of inputs, while gradients are tracked
    dora: Dora | None = None

    def __call__(self, x: Tensor, flipped: bool, expert: int | None) -> Tensor:
        first, second = self._in_order(flipped, expert)
        x = dropout(x, self.dropout) if self.dropout and torch.is_grad_enabled() else x
        return linear(linear(x, first.to(x.dtype)) * self.scale, second.to(x.dtype))

    def add_to(self, y: Tensor, x: Tensor, flipped: bool, expert: int | None) -> None:
        """As `y += self(x, ...)` for contiguous y, but untracked, without dropout or a temporary of y's size."""
        first, second = (half.detach().to(y.dtype).T for half in self._in_order(flipped, expert))
        low = (x.reshape(-1, x.shape[-1]) @ first).to(y.dtype)
        y.view(-1, y.shape[-1]).addmm_(low, second, alpha=self.scale)

    def gradient_hook(self, x: Tensor, flipped: bool, expert: int | None) -> Tensor | None:
        """Zeros in the shape of the update for x. The gradient that they receive gives the halves theirs."""
        first, second = self._in_order(flipped, expert)
        if not (torch.is_grad_enabled() and (first.requires_grad or second.requires_grad)):
            return None
        zeros: Tensor = _HalvesGradient.apply(x.detach(), first, second, self.scale)
        return zeros

    def _in_order(self, flipped: bool, expert: int | None) -> tuple[Tensor, Tensor]:
        """The halves as the weights of two linear layers, in the order that x passes through them."""
        down, up = self.halves(expert)
        return (up.T, down.T) if flipped else (down, up)

    def halves(self, expert: int | None) -> tuple[Tensor, Tensor]:
        return (self.down, self.up) if expert is None else (self.down[expert], self.up[expert])

    def factors(self, multiply: Callable[[Tensor], Tensor]) -> Tensor:
        """DoRA's, for each row. `multiply` gives x @ W.T, from which the norms follow without a dense copy of W."""
        dora = self.dora
        assert dora is not None
        if dora.norms is None:
            assert dora.squares is not None
            with torch.no_grad():
                up = self.up * self.scale
                added = (up * (2 * multiply(self.down).float().T + up @ (self.down @ self.down.T))).sum(1)
                dora.total(added)
                dora.norms = row_norms(dora.squares + added)
        return dora.magnitudes / dora.norms

    def merged(self, values: Tensor, expert: int | None, rows: slice = slice(None)) -> Tensor:
        """Those rows of W, of one expert or of all, with the adapter in them. It returns float32."""
        down, up = self.halves(expert)
        values = values + (up[..., rows, :] @ down * self.scale).to(values.device)
        if self.dora is None:
            return values
        norms = row_norms(values.square().sum(1)) if self.dora.norms is None else self.dora.norms[rows]
        return values * (self.dora.magnitudes[rows].to(values.device) / norms.to(values.device))[:, None]


class _HalvesGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(x, down, up)
        ctx.scale = scale
        return x.new_zeros(()).expand(*x.shape[:-1], len(up))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, down, up = ctx.saved_tensors
        x, gradient = (each.reshape(-1, each.shape[-1]) for each in (x, gradient))
        for_low, low = gradient @ up.to(x.dtype) * ctx.scale, x @ down.T.to(x.dtype) * ctx.scale
        return None, for_low.T @ x, gradient.T @ low, None


def row_norms(squares: Tensor) -> Tensor:
    return squares.clamp(min=1e-30).sqrt()  # a row of zeros stays one
