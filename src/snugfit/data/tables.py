"""CSV and TSV as spreadsheets and programs write them."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any

from snugfit.data.rows import MAX_RECORD_CHARS, Usable, checked_lines, column_name, line_place
from snugfit.io.text import TextFile
from snugfit.spec.errors import InputError
from snugfit.spec.sizes import KIB

TITLE_LINES = 30  # that may come before a table's header
DELIMITERS = ",;\t|"
_REMARK = re.compile(r"""#|sep=|"?[^,;\t|:]{1,40}:[\s,;|"]""")  # a comment, or metadata such as "Source: survey"


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    names: list[str]
    known: int  # how many of the names snugfit has a use for


def find_header(text: TextFile, delimiters: str, usable: Usable, known: int = 1) -> Header | None:
    """The first line with `known` usable names. Only titles may come before it, so it is never a row of data."""
    lines = [line.lstrip("\ufeff") for line in islice(text.lines(16 * KIB), TITLE_LINES)]
    found = []
    for delimiter in delimiters:
        rows = [next(csv.reader([line.lstrip("# ")], delimiter=delimiter, skipinitialspace=True), []) for line in lines]
        for index, cells in enumerate(rows):
            names = [*map(column_name, cells)]
            if (count := usable(names)) >= known and _only_titles(lines[:index], rows[:index], cells, count):
                found.append(Header(index + 1, delimiter, names, count))
    # A title may have a column's name in it too, but a header has more of them.
    return max(found, key=lambda header: (header.known, sum(map(bool, header.names)) > 1, -header.line), default=None)


def _only_titles(lines: list[str], rows: list[list[str]], header: list[str], known: int) -> bool:
    """Whether the rows above a header are titles and remarks, and not an earlier header with its data."""
    width = _filled(header)
    above = [row for line, row in zip(lines, rows, strict=True) if not _REMARK.match(line)]
    if not (titles := [count for count in map(_filled, above) if count]):
        return True
    set_apart = not _filled(above[-1])
    # A title is narrower than the header. Only the last may be as wide, and then a blank line must follow it.
    if max(titles[:-1] if set_apart and known > 1 else titles, default=0) >= width:
        return False
    # Two nearly full rows directly above it are a table that lacks some cells.
    if sum(len(row) >= width and _filled(row) >= width - 1 for row in takewhile(_filled, reversed(above))) > 1:
        return False
    # With one known name, it may as well be a value under an earlier header.
    return known > 1 or width > 2 or set_apart or len(rows[0]) > 1


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def table_rows(text: TextFile, usable: Usable) -> Iterator[tuple[dict[str, str], str]]:
    tabs_first = text.path.suffix.lower() in (".tsv", ".tab")
    if (header := find_header(text, "\t" * tabs_first + DELIMITERS, usable)) is None:
        first = next((line.strip() for line in checked_lines(text) if line.strip()), "")
        raise InputError(
            f"{text.path} has no header with columns that snugfit knows. It starts with {first[:100]!r}. "
            "Name them with --columns, as in prompt=Frage,completion=Antwort, and remove any rows above the header."
        )
    names, delimiter = header.names, header.delimiter
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{line_place(text, header.line)}, has two columns named {twice[0]}.")
    padded = f"{delimiter} " in next(islice(checked_lines(text), header.line - 1, None))
    for number, row in _rows(text, header.line, delimiter, padded):
        if any(cell.strip() for cell in row[len(names) :]):
            raise InputError(
                f"{line_place(text, number)}, has {len(row)} cells, but the header has {len(names)}. "
                f"Put quotes around text with {delimiter!r} in it."
            )
        repeats_header = [column_name(cell[:100]) for cell in row[: len(names)]] == names and (
            len(names) > 1 or row[0] == next(islice(checked_lines(text), header.line - 1, None)).strip()
        )
        closes_fence = row == ["```"] and len(names) > 1  # of a table that was copied out of Markdown
        if any(cell.strip() for cell in row) and not (repeats_header or closes_fence):
            yield dict(zip(names, [*row, *[""] * len(names)], strict=False)), line_place(text, number)


def _rows(text: TextFile, skipped: int, delimiter: str, padded: bool) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))

    def read(quoting: Any) -> Iterator[tuple[int, list[str]]]:
        lines, number = islice(checked_lines(text), skipped, None), skipped + 1
        reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=padded, strict=True)
        try:
            for row in reader:
                yield number, row
                number = skipped + reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{line_place(text, number)}, has a quote that is not closed or doubled: {error}."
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
