"""Preference data: rows with a chosen and a rejected answer (DPO), or with a verdict on one answer (KTO)."""

import re
from collections.abc import Container, Iterable, Mapping
from typing import Any

from snugfit.data.column_checks import checks_answers, leaves
from snugfit.data.columns import Columns, is_blank
from snugfit.spec.errors import InputError

Row = Mapping[str, Any]

SIDES = ("chosen", "rejected")
_SIDE_NAMES = ("{}", "{}_response", "{}_answer", "{}_completion", "{}_messages", "response_{}", "answer_{}", "text_{}")
_PREFERENCES = re.compile(r"(\w+_)?(chosen|rejected)(_(response|answer|completion|messages))?")
_VERDICTS = re.compile(r"labels?|kto_tag|verdict|correctness|(is_)?(desirable|correct|good|accepted|preferred|chosen)")
_GOOD = ("true", "chosen", "accepted", "good", "correct", "right", "desirable", "1", "1.0", "yes")
_BAD = ("false", "rejected", "bad", "incorrect", "wrong", "undesirable")
_BAD_OR_CLASS = ("0", "0.0", "-1", "no")  # in a `label` or `correct` column, these may be a class
_CLASSES, _FLAGS = ("label", "labels", "correct"), ("true", "false", "yes", "no", "0", "1")


def is_judging(name: str) -> bool:
    """Whether a column may hold a side of a pair, or a verdict."""
    return bool(_VERDICTS.fullmatch(name) or _PREFERENCES.fullmatch(name))


def objective_of(rows: Iterable[Any], columns: Columns) -> str:
    """The first row decides, except that verdicts are read until one is bad."""
    for row in rows:
        if not isinstance(row, dict):
            break
        rejected = row.get(pair_columns(row, columns).get("rejected", ""))
        answered = isinstance(rejected, str | list | dict) and not is_blank(rejected) and _word(rejected) not in _FLAGS
        if answered and (checks_answers(columns) or "rejected" in columns.named):
            return "dpo"
        if not (names := _verdict_columns(row, columns)):
            break
        if names[0] in _CLASSES and "verdict" not in columns.named and not checks_answers(columns):
            break
        plain = "verdict" in columns.named or names[0] == "kto_tag"
        if _word(row.get(names[0])) in _BAD + _BAD_OR_CLASS * plain:
            return "kto"
    return "sft"


def pair_columns(row: Container[str], columns: Columns) -> dict[str, str]:
    """The column of each side that the row has."""
    found = {}
    for side in SIDES:
        names = columns.candidates[side] if side in columns.named else [each.format(side) for each in _SIDE_NAMES]
        if present := [name for name in names if name in row]:
            found[side] = present[0]
    return found


def verdict_of(row: Row, columns: Columns, place: str) -> tuple[str, bool]:
    """Its column, and whether it is good."""
    if not (names := _verdict_columns(row, columns)):
        raise InputError(f"{place} has no verdict on an answer, which KTO needs. Name it, as in --columns verdict=ok.")
    if (word := _word(value := row.get(names[0]))) not in _GOOD + _BAD + _BAD_OR_CLASS:
        raise InputError(f"{place} has {names[0]} = {value!s:.40}, where true or false should be.")
    return names[0], word in _GOOD


def preference_fault(row: Row, columns: Columns) -> str:
    """The end of an error message, if learning the row's answer would go against what the row says."""
    pairs = [name for name in row if _PREFERENCES.fullmatch(name) and not is_blank(row[name])]
    if pairs and checks_answers(columns):
        return (
            f"is preference data, with the columns {', '.join(pairs)}, which takes `train --objective dpo`. "
            "To use the preferred answers as any others, name them, as in --columns completion=chosen."
        )
    for name in _verdict_columns(row, columns):
        value = row.get(name)
        is_class = name in _CLASSES and "verdict" not in columns.named
        bad = _BAD if (is_class and not checks_answers(columns)) or isinstance(value, list) else _BAD + _BAD_OR_CLASS
        if any(each.strip(" []").lower() in bad for each in leaves(value)):
            return (
                f"has {name} = {value!s:.40}, which in preference data (KTO) marks an answer to avoid. Give `train "
                f"--objective kto`, leave out those rows, or give {columns.flag(verdict='')} (with no name) if the "
                "column means something else."
            )
    return ""


def _verdict_columns(row: Row, columns: Columns) -> list[str]:
    if not any(name in row for part in ("messages", "completion") for name in columns.candidates[part]):
        return []
    if "verdict" in columns.named:
        return [*columns.candidates["verdict"]]
    return [name for name in row if _VERDICTS.fullmatch(name) and name not in columns.named.values()]


def _word(value: Any) -> str:
    return str(value).strip().lower()
