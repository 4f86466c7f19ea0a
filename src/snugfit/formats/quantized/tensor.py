"""A tensor that is published as codes and scales."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from snugfit.io.number_formats import Published
from snugfit.io.tensors import FileTensor
from snugfit.quant.packed import Grid
from snugfit.spec.scheme import Scheme
from snugfit.spec.sizes import MIB, ceil_div

BAND_BYTES = 2 * MIB


@dataclass(frozen=True, kw_only=True)
class Quantized(Published):
    """`block` gives its values as its own format defines them, and `grid` the same in snugfit's terms."""

    kind: str  # the format's name for it
    dims: tuple[int, ...]  # [..., rows, cols]
    scheme: Scheme | None  # that holds its values, or None if none does
    refit_bits: int = 8  # a width at which quantizing it again loses little

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.dims

    def grid(self, matrix: int, rows: range) -> Grid:
        """Its scales may have more digits than the scheme stores."""
        raise NotImplementedError

    def columns(self) -> Tensor | None:
        """The scheme's `column_part`."""
        return None


def unpack_fields(packed: Tensor, bits: int) -> Tensor:
    """The last dimension as a stream of fields of so many bits, lowest bits first. Returns uint8."""
    data = packed.contiguous().view(torch.uint8)
    if not 8 % bits:
        return torch.stack([data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1).flatten(-2)
    starts = torch.arange(data.shape[-1] * 8 // bits) * bits
    low, high = (data[..., (starts // 8 + step).clamp(max=data.shape[-1] - 1)].short() for step in (0, 1))
    return ((low | high << 8) >> (starts % 8).short() & (1 << bits) - 1).to(torch.uint8)


def read_rows(tensor: FileTensor, first: int, count: int) -> Tensor:
    """Of its last dimension, counted through all those before."""
    return tensor.read(first * tensor.shape[-1], count * tensor.shape[-1]).view(count, -1)


def read_columns(tensor: FileTensor, start: int, stop: int) -> Tensor:
    """Of a matrix."""
    return Published(tensor).block(0, range(tensor.shape[0]), range(start, stop))


def read_banded(tensor: FileTensor, start: int, stop: int) -> Tensor:
    """As `read_columns`, for a few columns after another. Each read takes a call for every row, so it reads ahead."""
    height, total = tensor.shape
    width = max(BAND_BYTES // (height * tensor.torch_dtype.itemsize), 1)
    if stop - start >= width:
        return read_columns(tensor, start, stop)
    lefts = range(start // width * width, ceil_div(stop, width) * width, width)
    found = [_band(tensor, left, min(left + width, total))[:, max(start - left, 0) : stop - left] for left in lefts]
    if stop == total:
        _band.cache_clear()
    return torch.cat(found, 1)


_band = lru_cache(2)(read_columns)


def read_small(tensor: FileTensor) -> Tensor:
    """Flat. Unlike `FileTensor.read`, it also works on a file that is not downloaded."""
    return torch.frombuffer(tensor.file.read(tensor.offset, tensor.nbytes), dtype=tensor.torch_dtype)
