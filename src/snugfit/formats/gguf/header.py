"""Reads a GGUF file's metadata and its table of tensors.

The gguf library's reader maps the whole file and makes arrays for every token, and cannot read a file on the Hub.
"""

import struct
from dataclasses import dataclass
from math import prod
from typing import Any

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from snugfit.io.tensors import FileTensor, OpenFile
from snugfit.spec.errors import InputError
from snugfit.spec.sizes import MIB, format_size, round_up

MAX_HEADER_BYTES, MAX_ITEMS, PIECE_BYTES = 256 * MIB, 2**24, 2 * MIB
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # by GGUFValueType
_LONG_LISTS = "tokenizer.ggml."


@dataclass(frozen=True)
class GgufEntry:
    kind: str
    shape: tuple[int, ...]  # outermost first, which is the reverse of the file's order
    data: FileTensor | None  # [rows, bytes], or None if the type is unknown


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, GgufEntry]


def read_header(file: OpenFile, vocabulary: bool = False) -> Header:
    """Without `vocabulary`, the tokenizer's lists come back empty."""
    if (magic := bytes(file.read(0, min(8, file.size)))) == b"version ":
        raise InputError(f"{file.path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
    if magic[:4] != b"GGUF":
        raise InputError(f"{file.path} is not a GGUF file.")
    if int.from_bytes(magic[4:], "little") not in (2, 3):
        raise InputError(f"{file.path} is not in version 2 or 3 of GGUF, little-endian, which snugfit reads.")
    try:
        return _Cursor(file).header(vocabulary)
    except InputError:
        raise
    except (KeyError, ValueError, TypeError, IndexError, ZeroDivisionError, RecursionError) as error:
        raise InputError(f"{file.path} is damaged: its header cannot be read.") from error


class _Cursor:
    def __init__(self, file: OpenFile) -> None:
        self._file, self._buffer, self._at, self._end = file, b"", 0, 0  # `_end` is the buffer's, in the file

    def header(self, vocabulary: bool) -> Header:
        self._take(8)
        tensor_count, key_count, metadata = self._count(), self._count(), {}
        for _ in range(key_count):
            key = self._text()
            metadata[key] = self._value(self._number("I"), vocabulary or not key.startswith(_LONG_LISTS))
        listed = [self._listed() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        start = round_up(self._end - len(self._buffer) + self._at, alignment)
        return Header(metadata, {name: self._entry(kind, shape, start + at) for name, shape, kind, at in listed})

    def _listed(self) -> tuple[str, tuple[int, ...], int, int]:
        name, sizes = self._text(), [self._number("Q") for _ in range(min(self._number("I"), 8))]
        return name, tuple(reversed(sizes)), self._number("I"), self._number("Q")

    def _entry(self, number: int, shape: tuple[int, ...], offset: int) -> GgufEntry:
        if number not in GGML_QUANT_SIZES:
            return GgufEntry(f"number {number}", shape, None)
        values, nbytes = GGML_QUANT_SIZES[kind := GGMLQuantizationType(number)]
        if shape[-1] % values:
            raise ValueError(shape)
        data = FileTensor(self._file, offset, (prod(shape[:-1]), shape[-1] // values * nbytes), "uint8")
        return GgufEntry(kind.name, shape, data)

    def _value(self, kind: int, wanted: bool) -> Any:
        if kind == GGUFValueType.STRING:
            return self._text()
        if kind != GGUFValueType.ARRAY:
            return self._number(_NUMBERS[kind])
        kind, count = self._number("I"), self._count()
        if code := _NUMBERS.get(kind):
            data = self._take(count * struct.calcsize(code))
            return [*struct.unpack(f"<{count}{code}", data)] if wanted else []
        items = (self._value(kind, wanted) for _ in range(count))
        return [item for item in items if wanted]

    def _text(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _count(self) -> int:
        if (count := int(self._number("Q"))) > MAX_ITEMS:
            raise ValueError(count)
        return count

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(code)))[0]

    def _take(self, count: int) -> bytes:
        if (missing := self._at + count - len(self._buffer)) > 0:
            if self._end + missing > self._file.size:
                raise InputError(f"{self._file.path} is cut short or damaged: it ends within its header.")
            if self._end + missing > MAX_HEADER_BYTES:
                raise InputError(f"{self._file.path} has a header of over {format_size(MAX_HEADER_BYTES)}.")
            more = self._file.read(self._end, min(round_up(missing, PIECE_BYTES), self._file.size - self._end))
            self._buffer, self._at, self._end = self._buffer[self._at :] + more, 0, self._end + len(more)
        self._at += count
        return self._buffer[self._at - count : self._at]
