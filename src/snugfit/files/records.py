"""The rows of a data file: JSON Lines, JSON, CSV, TSV, Parquet or plain text. None is held whole."""

import csv
import json
import os
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from snugfit.files.text import SCAN_CHARS, TextFile
from snugfit.spec.errors import InputError, summarize
from snugfit.spec.sizes import GIB, KIB

MAX_FILE_BYTES = 256 * GIB
MAX_RECORD_CHARS = 2**21
TITLE_LINES = 30  # that may come before a table's header
KINDS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "table"),
    **dict.fromkeys((".txt", ".md", ".text"), "text"),
    ".parquet": "parquet",
}
_REFUSED = {b"PK\x03\x04": "a workbook or a zip archive", b"\xd0\xcf\x11\xe0": "a workbook", b"ARRO": "an Arrow file"}
_DELIMITERS = ",;\t|"
_LIST = re.compile(r'\s*(\{\s*"(data|rows|train|test|examples|records|items)"\s*:\s*)?\[', re.IGNORECASE)
_GAP = re.compile(r"[\s\ufeff]*")

Usable = Callable[[Collection[str]], int]  # how many of these columns are known, or 0 if they would not do


@dataclass(frozen=True)
class Record:
    value: Any  # a dict has its keys as `column_name` gives them
    place: str  # for messages


def column_name(name: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).replace("\ufeff", "").strip().casefold())


def kind_of(path: Path) -> str | None:
    """By its name."""
    return KINDS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


class DataFile:
    """`kind` is json, table, parquet or text."""

    def __init__(self, path: Path, usable: Usable) -> None:
        self.path, self._usable, magic = path, usable, _magic(path)
        if magic in _REFUSED:
            raise InputError(f"{path} is {_REFUSED[magic]}. Save it as CSV, JSON Lines or Parquet.")
        self.kind = "parquet" if magic == b"PAR1" else kind_of(path)
        if self.kind == "parquet":
            return
        self.text = TextFile(path, MAX_FILE_BYTES)
        if self.kind is None or (self.kind == "text" and self._header("\t", known=2)):  # Excel's "Unicode Text"
            braced = re.match(r'\s*(\{\s*"|\[\s*[{["])', next(self.text.pieces(), ""))
            self.kind = "json" if braced else "table" if self._header(_DELIMITERS, known=2) else "text"

    def records(self) -> Iterator[Record]:
        """Of plain text, each line."""
        read = {"json": self._json, "table": self._table, "parquet": self._parquet}.get(self.kind or "", self._plain)
        for value, place in read():
            fields = {column_name(key): each for key, each in value.items()} if isinstance(value, dict) else value
            yield Record(fields, place)

    def _place(self, line: int) -> str:
        return f"{self.path}, line {line:,}"

    def _lines(self) -> Iterator[str]:
        for number, line in enumerate(self.text.lines(MAX_RECORD_CHARS + 1), 1):
            if len(line) > MAX_RECORD_CHARS:
                raise InputError(f"{self._place(number)}, is longer than {MAX_RECORD_CHARS:,} characters.")
            yield line.lstrip("\ufeff")  # files that were joined have marks in the middle

    def _plain(self) -> Iterator[tuple[str, str]]:
        return ((line.strip(), self._place(number)) for number, line in enumerate(self._lines(), 1) if line.strip())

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

    def _header(self, delimiters: str, known: int = 1) -> tuple[int, str, list[str]] | None:
        """The lines up to and with it, its delimiter and its cells."""
        found = []
        for number, line in enumerate(islice(self.text.lines(16 * KIB), TITLE_LINES), 1):
            for delimiter in delimiters:
                cells = next(csv.reader([line.lstrip("\ufeff# ")], delimiter=delimiter, skipinitialspace=True), [])
                if (count := self._usable([*map(column_name, cells)])) >= known:
                    found.append(((count, sum(map(bool, cells)) > 1), (number, delimiter, cells)))
        return max(found, key=lambda pair: pair[0])[1] if found else None  # a title may have a column's name in it

    def _table(self) -> Iterator[tuple[dict[str, str], str]]:
        tabs_first = self.path.suffix.lower() in (".tsv", ".tab")
        if (header := self._header("\t" * tabs_first + _DELIMITERS)) is None:
            first = next((line.strip() for line in self._lines() if line.strip()), "")
            raise InputError(
                f"{self.path} has no header with columns that snugfit knows. It starts with {first[:100]!r}. "
                "Name them with --columns, as in prompt=Frage,completion=Antwort."
            )
        skipped, delimiter, cells = header
        names = [*map(column_name, cells)]
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise InputError(f"{self._place(skipped)}, has two columns named {twice[0]}.")
        padded = f"{delimiter} " in next(islice(self._lines(), skipped - 1, None))
        for number, row in self._rows(skipped, delimiter, padded):
            if any(cell.strip() for cell in row[len(names) :]):
                raise InputError(
                    f"{self._place(number)}, has {len(row)} cells, but the header has {len(names)}. "
                    f"Put quotes around text with {delimiter!r} in it."
                )
            if any(cell.strip() for cell in row) and [column_name(cell[:100]) for cell in row[: len(names)]] != names:
                yield dict(zip(names, [*row, *[""] * len(names)], strict=False)), self._place(number)

    def _rows(self, skipped: int, delimiter: str, padded: bool) -> Iterator[tuple[int, list[str]]]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))

        def read(quoting: Any) -> Iterator[tuple[int, list[str]]]:
            lines, number = islice(self._lines(), skipped, None), skipped + 1
            reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=padded, strict=True)
            try:
                for row in reader:
                    yield number, row
                    number = skipped + reader.line_num + 1
            except csv.Error as error:
                raise InputError(
                    f"{self._place(number)}, has a quote that is not closed or doubled: {error}."
                ) from error

        if delimiter != "\t":
            return read(csv.QUOTE_MINIMAL)
        # In TSV as programs write it a quote is only a character, and two stray ones would swallow the rows between.
        try:
            spanning = sum("\n" in cell for _, row in read(csv.QUOTE_MINIMAL) for cell in row) > 0
            plain = spanning and len({len(row) for _, row in read(csv.QUOTE_NONE) if any(row)}) == 1
        except InputError:
            plain = True
        return read(csv.QUOTE_NONE if plain else csv.QUOTE_MINIMAL)

    def _parquet(self) -> Iterator[tuple[dict[str, Any], str]]:
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # its own allocator keeps what it frees
        import pyarrow
        from pyarrow.parquet import ParquetFile

        try:
            with ParquetFile(self.path, buffer_size=256 * KIB, pre_buffer=False) as file:
                rows = (row for batch in file.iter_batches(32, use_threads=False) for row in batch.to_pylist())
                yield from ((row, f"{self.path}, row {number:,}") for number, row in enumerate(rows, 1))
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise InputError(f"{self.path} cannot be read as Parquet: {summarize(error)}") from error


def _magic(path: Path) -> bytes:
    try:
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    return b""
