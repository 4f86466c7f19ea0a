"""Reads and writes safetensors in pieces. The safetensors library maps files and writes only whole tensors."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
import xxhash
from torch import Tensor

from snugfit.io.tensors import FileTensor, OpenFile, raw_bytes
from snugfit.spec.errors import InputError, SnugfitError
from snugfit.spec.scheme import ITEM_BYTES, Layout
from snugfit.spec.sizes import MIB

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
MAX_DIMENSIONS = 64  # torch's
DATA_ALIGNMENT = 4096
CHECKSUM_KEY = "snugfit.checksum"  # in a file's metadata; it covers the other metadata and every tensor
BAND_BYTES = 4 * MIB  # of rows that are gathered to be written as columns

_CODES = {
    "bool": "BOOL",
    "uint8": "U8",
    "int8": "I8",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "uint16": "U16",
    "int16": "I16",
    "float16": "F16",
    "bfloat16": "BF16",
    "uint32": "U32",
    "int32": "I32",
    "float32": "F32",
    "uint64": "U64",
    "int64": "I64",
    "float64": "F64",
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


@dataclass(frozen=True)
class _Unreadable(FileTensor):
    """A tensor of a dtype that snugfit does not know. It raises only if it is read."""

    size: int

    @property
    def nbytes(self) -> int:
        return self.size

    @property
    def torch_dtype(self) -> NoReturn:
        raise InputError(f"{self.file.path} has a tensor of the dtype {self.dtype:.40}, which snugfit cannot read.")


def open_safetensors(path: Path | OpenFile) -> dict[str, FileTensor]:
    return _read_header(path)[0]


def read_metadata(path: Path) -> dict[str, str]:
    return _read_header(path)[1]


def verify_safetensors(path: Path | OpenFile) -> None:
    """Checks a file against the checksum in its metadata, which snugfit writes. A file without one passes unread."""
    tensors, metadata = _read_header(path)
    if (expected := metadata.pop(CHECKSUM_KEY, None)) is None:
        return
    found = {name: (each.dtype, each.shape, each.checksum()) for name, each in tensors.items()}
    if _checksum(metadata, found) != expected:
        name = path.path if isinstance(path, OpenFile) else path
        raise InputError(f"{name} is damaged: it fails its checksum. Copy it again, or make it again.")


def _checksum(metadata: Mapping[str, str], tensors: Mapping[str, tuple[str, tuple[int, ...], str]]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps([metadata, tensors], sort_keys=True).encode())


def _read_header(path: Path | OpenFile) -> tuple[dict[str, FileTensor], dict[str, str]]:
    file = path if isinstance(path, OpenFile) else OpenFile(path)
    prefix = file.read(0, min(8, file.size))
    if prefix == b"version ":
        raise InputError(f"{file.path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
    length = int.from_bytes(prefix, "little")
    if length > MAX_HEADER_BYTES or 8 + length > file.size:
        raise InputError(f"{file.path} is cut short, or is not a safetensors file.")
    try:
        header = json.loads(file.read(8, length))
        metadata = dict(header.pop("__metadata__", None) or {})
        tensors = {name: _entry(file, 8 + length, entry) for name, entry in header.items()}
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InputError(f"{file.path} is damaged: its header cannot be read.") from error
    _check_tiling(file, 8 + length, tensors.values())
    return tensors, metadata


def _entry(file: OpenFile, data_start: int, entry: dict[str, Any]) -> FileTensor:
    (start, stop), shape = entry["data_offsets"], tuple(entry["shape"])
    if len(shape) > MAX_DIMENSIONS or any(type(n) is not int or n < 0 for n in (start, stop - start, *shape)):
        raise ValueError(entry)
    if entry["dtype"] not in _DTYPES:
        return _Unreadable(file, data_start + start, shape, str(entry["dtype"]), stop - start)
    tensor = FileTensor(file, data_start + start, shape, _DTYPES[entry["dtype"]])
    if tensor.nbytes != stop - start:
        raise ValueError(entry)
    return tensor


def _check_tiling(file: OpenFile, position: int, tensors: Iterable[FileTensor]) -> None:
    """The format allows no gap, overlap or tail. In a file that grew in its middle, later tensors have shifted."""
    for start, nbytes in sorted((tensor.offset, tensor.nbytes) for tensor in tensors):
        if start != position:
            raise InputError(f"{file.path} is damaged: its tensors overlap or leave a gap at byte {position:,}.")
        position += nbytes
    if position != file.size:
        raise InputError(f"{file.path} is damaged: it has {file.size - position:,} bytes more than its header lists.")


class SafetensorsWriter:
    """Writes tensors of known shapes a piece at a time. Each tensor's pieces come in order, and can be read at once."""

    def __init__(self, path: Path, layouts: Mapping[str, Layout], metadata: Mapping[str, str] | None = None) -> None:
        entries, size = {}, 0
        # Widest dtypes first keeps every tensor aligned: the format allows no gaps.
        for name, layout in sorted(layouts.items(), key=lambda item: -ITEM_BYTES[item[1].dtype]):
            entries[name] = (layout, size, size + layout.nbytes)
            size += layout.nbytes
        described = {
            name: {"dtype": _CODES[layout.dtype], "shape": layout.shape, "data_offsets": span}
            for name, (layout, *span) in entries.items()
        }
        self._layouts, self._metadata = layouts, {"format": "pt", **(metadata or {})}
        blank = {CHECKSUM_KEY: 16 * "?"} | self._metadata  # `finish` fills it in
        header = json.dumps({"__metadata__": blank, **described}, separators=(",", ":")).encode()
        header += b" " * (-(8 + len(header)) % DATA_ALIGNMENT)
        self._checksum_offset = 8 + header.index(b"?")
        self._cursors = {name: 8 + len(header) + start for name, (_, start, _) in entries.items()}
        self._ends = {name: 8 + len(header) + stop for name, (_, _, stop) in entries.items()}
        self._hashes = {name: xxhash.xxh3_64() for name in layouts}
        self._path, self._file = path, path.open("wb")
        self._file.write(len(header).to_bytes(8, "little") + header)
        self._file.truncate(8 + len(header) + size)

    def __enter__(self) -> "SafetensorsWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def append(self, name: str, piece: Tensor) -> None:
        piece = piece.cpu().contiguous()
        self._file.seek(self._cursors[name])
        self._cursors[name] += self._file.write(raw_bytes(piece))
        self._file.flush()
        self._hashes[name].update(raw_bytes(piece))

    def append_transposed(self, name: str, runs: Iterable[Tensor]) -> None:
        """Appends one whole matrix, given chunks of the rows of its transpose, from top to bottom."""
        layout, start, done = self._layouts[name], self._cursors[name], 0
        row_bytes = layout.shape[-1] * ITEM_BYTES[layout.dtype]
        for band in _bands(runs):
            data = raw_bytes(strips := band.T.contiguous())
            width = len(data) // len(strips)
            for row in range(len(strips)):
                self._file.seek(start + row * row_bytes + done)
                self._file.write(data[row * width : (row + 1) * width])
            done += width
        self._file.flush()
        self._cursors[name] += done * layout.shape[-2]
        # A checksum takes its bytes in the file's order.
        for piece in FileTensor(OpenFile(self._path), start, (done, layout.shape[-2]), "uint8").pieces():
            self._hashes[name].update(raw_bytes(piece))

    def finish(self) -> dict[str, str]:
        """Makes the file durable, and returns each tensor's checksum."""
        if wrong := [name for name, end in self._ends.items() if self._cursors[name] != end]:
            raise SnugfitError(f"{wrong[0]} did not come to the size planned for it.")
        checksums = {name: digest.hexdigest() for name, digest in self._hashes.items()}
        tensors = {name: (each.dtype, each.shape, checksums[name]) for name, each in self._layouts.items()}
        self._file.seek(self._checksum_offset)
        self._file.write(_checksum(self._metadata, tensors).encode())
        self._file.flush()
        os.fsync(self._file.fileno())
        return checksums


def _bands(runs: Iterable[Tensor]) -> Iterator[Tensor]:
    """Joins chunks of rows, so that each write is of more than a few bytes."""
    held: list[Tensor] = []
    for run in runs:
        held.append(run.to("cpu", copy=True))
        if sum(each.nbytes for each in held) >= BAND_BYTES:
            band, held = torch.cat(held), []
            yield band
    if held:
        yield torch.cat(held)
