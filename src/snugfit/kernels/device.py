"""Packed weights on an accelerator, in the layout of the kernel that multiplies them."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import linear

from snugfit.kernels.verification import disagreement, random_inputs
from snugfit.quant.packed import PackedWeight
from snugfit.spec.errors import summarize
from snugfit.spec.scheme import TILE_ROWS, Layout, Scheme
from snugfit.spec.sizes import ceil_div

CHANNELS = "channel_scales"  # the one part that has no rows
CHECKED_TOKENS = 3


class Kernel:
    """A weight layout and a matmul. This base is the portable path: the stored layout, dequantized tile by tile."""

    name = "torch"
    most_tokens = 0  # with more, dequantizing a tile at a time is the faster way
    repacks = False  # its layout is not the stored one
    row_dims: ClassVar[Mapping[str, int]] = {}  # for each part, the dimension that follows the rows, if not 0

    def __init__(self, is_out_of_memory: Callable[[BaseException], bool]) -> None:
        self._is_out_of_memory = is_out_of_memory
        self._verdicts: dict[object, bool] = {}
        self._warned: set[torch.device] = set()

    def accepts(self, scheme: Scheme, cols: int, dtype: torch.dtype) -> bool:
        return True

    def layouts(self, scheme: Scheme, rows: int, cols: int, dtype: torch.dtype) -> dict[str, Layout]:
        """They must fit in `scheme.device_bytes`."""
        return scheme.layouts(rows, cols)

    def repack(self, weight: PackedWeight, dtype: torch.dtype) -> dict[str, Tensor]:
        """`weight` is on the device, and has whole tiles of rows."""
        return weight.parts()

    def dequantize(self, weight: "DeviceWeight") -> Tensor:
        """[rows, cols] float32. It may have more rows, up to a whole tile."""
        parts = {name: part.contiguous() for name, part in weight.parts.items()}
        return PackedWeight(weight.scheme, weight.rows, weight.cols, **parts).dequantize()

    def multiply(self, x: Tensor, weight: "DeviceWeight") -> Tensor:
        """[tokens, cols] to [tokens, rows], in x's dtype. It may have more rows, up to a whole tile."""
        return weight.tiled_matmul(x)

    def trusted(self, case: object, device: torch.device, check: Callable[[], str | None]) -> bool:
        """Whether the kernel passed `check`, which returns a fault or None, and runs once for each case and device."""
        if (device, case) not in self._verdicts:
            try:
                fault = check()
            except Exception as error:
                self.disable(case, device, error)
            else:
                self._verdicts[device, case] = True
                if fault:
                    self.disable(case, device, fault)
        return self._verdicts[device, case]

    def disable(self, case: object, device: torch.device, fault: Exception | str) -> None:
        if isinstance(fault, Exception):
            if self._is_out_of_memory(fault):
                raise fault
            fault = f"it raised {type(fault).__name__}: {summarize(fault)}"
        self._verdicts[device, case] = False
        if device not in self._warned:
            self._warned.add(device)
            warnings.warn(
                f"The {self.name} kernel failed on {device}, so a slower path takes its place: {fault}. "
                "`snugfit devices --check` prints a report.",
                stacklevel=1,
            )


