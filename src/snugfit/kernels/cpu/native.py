"""The compiled CPU kernel, where the install could build it."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NoReturn, Protocol

# torch comes first so that the kernel binds to the OpenMP runtime torch loaded, and shares its threads.
import torch
from torch import Tensor

from snugfit.quant.packed import PARTS, PackedWeight
from snugfit.spec.anatomy import Param
from snugfit.spec.errors import InputError
from snugfit.spec.levels import SCALE_TYPES
from snugfit.spec.scheme import COLUMN_PARTS, TILE_ROWS, Scheme
from snugfit.spec.sizes import ceil_div

try:
    from snugfit.kernels.cpu import _native

    INSTRUCTION_SETS = tuple(_native.instruction_sets())  # fastest first; the last is the scalar twin
except ImportError:
    INSTRUCTION_SETS = ()

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


@dataclass(frozen=True, eq=False)
class Operand:
    """A matrix as the kernel takes it, or a stack of experts: one description after another."""

    description: bytes
    rows: int
    cols: int
    instruction_set: str
    owner: object  # keeps the memory alive, and the file open
    path: Path | None = None  # of the file
    experts: int = 0

    def expert(self, index: int | None) -> "Operand":
        if index is None:
            return self
        size = len(self.description) // self.experts
        return replace(self, description=self.description[index * size : (index + 1) * size], experts=0)

    def __deepcopy__(self, memo: object) -> "Operand":
        return self


class File(Protocol):
    path: Path
    descriptor: int

    @property
    def direct(self) -> int | None: ...


def in_memory(weight: PackedWeight, instruction_set: str) -> Operand:
    if not weight.codes.is_cpu:
        raise ValueError(f"cannot multiply by a weight on {weight.codes.device}")
    description = _describe(weight.scheme, *weight.shape, _addresses(weight.parts()))
    return Operand(description, *weight.shape, instruction_set, weight)


def in_file(scheme: Scheme, rows: int, cols: int, file: File, offsets: Mapping[str, int], kernel: str) -> Operand:
    """A matrix in a file. Each thread reads a little at a time, and multiplies while that is in its core's cache."""
    return Operand(_describe(scheme, rows, cols, offsets, file.descriptor), rows, cols, kernel, file, file.path)


