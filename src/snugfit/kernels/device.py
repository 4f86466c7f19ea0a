"""Packed weights on an accelerator, in the layout of the kernel that multiplies them."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import linear

from snugfit.kernels.routing import Routing
from snugfit.kernels.verification import disagreement, random_inputs
from snugfit.quant.packed import PackedWeight
from snugfit.spec.errors import summarize
from snugfit.spec.scheme import COLUMN_PARTS, TILE_ROWS, Layout, Scheme
from snugfit.spec.sizes import ceil_div

CHANNELS = "channel_scales"
CHECKED_TOKENS = 3


class Kernel:
    """A weight layout and a matmul. This base is the portable path: the stored layout, dequantized tile by tile."""

    name = "torch"
    most_tokens = 0  # with more, dequantizing a tile at a time is the faster way
    repacks = False  # its layout is not the stored one
    tiles_at_once = 1  # that `unpack` can take in the memory that `dequantize` needs for one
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
        return weight.portable_matmul(x)

    def multiply_all(self, x: Tensor, weights: Sequence["DeviceWeight"], biases: Sequence[Tensor | None]) -> Tensor:
        """By weights of one scheme, with their results side by side."""
        return _side_by_side([self.multiply(x, each)[:, : each.rows] for each in weights], biases)

    def unpack(self, weight: "DeviceWeight", dtype: torch.dtype, ids: Tensor | None = None) -> Tensor:
        """Every row, or the rows `ids`."""
        return weight.dequantize(ids).to(dtype)

    def groups_experts(self, stack: "DeviceWeight | Tensor") -> bool:
        """Whether `multiply_experts` takes it. A tensor is [experts, rows, cols], and contiguous."""
        return False

    def multiply_experts(
        self, x: Tensor, stack: "DeviceWeight | Tensor", bias: Tensor | None, routing: Routing
    ) -> Tensor:
        """[pairs, rows], from a row of x for each token or for each pair. It never waits for the device."""
        raise NotImplementedError

    def attempt(
        self, case: object, device: torch.device, check: Callable[[], str | None], work: Callable[[], Tensor]
    ) -> Tensor | None:
        """The result of `work`, unless this case fails its `check` or raises."""
        if self.trusted(case, device, check):
            try:
                return work()
            except Exception as error:
                self.disable(case, device, error)
        return None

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
    """One [rows, cols] matrix, in the tensors that its kernel's `layouts` lists. A stack's have one more dimension."""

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
    def device(self) -> torch.device:
        return self.parts["codes"].device

    @property
    def tile_rows(self) -> int:
        return max(self.tile_weights // self.cols // TILE_ROWS, 1) * TILE_ROWS

    def slab(self, start: int, stop: int) -> "DeviceWeight":
        """A view of rows start to stop. `start` is a multiple of TILE_ROWS."""
        stop = min(stop, self.rows)
        return self._tiles(slice(start // TILE_ROWS, ceil_div(stop, TILE_ROWS)), stop - start)

    def pieces(self, tiles: int = 1) -> list["DeviceWeight"]:
        step = tiles * self.tile_rows
        return [self] if step >= self.rows else [self.slab(start, start + step) for start in range(0, self.rows, step)]

    def expert(self, index: int | Tensor) -> "DeviceWeight":
        """Of a stack: a view, or for an index of [1] on the device a copy."""
        if isinstance(index, int):
            return replace(self, parts={name: part[index] for name, part in self.parts.items()})
        # As int32, since not every device can index one-byte types.
        words = {name: part.flatten(1).view(torch.int32).index_select(0, index) for name, part in self.parts.items()}
        return replace(
            self, parts={n: words[n].view(part.dtype).view(part.shape[1:]) for n, part in self.parts.items()}
        )

    @property
    def experts_at_once(self) -> int:
        """Of a stack: how many `unpack_experts` can take. Parts whose rows do not come first are copied for it."""
        tiles = 1 if self.kernel.row_dims else self.kernel.tiles_at_once
        return 1 if self.scheme.permuted or self.rows % TILE_ROWS else max(tiles * self.tile_rows // self.rows, 1)

    def unpack_experts(self, experts: slice, dtype: torch.dtype) -> Tensor:
        """Of a stack: [experts, rows, cols]. They are unpacked as one tall matrix, then get their channel scales."""
        parts, count = {name: part[experts] for name, part in self.parts.items()}, experts.stop - experts.start
        channels = parts.pop(CHANNELS, None)
        for name, part in parts.items():
            dim = self.kernel.row_dims.get(name, 0)
            parts[name] = part.movedim(0, dim).flatten(dim, dim + 1)
        parts |= {} if channels is None else {CHANNELS: torch.ones_like(channels[0])}
        first, *others = replace(self, rows=count * self.rows, parts=parts).unpacked(dtype)
        values = torch.unflatten(torch.cat([first, *others]) if others else first, 0, (count, self.rows))
        return values if channels is None else values.mul_(channels[:, None])

    def fill(self, start: int, source: PackedWeight) -> None:
        """Sets the rows from `start` on, from stored ones on any device."""
        for first in range(0, source.rows, self.tile_rows):
            piece = source.slab(first, first + self.tile_rows).to(self.device)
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

    def unpacked(self, dtype: torch.dtype) -> Iterator[Tensor]:
        """Runs of rows, top to bottom."""
        case = "unpack", self.scheme, self.cols, dtype
        for piece in self.pieces(self.kernel.tiles_at_once):
            work = partial(self.kernel.unpack, piece, dtype)
            if (found := self.kernel.attempt(case, self.device, partial(self._check_unpack, dtype), work)) is None:
                yield from (tile.dequantize().to(dtype) for tile in piece.pieces())
            else:
                yield found
                del found

    def look_up(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        case, work = ("unpack", self.scheme, self.cols, dtype), partial(self.kernel.unpack, self, dtype, ids)
        found = self.kernel.attempt(case, self.device, partial(self._check_unpack, dtype), work)
        return self.dequantize(ids).to(dtype) if found is None else found

    def matmul(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """[..., cols] to [..., rows], in x's dtype."""
        return multiply_all(x.reshape(-1, self.cols), [self], [bias]).contiguous().view(*x.shape[:-1], self.rows)

    def portable_matmul(self, x: Tensor) -> Tensor:
        return _by_runs(x, self.rows, (piece.dequantize().to(x.dtype) for piece in self.pieces()))

    def check(self, tokens: int) -> str | None:
        """Compares the kernel's matmul with the portable path's on the same device. Returns the fault, if any."""
        return _check([self], [None], tokens)

    def _check_unpack(self, dtype: torch.dtype) -> str | None:
        some = self.slab(0, min(self.tile_rows, 3 * TILE_ROWS))
        ids, expected = torch.tensor([some.rows - 1, 0], device=self.device), some.dequantize().cpu()
        whole, picked = (self.kernel.unpack(some, dtype, rows).cpu() for rows in (None, ids))
        return disagreement(whole, expected) or disagreement(picked, expected[ids.cpu()])

    def _tiles(self, index: slice | Tensor, rows: int) -> "DeviceWeight":
        parts, count = dict(self.parts), ceil_div(self.rows, TILE_ROWS)
        for name in parts.keys() - COLUMN_PARTS:
            dim = self.kernel.row_dims.get(name, 0)
            tiled = torch.unflatten(parts[name], dim, (count, -1))
            parts[name] = tiled[(slice(None),) * dim + (index,)].flatten(dim, dim + 1)
        return replace(self, rows=rows, parts=parts)


