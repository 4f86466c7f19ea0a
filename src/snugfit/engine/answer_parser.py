"""Separates an answer's reasoning and tool calls from its text while it streams, with transformers' response parser."""

import json
import re
import secrets
from collections.abc import Container, Iterator
from typing import Any, Literal, NamedTuple

from transformers.utils.chat_parsing import ResponseParser

from snugfit.data.chat_template import Tools
from snugfit.engine.call_formats import Call
from snugfit.engine.chat_format import ChatFormat
from snugfit.engine.schemas import alternatives

_MARK = "\ufdd0"  # a noncharacter. Inside a marker, it keeps the parser from matching that.
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


class Delta(NamedTuple):
    """The next part of an answer."""

    field: Literal["text", "reasoning", "tool_call"]
    value: Any  # text, or a whole call


class AnswerParser:
    """A call that cannot be parsed, or is cut short, is text, and so is all that follows it."""

    def __init__(self, form: ChatFormat, ending: str, tools: Tools) -> None:
        """`ending` is that of the prompt."""
        thinking, own = form.is_thinking(ending), form.response_template
        prefix = ending if own else form.reasoning.opening if thinking and form.reasoning else ""
        typed: list[Any] = [*map(_with_plain_types, tools or ())]
        self._parser: Any = ResponseParser(own or _template(form, thinking, bool(tools)), prefix, tools=typed)
        self._controls, self._reach = form.control_pattern, max(map(len, form.controls.values()), default=0)
        self._recent, self._length = "", 0  # the last characters that it was fed, and the count of all
        self._unparsed, self._in_call = "", False
        self._calls, self._names = form.calls, {tool["function"]["name"] for tool in tools or ()}
        self._spaces: dict[str, str] = {}  # by field: held back until more than space follows
        self._structured = bool(thinking)  # whether the answer has had more than text

    @staticmethod
    def is_needed(form: ChatFormat, tools: Tools) -> bool:
        return bool(tools or form.reasoning or form.response_template)

    def feed(self, text: str, control_starts: Container[int]) -> Iterator[Delta]:
        """`control_starts` are the offsets in the whole answer at which control tokens were generated."""
        self._unparsed += text
        return self._parse(lambda: self._parser.feed(self._defused(text, control_starts)))

    def finish(self, complete: bool) -> Iterator[Delta]:
        if self._in_call and self._calls and self._calls.pairs:  # unlike JSON, these parse when some are missing
            complete = bool(re.search(self._calls.field["close_pattern"], self._unparsed))
        self._parser = None if self._in_call and not complete else self._parser
        yield from self._parse(lambda: self._parser.finalize()[1])
        if not self._structured and (spaces := self._spaces.pop("text", "")):
            yield Delta("text", spaces)

    def _parse(self, events_of: Any) -> Iterator[Delta]:
        try:
            events = [(event, [*map(self._checked, _calls_of(event))]) for event in events_of()] if self._parser else []
        except (ValueError, RecursionError):
            self._parser, events = None, []
        for event, calls in events:
            field = event["field"]
            self._structured |= field != "content"
            if field == "tool_calls":
                self._in_call = event["type"] != "region_close"
                self._unparsed = self._unparsed * self._in_call
                yield from (Delta("tool_call", call) for call in calls)
            elif event["type"] == "region_chunk":
                text = event["text"].replace(_MARK, "")
                self._unparsed = self._unparsed.partition(text)[2] if text else self._unparsed
                yield from self._text("reasoning" if field in _REASONING_FIELDS else "text", text)
        if self._parser is None:
            yield from self._text("text", self._unparsed)
            self._unparsed = ""

    def _checked(self, call: Call) -> Call:
        if self._calls and self._calls.bare and call["function"]["name"] not in self._names:
            raise ValueError("it is JSON that happens to have a name")
        return call

    def _text(self, field: Literal["text", "reasoning"], text: str) -> Iterator[Delta]:
        """Without the space that stands between the parts of an answer."""
        if field not in self._spaces and self._structured and not (text := text.lstrip()):
            return
        text = self._spaces.get(field, "") + text
        self._spaces[field] = text[len(kept := text.rstrip()) :]
        if kept:
            yield Delta(field, kept)

    def _defused(self, text: str, control_starts: Container[int]) -> str:
        """With a mark before the last character of each control token that ordinary tokens spell."""
        both, start = self._recent + text, self._length - len(self._recent)
        spelled = [each for each in self._controls.finditer(both) if start + each.start() not in control_starts]
        for at in reversed([each.end() - 1 - len(self._recent) for each in spelled]):
            text = text if at < 0 else text[:at] + _MARK + text[at:]
        self._recent, self._length = both[max(len(both) - self._reach, 0) :], start + len(both)
        return text


def _template(form: ChatFormat, thinking: bool | None, calls: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {"content": {}}
    markers: list[str] = []
    if reasoning := form.reasoning:
        markers += filter(None, (reasoning.answer_opening, *reasoning.around))
        if thinking is not False:  # it can only come first
            opening = rf"\A\s*{re.escape(reasoning.opening)}"
            fields["reasoning"] = {"open_pattern": opening, "close": reasoning.closing}
    if calls and form.calls:
        fields["tool_calls"] = dict(form.calls.field)
        markers += form.calls.around
    if markers:
        fields["marker"] = {"open": markers, "close_pattern": ""}
    return {"start_anchor": _MARK, "fields": fields}


def _calls_of(event: dict[str, Any]) -> list[Call]:
    if (event["type"], event["field"]) != ("region_close", "tool_calls"):
        return []
    # Dumping it also refuses NaN, which Python parses but JSON does not have.
    value = json.loads(json.dumps(event["value"], ensure_ascii=False, allow_nan=False).replace(_MARK, ""))
    return [*map(_call, value if isinstance(value, list) else [value])]


def _call(value: Any) -> Call:
    function = value.get("function") if isinstance(value, dict) else None
    function = function if isinstance(function, dict) else value
    if not isinstance(function, dict) or not isinstance(name := function.get("name", function.get("tool_name")), str):
        raise ValueError("a call has no name")
    arguments = function.get("arguments", function.get("parameters", {} if len(function) == 1 else None))
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("a call's arguments are not an object")
    own_id = secrets.token_hex(5)[:9]  # Mistral's templates take only ids of nine letters and digits
    return {"id": own_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _with_plain_types(tool: dict[str, Any]) -> dict[str, Any]:
    """The parser converts arguments by their declared types, but follows no references."""
    parameters = tool["function"].get("parameters") or {}
    types = {key: {"anyOf": alternatives(each, parameters)} for key, each in parameters.get("properties", {}).items()}
    return {"name": tool["function"]["name"], "parameters": {"properties": types}}
