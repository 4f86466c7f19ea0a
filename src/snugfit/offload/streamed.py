"""A matrix that stays on disk."""

from collections.abc import Iterator

import torch
from torch import Tensor

from snugfit.kernels import dispatch
from snugfit.kernels.dispatch import Slab
from snugfit.layers.matrix import Matrix
from snugfit.offload.ring import Ring
from snugfit.spec.anatomy import Param
from snugfit.spec.scheme import TILE_ROWS


class StreamedMatrix(Matrix):
    def __init__(self, param: Param, ring: Ring) -> None:
        super().__init__(param)
        self._ring = ring
        self._ranges = param.slabs()

    def slabs(self, expert: int | None) -> Iterator[Slab]:
        for start, stop in self._ranges:
            yield self._ring.fetch(self.param, expert, start, stop)

    def multiply(self, x: Tensor, bias: Tensor | None, expert: int | None) -> Tensor:
        with self._ring.lock:
            return super().multiply(x, bias, expert)

    def multiply_reversed(self, x: Tensor, expert: int | None) -> Tensor:
        with self._ring.lock:
            return super().multiply_reversed(x, expert)

    def dense(self, expert: int | None, dtype: torch.dtype) -> Tensor:
        with self._ring.lock:
            return super().dense(expert, dtype)

    def lookup(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """Reads only the tiles that hold these rows."""
        rows, tiles = torch.empty(len(ids), self.param.cols, dtype=dtype), ids // TILE_ROWS
        with self._ring.lock:
            for tile in tiles.unique().tolist():
                start, wanted = tile * TILE_ROWS, tiles == tile
                slab = self._ring.fetch(self.param, None, start, min(start + TILE_ROWS, self.param.rows))
                rows[wanted] = dispatch.dense(slab, dtype, ids[wanted] - start)
        return rows
