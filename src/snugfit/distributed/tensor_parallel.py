"""Megatron-style tensor parallelism (arXiv 1909.08053) on collectives: not every device has `parallelize_module`."""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from snugfit.backends.graphs import outside
from snugfit.backends.registry import backend_for
from snugfit.distributed.groups import Groups
from snugfit.spec.mesh import Cut
from snugfit.weights.matrix import Matrix
from snugfit.weights.wrapper import Product, Wrapper


class RegionState:
    """State that one rank's split matrices share, from a region's column-parallel layers to its row-parallel one."""

    def __init__(self, groups: Groups, training: bool) -> None:
        self.groups, self._training = groups, training
        self._entered: tuple[Tensor, Tensor] | None = None
        self._seed = 0

    def enter(self, x: Tensor, first: bool) -> Tensor:
        """Matrices that open a region on the same input all-reduce its gradient only once."""
        if first and self._training:
            # Inside a region each rank needs its own dropout mask. After it, all ranks must draw the same again.
            self._seed = int(torch.randint(2**62, (), device="cpu"))
            backend_for(self.groups.device).seed(self._seed + 1 + self.groups.place.part)
        if self._entered is None or self._entered[0] is not x:
            self._entered = x, _CopyToRanks.apply(x, self.groups)
        return self._entered[1]

    def leave(self, y: Tensor) -> Tensor:
        self._entered = None
        if self._training:
            backend_for(self.groups.device).seed(self._seed)
        total: Tensor = _ReduceFromRanks.apply(y, self.groups)
        return total


class TensorParallelMatrix(Wrapper):
    """`inner` is this rank's shard. `first` says that it is the first matrix that its region uses."""

    inner: Matrix

    def __init__(self, inner: Matrix, regions: RegionState, first: bool) -> None:
        assert inner.param.cut is not None
        self.inner, self._cut, self._regions, self._first = inner, inner.param.cut, regions, first
        super().__init__(inner.param.whole() if self._cut.gathered else inner.param)

    @property
    def opens(self) -> bool:
        """Whether it opens a region, and so without gradients is just `inner`."""
        return not (self._cut.gathered or self._cut.columns)

    @property
    def closes(self) -> bool:
        """Whether its result is the sum of every rank's product with `inner`."""
        return self._cut.columns

    @property
    def own_rows(self) -> slice:
        """Of a matrix whose result is gathered."""
        return slice(self._cut.start, self._cut.stop)

    def sum_in_place(self, y: Tensor) -> None:
        """Of contiguous products."""
        self._regions.groups.all_reduce(y, "tp")

    def delegate(self, x: Tensor, product: Product) -> Tensor:
        regions, groups = self._regions, self._regions.groups
        if self._cut.gathered:
            y: Tensor = _GatherFromRanks.apply(product(self.inner, _CopyToRanks.apply(x, groups)), self._cut, groups)
            return y
        if self._cut.columns:
            return regions.leave(product(self.inner, x))
        return product(self.inner, regions.enter(x, self._first))

    def lookup(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        own = (self._cut.start <= ids) & (ids < self._cut.stop)
        rows = self.inner.lookup((ids - self._cut.start) * own, dtype) * own[:, None]
        found: Tensor = _ReduceFromRanks.apply(rows, self._regions.groups)
        return found


def _all_reduced(tensor: Tensor, groups: Groups) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    outside(partial(groups.all_reduce, total, "tp"))
    return total


class _CopyToRanks(torch.autograd.Function):
    """Identity in the forward pass, and an all-reduce of the gradient in the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: Groups) -> Tensor:
        ctx.groups = groups
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _all_reduced(gradient, ctx.groups), None


class _ReduceFromRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, groups: Groups) -> Tensor:
        return _all_reduced(y, groups)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _GatherFromRanks(torch.autograd.Function):
    """All-gathers along the last dimension. Shards are padded to the widest, which is the first."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, cut: Cut, groups: Groups) -> Tensor:
        ctx.cut, widths = cut, [stop - start for start, stop in pairwise(cut.bounds)]
        own = y.contiguous() if y.shape[-1] == widths[0] else pad(y, (0, widths[0] - y.shape[-1]))
        parts = [torch.empty_like(own) for _ in widths]
        outside(partial(dist.all_gather, parts, own, group=groups.group("tp")))
        return torch.cat([part[..., :width] for part, width in zip(parts, widths, strict=True)], -1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient[..., ctx.cut.start : ctx.cut.stop], None, None
