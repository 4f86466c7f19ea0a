"""An example, and how the parts of a row make one."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from snugfit.data.columns import is_blank
from snugfit.data.messages import Message, as_list, as_messages, as_text, as_tools, messages_in_cell
from snugfit.data.rows import column_name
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


def parts_of(row: Mapping[str, Any], picked: Mapping[str, str], in_table: bool, place: str) -> dict[str, Any]:
    parts = {part: row[name] for part, name in picked.items() if not is_blank(row[name])}
    turns = parts.keys() & {"prompt", "completion", "chosen", "rejected"} if in_table else ()
    return parts | {part: messages_in_cell(parts[part], place) for part in turns}


def take_example(parts: dict[str, Any], present: Collection[str], place: str) -> Example:
    """Removes from `parts` each one that it uses. `present` also names the parts that are blank in this row."""
    whole = "messages" in parts
    if not whole and ("prompt" not in present or ("text" in parts and "completion" not in present)):
        return Example(place, text=as_text(parts.pop("text", ""), place))
    tools = as_tools(parts.pop("tools"), _skippable("tools", place)) or None if "tools" in parts else None
    messages = _take_prompt(parts, place)
    given = 0 if whole else len(messages)
    if "completion" in (parts if whole else present) and not (whole and messages[-1:] and is_answer(messages[-1])):
        given, answer = len(messages), completion_of(parts.pop("completion", ""), place)
        messages += answer[given:] if answer[:given] == messages else answer  # it may repeat the prompt
    last = next(filter(is_answer, reversed(messages[given:])), None)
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


def completion_of(value: Any, place: str) -> list[Message]:
    """From messages, from one message, or from the content of one."""
    listed = value if isinstance(value, list) else [value]
    has_roles = isinstance(listed[0], dict) and {"role", "from"} & {*map(column_name, listed[0])}
    return as_messages(listed if has_roles else [{"role": "assistant", "content": value}], place)


def _skippable(part: str, place: str) -> str:
    """The place of an optional part, for an error about its value."""
    return f"{place}, in its {part} (which --columns {part}= skips),"


def is_answer(message: Message) -> bool:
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
