"""The safetensors container. Its own library maps files and writes them from whole tensors; this does neither."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash
from torch import Tensor

from snugfit.files.tensors import FileTensor, OpenFile, raw_bytes
from snugfit.spec.errors import InputError, SnugfitError
from snugfit.spec.scheme import ITEM_BYTES, Layout

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
MAX_DIMENSIONS = 64  # torch's
DATA_ALIGNMENT = 4096

_CODES = {
    "bool": "BOOL",
    "uint8": "U8",
    "int8": "I8",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "int16": "I16",
    "float16": "F16",
    "bfloat16": "BF16",
    "int32": "I32",
    "float32": "F32",
    "int64": "I64",
    "float64": "F64",
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


def open_safetensors(path: Path) -> dict[str, FileTensor]:
    file = OpenFile(path)
    prefix = os.pread(file.descriptor, 8, 0)
    if prefix == b"version ":
        raise InputError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
    length = int.from_bytes(prefix, "little")
    if length > MAX_HEADER_BYTES or 8 + length > file.size:
        raise InputError(f"{path} is cut short, or is not a safetensors file.")
    try:
        header = json.loads(os.pread(file.descriptor, length, 8))
        header.pop("__metadata__", None)
        return {name: _entry(file, 8 + length, name, entry) for name, entry in header.items()}
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is damaged: its header cannot be read.") from error


def _entry(file: OpenFile, data_start: int, name: str, entry: dict[str, Any]) -> FileTensor:
    if entry["dtype"] not in _DTYPES:
        raise InputError(f"{name} in {file.path} has the dtype {entry['dtype']}, which snugfit cannot read.")
    (start, stop), shape = entry["data_offsets"], tuple(entry["shape"])
    if len(shape) > MAX_DIMENSIONS or any(type(number) is not int or number < 0 for number in (start, stop, *shape)):
        raise ValueError(name)
    tensor = FileTensor(file, data_start + start, shape, _DTYPES[entry["dtype"]])
    if tensor.nbytes != stop - start:
        raise ValueError(name)
    return tensor


class SafetensorsWriter:
    """Writes tensors of known shapes a piece at a time. Each tensor's pieces come in order."""

    def __init__(self, path: Path, layouts: Mapping[str, Layout]) -> None:
        entries, size = {}, 0
        # Widest dtypes first keeps every tensor aligned: the format allows no gaps.
        for name, layout in sorted(layouts.items(), key=lambda item: -ITEM_BYTES[item[1].dtype]):
            entries[name] = (layout, size, size + layout.nbytes)
            size += layout.nbytes
        described = {
            name: {"dtype": _CODES[layout.dtype], "shape": layout.shape, "data_offsets": span}
            for name, (layout, *span) in entries.items()
        }
        header = json.dumps({"__metadata__": {"format": "pt"}, **described}, separators=(",", ":")).encode()
        header += b" " * (-(8 + len(header)) % DATA_ALIGNMENT)
        self._cursors = {name: 8 + len(header) + start for name, (_, start, _) in entries.items()}
        self._ends = {name: 8 + len(header) + stop for name, (_, _, stop) in entries.items()}
        self._hashes = {name: xxhash.xxh3_64() for name in layouts}
        self._file = path.open("wb")
        self._file.write(len(header).to_bytes(8, "little") + header)

    def __enter__(self) -> "SafetensorsWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def append(self, name: str, piece: Tensor) -> None:
        piece = piece.cpu().contiguous()
        self._file.seek(self._cursors[name])
        self._cursors[name] += self._file.write(raw_bytes(piece))
        self._hashes[name].update(raw_bytes(piece))

    def finish(self) -> dict[str, str]:
        """Makes the file durable, and returns each tensor's checksum."""
        if wrong := [name for name, end in self._ends.items() if self._cursors[name] != end]:
            raise SnugfitError(f"{wrong[0]} did not come to the size planned for it.")
        self._file.flush()
        os.fsync(self._file.fileno())
        return {name: digest.hexdigest() for name, digest in self._hashes.items()}
