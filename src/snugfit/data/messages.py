"""Normalizes chat messages, tool calls and tools into the OpenAI shape that chat templates take."""

import json
import re
import secrets
from collections import deque
from typing import Any

from snugfit.data.rows import column_name
from snugfit.spec.errors import InputError

MAX_MESSAGES = 2000
IMAGE = (
    f"I{secrets.token_hex(12)}I"  # in a content, where the next of the message's `images` is. No text has it by chance.
)
ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response", "function_response"), "tool"),
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan")
_LOSS_KEYS = ("weight", "train", "training", "trainable", "loss", "loss_mask", "label")  # false: it is not learned
_FALSE = ("0", "0.0", "false", "no")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text")
_CELL_MESSAGES = re.compile(rf"""(?is)\s*\[?\s*(?=\{{).*?["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""")

# Has a role and a content that is text. It may have reasoning_content, tool_calls, tool_call_id, name and weight.
Message = dict[str, Any]


def as_text(value: Any, place: str) -> str:
    if isinstance(value, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in value):
        return "".join(part["text"] for part in value)
    if not isinstance(value, str | int | float):
        raise InputError(f"{place} has {value!r:.60} where text should be.")
    return value if isinstance(value, str) else json.dumps(value)


def as_list(value: Any, place: str) -> list[Any]:
    if not isinstance(found := _parsed(value), list):
        raise InputError(f"{place} has {value!r:.60} where a JSON list should be.")
    return found


def as_messages(value: Any, place: str) -> list[Message]:
    if len(found := as_list(value, place)) > MAX_MESSAGES:
        raise InputError(f"{place} has more than the {MAX_MESSAGES:,} messages that snugfit reads of a conversation.")
    return [_message(each, place) for each in found]


def messages_in_cell(cell: str, place: str) -> Any:
    """The messages that a CSV cell holds as JSON, or else the cell itself."""
    if not _CELL_MESSAGES.match(cell):
        return cell
    if (found := _parsed(cell)) is None and cell.lstrip().startswith("[{'"):
        raise InputError(f"{place} has messages as Python prints them. Write them with json.dumps, or as JSON Lines.")
    listed = found if isinstance(found, list) else [found]
    keys = [{*each} if isinstance(each, dict) else set() for each in listed]
    return listed if all(k & {"role", "from"} and k & {"content", "value", "tool_calls"} for k in keys) else cell


def as_tools(value: Any, place: str) -> list[Any]:
    """Returns tools in OpenAI's shape. LLaMA-Factory's lack the outer object, which is added."""
    tools = [_without_nulls(_parsed(tool)) for tool in as_list(value, place)]
    if not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f"{place} has a tool that is not a JSON object.")
    return [tool if "function" in tool or "name" not in tool else _wrapped(tool) for tool in tools]


def linked(messages: list[Message], tools: list[Any] | None) -> list[Message]:
    """Gives each call an id, and each result its call's id and name, which some templates require."""
    functions = [tool["function"] for tool in tools or () if isinstance(tool.get("function"), dict)]
    waiting, count = deque[dict[str, Any]](), 0
    for message in messages:
        if message["role"] == "assistant":
            waiting = deque(message.get("tool_calls", ()))
            for call in waiting:
                call.setdefault("id", f"call{(count := count + 1):05}")
                _drop_padding(call["function"], functions)
        elif message["role"] == "tool" and waiting:
            call = next((each for each in waiting if each["id"] == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message.update({"tool_call_id": call["id"], "name": call["function"]["name"]} | message)
    return messages


def _message(value: Any, place: str) -> Message:
    given = value if isinstance(value, dict) else {}
    fields = {column_name(key): each for key, each in given.items() if each is not None}
    speaker, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    calls = fields.get("tool_calls") or fields.get("function_call") or fields.get("function_calls")
    reasoning = next((fields[key] for key in REASONING_KEYS if fields.get(key)), "")
    if isinstance(content, list) and (thoughts := [*filter(_is_reasoning, content)]):
        content = [part for part in content if not _is_reasoning(part)]
        texts = (as_text(part.get(part["type"], part.get("text")), place) for part in thoughts)
        reasoning = reasoning or "\n\n".join(texts)
    if not isinstance(speaker, str) or (content is None and not calls and not reasoning):
        raise InputError(f"{place} has a message without a role and a content.")
    if (role := ROLES.get(column_name(speaker))) is None:
        raise InputError(f"{place} has a message from {speaker[:40]!r}. Use system, user, assistant or tool.")
    if column_name(speaker) in ("function_call", "tool_call") and not calls:
        thought, end, calls = content.rpartition("</think>") if isinstance(content, str) else ("", "", content)
        content = thought + end
    elif role == "tool" and isinstance(content, dict | list) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    message = {"role": role, "content": "" if content is None else as_text(content, place)}
    extras = {key: fields.get(key) for key in ("name", "tool_call_id")}
    extras |= {"reasoning_content": as_text(reasoning, place), "tool_calls": calls and _calls(calls, place)}
    unlearned = fields.get("masked") is True or any(str(fields.get(k)).strip().lower() in _FALSE for k in _LOSS_KEYS)
    return message | {key: each for key, each in extras.items() if each} | ({"weight": 0} if unlearned else {})


def _is_reasoning(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _REASONING_PARTS


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content)


def _calls(value: Any, place: str) -> list[dict[str, Any]]:
    """Returns tool calls whose arguments are objects, even where the data has them as JSON text."""
    calls = []
    for call in found if isinstance(found := _parsed(value), list) else [found]:
        function = (_parsed(call.get("function")) or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InputError(f"{place} has {value!r:.60} where a tool call with a name and arguments should be.")
        given: Any = next((function[key] for key in ("arguments", "parameters") if function.get(key)), {})
        if not isinstance(arguments := _parsed(given), dict):
            raise InputError(f"{place} calls {function['name'][:60]} with {given!r:.60}, which is not a JSON object.")
        named = {"id": call["id"]} if call.get("id") else {}
        calls.append(named | _wrapped({"name": function["name"], "arguments": arguments}))
    return calls


def _drop_padding(call: dict[str, Any], functions: list[dict[str, Any]]) -> None:
    """JSON that was exported from a table has a null for each parameter of every other tool."""
    for function in functions:
        if function.get("name") == call["name"] and isinstance(schema := function.get("parameters"), dict):
            own = known if isinstance(known := schema.get("properties"), dict) else {}
            call["arguments"] = {k: value for k, value in call["arguments"].items() if value is not None or k in own}


def _wrapped(function: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {key: each for key, each in function.items() if key != "type"}}


def _without_nulls(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls(each) for key, each in value.items() if each is not None or key == "default"}


def _parsed(value: Any) -> Any:
    """Parses JSON text, as in a CSV cell or an API's field. Invalid text gives None."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None
