"""Text and JSON as people's editors save them."""

import codecs
import io
import json
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from snugfit.spec.errors import InputError
from snugfit.spec.sizes import MIB, format_size

MAX_JSON_BYTES = 64 * MIB
PIECE_CHARS = 8192

_UTF8_SEQUENCE = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class TextFile:
    """UTF-8, UTF-16, UTF-32 or Windows-1252, with every line ending turned into a newline.

    Only its bytes are held. As one string, a text with a single emoji in it would take four times as much.
    """

    def __init__(self, path: Path, max_bytes: int) -> None:
        try:
            with path.open("rb") as file:
                too_large = os.fstat(file.fileno()).st_size > max_bytes
                self._data = b"" if too_large else file.read(max_bytes + 1)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        if too_large or len(self._data) > max_bytes:
            raise InputError(f"{path} is larger than the {format_size(max_bytes)} that snugfit reads of such a file.")
        self._encoding = _encoding(self._data)
        try:
            binary = any("\0" in piece for piece in self.pieces())
        except UnicodeError as error:
            raise InputError(f"{path} is not valid {self._encoding} text. Save it as UTF-8.") from error
        if binary:
            raise InputError(f"{path} is not a text file.")

    def pieces(self, chars: int = PIECE_CHARS) -> Iterator[str]:
        """Each but the last has `chars` characters, whatever the encoding."""
        return iter(partial(self._reader().read, chars), "")

    def lines(self, most_chars: int) -> Iterator[str]:
        """A longer line comes in several."""
        return iter(partial(self._reader().readline, most_chars), "")

    @property
    def nbytes(self) -> int:
        return len(self._data)

    def _reader(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(io.BytesIO(self._data), self._encoding)


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    even, odd = data[0:4096:2].count(0), data[1:4096:2].count(0)
    # UTF-16 without a mark: the high byte of ASCII is zero. A stray NUL or two is not that.
    if max(even, odd) > max(8 * min(even, odd), len(data[:4096]) // 16):
        return "utf-16-be" if even > odd else "utf-16-le"
    # Windows-1252 next to never forms a UTF-8 sequence. A file that has some is damaged UTF-8.
    return "utf-8" if data.isascii() or _UTF8_SEQUENCE.search(data) else "cp1252"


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
