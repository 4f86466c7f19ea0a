"""Examples from rows, in whichever shape the rows have. Training, `run --input` and calibration all read these."""

import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from snugfit.files.records import DataFile, Record, column_name, kind_of
from snugfit.spec.errors import InputError

MAX_MESSAGES = 2000
# For each part of an example, the columns that may hold it. The first that a row has is the one used.
COLUMNS = {
    "messages": ("messages", "conversations", "conversation", "dialogue", "chat"),
    "prompt": ("prompt", "question", "instruction", "query", "problem", "user", "input"),
    "completion": ("completion", "answer", "output", "response", "solution", "assistant", "target"),
    "input": ("input", "context"),
    "system": ("system", "system_prompt"),
    "text": ("text", "content"),
    "history": ("history",),
    "tools": ("tools",),
}
ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_KEPT = ("name", "tool_calls", "tool_call_id", "reasoning_content", "thinking")  # of a message, for chat templates

Message = dict[str, Any]  # with a role, and a content that is text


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
        return [i for i, m in spoken if (m["content"].strip() or m.get("tool_calls")) and m.get("weight") != 0]

    def prompt(self) -> list[Message]:
        """Without the answer at its end."""
        messages = list(self.messages or [{"role": "user", "content": self.text}])
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        if not messages or not messages[-1]["content"].strip():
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


def data_files(path: Path) -> list[Path]:
    """That file, or those in that folder."""
    if not path.is_dir():
        return [path]
    files = []
    for folder, inner, names in os.walk(path):
        # A run's output has JSON files too.
        inner[:] = [name for name in inner if not name.startswith(".") and not Path(folder, name, ".lock").exists()]
        files += [
            Path(folder, name)
            for name in names
            if kind_of(Path(name)) and not name.upper().startswith((".", "README."))
        ]
    if not files:
        raise InputError(f"The folder {path} holds no data files.")
    return sorted(files)


class Data:
    """Files of examples, read again on each pass."""

    def __init__(self, name: str, paths: Sequence[Path], columns: Mapping[str, str] | None = None) -> None:
        self.name, self._paths, self._mapped = name, paths, dict(columns or {})
        self.file_count = len(paths)
        taken, self._columns = set(self._mapped.values()), {}
        # Naming a column for one shape rules the other shapes out.
        shapes = [{"messages"}, {"prompt", "completion"}, {"text"}]
        named = [shape for shape in shapes if shape & self._mapped.keys()]
        for part, names in COLUMNS.items():
            ruled_out = named and any(part in shape for shape in shapes if shape not in named)
            usual = () if ruled_out else tuple(name for name in names if name not in taken)
            self._columns[part] = (self._mapped[part],) if part in self._mapped else usual
        self._only = DataFile(paths[0], self._usable) if len(paths) == 1 else None  # it may be a pipe

    def without(self, other: "Data") -> "Data":
        """Less the other's files, unless it has no more than those."""
        theirs = {path.resolve() for path in other._paths}
        rest = [path for path in self._paths if path.resolve() not in theirs]
        return Data(self.name, rest, self._mapped) if 0 < len(rest) < len(self._paths) else self

    def files(self) -> Iterator[DataFile]:
        return iter([self._only]) if self._only else (DataFile(path, self._usable) for path in self._paths)

    def __iter__(self) -> Iterator[Example]:
        """Each line of plain text is one."""
        return (example for file in self.files() for example in self.examples(file))

    def examples(self, file: DataFile) -> Iterator[Example]:
        for record in file.records():
            if not (isinstance(record.value, dict) and all(map(_is_blank, record.value.values()))):
                yield self._example(record)

    def _usable(self, names: Collection[str]) -> int:
        parts = [part for part, columns in self._columns.items() if any(name in names for name in columns)]
        enough = {"messages", "prompt", "text"} & {*parts} and all(name in names for name in self._mapped.values())
        return len(parts) if enough else 0

    def _example(self, record: Record) -> Example:
        row, place = record.value, record.place
        if isinstance(row, str):
            return Example(place, text=row)
        if isinstance(row, list):
            return Example(place, _messages(row, place))
        if isinstance(row, dict) and "role" in row and "content" in row and not self._mapped:
            raise InputError(f'{place} is a single message. Give each conversation as {{"messages": [...]}}.')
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
        kept = {"text"} if not example.messages else {"messages", "system", "tools"} if "messages" in parts else None
        return replace(
            example, columns=tuple(n for part, n in used.items() if part in (kept or used.keys() - {"text"}))
        )


