"""Four-bit codes that stand for uneven levels: MXFP4, NVFP4, and bitsandbytes' NF4 and FP4."""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugfit.formats.quantized.tensor import Quantized, unpack_fields
from snugfit.io.number_formats import power_of_two
from snugfit.io.tensors import FileTensor
from snugfit.quant.packed import Grid, levels_of
from snugfit.quant.scales import storable
from snugfit.spec.gguf_types import MXFP4
from snugfit.spec.scheme import HALF_CHUNK, Scheme

NVFP4 = Scheme(4, HALF_CHUNK, channel_scales=True, levels="e2m1", scale_type="e4m3")


def mxfp4_grid(codes: Tensor, scales: Tensor) -> Grid:
    """`scales` are powers of two. Each row's largest that is in use becomes e4m3's 2^8."""
    scales = scales.where((codes & 7).unflatten(1, (scales.shape[1], -1)).any(2).bool(), 0) / 2  # levels are doubled
    units = (scales.amax(1, keepdim=True) / 2**8).clamp_(min=2.0**-24)
    return Grid(codes, storable(scales / units, MXFP4), torch.zeros_like(scales), units[..., None])


@dataclass(frozen=True, kw_only=True)
class Fp4(Quantized):
    """E2M1 values, the low nibble first. MXFP4 has a power of two for each 32. NVFP4 has an E4M3 for each 16."""

    scales: FileTensor
    overall: FileTensor | None = None  # NVFP4's scale of the whole tensor
    divides: bool = False  # by that

    def block(self, matrix: int, rows: range, cols: range) -> Tensor:
        codes, scales = self._parts(matrix, rows)
        values = levels_of(codes, MXFP4).view(*scales.shape, -1).mul_(scales[..., None] / 2)
        return values.flatten(1)[:, cols.start : cols.stop].mul_(self._factor())

    def grid(self, matrix: int, rows: range) -> Grid:
        codes, scales = self._parts(matrix, rows)
        if self.overall is None:
            return mxfp4_grid(codes, scales)
        return Grid(codes, scales, torch.zeros_like(scales), torch.full((len(rows), 1, 1), 0.5))

    def columns(self) -> Tensor | None:
        return None if self.overall is None else torch.full(self.dims[-1:], self._factor())

    def _factor(self) -> float:
        factor = torch.ones(1) if self.overall is None else self.overall.read().float()
        return float(1 / factor if self.divides else factor)

    def _parts(self, matrix: int, rows: range) -> tuple[Tensor, Tensor]:
        (height, cols), group = self.dims[-2:], HALF_CHUNK if self.overall else MXFP4.group_size
        first, count = (matrix * height + rows.start) * cols, len(rows) * cols
        codes = unpack_fields(self.data.read(first // 2, count // 2), 4).view(len(rows), cols)
        scales = self.scales.read(first // group, count // group).view(len(rows), -1)
        return codes, scales.float() if self.overall else power_of_two(scales)


@dataclass(frozen=True, kw_only=True)
class BitsAndBytes(Quantized):
    """The whole tensor is one run of nibbles, the high one first, in blocks that may cross its rows."""

    levels: FileTensor
    scales: FileTensor
    block_size: int
    nested: tuple[FileTensor, FileTensor, int, float] | None  # the scales' own levels, scales, block size and offset

    def block(self, matrix: int, rows: range, cols: range) -> Tensor:
        codes, scales, skipped = self._parts(matrix, rows)
        each = scales.repeat_interleave(self.block_size)[skipped : skipped + codes.numel()].view(codes.shape)
        return self.levels.read().float()[codes.int()].mul_(each)[:, cols.start : cols.stop]

    def grid(self, matrix: int, rows: range) -> Grid:
        codes, scales, _ = self._parts(matrix, rows)
        return Grid(codes, scales.view(len(rows), -1), torch.zeros_like(scales).view(len(rows), -1))

    def _parts(self, matrix: int, rows: range) -> tuple[Tensor, Tensor, int]:
        """The codes, the scales of the blocks that they are in, and how much of the first block is before them."""
        first, count = (matrix * self.dims[-2] + rows.start) * self.dims[-1], len(rows) * self.dims[-1]
        pairs = self.data.read(first // 2, (first + count + 1) // 2 - first // 2)
        codes = torch.stack([pairs >> 4, pairs & 15], -1).flatten()[first % 2 :][:count].view(len(rows), -1)
        blocks = torch.arange(first // self.block_size, (first + count - 1) // self.block_size + 1)
        scales = self.scales.read(int(blocks[0]), len(blocks))
        if self.nested:
            levels, units, size, offset = self.nested
            scales = levels.read()[scales.int()] * units.read()[blocks // size] + offset
        return codes, scales.float(), first % self.block_size
