"""Text and JSON as people's editors save them."""

import codecs
import gzip
import io
import json
import os
import re
import stat
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from snugfit.spec.errors import InputError
from snugfit.spec.sizes import MIB, format_size

MAX_JSON_BYTES = 64 * MIB
PIECE_CHARS, SCAN_CHARS = 8192, 2**18

_FAULT, _MARK_FAULTS = "\ud800", "snugfit-mark"  # no decoder gives a lone surrogate
codecs.register_error(_MARK_FAULTS, lambda error: (_FAULT, getattr(error, "end", 0)))

_UTF8_SEQUENCE = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
_HIGH_RUN = re.compile(rb"[\x80-\xff]{3,}")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class TextFile:
    """UTF-8, UTF-16, UTF-32 or Windows-1252, perhaps in gzip, with every line ending turned into a newline.

    It is read again on each pass. What can be read only once, such as a pipe, is first copied to a temporary file.
    """

    def __init__(self, path: Path, max_bytes: int) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                self._descriptor = _lasting(file, max_bytes)
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
        weakref.finalize(self, os.close, self._descriptor)
        self.nbytes = os.fstat(self._descriptor).st_size
        if self.nbytes > max_bytes:
            raise InputError(f"{path} is larger than the {format_size(max_bytes)} that snugfit reads of such a file.")
        self._encoding = _marked(os.pread(self._descriptor, 4096, 0)) or "utf-8"
        # Windows-1252 next to never forms a UTF-8 sequence. A file that has some is damaged UTF-8.
        if (line := self._first_fault()) and self._encoding == "utf-8" and not self._has_utf8():
            start = os.pread(self._descriptor, SCAN_CHARS, 0)
            # Other alphabets' code pages give runs of high bytes, and would come out as nonsense.
            if sum(map(len, _HIGH_RUN.findall(start))) <= sum(byte > 127 for byte in start) // 2:
                self._encoding = "cp1252"
                line = self._first_fault()
        if line:
            raise InputError(f"{path}, line {line:,}, is not valid {self._encoding} text. Save it as UTF-8.")

    def pieces(self, chars: int = PIECE_CHARS) -> Iterator[str]:
        """Each but the last has `chars` characters, whatever the encoding."""
        return iter(partial(self._reader().read, chars), "")

    def lines(self, most_chars: int) -> Iterator[str]:
        """A longer line comes in several."""
        return iter(partial(self._reader().readline, most_chars), "")

    def _reader(self, errors: str = "strict") -> io.TextIOWrapper:
        return io.TextIOWrapper(io.BufferedReader(_Cursor(self, self._descriptor)), self._encoding, errors)

    def _first_fault(self) -> int:
        """The line where decoding fails, or 0."""
        line = 1
        for piece in iter(partial(self._reader(_MARK_FAULTS).read, SCAN_CHARS), ""):
            if "\0" in piece:
                raise InputError(f"{self.path} is not a text file.")
            if (at := piece.find(_FAULT)) >= 0:
                return line + piece.count("\n", 0, at)
            line += piece.count("\n")
        return 0

    def _has_utf8(self) -> bool:
        starts = range(0, self.nbytes, SCAN_CHARS)
        return any(_UTF8_SEQUENCE.search(os.pread(self._descriptor, SCAN_CHARS + 3, start)) for start in starts)


class _Cursor(io.RawIOBase):
    """A place of its own in a shared file, which it keeps open."""

    def __init__(self, owner: TextFile, descriptor: int) -> None:
        self._owner, self._descriptor, self._offset = owner, descriptor, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self._descriptor, [buffer], self._offset)
        self._offset += count
        return count


def _lasting(file: io.BufferedReader, max_bytes: int) -> int:
    """A descriptor for its bytes, or for more than `max_bytes` of them."""
    zipped = file.peek(2)[:2] == b"\x1f\x8b"
    if not zipped and stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        return os.dup(file.fileno())
    source = gzip.GzipFile(fileobj=file) if zipped else file
    with tempfile.TemporaryFile() as copy:
        while copy.tell() <= max_bytes and (data := source.read(MIB)):
            copy.write(data)
            if not data.strip(b"\0"):
                break  # no text, and perhaps no end
        copy.flush()
        return os.dup(copy.fileno())


def _marked(start: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    even, odd = start[0::2].count(0), start[1::2].count(0)
    # UTF-16 without a mark: the high byte of ASCII is zero. A stray NUL or two is not that.
    if max(even, odd) > max(8 * min(even, odd), len(start) // 16):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads("".join(TextFile(path, MAX_JSON_BYTES).pieces()))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Atomic and durable: after a crash the file is whole or absent."""
    draft = path.with_name(path.name + ".draft")
    with draft.open("w", encoding="utf-8") as file:
        json.dump(content, file, indent=1)
        file.write("\n")
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def sync(path: Path) -> None:
    """Makes a file, or a folder's list of names, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