def packed_stack(param: Param, places: Mapping[str, int], kernel: str, owner: Any, file: int = -1) -> Operand:
    """A matrix or a stack whose parts start at those addresses, or at those offsets of the `owner`, a file."""
    assert param.scheme is not None
    sizes = {part: layout.nbytes // (param.experts or 1) for part, layout in param.layouts().items()}
    each = ({part: places[part] + index * size for part, size in sizes.items()} for index in range(param.experts or 1))
    description = b"".join(_describe(param.scheme, param.rows, param.cols, own, file) for own in each)
    return Operand(description, param.rows, param.cols, kernel, owner, owner.path if file >= 0 else None, param.experts)


def dense(values: Tensor, kernel: str) -> Operand | None:
    """Of [rows, cols] or [experts, rows, cols], or None if the kernel cannot read it."""
    if not _is_plain(values):
        return None
    (*stack, rows, cols), start = values.shape, values.data_ptr()
    addresses = range(start, start + values.nbytes, rows * cols * values.itemsize)
    description = b"".join(_native.dense(address, rows, cols, DTYPES[values.dtype]) for address in addresses)
    return Operand(description, rows, cols, kernel, values.detach(), None, *stack)


class ExpertCache:
    """Keeps the busiest experts of stacks in files. csrc/expert_cache.h explains it."""

    def __init__(self, layers: Sequence[tuple[int, int, int]], staging: int) -> None:
        """Each layer is its count of experts, how many of them to keep, and the bytes of a slot."""
        self._cache, self.address = _native.expert_cache(list(layers), staging)

    def counts(self) -> dict[str, int]:
        return dict(zip(("hits", "misses", "read_bytes"), _native.expert_counts(self._cache), strict=True))


def in_stream(
    matrices: Sequence[tuple[Param, File, int, Mapping[str, Tensor]]], slots: int, kernel: str
) -> dict[str, Operand]:
    """Matrices whose codes are prefetched with direct I/O. Each has its codes' file and offset, and other parts."""
    ranges: list[tuple[int, int, int]] = []
    firsts = []
    for param, file, offset, _ in matrices:
        assert file.direct is not None
        firsts.append(len(ranges))
        tile_bytes = param.layouts()["codes"].nbytes // ceil_div(param.rows, TILE_ROWS)
        for start, stop in param.slabs():
            nbytes = ceil_div(stop - start, TILE_ROWS) * tile_bytes
            ranges.append((file.direct, offset + start // TILE_ROWS * tile_bytes, nbytes))
    stream, operands = _native.stream(ranges, slots), {}
    for first, (param, file, _, grids) in zip(firsts, matrices, strict=True):
        assert param.scheme is not None
        whole = _describe(param.scheme, param.rows, param.cols, _addresses(grids))
        description = _native.streamed(whole, stream, first, ceil_div(param.slab_rows(), TILE_ROWS))
        operands[param.name] = Operand(description, param.rows, param.cols, kernel, (stream, matrices), file.path)
    return operands


def _addresses(parts: Mapping[str, Tensor]) -> dict[str, int]:
    return {name: part.data_ptr() for name, part in parts.items()}


def _describe(scheme: Scheme, rows: int, cols: int, places: Mapping[str, int], file: int = -1) -> bytes:
    parts = *(name for name in PARTS if name not in COLUMN_PARTS), scheme.column_part or ""
    return _native.weight(tuple(places.get(name, 0) for name in parts), _form(scheme, rows, cols), file)


@lru_cache(256)
def _form(scheme: Scheme, rows: int, cols: int) -> tuple[int, ...]:
    zero_type = 3 if scheme.levels else 2 if scheme.mins else int(scheme.float_zeros)  # as Zeros in csrc/kernel.h
    sizes = rows, cols, scheme.group_cols(cols), scheme.block_cols(cols), scheme.bits
    return (
        _table(scheme.table),
        *sizes,
        SCALE_TYPES.index(scheme.scale_type),
        zero_type,
        scheme.rotated,
        scheme.permuted,
    )


@cache
def _table(levels: tuple[float, ...]) -> int:
    values = array("f", levels)
    return _native.table(*values.buffer_info()) if levels else 0


def vector(values: Tensor | None, length: int) -> tuple[int, int] | None:
    """A bias or a norm's weight as the kernel takes it, or None if it cannot."""
    if values is None:
        return 0, 0
    return (values.data_ptr(), DTYPES[values.dtype]) if _is_plain(values) and values.numel() == length else None


def _is_plain(values: Tensor) -> bool:
    ordinary = type(values) in (Tensor, torch.nn.Parameter) and values.dtype in DTYPES
    return ordinary and values.is_cpu and values.is_contiguous()


def matmul(x: Tensor, weight: PackedWeight, bias: Tensor | None, instruction_set: str) -> Tensor:
    return multiply(x, in_memory(weight, instruction_set), bias)


def multiply(x: Tensor, weight: Operand, bias: Tensor | None) -> Tensor:
    """[..., cols] to [..., rows], in x's dtype. That must be float32 for a dense weight."""
    if x.dtype not in DTYPES:
        return multiply(x.float(), weight, bias).to(x.dtype)
    if x.shape[-1] != weight.cols or not x.is_cpu:
        raise ValueError(f"cannot multiply {tuple(x.shape)} on {x.device} by a {weight.rows} x {weight.cols} weight")
    if (added := vector(bias, weight.rows)) is None:
        assert bias is not None
        return multiply(x, weight, torch.empty(weight.rows, dtype=torch.float32, device="cpu").copy_(bias))
    x = x.contiguous()
    y = x.new_empty((*x.shape[:-1], weight.rows))
    call = x.data_ptr(), y.data_ptr(), x.numel() // weight.cols, DTYPES[x.dtype], torch.get_num_threads()
    try:
        _native.matmul(weight.instruction_set, weight.description, added, *call)
    except EOFError:
        cut_short(weight)
    return y


def look_up(weight: Operand, ids: Tensor) -> Tensor:
    """Those rows of a weight in memory, in float32."""
    ids, rows = ids.to("cpu", torch.int64).contiguous(), torch.empty(ids.numel(), weight.cols, dtype=torch.float32)
    _native.look_up(weight.description, ids.data_ptr(), len(rows), rows.data_ptr())
    return rows


def add_reversed(total: Tensor, x: Tensor, weight: PackedWeight, instruction_set: str) -> None:
    """total += x @ weight, for float32 `total` of [tokens, cols], with any instruction set but the scalar one."""
    x = x if x.dtype in DTYPES else x.float()
    x = x if x.stride(1) == 1 else x.contiguous()
    plain = total.dtype == torch.float32 and total.is_contiguous() and total.is_cpu and x.is_cpu
    if not plain or (x.shape, total.shape) != ((len(x), weight.rows), (len(x), weight.cols)):
        raise ValueError(f"cannot add {tuple(x.shape)} times a {weight.shape} weight to {tuple(total.shape)}")
    stored = total if weight.order is None else torch.zeros_like(total)
    call = x.data_ptr(), x.stride(0), stored.data_ptr(), len(x), DTYPES[x.dtype], torch.get_num_threads()
    _native.add_reversed(in_memory(weight, "").description, *call, instruction_set != "avx2")
    if weight.order is not None:
        total.index_add_(1, weight.order, stored)


def dequantize(weight: PackedWeight) -> Tensor:
    """As `weight.dequantize()`, but stored column by column, which is how a tile unpacks."""
    stride = (len(weight.codes) | 1) * TILE_ROWS  # an odd count of cache lines, so that columns share no cache set
    values = torch.empty(weight.cols, stride, dtype=torch.float32, device="cpu")
    _native.dequantize(in_memory(weight, "").description, values.data_ptr(), stride, torch.get_num_threads())
    values = values if weight.order is None else values[weight.order.argsort()]
    return values[:, : weight.rows].T


def cut_short(*weights: Operand) -> NoReturn:
    files = dict.fromkeys(str(weight.path) for weight in weights if weight.path)
    raise InputError(f"{' or '.join(files)} is cut short, though it was whole when the model was loaded.")
