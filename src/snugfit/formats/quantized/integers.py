"""Integer codes with a scale and a zero-point for each group: GPTQ, AWQ, compressed-tensors and LLM.int8."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from snugfit.formats.quantized.tensor import Quantized, read_banded, read_columns, read_rows, unpack_fields
from snugfit.io.tensors import FileTensor
from snugfit.quant.packed import Grid
from snugfit.spec.errors import InputError
from snugfit.spec.scheme import CHUNK_COLS, WHOLE_ROW, WIDTHS, Scheme, Symmetry
from snugfit.spec.sizes import ceil_div

_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of a word's eight outputs is
_OLD_OFFSETS = torch.tensor([0x24924924, 0x92492492, 0x49249249])

# How GPTQ stores zero-points. v2: as they are. v1: less one. old v1: the same, but at 3 bits GPTQModel before 6.1
# subtracted _OLD_OFFSETS from each three words, which is not one from each field.
ZeroConvention = Literal["v1", "v2", "old v1"]


def integer_scheme(bits: int, group: int, cols: int, symmetry: Symmetry, permuted: bool) -> Scheme | None:
    if group < cols and group % CHUNK_COLS:
        return None
    width = min(each for each in WIDTHS if each >= bits)
    size, symmetry = group if group < cols else WHOLE_ROW, symmetry if width == bits else "none"
    return Scheme(width, size, symmetry=symmetry, permuted=permuted)


@dataclass(frozen=True, kw_only=True)
class Integers(Quantized):
    """A weight is `(code - zero) * scale`. Each format says where those three are."""

    bits: int
    group: int  # columns
    scales: FileTensor
    zeros: FileTensor | None
    groups: FileTensor | None = None  # the group of each column

    def block(self, matrix: int, rows: range, cols: range) -> Tensor:
        codes, scales, zeros = self._parts(rows)
        groups = self._groups()[cols.start : cols.stop]
        return codes[:, cols.start : cols.stop].float().sub_(zeros[:, groups]).mul_(scales[:, groups])

    def grid(self, matrix: int, rows: range) -> Grid:
        assert self.scheme is not None
        (codes, scales, zeros), order, most = self._parts(rows), self.columns(), self.scheme.max_code
        codes = codes if order is None else codes[:, order]
        if (negative := scales < 0).any():  # the same grid, mirrored
            mirrored = negative.repeat_interleave(self.group, 1)[:, : codes.shape[1]]
            codes, zeros = torch.where(mirrored, most - codes, codes), torch.where(negative, most - zeros, zeros)
        return Grid(codes, scales.abs(), zeros)

    def columns(self) -> Tensor | None:
        groups, permuted = self._groups(), self.scheme is not None and self.scheme.permuted
        order = groups.argsort(stable=True) if permuted else None
        if not torch.equal(groups if order is None else groups[order], torch.arange(len(groups)) // self.group):
            raise InputError(
                f"The groups of columns in {self.data.file.path} are not as its config describes them. "
                "Give a --method, to quantize it again."
            )
        return None if order is None else order.int()

    def _groups(self) -> Tensor:
        if self.groups is None:
            return torch.arange(self.dims[-1]) // self.group
        if (groups := self.groups.read().long()).min() < 0 or groups.max() >= ceil_div(self.dims[-1], self.group):
            raise InputError(f"{self.data.file.path} is damaged: a column is in a group that has no scale.")
        return groups

    def _parts(self, rows: range) -> tuple[Tensor, Tensor, Tensor]:
        """uint8 codes [rows, cols], and float32 scales and zero-points [rows, groups]."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Gptq(Integers):
    """Every tensor has the outputs last. Codes are packed along the inputs, and zero-points along the outputs."""

    convention: ZeroConvention

    def _parts(self, rows: range) -> tuple[Tensor, Tensor, Tensor]:
        assert self.zeros is not None
        codes = unpack_fields(read_banded(self.data, rows.start, rows.stop).T, self.bits)
        first = rows.start // 32  # 32 fields are whole words
        last = min(ceil_div(rows.stop, 32) * self.bits, self.zeros.shape[1])
        zeros = gptq_zeros(read_columns(self.zeros, first * self.bits, last), self.bits, self.convention)
        zeros = zeros[:, rows.start - 32 * first :][:, : len(rows)]
        return codes[:, : self.dims[-1]], read_columns(self.scales, rows.start, rows.stop).T.float(), zeros.T.float()


def gptq_zeros(words: Tensor, bits: int, convention: ZeroConvention) -> Tensor:
    """[groups, outputs], from int32 words that start with a whole field."""
    most = (1 << bits) - 1
    if convention == "v2":
        return unpack_fields(words, bits)
    if bits != 3:  # added to the whole word, since a zero-point of 0 has borrowed from its neighbour
        return unpack_fields(words + (2**32 - 1) // most, bits)
    if convention == "v1":
        return unpack_fields(words, bits) + 1 & most
    return unpack_fields((words + _OLD_OFFSETS[torch.arange(words.shape[1]) % 3]).int(), bits)


@dataclass(frozen=True, kw_only=True)
class Awq(Integers):
    """Every tensor has the outputs last. Codes and zero-points are packed along them, eight to a word."""

    def _parts(self, rows: range) -> tuple[Tensor, Tensor, Tensor]:
        def unpacked(words: Tensor) -> Tensor:
            fields = unpack_fields(words, 4)
            return fields.view(len(fields), -1, 8)[:, :, _AWQ_NIBBLES].flatten(1).t()[rows.start % 8 :][: len(rows)]

        assert self.zeros is not None
        scales = read_columns(self.scales, rows.start, rows.stop).T.float()
        words = rows.start // 8, ceil_div(rows.stop, 8)
        codes, zeros = unpacked(read_banded(self.data, *words)), unpacked(read_columns(self.zeros, *words))
        return codes.contiguous(), scales, zeros.float()


@dataclass(frozen=True, kw_only=True)
class RowMajor(Integers):
    """Signed codes, as int8 or packed along the inputs. Packed zero-points run along the outputs."""

    divisor: int = 1  # of the scales

    def _parts(self, rows: range) -> tuple[Tensor, Tensor, Tensor]:
        stored, middle, count = read_rows(self.data, rows.start, len(rows)), 1 << self.bits - 1, len(rows)
        packed, groups = stored.dtype == torch.int32, ceil_div(self.dims[-1], self.group)
        codes = unpack_fields(stored, self.bits)[:, : self.dims[-1]] if packed else stored.view(torch.uint8) + middle

        def by_row(tensor: FileTensor) -> Tensor:
            shared = tensor.nbytes == tensor.torch_dtype.itemsize  # by the whole matrix
            found = tensor.read() if shared else tensor.read(rows.start * groups, count * groups)
            return found.float().view(-1, groups).expand(count, groups)

        scales = by_row(self.scales) / self.divisor
        if self.zeros is None:
            return codes, scales, torch.full_like(scales, middle)
        if self.zeros.dtype != "int32":
            return codes, scales, by_row(self.zeros) + middle
        zeros = unpack_fields(self.zeros.read().view(self.zeros.shape).T, self.bits)
        return codes, scales, zeros[:, rows.start : rows.stop].T.float()
