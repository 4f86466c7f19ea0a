"""A weight matrix, or a stack of experts, wherever its bytes are."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from snugfit.kernels import dispatch
from snugfit.kernels.dispatch import Slab
from snugfit.quant.packed import PackedWeight, expert_parts
from snugfit.spec.anatomy import Param


class Matrix(ABC):
    """W of [rows, cols]. `expert` picks one matrix of a stack, and is None for a plain matrix."""

    def __init__(self, param: Param) -> None:
        self.param = param

    @abstractmethod
    def slabs(self, expert: int | None) -> Iterator[Slab]:
        """Runs of rows, top to bottom. Each is valid only until the next is asked for."""

    @abstractmethod
    def lookup(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """W[ids], for one-dimensional ids."""

    def multiply(self, x: Tensor, bias: Tensor | None, expert: int | None) -> Tensor:
        """x @ W.T + bias."""
        y, start = x.new_empty((*x.shape[:-1], self.param.rows)), 0
        for slab in self.slabs(expert):
            rows = slice(start, start + slab.shape[0])
            y[..., rows] = dispatch.matmul(x, slab, None if bias is None else bias[rows])
            start = rows.stop
        return y

    def multiply_reversed(self, x: Tensor, expert: int | None) -> Tensor:
        """x @ W."""
        flat, start = x.reshape(-1, self.param.rows), 0
        total = flat.new_zeros((len(flat), self.param.cols), dtype=torch.float32)
        for slab in self.slabs(expert):
            dispatch.add_reversed(total, flat[:, start : start + slab.shape[0]], slab)
            start += slab.shape[0]
        return total.to(x.dtype).view(*x.shape[:-1], self.param.cols)

    def watch(self, x: Tensor, y: Tensor, expert: int | None) -> None:  # noqa: B027
        """Called with each y = x @ W.T that autograd tracks."""

    def dense(self, expert: int | None, dtype: torch.dtype) -> Tensor:
        """W itself, for the operations that nothing else covers."""
        return torch.cat([dispatch.dense(slab, dtype) for slab in self.slabs(expert)])


class ResidentMatrix(Matrix):
    """Packed, in memory."""

    def __init__(self, param: Param, parts: Mapping[str, Tensor]) -> None:
        super().__init__(param)
        assert param.scheme is not None
        self.parts = parts
        self.weights = {
            expert: PackedWeight(param.scheme, param.rows, param.cols, **expert_parts(parts, expert))
            for expert in param.each_expert()
        }

    def slabs(self, expert: int | None) -> Iterator[Slab]:
        yield self.weights[expert]

    def lookup(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        return dispatch.dense(self.weights[None], dtype, ids)

    def multiply(self, x: Tensor, bias: Tensor | None, expert: int | None) -> Tensor:
        return dispatch.matmul(x, self.weights[expert], bias)
