"""Turns rows of any supported shape into examples. Training, `run --input` and calibration all read these."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from snugfit.data.chat_template import common_length
from snugfit.data.column_checks import ReadRow, is_checked
from snugfit.data.columns import Columns, is_blank
from snugfit.data.messages import Message, as_list, as_messages, as_text, as_tools, linked, messages_in_cell
from snugfit.data.preferences import is_judging, objective_of, pair_columns, preference_fault, verdict_of
from snugfit.data.records import DataFile, Record
from snugfit.data.rows import Reading, column_name
from snugfit.spec.errors import InputError


@dataclass(frozen=True)
class Example:
    """A conversation, or with no messages a plain text."""

    place: str
    messages: list[Message] = field(default_factory=list)
    text: str = ""
    given: int = 0  # how many leading messages are the prompt; assistant turns among them are not learned
    tools: list[Any] | None = None
    columns: tuple[str, ...] = ()  # the columns that it was read from
    prompt_fault: str = ""  # says which part of the prompt was left unread; calibration does not mind
    rejected: "Example | None" = None  # for DPO: the same prompt, with the worse answer
    good: bool = True  # for KTO

    @property
    def answers(self) -> list[int]:
        """The indices of the messages that count in the loss."""
        spoken = ((i, m) for i, m in enumerate(self.messages) if i >= self.given and m["role"] == "assistant")
        return [i for i, m in spoken if _says_anything(m) and m.get("weight") != 0]

    def prompt(self) -> list[Message]:
        """The messages without the final answer."""
        if self.prompt_fault:
            raise InputError(f"{self.place} {self.prompt_fault}")
        messages = list(self.messages or [{"role": "user", "content": self.text}])
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        if not messages or not (messages[-1]["content"].strip() or messages[-1]["role"] == "tool"):
            raise InputError(f"{self.place} holds an empty prompt.")
        return messages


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
        self._reading = Reading(self._columns.usable, self._wanted, options.encoding, options.limit_bytes)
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
        return blank and (not row or self._columns.usable(row) > 0)

    def _wanted(self, name: str) -> bool:
        learning = self._options.learning
        return (
            name in self._columns.known or is_checked(name, self._columns, learning) or (learning and is_judging(name))
        )

    def _pair(self, record: Record, in_table: bool) -> Example:
        """Each side is an answer to the row's prompt, or a whole conversation or text."""
        row, place = record.value if isinstance(record.value, dict) else {}, record.place
        sides, picked = pair_columns(row, self._columns), self._columns.pick(row)
        if "rejected" not in sides or not ("chosen" in sides or {"messages", "completion"} & picked.keys()):
            raise InputError(
                f"{place} has no chosen and rejected answers, which DPO needs. Name their columns, as in "
                "--columns chosen=better,rejected=worse."
            )
        parts = _parts(row, picked | sides, in_table, place)
        answers: list[Any] = [parts.pop(side, "") if side in sides else None for side in ("chosen", "rejected")]
        if not {"messages", "prompt"} & parts.keys() and all(isinstance(each, str) for each in answers):
            parts["prompt"], answers = _split_shared(answers)
        chosen, rejected = (_answered(dict(parts), answer, place) for answer in answers)
        # The other columns may repeat either answer, but a prompt that neither has would be lost.
        unread = {
            part: name for part, name in picked.items() if part != "prompt" or not _is_conversation(answers[1], place)
        }
        others = {name: value for name, value in row.items() if name not in sides.values()}
        if fault := ReadRow(others, self._columns, unread, chosen.messages, "").prompt_fault():
            raise InputError(f"{place} {fault}")
        given = min(common_length(chosen.messages, rejected.messages), len(chosen.messages) - 1)
        used = (*(name for part, name in picked.items() if part in parts), *sides.values())
        return replace(chosen, given=given, columns=used, rejected=replace(rejected, given=given))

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
        parts = _parts(row, picked, in_table, place)
        example = _take_example(parts, picked.keys(), place)
        picked = {part: name for part, name in picked.items() if part not in parts}
        judged = {"verdict": verdict_of(row, columns, place)[0]} if self.objective == "kto" else {}
        read = ReadRow(row, columns, picked | judged, example.messages, example.text)
        prompt_fault = read.prompt_fault()
        if learning and (fault := prompt_fault or read.answer_fault()):
            raise InputError(f"{place} {fault}")
        used = tuple(name for name in picked.values() if not is_blank(row[name]))
        messages = linked(example.messages, example.tools)
        return replace(example, messages=messages, columns=used, prompt_fault=prompt_fault)


