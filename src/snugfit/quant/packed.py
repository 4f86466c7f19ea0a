"""The packed bit layout, in plain torch. docs/format.md describes it; the C++ kernels read it directly."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from snugfit.spec.scheme import CHUNK_COLS, TILE_ROWS, VECTOR_BYTES, Layout, Scheme
from snugfit.spec.sizes import ceil_div, round_up

_QUADS = CHUNK_COLS // 4
_PLANES = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}  # widths, low bits first


@dataclass(frozen=True)
class Grid:
    """A quantized matrix before packing."""

    codes: Tensor  # [rows, cols] uint8
    scales: Tensor  # [rows, groups] float32, exact in float16
    zeros: Tensor  # [rows, groups] float32, exact in the scheme's zero-point type

    def dequantize(self, group_cols: int) -> Tensor:
        """[rows, cols] float32."""
        (rows, cols), groups = self.codes.shape, self.scales.shape[1]
        values = pad(self.codes, (0, groups * group_cols - cols)).float().view(rows, groups, group_cols)
        values.sub_(self.zeros[..., None]).mul_(self.scales[..., None])
        return values.flatten(1)[:, :cols]


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """One [rows, cols] matrix, in the tensors that `Scheme.layouts` lists."""

    scheme: Scheme
    rows: int
    cols: int
    codes: Tensor
    scales: Tensor
    zeros: Tensor
    channel_scales: Tensor | None = None

    def __post_init__(self) -> None:
        # The kernels trust these shapes with raw pointers.
        found = {name: (t.shape, t.dtype, t.is_contiguous()) for name, t in self.parts().items()}
        layouts = self.scheme.layouts(self.rows, self.cols)
        if found != {name: (want.shape, getattr(torch, want.dtype), True) for name, want in layouts.items()}:
            raise ValueError(f"{found} is not a contiguous {self.rows} x {self.cols} matrix in {self.scheme}")

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.cols

    def parts(self) -> dict[str, Tensor]:
        parts = {"codes": self.codes, "scales": self.scales, "zeros": self.zeros}
        return parts if self.channel_scales is None else {**parts, "channel_scales": self.channel_scales}

    def to(self, device: torch.device | str) -> "PackedWeight":
        parts = {name: part.to(device) for name, part in self.parts().items()}
        return PackedWeight(self.scheme, self.rows, self.cols, **parts)

    def slab(self, start: int, stop: int) -> "PackedWeight":
        """A view of rows start to stop. `start` is a multiple of TILE_ROWS."""
        stop = min(stop, self.rows)
        tiles = slice(start // TILE_ROWS, ceil_div(stop, TILE_ROWS))
        tiled = self.codes[tiles], self.scales[tiles], self.zeros[tiles]
        return PackedWeight(self.scheme, stop - start, self.cols, *tiled, self.channel_scales)

    def unpack(self, ids: Tensor | None = None) -> Grid:
        """Every row, or the rows `ids`, without the channel scales."""

        def by_row(tiled: Tensor, lane_dim: int) -> Tensor:
            lanes = tiled.movedim(lane_dim, 1)
            return lanes.flatten(0, 1)[: self.rows] if ids is None else lanes[ids // TILE_ROWS, ids % TILE_ROWS]

        # The four bytes of a quad move and shift as one word, which is several times faster.
        codes = _join_planes(by_row(self.codes.view(torch.int32), 3), self.scheme.bits)
        return Grid(codes[:, : self.cols], by_row(self.scales, 2).float(), by_row(self.zeros, 2).float())

    def dequantize(self, ids: Tensor | None = None) -> Tensor:
        """Every row, or the rows `ids`, in float32."""
        values = self.unpack(ids).dequantize(self.scheme.group_cols(self.cols))
        return values if self.channel_scales is None else values.mul_(self.channel_scales)


def pack(grid: Grid, scheme: Scheme, channel_scales: Tensor | None = None) -> PackedWeight:
    rows, cols = grid.codes.shape

    def tiled(per_row: Tensor) -> Tensor:
        return torch.unflatten(pad(per_row, (0, 0, 0, -rows % TILE_ROWS)), 0, (-1, TILE_ROWS))

    codes = tiled(pad(grid.codes, (0, -cols % CHUNK_COLS))).contiguous()
    words = codes.view(torch.int32).mT.contiguous()  # the four bytes of a quad move as one
    quads = words.view(torch.uint8).view(len(codes), -1, _QUADS, VECTOR_BYTES)
    zeros = grid.zeros.to(torch.float16 if scheme.float_zeros else torch.uint8)
    return PackedWeight(
        scheme,
        rows,
        cols,
        _split_planes(quads, scheme.bits),
        tiled(grid.scales.half()).mT.contiguous(),
        tiled(zeros).mT.contiguous(),
        channel_scales,
    )


def expert_parts(parts: Mapping[str, Tensor], expert: int | None) -> dict[str, Tensor]:
    """One expert's share of stacked tensors, or all of them for a plain matrix."""
    return {name: part if expert is None else part[expert] for name, part in parts.items()}


def carve(buffer: Tensor, layouts: Mapping[str, Layout], alignment: int = VECTOR_BYTES) -> dict[str, Tensor]:
    """Tensors that lie one after another in the bytes of `buffer`."""
    parts, start = {}, 0
    for part, layout in layouts.items():
        parts[part] = buffer[start : start + layout.nbytes].view(getattr(torch, layout.dtype)).view(layout.shape)
        start += round_up(layout.nbytes, alignment)
    return parts


def bit_field(words: Tensor, shift: int, width: int) -> Tensor:
    """Of each byte of these int32 words, the `width` bits from `shift` up."""
    if shift:
        # Some accelerators leave shifts to a slow scalar unit, and divide exactly only in narrow types.
        words = words >> shift if words.is_cpu else (words.view(torch.uint8) // (1 << shift)).view(torch.int32)
    return words & ((1 << width) - 1) * 0x01010101


def _split_planes(quads: Tensor, bits: int) -> Tensor:
    """[tiles, chunks, 8, 64] codes to [tiles, chunks, bits, 64] bytes."""
    planes = []
    for width in _PLANES[bits]:
        fields = (quads & (1 << width) - 1).unflatten(2, (width, 8 // width))
        plane = fields[:, :, :, 0].clone()
        for index in range(1, 8 // width):
            plane |= fields[:, :, :, index] << index * width
        planes.append(plane)
        if width < bits:
            quads = quads >> width
    return torch.cat(planes, dim=2)


def _join_planes(words: Tensor, bits: int) -> Tensor:
    """[rows, chunks, bits] int32 to [rows, 32 * chunks] codes."""
    words, codes, done = words.contiguous(), None, 0
    for width in _PLANES[bits]:
        plane = words[:, :, done : done + width]
        if width < 8:
            plane = torch.stack([bit_field(plane, shift, width) for shift in range(0, 8, width)], dim=-1)
        codes = plane.flatten(1) if codes is None else codes.add_(plane.flatten(1), alpha=1 << done)
        done += width
    assert codes is not None
    return codes.view(torch.uint8)
