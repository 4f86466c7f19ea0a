"""What the readers of data files share."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from snugfit.io.text import TextFile
from snugfit.spec.errors import InputError

MAX_RECORD_CHARS = 2**21

Usable = Callable[[Collection[str]], int]  # how many of these columns are known, or 0 if they make no example


@dataclass(frozen=True)
class Reading:
    usable: Usable
    wanted: Callable[[str], bool]  # whether a column's values are needed
    encoding: str | None
    limit_bytes: int | None  # the process's memory limit, if the user gave one


def column_name(name: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).replace("\ufeff", "").strip().casefold())


def line_place(text: TextFile, line: int) -> str:
    return f"{text.path}, line {line:,}"


def checked_lines(text: TextFile) -> Iterator[str]:
    for number, line in enumerate(text.lines(MAX_RECORD_CHARS + 1), 1):
        if len(line) > MAX_RECORD_CHARS:
            raise InputError(f"{line_place(text, number)}, is longer than {MAX_RECORD_CHARS:,} characters.")
        yield line.lstrip("\ufeff")  # files that were joined have byte order marks in the middle
