"""Proxies for a matrix that is on another device, on another pipeline stage, or split across ranks."""

from abc import abstractmethod
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from snugfit.kernels.dispatch import Slab
from snugfit.spec.anatomy import Param
from snugfit.spec.errors import SnugfitError
from snugfit.weights.matrix import Matrix

Product = Callable[[Matrix, Tensor], Tensor]  # x @ W.T, which autograd can follow


class Wrapper(Matrix):
    inner: Matrix | None

    @abstractmethod
    def delegate(self, x: Tensor, product: Product) -> Tensor:
        """The result of `product` with the matrix behind this proxy."""

    def slabs(self, expert: int | None) -> Iterator[Slab]:
        raise SnugfitError(f"{self.param.name} is spread over several ranks, and cannot be read whole.")


def innermost(matrix: Matrix) -> Matrix:
    return innermost(matrix.inner) if isinstance(matrix, Wrapper) and matrix.inner else matrix


class OtherStageMatrix(Wrapper):
    """An embedding or head on another pipeline stage. With `inner` it is tied, and this stage has the other use.

    Its output is never used. Looked-up rows are NaN, so that any use would show.
    """

    def __init__(self, param: Param, inner: Matrix | None = None, looks_up: bool = False) -> None:
        super().__init__(param)
        self.inner, self._looks_up = inner, looks_up

    def lookup(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        if self.inner and self._looks_up:
            return self.inner.lookup(ids, dtype)
        return torch.full((len(ids), self.param.cols), torch.nan, dtype=dtype, device=ids.device)

    def delegate(self, x: Tensor, product: Product) -> Tensor:
        if self.inner and not self._looks_up:
            return product(self.inner, x)
        return x.new_zeros(*x.shape[:-1], self.param.rows)
