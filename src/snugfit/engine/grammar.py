"""Writes the grammar of an answer that must follow a schema or call a tool, in llguidance's form of Lark."""

import json
from collections.abc import Iterable
from typing import Any

from snugfit.data.chat_template import Tools
from snugfit.engine.call_formats import CallFormat, Pairs
from snugfit.engine.chat_format import ChatFormat
from snugfit.engine.schemas import LENIENT, alternatives, has_strict_tool
from snugfit.spec.errors import InputError
from snugfit.spec.settings import Sampling

JSON_SPACE = r"( |\n {0,32})"  # given more freedom, a model may write space until its context is full
# llguidance's dates include the year 0 and every 29 February, which validators refuse.
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_REAL_DATE = f"^({_YEAR}-(0[13-9]|1|02-[01]|02-2[0-8])|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_STRING_RULES = ("pattern", "format", "minLength", "maxLength")
_PREAMBLE = (
    '%llguidance {"no_forcing": true}',  # the model chooses how to cut fixed text into tokens
    "TEXT: /(?s:.*)/",
    r"SPACE: /[ \n]{1,4}/",
)


def answer_grammar(form: ChatFormat, ending: str | None, tools: Tools, sampling: Sampling) -> str | None:
    """None if any answer will do. `ending` is that of the prompt, or None if that is not a conversation."""
    choice = sampling.tool_choice
    if sampling.json_schema is None and not (tools and (has_strict_tool(tools) or choice != "auto")):
        return None
    if sampling.ignore_eos:
        raise InputError("ignore_eos cannot be used with a JSON schema, a strict tool or a tool_choice.")
    grammar = _Grammar(form)
    schema = None if sampling.json_schema is None else grammar.json(json.loads(sampling.json_schema))
    if ending is None:
        return grammar.text(f"SPACE? {schema}")
    thinking, reasoning, bodies = form.is_thinking(ending), form.reasoning, []
    opening = grammar.literal(reasoning.answer_opening if reasoning and thinking is not False else "")
    if tools:
        if form.calls is None:
            raise InputError("This model's tool calls cannot be enforced. Use tool_choice auto, without strict tools.")
        named = [tool for tool in tools if isinstance(choice, str) or tool["function"]["name"] in choice]
        calls = grammar.calls(form.calls, named, sampling.parallel_tool_calls and isinstance(choice, str))
        trigger, *rest = grammar.pieces(form.calls.head)
        if choice == "auto" and not (schema or opening):  # text may come before the calls
            bodies += ["TEXT", f"{grammar.until([trigger])} {' '.join(rest)} {calls}"]
        else:
            bodies += [f"{trigger} {' '.join(rest)} {calls}", *[f"{opening} TEXT"] * (choice == "auto" and not schema)]
    if schema and not (tools and choice != "auto"):
        bodies.append(f"{opening} {schema}")
    body = grammar.rule(" | ".join(bodies))
    if reasoning is None or thinking is False:
        return grammar.text(body)
    thought = grammar.until(grammar.pieces(reasoning.closing)) + " SPACE?" * (not opening and "TEXT" not in bodies)
    return grammar.text(
        f"{thought} {body}" if thinking else f"({grammar.literal(reasoning.opening)} {thought})? {body}"
    )


