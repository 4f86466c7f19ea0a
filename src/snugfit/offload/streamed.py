"""An offloaded matrix, streamed a slab at a time to the device that computes with it."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from snugfit.backends.graphs import between
from snugfit.kernels.cpu import native
from snugfit.kernels.cpu.native import Operand
from snugfit.kernels.dispatch import Slab
from snugfit.offload.device_prefetch import DevicePrefetcher
from snugfit.offload.disk_prefetch import DiskPrefetcher
from snugfit.spec.anatomy import Param
from snugfit.weights.matrix import Matrix


class StreamedMatrix(Matrix):
    """With an `operand`, the CPU kernel reads the file itself. `prefetcher` serves the rest."""

    def __init__(
        self,
        param: Param,
        prefetcher: DiskPrefetcher | DevicePrefetcher,
        operand: Operand | None = None,
    ) -> None:
        super().__init__(param)
        self._prefetcher, self.operand, self.lock = prefetcher, operand, prefetcher.lock
        self._ranges = param.slabs()

    def slabs(self, expert: int | None) -> Iterator[Slab]:
        for start, stop in self._ranges:
            yield self._prefetcher.fetch(self.param, expert, start, stop)

    def multiply(self, x: Tensor, bias: Tensor | None, expert: int | None) -> Tensor:
        if self.operand:
            return native.multiply(x, self.operand.expert(expert), bias)
        return self._streamed(x, bias, expert)

    def _streamed(self, x: Tensor, bias: Tensor | None, expert: int | None) -> Tensor:
        def work() -> Tensor:
            with self.lock:
                return Matrix.multiply(self, x, bias, expert)

        return between(work, (*x.shape[:-1], self.param.rows), x.dtype, x.device)

    def multiply_natively(self, x: Tensor, bias: Tensor | None, expert: int | None) -> Tensor:
        with self.lock:
            return super().multiply_natively(x, bias, expert)

    def multiply_reversed(self, x: Tensor, expert: int | None) -> Tensor:
        with self.lock:
            return super().multiply_reversed(x, expert)

    def dense(self, expert: int | None, dtype: torch.dtype) -> Tensor:
        with self.lock:
            return super().dense(expert, dtype)

    def lookup(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        def work() -> Tensor:
            with self.lock:
                step = self._prefetcher.lookup_rows(self.param)
                return self._gather(ids, dtype, step, partial(self._prefetcher.fetch, self.param, None))

        return between(work, (len(ids), self.param.cols), dtype, ids.device)
