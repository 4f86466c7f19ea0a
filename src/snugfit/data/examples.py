"""Examples from rows, in whichever shape the rows have. Training, `run --input` and calibration all read these."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from snugfit.data.messages import Message, as_list, as_messages, as_text, as_tools, linked
from snugfit.data.records import DataFile, Record
from snugfit.data.rows import Reading, column_name
from snugfit.spec.errors import InputError

# For each part of an example, the columns that may hold it. The first that a row has is the one used.
COLUMNS = {
    "messages": ("messages", "conversations", "conversation", "dialogue", "chat"),
    "prompt": ("prompt", "question", "instruction", "query", "problem", "user", "input"),
    "completion": ("completion", "answer", "output", "response", "solution", "assistant", "target"),
    "input": ("input", "context"),
    "system": ("system", "system_prompt"),
    "text": ("text", "content"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "reasoning": (),
}
# Columns that training never passes over in silence: answers, and the marks of preference data.
_ANSWERS = re.compile(
    r"(\w+_)?(answer|completion|output|response|reply|replies|solution|target|label|summary|translation)s?(_text|_?\d)?"
    r"|assistant|gpt|bot|ground_truth|highlights|reasoning(_content)?|thinking|(complex_)?cot"
)
_PREFERENCES = re.compile(r"(\w+_)?(chosen|rejected)(_(response|answer|completion|messages))?")
_VERDICTS = ("label", "kto_tag", "desirable")


@dataclass(frozen=True)
class Example:
    """A conversation, or with no messages a plain text."""

    place: str
    messages: list[Message] = field(default_factory=list)
    text: str = ""
    given: int = 0  # the first messages, which belong to the prompt whoever speaks in them
    tools: list[Any] | None = None
    columns: tuple[str, ...] = ()  # that it was read from

    @property
    def answers(self) -> list[int]:
        """Which messages there are to learn from."""
        spoken = ((i, m) for i, m in enumerate(self.messages) if i >= self.given and m["role"] == "assistant")
        return [i for i, m in spoken if _says_anything(m) and m.get("weight") != 0]

    def prompt(self) -> list[Message]:
        """Without the answer at its end."""
        messages = list(self.messages or [{"role": "user", "content": self.text}])
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        if not messages or not (messages[-1]["content"].strip() or messages[-1]["role"] == "tool"):
            raise InputError(f"{self.place} holds an empty prompt.")
        return messages


def parse_columns(spec: str | Mapping[str, str] | None) -> dict[str, str]:
    """`prompt=Frage,completion=Antwort`."""
    if spec is None or isinstance(spec, Mapping):
        pairs = list((spec or {}).items())
    else:
        pairs = [item.partition("=")[::2] for item in str(spec).split(",") if item.strip()]
    columns = {}
    for key, name in pairs:
        known = column_name(key)
        part = known if known in COLUMNS else next((p for p, names in COLUMNS.items() if known in names), None)
        if part is None or not column_name(name):
            raise InputError(
                f"--columns takes PART=COLUMN, where PART is one of {', '.join(COLUMNS)}; not {key!s:.40}."
            )
        columns[part] = column_name(name)
    return columns


@dataclass(frozen=True)
class DataOptions:
    columns: str | Mapping[str, str] | None = None
    encoding: str | None = None
    limit_bytes: int | None = None  # of the process, if the user gave one
    learning: bool = False  # its answers will be learned, so none may be passed over


class Data:
    """Files of examples, read again on each pass."""

    def __init__(self, name: str, paths: Sequence[Path], options: DataOptions) -> None:
        self.name, self._paths, self._options, self._mapped = name, paths, options, parse_columns(options.columns)
        self.file_count = len(paths)
        taken, self._columns = set(self._mapped.values()), {}
        # Naming a column for one shape rules the other shapes out.
        shapes = [{"messages"}, {"prompt", "completion"}, {"text"}]
        named = [shape for shape in shapes if shape & self._mapped.keys()]
        for part, names in COLUMNS.items():
            ruled_out = named and any(part in shape for shape in shapes if shape not in named)
            usual = () if ruled_out else tuple(name for name in names if name not in taken)
            self._columns[part] = (self._mapped[part],) if part in self._mapped else usual
        # Whoever names the column of the answers has chosen among them.
        self._watchful = options.learning and not {"completion", "messages", "text"} & self._mapped.keys()
        self._reading = Reading(self._usable, self._wanted, options.encoding, options.limit_bytes)
        self._only = DataFile(paths[0], self._reading) if len(paths) == 1 else None  # it may be a pipe

    def without(self, other: "Data") -> "Data":
        """Less the files of the held-out data."""
        theirs = {path.resolve() for path in other._paths}
        rest = [path for path in self._paths if path.resolve() not in theirs]
        if not rest:
            raise InputError(f"{self.name} is the held-out data too. Give --eval-data examples that are not learned.")
        return Data(self.name, rest, self._options) if len(rest) < len(self._paths) else self

    def files(self) -> Iterator[DataFile]:
        return iter([self._only]) if self._only else (DataFile(path, self._reading) for path in self._paths)

    def __iter__(self) -> Iterator[Example]:
        """Each line of plain text is one."""
        return (example for file in self.files() for example in self.examples(file))

    def examples(self, file: DataFile) -> Iterator[Example]:
        for record in file.records():
            if not self._is_empty(record.value):
                yield self._example(record)

    def _is_empty(self, row: Any) -> bool:
        return isinstance(row, dict) and all(map(_is_blank, row.values())) and (not row or self._usable(row) > 0)

    def _wanted(self, name: str) -> bool:
        watched = self._watchful and (_ANSWERS.fullmatch(name) or _PREFERENCES.fullmatch(name))
        return bool(watched) or name in _VERDICTS or any(name in names for names in self._columns.values())

    def _usable(self, names: Collection[str]) -> int:
        parts = [part for part, columns in self._columns.items() if any(name in names for name in columns)]
        enough = {"messages", "prompt", "text"} & {*parts} and all(name in names for name in self._mapped.values())
        return len(parts) if enough else 0

    def _example(self, record: Record) -> Example:
        row, place = record.value, record.place
        if isinstance(row, str):
            return Example(place, text=row)
        if isinstance(row, list):
            return Example(place, linked(as_messages(row, place), None))
        if isinstance(row, dict) and "role" in row and "content" in row and not self._mapped:
            raise InputError(f'{place} is a single message. Give each conversation as {{"messages": [...]}}.')
        if isinstance(row, dict) and self._options.learning:
            self._refuse_preferences(row, place)
        if not isinstance(row, dict) or not self._usable(row):
            has = f"has the columns {', '.join(row)[:200]}, and " if isinstance(row, dict) else ""
            raise InputError(
                f"{place} {has}holds no prompt, messages or text. "
                "Name the columns with --columns, as in prompt=Frage,completion=Antwort."
            )
        used: dict[str, str] = {}
        for part, names in self._columns.items():
            present = [name for name in names if name in row and name not in used.values()]
            if present:
                used[part] = next((name for name in present if row[name] is not None), present[0])
        parts = {part: row[name] for part, name in used.items() if not _is_blank(row[name])}
        example = _shaped(parts, used.keys(), place)
        kept = {"text"} if not example.messages else used.keys() - {"text"}
        if "messages" in parts:
            kept = {"messages", "system", "tools", *(("completion", "reasoning") if example.given else ())}
        example = replace(example, columns=tuple(name for part, name in used.items() if part in kept))
        if self._watchful:
            _refuse_unread_answers(row, example)
        return replace(example, messages=linked(example.messages, example.tools))

    def _refuse_preferences(self, row: Mapping[str, Any], place: str) -> None:
        named = [name for name in row if self._watchful and _PREFERENCES.fullmatch(name) and not _is_blank(row[name])]
        if named:
            raise InputError(
                f"{place} is preference data, with the columns {', '.join(named)}, and snugfit has no objective for "
                "that. To learn the preferred answers as any others, name them, as in --columns completion=chosen."
            )
        answered = any(name in row for part in ("messages", "completion") for name in self._columns[part])
        for name in _VERDICTS if answered else ():
            if name not in self._mapped.values() and str(row.get(name)).strip().lower() in ("false", "0", "0.0", "-1"):
                raise InputError(
                    f"{place} has {name} = {row[name]}, which in preference data (KTO) marks an answer to avoid. "
                    "snugfit has no objective for that. Leave out those rows, or the column if it means something else."
                )


def _refuse_unread_answers(row: Mapping[str, Any], example: Example) -> None:
    """A column whose value is in the example anyway passes, as a short answer beside its whole solution does."""
    for name, value in row.items():
        if name in example.columns or not _ANSWERS.fullmatch(name) or _is_blank(value):
            continue
        if name.endswith(("label", "labels")) and example.answers:  # a topic, or a verdict that has been checked
            continue
        said = [example.text, *(m["content"] + m.get("reasoning_content", "") for m in example.messages)]
        if not (isinstance(value, str) and any(value.strip() in text for text in said)):
            asked = "" if example.messages else f"prompt={example.columns[0]},"
            keeping = next((c for c in reversed(example.columns) if c not in COLUMNS["system"] + COLUMNS["tools"]), "")
            part = "text" if not example.messages else "messages" if keeping in COLUMNS["messages"] else "completion"
            raise InputError(
                f"{example.place} has the column {name}, which looks like answers and would be left unread. To learn "
                f"it, give --columns {asked}completion={name} (or reasoning={name})."
                + f" To pass it over, give --columns {part}={keeping}."
                * bool(example.answers or example.text)
            )


def _shaped(parts: Mapping[str, Any], columns: Collection[str], place: str) -> Example:
    """`parts` are those of the `columns` that are not blank."""
    system = [{"role": "system", "content": as_text(parts["system"], place)}] if "system" in parts else []
    tools = as_tools(parts["tools"], place) or None if "tools" in parts else None
    prompt, completion = parts.get("messages", parts.get("prompt", "")), parts.get("completion", "")
    if "messages" not in parts and ("prompt" not in columns or ("text" in parts and "completion" not in columns)):
        return Example(place, text=as_text(parts.get("text", ""), place))
    if "messages" in parts or isinstance(prompt, list):
        asked = as_messages(prompt, place)
    else:
        given = (as_text(parts[part], place) for part in ("prompt", "input") if part in parts)
        asked = [*_earlier(parts.get("history", []), place), {"role": "user", "content": "\n\n".join(given)}]
    asked = asked if asked and asked[0]["role"] == "system" else system + asked
    if "messages" in parts and ("completion" not in parts or not asked or asked[-1]["role"] == "assistant"):
        return Example(place, asked, tools=tools)
    if isinstance(completion, dict) and {"role", "from"} & completion.keys():
        completion = [completion]
    if isinstance(completion, list) and isinstance(completion[0], dict):
        answered = as_messages(completion, place)
    else:
        thought = {"reasoning_content": as_text(parts["reasoning"], place)} if "reasoning" in parts else {}
        answered = [{"role": "assistant", "content": as_text(completion, place), **thought}] * ("completion" in columns)
    return Example(place, asked + answered, given=len(asked), tools=tools)


def _earlier(history: Any, place: str) -> list[Message]:
    """Pairs of a prompt and its answer, or messages."""
    turns = as_list(history, place)
    if all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        roles = ("user", "assistant")
        turns = [{"role": role, "content": text} for turn in turns for role, text in zip(roles, turn, strict=True)]
    return as_messages(turns, place)


def _says_anything(message: Message) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls") or message.get("reasoning_content"))


def _is_blank(value: Any) -> bool:
    return value is None or value == [] or value != value or (isinstance(value, str) and not value.strip())
