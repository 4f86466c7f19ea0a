"""The number formats that checkpoints are published in, each read a run of rows at a time."""

from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from snugfit.files.tensors import FileTensor
from snugfit.spec.errors import InputError
from snugfit.spec.sizes import ceil_div

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # OCP Microscaling FP4; the top bit is the sign
_MX_BLOCK = 32


@dataclass(frozen=True)
class Published:
    """A tensor whose values are in the file as they are."""

    data: FileTensor
    flipped: bool = False  # the file has the last two dimensions swapped

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.stored_shape
        return (*shape[:-2], shape[-1], shape[-2]) if self.flipped else shape

    def stored_rows(self, matrix: int, start: int, stop: int) -> Tensor:
        """[stop - start, last dimension], from matrix number `matrix` of the leading dimensions."""
        rows, cols = self.data.shape[-2:]
        return self.data.read((matrix * rows + start) * cols, (stop - start) * cols).view(-1, cols)

    def fill(self, out: Tensor, matrix: int, start: int, left: int = 0) -> None:
        """Puts stored rows from `start` on and columns from `left` on into `out`, without a copy if it can."""
        (rows, cols), width = self.stored_shape[-2:], out.shape[1]
        first, plain = (matrix * rows + start) * cols + left, type(self) is Published
        if plain and width == cols and out.dtype == getattr(torch, self.data.dtype) and out.is_contiguous():
            self.data.read_into(out, first)
            return
        step = self.rows_per_read()
        for top in range(0, len(out), step):
            piece = out[top : top + step]
            if plain and width < cols:  # the other columns are not read
                piece.copy_(
                    torch.stack([self.data.read(first + (top + row) * cols, width) for row in range(len(piece))])
                )
            else:
                piece.copy_(self.stored_rows(matrix, start + top, start + top + len(piece))[:, left : left + width])

    def rows_per_read(self) -> int:
        return max(2**19 // max(self.stored_shape[-1], 1), 1)

    def read(self, dtype: torch.dtype) -> Tensor:
        shape = self.stored_shape
        if len(shape) < 2 or not prod(shape):
            return self.data.read().view(shape).to(dtype)
        out = torch.empty(shape, dtype=dtype)
        if type(self) is Published and dtype == getattr(torch, self.data.dtype):
            self.data.read_into(out)
        else:
            for index, matrix in enumerate(out.view(-1, *shape[-2:])):
                self.fill(matrix, index, 0)
        return out.mT if self.flipped else out


@dataclass(frozen=True, kw_only=True)
class Fp8(Published):
    """Eight-bit floats, times a scale for the whole matrix, each row, or each block."""

    scales: FileTensor
    block: tuple[int, int] | None  # as the config gives it

    def stored_rows(self, matrix: int, start: int, stop: int) -> Tensor:
        *stack, rows, cols = self.data.shape
        count = prod(self.scales.shape) // prod(stack)
        height, width = (rows, cols) if count == 1 else (1, cols) if count == rows else self.block or (0, 0)
        if not height or count != ceil_div(rows, height) * ceil_div(cols, width) or "float" not in self.scales.dtype:
            raise InputError(
                f"{self.data.file.path} has {self.scales.dtype} FP8 scales of shape {self.scales.shape} for a "
                f"{rows} x {cols} matrix, which snugfit cannot read."
            )
        scales = self.scales.read(matrix * count, count).float().view(ceil_div(rows, height), -1)
        scales = scales[torch.arange(start, stop) // height].repeat_interleave(width, dim=1)[:, :cols]
        return super().stored_rows(matrix, start, stop).float().mul_(scales)


@dataclass(frozen=True, kw_only=True)
class Mxfp4(Published):
    """`data` is [..., rows, blocks, 16] bytes of two values each, low nibble first. Scales are powers of two."""

    scales: FileTensor

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return *self.data.shape[:-2], self.data.shape[-2] * _MX_BLOCK

    def stored_rows(self, matrix: int, start: int, stop: int) -> Tensor:
        rows, blocks, width = self.data.shape[-3:]
        first, count = (matrix * rows + start) * blocks, (stop - start) * blocks
        pairs = self.data.read(first * width, count * width)
        table = torch.tensor([*_E2M1, *(-value for value in _E2M1)])
        values = table[torch.stack([pairs & 15, pairs >> 4], dim=-1).int()].view(count, _MX_BLOCK)
        return values.mul_(torch.exp2(self.scales.read(first, count).float() - 127)[:, None]).view(stop - start, -1)
