"""The packed bit layout, in plain torch. docs/format.md describes it; the C++ kernels read it directly."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from snugfit.quant.rotation import rotate
from snugfit.quant.scales import decode_scales, encode_scales
from snugfit.spec.scheme import CHUNK_COLS, COLUMN_PARTS, ROTATED_COLS, TILE_ROWS, VECTOR_BYTES, Layout, Scheme
from snugfit.spec.sizes import ceil_div, round_up

PARTS = ("codes", "scales", "zeros", "block_scales", *COLUMN_PARTS)
_QUADS = CHUNK_COLS // 4
_PLANES = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}  # widths, low bits first


@dataclass(frozen=True)
class Grid:
    """A quantized matrix before packing. Each float32 part is exact in the type that its scheme stores it in."""

    codes: Tensor  # [rows, cols] uint8
    scales: Tensor  # [rows, groups]
    zeros: Tensor  # [rows, groups]: zero-points, or mins. A scheme with levels does not store them.
    block_scales: Tensor | None = None  # [rows, blocks, 1], or with mins [rows, blocks, 2]

    def dequantize(self, scheme: Scheme) -> Tensor:
        """[rows, cols] float32, without the channel scales."""
        (rows, cols), groups = self.codes.shape, self.scales.shape[1]
        codes, scales, zeros = pad(self.codes, (0, groups * scheme.group_cols(cols) - cols)), self.scales, self.zeros
        if self.block_scales is not None:
            units = group_units(self.block_scales, scheme, cols)
            scales, zeros = scales * units[..., 0], zeros * units[..., 1] if scheme.mins else zeros
        values = levels_of(codes, scheme).view(rows, groups, -1)
        if not scheme.levels and not scheme.mins:
            values.sub_(zeros[..., None])
        values.mul_(scales[..., None])
        values = (values.sub_(zeros[..., None]) if scheme.mins else values).flatten(1)[:, :cols]
        del codes
        whole = values[:, : cols // ROTATED_COLS * ROTATED_COLS * scheme.rotated]
        if whole.numel():
            whole.copy_(rotate(whole))
        return values

    def rows_from(self, start: int) -> "Grid":
        return Grid(**{name: part[start:] for name, part in vars(self).items() if part is not None})


def levels_of(codes: Tensor, scheme: Scheme) -> Tensor:
    """What each code stands for, in float32."""
    if not scheme.table:
        return codes.float().sub_(scheme.middle_code) if scheme.levels else codes.float()
    return level_table(scheme.table, codes.device).index_select(0, codes.flatten().int()).view(codes.shape)


@cache
def level_table(levels: tuple[float, ...], device: torch.device) -> Tensor:
    """Made once, since a captured graph cannot copy it from the host."""
    with torch.inference_mode(False):
        return torch.tensor(levels, dtype=torch.float32, device=device)


def group_units(block_scales: Tensor, scheme: Scheme, cols: int) -> Tensor:
    """The block scales of each group, [rows, groups, 1 or 2]."""
    (rows, blocks, kinds), each = block_scales.shape, scheme.block_cols(cols) // scheme.group_cols(cols)
    return block_scales[:, :, None].expand(rows, blocks, each, kinds).flatten(1, 2)[:, : scheme.group_count(cols)]


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """One [rows, cols] matrix, in the tensors that `Scheme.layouts` lists."""

    scheme: Scheme
    rows: int
    cols: int
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    block_scales: Tensor | None = None
    channel_scales: Tensor | None = None
    order: Tensor | None = None  # the input that each stored column takes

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
        return {name: part for name in PARTS if (part := getattr(self, name)) is not None}

    def to(self, device: torch.device | str) -> "PackedWeight":
        parts = {name: part.to(device) for name, part in self.parts().items()}
        return PackedWeight(self.scheme, self.rows, self.cols, **parts)

    def slab(self, start: int, stop: int) -> "PackedWeight":
        """A view of rows start to stop. `start` is a multiple of TILE_ROWS."""
        stop = min(stop, self.rows)
        tiles = slice(start // TILE_ROWS, ceil_div(stop, TILE_ROWS))
        parts = {name: part if name in COLUMN_PARTS else part[tiles] for name, part in self.parts().items()}
        return PackedWeight(self.scheme, stop - start, self.cols, **parts)

    def unpack(self, ids: Tensor | None = None) -> Grid:
        """Every row, or the rows `ids`, without the channel scales."""

        def by_row(tiled: Tensor, lane_dim: int) -> Tensor:
            lanes = tiled.movedim(lane_dim, 1)
            return lanes.flatten(0, 1)[: self.rows] if ids is None else lanes[ids // TILE_ROWS, ids % TILE_ROWS]

        # The four bytes of a quad move and shift as one word, which is several times faster.
        codes = _join_planes(by_row(self.codes.view(torch.int32), 3), self.scheme.bits)
        scales = decode_scales(by_row(self.scales, 2), self.scheme)
        zeros = torch.zeros_like(scales) if self.zeros is None else by_row(self.zeros, 2).float()
        blocks = None if self.block_scales is None else by_row(self.block_scales, 3).float()
        return Grid(codes[:, : self.cols], scales, zeros, blocks)

    def dequantize(self, ids: Tensor | None = None) -> Tensor:
        """Every row, or the rows `ids`, in float32."""
        return self.by_input(self.unpack(ids).dequantize(self.scheme))

    def by_input(self, values: Tensor) -> Tensor:
        """Applies the channel scales or the order to the values of a `Grid`, which it may overwrite."""
        if self.order is not None:
            return torch.empty_like(values).index_copy_(1, self.order.long(), values)
        return values if self.channel_scales is None else values.mul_(self.channel_scales)


def pack(grid: Grid, scheme: Scheme, columns: Tensor | None = None) -> PackedWeight:
    """`columns` is the scheme's `column_part`."""
    rows, cols = grid.codes.shape

    def tiled(per_row: Tensor) -> Tensor:
        return torch.unflatten(pad(per_row, (0, 0, 0, -rows % TILE_ROWS)), 0, (-1, TILE_ROWS))

    codes = tiled(pad(grid.codes, (0, -cols % CHUNK_COLS))).contiguous()
    words = codes.view(torch.int32).mT.contiguous()  # the four bytes of a quad move as one
    quads = words.view(torch.uint8).view(len(codes), -1, _QUADS, VECTOR_BYTES)
    parts = {"scales": encode_scales(grid.scales, scheme)}
    if not scheme.levels:
        parts["zeros"] = grid.zeros.to(torch.float16 if scheme.float_zeros else torch.uint8)
    if grid.block_scales is not None:
        parts["block_scales"] = grid.block_scales.half()
    lanes_last = {
        name: tiled(part.flatten(1)).mT.contiguous().view(len(codes), *part.shape[1:], TILE_ROWS)
        for name, part in parts.items()
    }
    planes = _split_planes(quads, scheme.bits)
    by_column = {} if columns is None else {scheme.column_part or "channel_scales": columns}
    return PackedWeight(scheme, rows, cols, planes, **lanes_last, **by_column)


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
