"""Finds rows that would be misread in silence: those with an unread prompt or answer.

Each check returns the end of an error message, or "". Naming the column with `--columns` settles the question.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from snugfit.data.columns import COLUMNS, Columns, is_blank
from snugfit.data.messages import Message

_PROMPTS = re.compile(
    r"(prompt|question|instruction|query|problem|input|(\w+_)?context|passage|paragraph|document|sentence)s?"
    r"(_text|_?\d)?|text|content|system(_prompt|_message)?|history|article|story|premise|hypothesis|evidence"
    r"|schema|table|(answer_)?(choices|options)|endings|(choice|option)_?\w|(op)?[a-d]"
)
_ANSWERS = re.compile(
    r"(\w+_)?(answer|completion|output|response|reply|replies|solution|target|label|summary|translation)s?(_text|_?\d)?"
    r"|assistant|gpt|bot|ground_truth|highlights|reasoning(_content)?|thinking|(complex_)?cot|(tool|function)_calls?"
)
_TEXT_PROMPTS = COLUMNS["prompt"] + COLUMNS["text"]  # plain text has metadata with many of the other names
_TARGETS = re.compile(r"sentiment|sql|intent|emotion|class(ification)?")  # answers only when they are beside plain text
_IDS = re.compile(r"(\w+_)?(u?u?id|idx|index|key|no|number)|unnamed:.*|_index_level.*|#?")
_METADATA = re.compile(
    r"(\w+_)?(url|uri|link|title|source|meta|metadata|info|time|timestamp|date|year|at|created|added|updated|author"
    r"|user|name|file|filename|path|lang|language|license|domain|split|subset|dataset|version|hash|score|count|length"
    r"|len|size|tokens|words|page|chapter|section|chunk|doc|document|book|tags|embeddings?|ids|mask)|meta_\w+"
)


def is_checked(name: str, columns: Columns, learning: bool) -> bool:
    """Whether a check needs the values of this column."""
    patterns = [_PROMPTS] * _checks_prompts(columns)
    patterns += [_ANSWERS, _TARGETS] * (learning and checks_answers(columns))
    return any(pattern.fullmatch(name) for pattern in patterns)


@dataclass(frozen=True)
class ReadRow:
    """A row, and the conversation or plain text that was read from it."""

    row: Mapping[str, Any]
    columns: Columns
    picked: Mapping[str, str]  # part to column, without those whose value was left unread
    messages: list[Message]
    text: str

    def prompt_fault(self) -> str:
        if not _checks_prompts(self.columns):
            return ""
        for name, value in self._unread():
            if not self._is_prompt(name) or _contains(self._said(), value) or self._is_rendered(name, value):
                continue
            if not self.messages:
                pair = self.columns.flag(prompt=name, completion=self.picked.get("text", "NAME"))
                remedy = f"If the text answers it, give {pair}"
            elif "prompt" in self.picked and is_blank(self.row.get(self.picked.get("input", ""))):
                remedy = f"To add it to the prompt, give {self.columns.flag(input=name)}"
            else:
                remedy = "To use it, merge it into the prompt"
            return self._fault(name, "part of the prompt", remedy, "prompt")
        return ""

    def answer_fault(self) -> str:
        """A column passes if its value is learned anyway, as a short answer beside its whole solution is."""
        for name, value in self._unread():
            if name in self.columns.named.values() and not _contains(self._said(), value):
                return f"has no place for the column {name} beside its other columns. Leave it out of --columns."
            if not checks_answers(self.columns) or not self._is_answer(name, value):
                continue
            asked = {} if self.messages else {"prompt": self.picked.get("text", "NAME")}
            remedy = f"To learn it, give {self.columns.flag(**asked, completion=name)} (or reasoning={name})"
            if name.endswith(("_call", "_calls")):
                remedy = "To learn it, give the row as messages, with tool_calls in the assistant's"
            return self._fault(name, "answers", remedy, "completion")
        return "" if self.messages or not checks_answers(self.columns) else self._pair_fault()

    def _pair_fault(self) -> str:
        """Plain text with a single other column, which is not metadata, is probably an input with its target."""
        text = self.picked.get("text", "")
        others = [name for name, value in self.row.items() if name != text and value != "" and not _IDS.fullmatch(name)]
        if not self.text or len(others) != 1 or _METADATA.fullmatch(others[0]) or others[0] in _TEXT_PROMPTS:
            return ""
        remedy = f"To learn it, give {self.columns.flag(prompt=text, completion=others[0])}"
        return self._fault(others[0], "answers", remedy, "completion")

    def _fault(self, name: str, looks: str, remedy: str, part: str) -> str:
        part = "text" if not self.messages else "messages" if "messages" in self.picked else part
        skip = part in self.picked and self.columns.flag(**{part: self.picked[part]})
        fault = f"has the column {name}, which looks like {looks} and would be left unread. {remedy}."
        return f"{fault} To pass it over, give {skip}." if skip else fault

    def _unread(self) -> Iterator[tuple[str, Any]]:
        return ((n, value) for n, value in self.row.items() if n not in self.picked.values() and not is_blank(value))

    def _said(self, role: str | None = None) -> str:
        spoken = (m["content"] + m.get("reasoning_content", "") for m in self.messages if role in (None, m["role"]))
        return "\n".join([self.text, *spoken])

    def _is_prompt(self, name: str) -> bool:
        if any(name in COLUMNS[part] for part, column in self.columns.named.items() if not column):
            return False
        if name == "user":  # without `assistant` it is an account's name
            return "assistant" in self.row
        return bool(_PROMPTS.fullmatch(name)) if self.messages else name in _TEXT_PROMPTS

    def _is_rendered(self, name: str, value: Any) -> bool:
        """Whether the column is the whole example in a prompt format, as Alpaca's `text` is."""
        parts = [part for m in self.messages if m["role"] != "system" for part in m["content"].split("\n\n")]
        return bool(parts) and name in ("text", "prompt") and isinstance(value, str) and _contains(value, parts)

    def _is_answer(self, name: str, value: Any) -> bool:
        if not self.messages:
            return bool(_ANSWERS.fullmatch(name) or _TARGETS.fullmatch(name))
        if not _ANSWERS.fullmatch(name):
            return False
        if name.endswith(("_call", "_calls")):  # which may be only their count
            return "{" in str(value) and not any(message.get("tool_calls") for message in self.messages)
        answers = self._said("assistant")
        # Beside an answer, a label is a topic or a verdict.
        return not (answers.strip() and name.endswith(("label", "labels"))) and not _contains(answers, value)


def _checks_prompts(columns: Columns) -> bool:
    return not {"prompt", "messages", "text"} & columns.named.keys()


def checks_answers(columns: Columns) -> bool:
    return not {"completion", "messages", "text"} & columns.named.keys()


def _contains(text: str, value: Any) -> bool:
    """Whether the text has every string of the value, whatever their case and spacing."""
    missing = ["".join(each.casefold().split()) for each in leaves(value) if each not in text]
    squeezed = "".join(text.casefold().split()) if missing else ""
    return all(each in squeezed for each in missing)


def leaves(value: Any) -> Iterator[str]:
    """The scalars of a JSON value as text, without the roles of messages."""
    pending = [value]
    while pending:
        if isinstance(each := pending.pop(), dict):
            pending += [inner for key, inner in each.items() if key not in ("role", "from")]
        elif isinstance(each, list):
            pending += each
        elif each is not None:
            yield str(each)
