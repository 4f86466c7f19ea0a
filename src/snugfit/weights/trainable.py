"""The interface to a trained matrix. It accumulates its own gradient, so autograd never holds a full one."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from snugfit.spec.anatomy import Param
from snugfit.spec.errors import SnugfitError
from snugfit.weights.matrix import Matrix


class TrainableMatrix(Matrix):
    def __init__(self, param: Param, learns: bool) -> None:
        super().__init__(param)
        self._learns = learns

    @abstractmethod
    def rows(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """W[ids], untracked."""

    @abstractmethod
    def add_outer(self, left: Tensor, right: Tensor, expert: int | None) -> None:
        """gradient += left.T @ right, for [tokens, rows] and [tokens, cols]."""

    @abstractmethod
    def add_rows(self, ids: Tensor, rows: Tensor) -> None:
        """gradient[ids] += rows."""

    def branch(self, x: Tensor, flipped: bool, expert: int | None) -> Tensor | None:
        if not self._tracked():
            return super().branch(x, flipped, expert)
        zeros: Tensor = _WeightGradient.apply(_anchor(x), x.detach(), self, flipped, expert)
        return zeros

    def lookup(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        found: Tensor = (
            _EmbeddingGradient.apply(_anchor(ids), ids, self, dtype) if self._tracked() else self.rows(ids, dtype)
        )
        return found

    def dense(self, expert: int | None, dtype: torch.dtype) -> Tensor:
        if self._learns:
            raise SnugfitError(f"While it trains, the model reads {self.param.name} directly. --freeze it.")
        return super().dense(expert, dtype)

    def _tracked(self) -> bool:
        return self._learns and torch.is_grad_enabled()


def add_at(total: Tensor, ids: Tensor, rows: Tensor) -> None:
    """total[ids] += rows. Each of the two operators is deterministic only on its own kind of device."""
    if total.is_cpu:
        total.index_add_(0, ids, rows.to(total.dtype))
    else:
        total.index_put_((ids,), rows.to(total.dtype), accumulate=True)


def _anchor(like: Tensor) -> Tensor:
    """A placeholder for the weight, so that autograd tracks a result whose other inputs need no gradient."""
    return torch.empty(0, device=like.device, requires_grad=True)


class _WeightGradient(torch.autograd.Function):
    """Zeros that are added to a matmul's output, to receive its gradient and compute the weight's from it."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, x: Tensor, matrix: TrainableMatrix, flipped: bool, expert: int | None
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight = matrix, flipped, expert
        return x.new_zeros(()).expand(*x.shape[:-1], matrix.param.cols if flipped else matrix.param.rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        matrix, flipped, expert = ctx.weight
        output_gradient, inputs = (each.reshape(-1, each.shape[-1]) for each in (gradient, *ctx.saved_tensors))
        matrix.add_outer(*((inputs, output_gradient) if flipped else (output_gradient, inputs)), expert)
        return (None,) * 5


class _EmbeddingGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, ids: Tensor, matrix: TrainableMatrix, dtype: torch.dtype) -> Tensor:
        ctx.ids, ctx.matrix = ids, matrix
        return matrix.rows(ids, dtype).clone()  # not a view, since some models scale their embeddings in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        ctx.matrix.add_rows(ctx.ids, gradient)
        return (None,) * 4
