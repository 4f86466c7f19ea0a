"""Tensor parallelism (arXiv 1909.08053) on plain collectives, since not every device has `parallelize_module`."""

from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from snugfit.backends.registry import backend_for
from snugfit.distributed.groups import Groups
from snugfit.spec.mesh import Cut
from snugfit.weights.matrix import Matrix
from snugfit.weights.wrapper import Product, Wrapper


class Parts:
    """What one rank's split matrices share."""

    def __init__(self, groups: Groups, training: bool) -> None:
        self.groups, self._training = groups, training
        self._entered: tuple[Tensor, Tensor] | None = None
        self._seed = 0

    def enter(self, x: Tensor, first: bool) -> Tensor:
        """Matrices that open a region on the same input add up its gradient once."""
        if first and self._training:
            # Within a region each part drops out values of its own. After it they must all draw the same again.
            self._seed = int(torch.randint(2**62, (), device="cpu"))
            backend_for(self.groups.device).seed(self._seed + 1 + self.groups.place.part)
        if self._entered is None or self._entered[0] is not x:
            self._entered = x, _Shared.apply(x, self.groups)
        return self._entered[1]

    def leave(self, y: Tensor) -> Tensor:
        self._entered = None
        if self._training:
            backend_for(self.groups.device).seed(self._seed)
        total: Tensor = _Summed.apply(y, self.groups)
        return total


class Split(Wrapper):
    """`inner` is this rank's part. `first` says that it is the first that its region uses."""

    inner: Matrix

    def __init__(self, inner: Matrix, parts: Parts, first: bool) -> None:
        assert inner.param.cut is not None
        self.inner, self._cut, self._parts, self._first = inner, inner.param.cut, parts, first
        super().__init__(inner.param.whole() if self._cut.gathered else inner.param)

    def delegate(self, x: Tensor, product: Product) -> Tensor:
        parts, groups = self._parts, self._parts.groups
        if self._cut.gathered:
            y: Tensor = _Gathered.apply(product(self.inner, _Shared.apply(x, groups)), self._cut, groups)
            return y
        if self._cut.columns:
            return parts.leave(product(self.inner, x))
        return product(self.inner, parts.enter(x, self._first))

    def lookup(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        own = (self._cut.start <= ids) & (ids < self._cut.stop)
        rows = self.inner.lookup((ids - self._cut.start) * own, dtype) * own[:, None]
        found: Tensor = _Summed.apply(rows, self._parts.groups)
        return found


def _added(tensor: Tensor, groups: Groups) -> Tensor:
    return groups.add_up(tensor.clone(memory_format=torch.contiguous_format), "tp")


class _Shared(torch.autograd.Function):
    """An input that every part has, and of whose gradient each finds a share."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: Groups) -> Tensor:
        ctx.groups = groups
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _added(gradient, ctx.groups), None


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, groups: Groups) -> Tensor:
        return _added(y, groups)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _Gathered(torch.autograd.Function):
    """Along the last dimension. Parts are padded to the widest, which is the first."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, cut: Cut, groups: Groups) -> Tensor:
        ctx.cut, widths = cut, [stop - start for start, stop in pairwise(cut.bounds)]
        own = y.contiguous() if y.shape[-1] == widths[0] else pad(y, (0, widths[0] - y.shape[-1]))
        parts = [torch.empty_like(own) for _ in widths]
        dist.all_gather(parts, own, group=groups.group("tp"))
        return torch.cat([part[..., :width] for part, width in zip(parts, widths, strict=True)], -1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient[..., ctx.cut.start : ctx.cut.stop], None, None
