"""The number formats that checkpoints are published in, each decoded a few rows at a time."""

from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from snugfit.io.tensors import FileTensor
from snugfit.spec.errors import InputError
from snugfit.spec.sizes import ceil_div

_SCALE_DTYPES = ("float32", "bfloat16", "float16", "float8_e8m0fnu", "uint8")
PIECE_VALUES = 2**19  # converted at a time


@dataclass(frozen=True)
class Published:
    """A checkpoint's tensor that needs no decoding. Its subclasses decode other number formats."""

    data: FileTensor
    flipped: bool = False  # the file has the last two dimensions swapped

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.stored_shape
        return (*shape[:-2], shape[-1], shape[-2]) if self.flipped else shape

    def block(self, matrix: int, rows: range, cols: range) -> Tensor:
        """Reads only those stored rows and columns. `matrix` is a flat index into the leading dimensions."""
        height, width = self.data.shape[-2:]
        out = torch.empty(len(rows), len(cols), dtype=self.data.torch_dtype)
        self.data.read_strided(out, (matrix * height + rows.start) * width + cols.start, width)
        return out

    def is_unused(self) -> bool:
        """Whether the model can do without it, if its config has no place for it."""
        return False

    def stored_rows(self, matrix: int, start: int, stop: int) -> Tensor:
        return self.block(matrix, range(start, stop), range(self.stored_shape[-1]))

    def fill(self, out: Tensor, matrix: int, start: int, left: int = 0) -> None:
        """Puts stored rows from `start` on and columns from `left` on into `out`, without a copy if it can."""
        (height, width), cols = self.stored_shape[-2:], range(left, left + out.shape[1])
        if type(self) is Published and out.dtype == self.data.torch_dtype and out.is_contiguous():
            self.data.read_strided(out, (matrix * height + start) * width + left, width)
            return
        step = max(PIECE_VALUES // max(len(cols), 1), 1)
        for top in range(0, len(out), step):
            piece = out[top : top + step]
            piece.copy_(self.block(matrix, range(start + top, start + top + len(piece)), cols))

    def read(self, dtype: torch.dtype) -> Tensor:
        shape = self.stored_shape
        if len(shape) < 2 or not prod(shape):
            return self.data.read().view(shape).to(dtype)
        out = torch.empty(shape, dtype=dtype)
        if type(self) is Published and dtype == self.data.torch_dtype:
            self.data.read_into(out)
        else:
            for index, matrix in enumerate(out.view(-1, *shape[-2:])):
                self.fill(matrix, index, 0)
        return out.mT if self.flipped else out


@dataclass(frozen=True, kw_only=True)
class Fp8(Published):
    """Eight-bit floats, times a scale for the whole matrix, each row, or each block."""

    scales: FileTensor
    tile: tuple[int, int]  # the rows and columns that share a scale

    def block(self, matrix: int, rows: range, cols: range) -> Tensor:
        down, across = (ceil_div(size, step) for size, step in zip(self.data.shape[-2:], self.tile, strict=True))
        shared = prod(self.scales.shape) == 1  # by every expert too
        top, bottom = rows.start // self.tile[0], ceil_div(rows.stop, self.tile[0])
        stored = self.scales.read(0 if shared else (matrix * down + top) * across, (bottom - top) * across)
        scales = (power_of_two(stored) if stored.itemsize == 1 else stored.float()).view(-1, across)
        scales = scales[torch.arange(rows.start, rows.stop) // self.tile[0] - top]
        return (
            super()
            .block(matrix, rows, cols)
            .float()
            .mul_(scales[:, torch.arange(cols.start, cols.stop) // self.tile[1]])
        )


def with_fp8_scales(name: str, values: Published, scales: FileTensor, block: tuple[int, int] | None) -> Fp8:
    """`block` is the config's. The scales' shape decides, since a count alone can fit both rows and blocks."""
    stack, (rows, cols) = values.data.shape[:-2], (1, 1, *values.data.shape)[-2:]
    grid = scales.shape[len(stack) :] if scales.shape[: len(stack)] == stack else None
    tiles = {(rows,): (1, cols), (rows, 1): (1, cols), **dict.fromkeys([(), (1,), (1, 1)], (rows, cols))}
    if block:
        tiles[ceil_div(rows, block[0]), ceil_div(cols, block[1])] = block
    elif grid and len(grid) == 2 and all(grid) and not rows % grid[0] and not cols % grid[1]:
        tiles[grid] = rows // grid[0], cols // grid[1]
    tile = (rows, cols) if prod(scales.shape) == 1 else None if grid is None else tiles.get(grid)
    if tile is None or len(values.data.shape) < 2 or scales.dtype not in _SCALE_DTYPES:
        raise InputError(
            f"{name} in {values.data.file.path} has {scales.dtype} FP8 scales of shape {scales.shape} for a "
            f"tensor of shape {values.data.shape}, which snugfit cannot read."
        )
    return Fp8(values.data, values.flipped, scales=scales, tile=tile)


def power_of_two(exponents: Tensor) -> Tensor:
    """Decodes E8M0, a byte that is only an exponent."""
    return torch.exp2(exponents.view(torch.uint8).float() - 127)