class _Grammar:
    """Its methods return expressions, and add the rules that those need."""

    def __init__(self, form: ChatFormat) -> None:
        self._form, self._rules = form, list[str]()
        self._ids = {text: token for token, text in form.controls.items()}

    def text(self, start: str) -> str:
        return "\n".join([*_PREAMBLE, f"start: {start}", *self._rules, ""])

    def rule(self, expression: str, options: str = "") -> str:
        self._rules.append(f"{(name := f'rule{len(self._rules)}')}{options}: {expression}")
        return name

    def pieces(self, text: str) -> list[str]:
        """Control tokens by their ids, and the text between them."""
        parts = self._form.control_pattern.split(text)
        return [f"<[{self._ids[p]}]>" if p in self._ids else json.dumps(p, ensure_ascii=False) for p in parts if p]

    def literal(self, text: str) -> str:
        return " ".join(self.pieces(text))

    def until(self, pieces: list[str]) -> str:
        """Any text, and then the pieces. Text cannot hold a control token."""
        first = next((index for index, piece in enumerate(pieces) if piece.startswith("<")), None)
        return self.rule(f"TEXT {pieces[0]}", "[lazy]") if first is None else " ".join(["TEXT", *pieces[first:]])

    def json(self, schema: dict[str, Any], lenient: bool = False) -> str:
        """If `lenient`, keywords that cannot be enforced are passed over. A schema may ask for that too."""
        lenient |= schema.get("x-guidance") == LENIENT["x-guidance"]
        options = {"x-guidance": {"whitespace_pattern": JSON_SPACE, "lenient": lenient}}
        return self.rule(f"%json {json.dumps(_with_real_dates(schema) | options, ensure_ascii=False)}")

    def calls(self, form: CallFormat, tools: Iterable[dict[str, Any]], parallel: bool) -> str:
        """From the first one's name on."""
        call = self.rule(" | ".join(self._call(form, tool["function"]) for tool in tools))
        more = f"({self.literal(form.between)} {call})*" if parallel and form.between else ""
        return f"{call} {more} {self.literal(form.tail)}"

    def _call(self, form: CallFormat, function: dict[str, Any]) -> str:
        schema = {"type": "object", "properties": {}} | function.get("parameters", {})
        if schema["properties"] or "parameters" not in function:
            schema.setdefault("additionalProperties", False)  # an argument that the tool does not name is of no use
        strict = bool(function.get("strict"))
        arguments = self._pairs(form.pairs, schema, strict) if form.pairs else self.json(schema, not strict)
        return f"{self.literal(function['name'] + form.middle)} {arguments}"

    def _pairs(self, form: Pairs, schema: dict[str, Any], strict: bool) -> str:
        """In the schema's order. Going backwards, `first` starts the list, and `rest` follows an earlier pair."""
        first, rest, separator = '""', "", self.literal(form.separator)
        for key, own in reversed(schema["properties"].items()):
            pair, required = self.rule(self._pair(form, key, own, schema, strict)), key in schema.get("required", ())
            first = self.rule(f"{pair} {rest}" if required else f"{pair} {rest} | {first}")
            rest = self.rule(f"({separator} {pair}){'' if required else '?'} {rest}")
        return first

    def _pair(self, form: Pairs, key: str, schema: Any, root: dict[str, Any], strict: bool) -> str:
        options, shared = [], {name: root[name] for name in ("$defs", "definitions") if name in root}
        for each in alternatives(schema, root):
            values = [each["const"]] if "const" in each else each.get("enum")
            listed = isinstance(values, list) and all(isinstance(value, str) for value in values)
            raw = form.string_form * (listed or (each.get("type", "string") == "string" and values is None))
            before, _, after = (raw or form.form).partition("VALUE")
            opening = self.literal(before.replace("KEY", key))
            if not raw:
                options.append(f"{opening} {self.json(each | shared, not strict)} {self.literal(after)}")
            elif listed:
                options += [f"{opening} {self.literal(value + after)}" for value in values or ()]
            elif strict and (rules := [rule for rule in _STRING_RULES if rule in each]):
                raise InputError(f"This model writes strings without JSON's quotes, so {rules[0]} cannot be strict.")
            else:
                return f"{opening} {self.until(self.pieces(after))}"
        return " | ".join(options)


def _with_real_dates(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return [*map(_with_real_dates, schema)] if isinstance(schema, list) else schema
    found = {key: each if key in ("const", "enum") else _with_real_dates(each) for key, each in schema.items()}
    return {"pattern": _REAL_DATE} | found if schema.get("format") in ("date", "date-time") else found
