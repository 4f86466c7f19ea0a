"""A tensor that is published as codes and scales."""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugfit.io.number_formats import Published
from snugfit.io.tensors import FileTensor
from snugfit.quant.packed import Grid
from snugfit.spec.scheme import Scheme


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


def read_small(tensor: FileTensor) -> Tensor:
    """Flat. Unlike `FileTensor.read`, it also works on a file that is not downloaded."""
    return torch.frombuffer(tensor.file.read(tensor.offset, tensor.nbytes), dtype=tensor.torch_dtype)