@dataclass(frozen=True, eq=False)
class DeviceWeight:
    """One [rows, cols] matrix, in the tensors that its kernel's `layouts` lists."""

    kernel: Kernel
    scheme: Scheme
    rows: int
    cols: int
    dtype: torch.dtype  # of the activations that the layout is for
    parts: Mapping[str, Tensor]
    tile_weights: int  # unpacked at a time
    operands: dict[str, Tensor] = field(default_factory=dict, init=False)  # views that its kernel keeps between calls

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.cols

    @property
    def tile_rows(self) -> int:
        return max(self.tile_weights // self.cols // TILE_ROWS, 1) * TILE_ROWS

    def slab(self, start: int, stop: int) -> "DeviceWeight":
        """A view of rows start to stop. `start` is a multiple of TILE_ROWS."""
        stop = min(stop, self.rows)
        return self._tiles(slice(start // TILE_ROWS, ceil_div(stop, TILE_ROWS)), stop - start)

    def pieces(self) -> list["DeviceWeight"]:
        return [self.slab(start, start + self.tile_rows) for start in range(0, self.rows, self.tile_rows)]

    def fill(self, start: int, source: PackedWeight) -> None:
        """Sets the rows from `start` on, from stored ones on any device."""
        for first in range(0, source.rows, self.tile_rows):
            piece = source.slab(first, first + self.tile_rows).to(self.parts["codes"].device)
            target = self.slab(start + first, start + first + piece.rows)
            whole = replace(piece, rows=len(piece.codes) * TILE_ROWS)
            for name, part in self.kernel.repack(whole, self.dtype).items():
                target.parts[name].copy_(part)

    def dequantize(self, ids: Tensor | None = None) -> Tensor:
        """Every row, or the rows `ids`, in float32."""
        if ids is None:
            return self.kernel.dequantize(self)[: self.rows]
        found = []
        for some in ids.split(ceil_div(min(self.tile_rows, self.rows), TILE_ROWS)):
            tiles = self._tiles(some // TILE_ROWS, len(some) * TILE_ROWS)
            found.append(tiles.dequantize()[torch.arange(len(some), device=ids.device) * TILE_ROWS + some % TILE_ROWS])
        return torch.cat(found)

    def matmul(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """[..., cols] to [..., rows], in x's dtype."""
        y = self._product(x.reshape(-1, self.cols).contiguous())[:, : self.rows]
        return (y if bias is None else y.add_(bias)).contiguous().view(*x.shape[:-1], self.rows)

    def tiled_matmul(self, x: Tensor) -> Tensor:
        y, start = x.new_empty(len(x), self.rows), 0
        for piece in self.pieces():
            y[:, start : start + piece.rows] = linear(x, piece.dequantize().to(x.dtype))
            start += piece.rows
        return y

    def check(self, tokens: int) -> str | None:
        """Compares the kernel's matmul with the portable path's on the same device. Returns the fault, if any."""
        x = random_inputs(tokens, self.cols).to(self.dtype).to(self.parts["codes"].device)
        return disagreement(self.kernel.multiply(x, self)[:, : self.rows].cpu(), self.tiled_matmul(x).cpu())

    def _product(self, x: Tensor) -> Tensor:
        kernel, tokens = self.kernel, min(len(x), CHECKED_TOKENS)
        case = self.scheme, self.rows, self.cols, self.dtype, tokens
        suited = 0 < len(x) <= kernel.most_tokens and x.dtype == self.dtype
        if suited and kernel.trusted(case, x.device, lambda: self.check(tokens)):
            try:
                return kernel.multiply(x, self)
            except Exception as error:
                kernel.disable(case, x.device, error)
        return self.tiled_matmul(x)

    def _tiles(self, index: slice | Tensor, rows: int) -> "DeviceWeight":
        parts, count = dict(self.parts), ceil_div(self.rows, TILE_ROWS)
        for name in parts.keys() - {CHANNELS}:
            dim = self.kernel.row_dims.get(name, 0)
            tiled = torch.unflatten(parts[name], dim, (count, -1))
            parts[name] = tiled[(slice(None),) * dim + (index,)].flatten(dim, dim + 1)
        return replace(self, rows=rows, parts=parts)


def split_channels(weight: PackedWeight) -> tuple[Tensor | float, dict[str, Tensor]]:
    """For kernels that scale their input: a factor for the groups' scales, and channel scales that are at most 1.

    The scaled input then cannot overflow float16.
    """
    if weight.channel_scales is None:
        return 1.0, {}
    largest = weight.channel_scales.max()
    return largest, {CHANNELS: weight.channel_scales / largest}


def channel_layouts(scheme: Scheme, cols: int) -> dict[str, Layout]:
    return {CHANNELS: Layout((cols,), "float32")} if scheme.channel_scales else {}


def scale_channels(values: Tensor, weight: DeviceWeight) -> Tensor:
    """[..., cols] times the channel scales, in the same dtype."""
    return (values * weight.parts[CHANNELS]).to(values.dtype) if CHANNELS in weight.parts else values
