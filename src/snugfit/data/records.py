"""The rows of a data file: JSON Lines, JSON, CSV, TSV, Parquet or plain text. None is held whole."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from snugfit.data.parquet import parquet_rows
from snugfit.data.rows import MAX_RECORD_CHARS, Reading, checked_lines, column_name, line_place
from snugfit.data.tables import DELIMITERS, find_header, table_rows
from snugfit.io.text import SCAN_CHARS, TextFile
from snugfit.spec.errors import InputError
from snugfit.spec.sizes import GIB

MAX_FILE_BYTES = 256 * GIB
KINDS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "table"),
    **dict.fromkeys((".txt", ".md", ".text"), "text"),
    ".parquet": "parquet",
}
_REFUSED = {b"PK\x03\x04": "a workbook or a zip archive", b"\xd0\xcf\x11\xe0": "a workbook", b"ARRO": "an Arrow file"}
_LIST = re.compile(r'\s*(\{\s*"(data|rows|train|test|examples|records|items)"\s*:\s*)?\[', re.IGNORECASE)
_JSON = re.compile(r'\s*(\{\s*"|\[\s*[{["])')
_OBJECTS = re.compile(r'[\s[]*\{\s*"[^"\n]*"\s*:')
_GAP = re.compile(r"[\s\ufeff]*")


@dataclass(frozen=True)
class Record:
    value: Any  # a dict has its keys as `column_name` gives them
    place: str  # the file and line, for error messages


def kind_of(path: Path) -> str | None:
    """The kind of a file, judged by its suffix."""
    return KINDS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


class DataFile:
    """`kind` is json, table, parquet or text."""

    def __init__(self, path: Path, reading: Reading) -> None:
        self.path, self._reading, magic = path, reading, _magic(path)
        if magic in _REFUSED:
            raise InputError(f"{path} is {_REFUSED[magic]}. Save it as CSV, JSON Lines or Parquet.")
        self.kind = "parquet" if magic == b"PAR1" else kind_of(path)
        if self.kind == "parquet":
            return
        self.text = TextFile(path, MAX_FILE_BYTES, reading.encoding)
        if self.kind is None or (self.kind == "text" and not path.name.lower().endswith((".md", ".md.gz"))):
            self.kind = self._kind_by_content(named_text=self.kind == "text")

    def _kind_by_content(self, named_text: bool) -> str:
        """A file that is named as text needs stronger evidence, since prose can look like a header."""
        if (_OBJECTS if named_text else _JSON).match(next(self.text.pieces(), "")):
            return "json"
        header = find_header(self.text, DELIMITERS, self._reading.usable, known=2)
        # Excel saves "Unicode Text" as .txt, with tabs and any titles.
        return "table" if header and (not named_text or header.line == 1 or header.delimiter == "\t") else "text"

    def records(self) -> Iterator[Record]:
        """In plain text, each line is a record."""
        for value, place in self._rows():
            fields = {column_name(key): each for key, each in value.items()} if isinstance(value, dict) else value
            yield Record(fields, place)

    def _rows(self) -> Iterator[tuple[Any, str]]:
        if self.kind == "parquet":
            return parquet_rows(self.path, self._reading)
        if self.kind == "table":
            return table_rows(self.text, self._reading.usable)
        return self._json() if self.kind == "json" else self._plain()

    def _place(self, line: int) -> str:
        return line_place(self.text, line)

    def _plain(self) -> Iterator[tuple[str, str]]:
        return (
            (line.strip(), self._place(number))
            for number, line in enumerate(checked_lines(self.text), 1)
            if line.strip()
        )

    def _json(self) -> Iterator[tuple[Any, str]]:
        start = next(self.text.pieces(), "")
        # Each line of JSON Lines may itself be a list, or start with one.
        if (listed := _LIST.match(start)) and not self._is_by_lines():
            return self._streamed(listed.end(), "]")
        if re.match(r"\s*\{[ \t]*\n", start):
            return self._streamed(0, "")
        return ((self._parsed(line, place), place) for line, place in self._plain() if not line.startswith(("#", "//")))

    def _is_by_lines(self) -> bool:
        try:
            (first, place), _ = islice(self._plain(), 2)
            self._parsed(first, place)
        except ValueError:  # only one line, or a first one that is too long or not whole
            return False
        return True

    def _parsed(self, line: str, place: str) -> Any:
        try:
            return json.loads(line.removesuffix(","), strict=False)
        except (ValueError, RecursionError) as error:
            where = f"{error.msg} at column {error.colno:,}" if isinstance(error, json.JSONDecodeError) else error
            raise InputError(f"{place} is not valid JSON: {where}.") from error

    def _streamed(self, at: int, closer: str) -> Iterator[tuple[Any, str]]:
        """The values from character `at` on, up to `closer` or without one to the end."""
        # Not ijson: its errors name no line, and it refuses NaN and raw newlines in strings, which exports have.
        pieces, decoder = self.text.pieces(SCAN_CHARS), json.JSONDecoder(strict=False)
        held, item = next(pieces), 0
        line = 1 + held.count("\n", 0, at)
        while True:
            start = _GAP.match(held, at).end()  # type: ignore[union-attr]
            line, at = line + held.count("\n", at, start), start
            if item and held.startswith(",", at):
                at += 1
                continue
            if closer and held.startswith(closer, at):
                self._check_end(held[at + 1 :] + next(pieces, ""), line)
                return
            try:
                value, stop = decoder.raw_decode(held, at)
            except (ValueError, RecursionError) as error:
                if len(held) - at <= MAX_RECORD_CHARS and (more := next(pieces, "")):
                    held, at = held[at:] + more, 0
                    continue
                if at == len(held) and not closer:
                    return
                raise self._broken(error, held, at, line) from error
            item += 1
            yield value, f"{self._place(line)}, item {item:,}"
            line, at = line + held.count("\n", at, stop), stop

    def _check_end(self, rest: str, line: int) -> None:
        if re.search(r"[\[{]", rest):
            raise InputError(f"{self._place(line)}: more data follows the list. Save one list, or JSON Lines.")

    def _broken(self, error: Exception, held: str, at: int, line: int) -> InputError:
        position = getattr(error, "pos", at)
        endless = position >= len(held) - 16 or "Unterminated" in str(error)
        if endless and len(held) - at > MAX_RECORD_CHARS:
            return InputError(
                f"{self._place(line)}, starts an item that is longer than {MAX_RECORD_CHARS:,} characters."
            )
        cause = "it ends early" if endless else getattr(error, "msg", "it is nested too deeply")
        return InputError(f"{self._place(line + held.count(chr(10), at, position))} is not valid JSON: {cause}.")


def _magic(path: Path) -> bytes:
    try:
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    return b""
