"""Reads a row with a chosen and a rejected answer. Each is an answer to the row's prompt, or has its own."""

import re
from dataclasses import replace
from typing import Any

from snugfit.data.chat_template import common_length
from snugfit.data.column_checks import ReadRow
from snugfit.data.columns import Columns
from snugfit.data.messages import as_messages, linked
from snugfit.data.preferences import SIDES, Row, pair_columns
from snugfit.data.shapes import Example, completion_of, is_answer, parts_of, take_example
from snugfit.spec.errors import InputError

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")  # in a transcript, as Anthropic's HH-RLHF has them


def read_pair(row: Row, columns: Columns, in_table: bool, place: str) -> Example:
    sides, picked = pair_columns(row, columns), columns.pick(row)
    if "rejected" not in sides or not ("chosen" in sides or {"messages", "completion"} & picked.keys()):
        raise InputError(
            f"{place} has no chosen and rejected answers, which DPO needs. Name their columns, as in "
            "--columns chosen=better,rejected=worse."
        )
    if flags := [name for name in sides.values() if isinstance(row[name], bool)]:
        raise InputError(f"{place} has {flags[0]} = {row[flags[0]]}, where an answer should be.")
    parts = parts_of(row, picked | sides, in_table, place)
    answers: list[Any] = [parts.pop(side, "") if side in sides else None for side in SIDES]
    if picked.keys() <= {"system", "tools"} and all(isinstance(each, str) for each in answers):
        parts, answers = _with_own_prompt(parts, answers)
    (chosen, unread), (rejected, _) = (_answered(parts, answer, place) for answer in answers)
    read = {part: name for part, name in picked.items() if part not in unread}
    others = {name: value for name, value in row.items() if name not in sides.values()}
    if fault := ReadRow(others, columns, read, chosen.messages, "").prompt_fault():
        raise InputError(f"{place} {fault}")
    given = min(common_length(chosen.messages, rejected.messages), len(chosen.messages) - 1)
    used = (*(name for part, name in read.items() if part in parts), *sides.values())
    return replace(chosen, given=given, columns=used, rejected=replace(rejected, given=given))


def _with_own_prompt(parts: dict[str, Any], texts: list[str]) -> tuple[dict[str, Any], list[Any]]:
    """Two transcripts become conversations. Of other texts, the whole words that both start with are the prompt."""
    if all(_SPEAKER.match(text) for text in texts):
        turns = (zip(found[1::2], found[2::2], strict=True) for found in map(_SPEAKER.split, texts))
        return parts, [[{"role": role, "content": said.strip()} for role, said in own] for own in turns]
    shared = texts[0][: common_length(*texts)]
    cut = len(shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)].rstrip())
    return parts | {"prompt": shared[:cut]}, [text[cut:] for text in texts]


def _answered(parts: dict[str, Any], answer: Any, place: str) -> tuple[Example, set[str]]:
    """With `answer` in place of the row's own, unless it is None. And the parts that it leaves unread."""
    own = {part: value for part, value in parts.items() if answer is None or part not in ("completion", "reasoning")}
    if isinstance(answer, list) and answer and not is_answer(completion_of(answer[:1], place)[0]):
        own["messages"] = answer
    elif answer is not None and "messages" in own:
        asked = as_messages(own["messages"], place)
        own["messages"] = asked[: -1 if asked and is_answer(asked[-1]) else None] + completion_of(answer, place)
    elif answer is not None:
        own["completion"] = answer
    example = take_example(own, ("prompt", "completion"), place)
    return replace(example, messages=linked(example.messages, example.tools)), {*own}