def _parts(row: Mapping[str, Any], picked: Mapping[str, str], in_table: bool, place: str) -> dict[str, Any]:
    parts = {part: row[name] for part, name in picked.items() if not is_blank(row[name])}
    turns = parts.keys() & {"prompt", "completion", "chosen", "rejected"} if in_table else ()
    return parts | {part: messages_in_cell(parts[part], place) for part in turns}


def _split_shared(texts: list[str]) -> tuple[str, list[str]]:
    """The whole words that they start with, and the rest of each."""
    shared = texts[0][: common_length(*texts)]
    cut = len(shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)].rstrip())
    return shared[:cut], [text[cut:] for text in texts]


def _is_conversation(value: Any, place: str) -> bool:
    return isinstance(value, list) and bool(value) and not _is_answer(_completion(value[:1], place)[0])


def _answered(parts: dict[str, Any], answer: Any, place: str) -> Example:
    """With `answer` in place of the row's own, unless it is None."""
    if answer is not None:
        parts = {part: value for part, value in parts.items() if part not in ("completion", "reasoning")}
        if _is_conversation(answer, place):
            parts["messages"] = answer
        elif "messages" in parts:
            asked = as_messages(parts["messages"], place)
            parts["messages"] = asked[: -1 if asked and _is_answer(asked[-1]) else None] + _completion(answer, place)
        else:
            parts["completion"] = answer
    example = _take_example(parts, ("prompt", "completion"), place)
    return replace(example, messages=linked(example.messages, example.tools))


def _take_example(parts: dict[str, Any], present: Collection[str], place: str) -> Example:
    """Removes from `parts` each one that it uses. `present` also names the parts that are blank in this row."""
    whole = "messages" in parts
    if not whole and ("prompt" not in present or ("text" in parts and "completion" not in present)):
        return Example(place, text=as_text(parts.pop("text", ""), place))
    tools = as_tools(parts.pop("tools"), _skippable("tools", place)) or None if "tools" in parts else None
    messages = _take_prompt(parts, place)
    given = 0 if whole else len(messages)
    if "completion" in (parts if whole else present) and not (whole and messages[-1:] and _is_answer(messages[-1])):
        given, answer = len(messages), _completion(parts.pop("completion", ""), place)
        messages += answer[given:] if answer[:given] == messages else answer  # it may repeat the prompt
    last = next(filter(_is_answer, reversed(messages[given:])), None)
    if "reasoning" in parts and last and "reasoning_content" not in last:
        last["reasoning_content"] = as_text(parts.pop("reasoning"), place)
    return Example(place, messages, given=given, tools=tools)


def _take_prompt(parts: dict[str, Any], place: str) -> list[Message]:
    if "messages" in parts or isinstance(parts.get("prompt"), list):
        messages = as_messages(parts.pop("messages" if "messages" in parts else "prompt"), place)
    else:
        if isinstance(lines := parts.get("input"), list):  # such as the choices of a question
            listed = ([line] if isinstance(line, dict) else line for line in lines)
            parts["input"] = "\n".join(as_text(line, _skippable("input", place)) for line in listed)
        places = {"prompt": place, "input": _skippable("input", place)}
        prompt = "\n\n".join(as_text(parts.pop(part), at) for part, at in places.items() if part in parts)
        messages = _history(parts.pop("history", []), _skippable("history", place))
        messages.append({"role": "user", "content": prompt})
    if "system" in parts and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, {"role": "system", "content": as_text(parts.pop("system"), _skippable("system", place))})
    return messages


def _completion(value: Any, place: str) -> list[Message]:
    """From messages, from one message, or from the content of one."""
    listed = value if isinstance(value, list) else [value]
    has_roles = isinstance(listed[0], dict) and {"role", "from"} & {*map(column_name, listed[0])}
    return as_messages(listed if has_roles else [{"role": "assistant", "content": value}], place)


def _skippable(part: str, place: str) -> str:
    """The place of an optional part, for an error about its value."""
    return f"{place}, in its {part} (which --columns {part}= skips),"


def _is_answer(message: Message) -> bool:
    return bool(message["role"] == "assistant")


def _history(history: Any, place: str) -> list[Message]:
    """Reads a history, which holds either messages or [prompt, answer] pairs."""
    turns = as_list(history, place)
    if all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        roles = ("user", "assistant")
        turns = [{"role": role, "content": text} for turn in turns for role, text in zip(roles, turn, strict=True)]
    return as_messages(turns, place)


def _says_anything(message: Message) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls") or message.get("reasoning_content"))