def multiply_all(x: Tensor, weights: Sequence[DeviceWeight], biases: Sequence[Tensor | None]) -> Tensor:
    """[tokens, cols] by weights of one kernel and scheme, with their results side by side."""
    first, x, tokens = weights[0], x.contiguous(), min(len(x), CHECKED_TOKENS)
    if 0 < len(x) <= first.kernel.most_tokens and x.dtype == first.dtype:
        case = first.scheme, first.cols, first.dtype, tokens, *(each.rows for each in weights)
        check, work = partial(_check, weights, biases, tokens), partial(first.kernel.multiply_all, x, weights, biases)
        if (y := first.kernel.attempt(case, x.device, check, work)) is not None:
            return y
    return _side_by_side([_by_runs(x, each.rows, each.unpacked(x.dtype)) for each in weights], biases)


def _check(weights: Sequence[DeviceWeight], biases: Sequence[Tensor | None], tokens: int) -> str | None:
    first = weights[0]
    x = random_inputs(tokens, first.cols).to(first.dtype).to(first.device)
    expected = _side_by_side([each.portable_matmul(x) for each in weights], biases).cpu()
    return disagreement(first.kernel.multiply_all(x, weights, biases).cpu(), expected)


def _side_by_side(parts: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Tensor:
    parts = [part if bias is None else part.add_(bias) for part, bias in zip(parts, biases, strict=True)]
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def _by_runs(x: Tensor, rows: int, runs: Iterator[Tensor]) -> Tensor:
    """x @ W.T, from W's runs of rows."""
    y, start = None, 0
    for part in map(partial(linear, x), runs):
        if part.shape[1] == rows:
            return part
        y = x.new_empty(len(x), rows) if y is None else y
        y[:, start : (start := start + part.shape[1])] = part
    assert y is not None
    return y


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
