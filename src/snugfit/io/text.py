"""Reads users' text files, in any encoding and optionally gzipped. Also reads and writes snugfit's small files."""

import codecs
import gzip
import io
import json
import os
import re
import stat
import tempfile
import warnings
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from snugfit.spec.errors import InputError
from snugfit.spec.sizes import KIB, MIB, format_size

MAX_JSON_BYTES = 64 * MIB
# Text unpacks to about 5 times its size, and even rows that repeat a long system prompt to under 200.
MAX_GZIP_RATIO, GZIP_FREE_BYTES = 300, 16 * MIB
PIECE_CHARS, SCAN_CHARS = 8192, 2**18
SAMPLE_BYTES = 16 * KIB  # how much text the encoding is detected from

_FAULT, _MARK_FAULTS = "\ud800", "snugfit-mark"  # no decoder gives a lone surrogate
codecs.register_error(_MARK_FAULTS, lambda error: (_FAULT, getattr(error, "end", 0)))


def check_encoding(encoding: str | None) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), "utf-8" if encoding is None else encoding)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{encoding!r:.40} is not an encoding. Name one such as utf-8, cp1252 or gbk.") from error


class TextFile:
    """Every line ending becomes a newline. Each iteration rereads the file, or a temporary copy of a pipe."""

    def __init__(self, path: Path, max_bytes: int, encoding: str | None = None) -> None:
        check_encoding(encoding)
        self.path, self._max_bytes = path, max_bytes
        try:
            with path.open("rb") as file:
                self._descriptor = _rereadable(file, max_bytes)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        weakref.finalize(self, os.close, self._descriptor)
        self._check_size(os.fstat(self._descriptor).st_size)
        self.encoding = codecs.lookup(encoding or self._detect_encoding()).name
        self._check_text()
        if not encoding and self.encoding != "utf-8":
            warnings.warn(f"{path} is read as {self.encoding}. If that is wrong, give --encoding.", stacklevel=1)

    def pieces(self, chars: int = PIECE_CHARS) -> Iterator[str]:
        """Each but the last has `chars` characters, whatever the encoding."""
        return iter(partial(self._reader().read, chars), "")

    def lines(self, most_chars: int) -> Iterator[str]:
        """A line longer than `most_chars` comes in several pieces."""
        return iter(partial(self._reader().readline, most_chars), "")

    def _bytes(self) -> io.BufferedReader:
        cursor = _Cursor(self)
        return io.BufferedReader(_Unpacked(self, cursor) if os.pread(self._descriptor, 2, 0) == b"\x1f\x8b" else cursor)

    def _reader(self, errors: str = "strict") -> io.TextIOWrapper:
        reader = io.TextIOWrapper(self._bytes(), self.encoding, errors)
        if reader.read(1) == "\ufeff":
            return reader
        return io.TextIOWrapper(self._bytes(), self.encoding, errors)

    def _detect_encoding(self) -> str:
        """Judges by the first non-ASCII lines. If the very first is valid UTF-8, any later error is damage."""
        file = self._bytes()
        for block in iter(partial(file.read, SCAN_CHARS), b""):
            if found := re.search(rb"[\0\x80-\xff]", block):
                text = block[max(found.start() - 64, 0) :] + file.read(SCAN_CHARS)
                break
        else:
            return "utf-8"
        if b"\0" not in text:  # NUL bytes suggest UTF-16, which cannot be split into lines as bytes
            text = b"\n".join(line for line in text.splitlines() if not line.isascii()) + b"\n"
            with suppress(UnicodeDecodeError):
                codecs.getincrementaldecoder("utf-8")().decode(text[: text.index(b"\n") + 1][:SAMPLE_BYTES])
                return "utf-8"
        import chardet  # imported late, as its tables would count against every memory limit

        return chardet.detect(text[:SAMPLE_BYTES], should_rename_legacy=True)["encoding"] or "utf-8"

    def _check_text(self) -> None:
        line = 1
        try:
            for piece in iter(partial(self._reader(_MARK_FAULTS).read, SCAN_CHARS), ""):
                if "\0" in piece:
                    raise InputError(f"{self.path} is not a text file.")
                if _FAULT in piece:
                    line += piece.count("\n", 0, piece.index(_FAULT))
                    raise UnicodeError
                line += piece.count("\n")
        except UnicodeError as error:
            raise InputError(
                f"{self.path}, line {line:,}, is not valid {self.encoding} text. Save it as UTF-8, or give --encoding."
            ) from error

    def _check_size(self, nbytes: int) -> None:
        if nbytes > self._max_bytes:
            most = format_size(self._max_bytes)
            raise InputError(f"{self.path} is larger than the {most} that snugfit reads of such a file.")


class _Cursor(io.RawIOBase):
    """An independent read position in a shared file descriptor, which it keeps open."""

    def __init__(self, owner: TextFile) -> None:
        self._owner, self.offset = owner, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self._owner._descriptor, [buffer], self.offset)
        self.offset += count
        return count


class _Unpacked(io.RawIOBase):
    """The content of a gzip file. A bomb is refused as it unpacks."""

    def __init__(self, owner: TextFile, packed: _Cursor) -> None:
        self._owner, self._packed, self._file = owner, packed, gzip.GzipFile(fileobj=packed)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._file.readinto(buffer)
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"Cannot read {self._owner.path}: {error}.") from error
        self._owner._check_size(done := self._file.tell())
        if done > GZIP_FREE_BYTES + MAX_GZIP_RATIO * self._packed.offset:
            raise InputError(
                f"{self._owner.path} unpacks to more than {MAX_GZIP_RATIO} times its size, as a gzip bomb does. "
                "If it is real data, unpack it first."
            )
        return count


def _rereadable(file: io.BufferedReader, max_bytes: int) -> int:
    """A descriptor that can be reread. A pipe is copied to a temporary file, until it passes `max_bytes`."""
    if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        return os.dup(file.fileno())
    with tempfile.TemporaryFile() as copy:
        while copy.tell() <= max_bytes and (data := file.read(MIB)):
            copy.write(data)
            if not data.strip(b"\0"):
                break  # not text, and perhaps endless, like /dev/zero
        copy.flush()
        return os.dup(copy.fileno())


def read_json(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(min(os.fstat(file.fileno()).st_size, MAX_JSON_BYTES) + 1)
        content = json.loads(data) if len(data) <= MAX_JSON_BYTES else None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object of at most {format_size(MAX_JSON_BYTES)}.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    with _replacing(path) as file:
        json.dump(content, file, indent=1)
        file.write("\n")


def write_text(path: Path, text: str) -> None:
    with _replacing(path) as file:
        file.write(text)


@contextmanager
def _replacing(path: Path) -> Iterator[TextIO]:
    """Atomic and durable: after a crash the file is whole or absent."""
    temporary = path.with_name(path.name + ".draft")
    with temporary.open("w", encoding="utf-8") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)


def sync(path: Path) -> None:
    """Makes a file, or a folder's list of names, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
