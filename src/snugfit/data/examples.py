"""Turns rows of any supported shape into examples. Training, `run --input` and calibration all read these."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from snugfit.data.column_checks import ReadRow, is_checked
from snugfit.data.columns import Columns, is_blank
from snugfit.data.messages import as_messages, linked
from snugfit.data.pairs import read_pair
from snugfit.data.preferences import is_judging, objective_of, pair_columns, preference_fault, verdict_of
from snugfit.data.records import DataFile, Record
from snugfit.data.rows import Reading
from snugfit.data.shapes import Example, parts_of, take_example
from snugfit.spec.errors import InputError


@dataclass(frozen=True)
class DataOptions:
    columns: str | Mapping[str, str] | None = None
    encoding: str | None = None
    limit_bytes: int | None = None  # the process's memory limit, if the user gave one
    learning: bool = False  # the data is for training, so unread or rejected answers are refused
    objective: str = "sft"  # that the rows are read for, or auto


class Data:
    """Files of examples, read again on each iteration."""

    def __init__(self, name: str, paths: Sequence[Path], options: DataOptions, pinned: str | None = None) -> None:
        """`pinned` names a dataset on the Hub at the commit that these files are from."""
        self.pinned = pinned
        self.name, self._paths, self._options, self._columns = name, paths, options, Columns(options.columns)
        self.file_count = len(paths)
        self._reading = Reading(self._usable, self._wanted, options.encoding, options.limit_bytes)
        self._only = DataFile(paths[0], self._reading) if len(paths) == 1 else None  # kept open, as it may be a pipe

    @cached_property
    def objective(self) -> str:
        if self._options.objective != "auto":
            return self._options.objective
        rows = (record.value for file in self.files() for record in file.records())
        return objective_of((row for row in rows if not self._is_empty(row)), self._columns)

    def without(self, other: "Data") -> "Data":
        """This data without the files of the held-out data."""
        theirs = {path.resolve() for path in other._paths}
        rest = [path for path in self._paths if path.resolve() not in theirs]
        if not rest:
            raise InputError(f"{self.name} is the held-out data too. Give --eval-data examples that are not learned.")
        options = replace(self._options, objective=self.objective)
        return Data(self.name, rest, options, self.pinned) if len(rest) < len(self._paths) else self

    def files(self) -> Iterator[DataFile]:
        return iter([self._only]) if self._only else (DataFile(path, self._reading) for path in self._paths)

    def __iter__(self) -> Iterator[Example]:
        """In a plain text file, each line is an example."""
        return (example for file in self.files() for example in self.examples(file))

    def examples(self, file: DataFile) -> Iterator[Example]:
        for record in file.records():
            if not self._is_empty(record.value):
                read = {"sft": self._example, "dpo": self._pair, "kto": self._judged}[self.objective]
                yield read(record, file.kind == "table")

    def _is_empty(self, row: Any) -> bool:
        blank = isinstance(row, dict) and all(map(is_blank, row.values()))
        return blank and (not row or self._usable(row) > 0)

    def _usable(self, names: Collection[str]) -> int:
        """Both sides of a pair make an example too."""
        paired = self._options.learning and len(pair_columns(names, self._columns)) == 2
        return self._columns.usable(names) + 2 * paired

    def _wanted(self, name: str) -> bool:
        learning = self._options.learning
        return (
            name in self._columns.known or is_checked(name, self._columns, learning) or (learning and is_judging(name))
        )

    def _pair(self, record: Record, in_table: bool) -> Example:
        return read_pair(record.value if isinstance(record.value, dict) else {}, self._columns, in_table, record.place)

    def _judged(self, record: Record, in_table: bool) -> Example:
        """The verdict on a whole conversation is on its last answer."""
        row = record.value if isinstance(record.value, dict) else {}
        name, good = verdict_of(row, self._columns, record.place)
        example = self._example(record, in_table)
        given = example.given or max(example.answers, default=0)
        return replace(example, given=given, good=good, columns=(*example.columns, name))

    def _example(self, record: Record, in_table: bool) -> Example:
        row, place, columns, learning = record.value, record.place, self._columns, self._options.learning
        if isinstance(row, str):
            return Example(place, text=row)
        if isinstance(row, list):
            return Example(place, linked(as_messages(row, place), None))
        if isinstance(row, dict) and "role" in row and "content" in row and not columns.named:
            raise InputError(f'{place} is a single message. Give each conversation as {{"messages": [...]}}.')
        if isinstance(row, dict) and learning and self.objective == "sft" and (fault := preference_fault(row, columns)):
            raise InputError(f"{place} {fault}")
        if not isinstance(row, dict) or not columns.usable(row):
            has = f"has the columns {', '.join(row)[:200]}, and " if isinstance(row, dict) else ""
            raise InputError(
                f"{place} {has}holds no prompt, messages or text. "
                "Name the columns with --columns, as in prompt=Frage,completion=Antwort."
            )
        picked = columns.pick(row)
        parts = parts_of(row, picked, in_table, place)
        example = take_example(parts, picked.keys(), place)
        picked = {part: name for part, name in picked.items() if part not in parts}
        judged = {"verdict": verdict_of(row, columns, place)[0]} if self.objective == "kto" else {}
        read = ReadRow(row, columns, picked | judged, example.messages, example.text)
        prompt_fault = read.prompt_fault()
        if learning and (fault := prompt_fault or read.answer_fault()):
            raise InputError(f"{place} {fault}")
        used = tuple(name for name in picked.values() if not is_blank(row[name]))
        messages = linked(example.messages, example.tools)
        return replace(example, messages=messages, columns=used, prompt_fault=prompt_fault)