def _shaped(parts: Mapping[str, Any], columns: Collection[str], place: str) -> Example:
    """`parts` are those of the `columns` that are not blank."""
    system = [{"role": "system", "content": _text(parts["system"], place)}] if "system" in parts else []
    tools = _listed(parts["tools"], place) if "tools" in parts else None
    if "messages" in parts:
        messages = _messages(parts["messages"], place)
        return Example(
            place, messages if messages and messages[0]["role"] == "system" else system + messages, tools=tools
        )
    if "prompt" not in columns or ("text" in parts and "completion" not in columns):
        return Example(place, text=_text(parts.get("text", ""), place))
    prompt, completion = parts.get("prompt", ""), parts.get("completion", "")
    if isinstance(prompt, list):
        asked = _messages(prompt, place)
    else:
        given = (_text(parts[part], place) for part in ("prompt", "input") if part in parts)
        asked = [*_earlier(parts.get("history", []), place), {"role": "user", "content": "\n\n".join(given)}]
    if isinstance(completion, list) and isinstance(completion[0], dict):
        answered = _messages(completion, place)
    else:
        answered = [{"role": "assistant", "content": _text(completion, place)}] if "completion" in columns else []
    return Example(place, system + asked + answered, given=len(system + asked), tools=tools)


def _earlier(history: Any, place: str) -> list[Message]:
    """Pairs of a prompt and its answer, or messages."""
    turns = _listed(history, place)
    if not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        return _messages(turns, place)
    spoken = (
        {"role": role, "content": text}
        for turn in turns
        for role, text in zip(("user", "assistant"), turn, strict=True)
    )
    return _messages([*spoken], place)


def _is_blank(value: Any) -> bool:
    return value is None or value == [] or value != value or (isinstance(value, str) and not value.strip())


def _text(value: Any, place: str) -> str:
    if isinstance(value, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in value):
        return "".join(part["text"] for part in value)
    if not isinstance(value, str | int | float):
        raise InputError(f"{place} has {value!r:.60} where text should be.")
    return value if isinstance(value, str) else json.dumps(value)


def _listed(value: Any, place: str) -> list[Any]:
    """A table's cell holds a list as JSON."""
    try:
        found = json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, list):
        raise InputError(f"{place} has {value!r:.60} where a JSON list should be.")
    return found


def _messages(value: Any, place: str) -> list[Message]:
    if len(found := _listed(value, place)) > MAX_MESSAGES:
        raise InputError(f"{place} has more than the {MAX_MESSAGES:,} messages that snugfit reads of a conversation.")
    return [_message(each, place) for each in found]


def _message(value: Any, place: str) -> Message:
    fields = (
        {column_name(key): each for key, each in value.items() if each is not None} if isinstance(value, dict) else {}
    )
    speaker, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    if not isinstance(speaker, str) or (content is None and not fields.get("tool_calls")):
        raise InputError(f"{place} has a message without a role and a content.")
    if column_name(speaker) not in ROLES:
        raise InputError(f"{place} has a message from {speaker[:40]!r}. Use system, user, assistant or tool.")
    extras = {key: fields[key] for key in _KEPT if fields.get(key)} | (
        {"weight": 0} if fields.get("weight") == 0 else {}
    )
    return {"role": ROLES[column_name(speaker)], "content": "" if content is None else _text(content, place), **extras}
