"""How models write tool calls and reasoning. Each format is described once: to write, to enforce and to parse."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Call = dict[str, Any]  # {"id", "type": "function", "function": {"name", "arguments"}}, whose arguments are an object


@dataclass(frozen=True)
class Pairs:
    """Arguments that are written one at a time. Each form has KEY and VALUE in it."""

    form: str  # for a value as JSON
    string_form: str = ""  # for a string as it is, unescaped. Without this, a string is JSON too.
    separator: str = ""


@dataclass(frozen=True)
class CallFormat:
    """Calls are written as: head NAME middle ARGUMENTS (between NAME middle ARGUMENTS)* tail.

    `field` parses them, and is a field of one of transformers' response templates. It allows for other spacing.
    """

    head: str
    middle: str
    between: str | None  # None if an answer has at most one call
    tail: str
    field: Mapping[str, Any]
    pairs: Pairs | None = None  # without it, the arguments are one JSON object
    around: tuple[str, ...] = ()  # markers around the calls that `field` leaves over
    sign: str = ""  # in a chat template's source. It identifies the format if the template writes calls otherwise.
    bare: bool = False  # no marker tells a call from other JSON

    def write(self, calls: Sequence[Call]) -> str:
        each = (call["function"]["name"] + self.middle + self._arguments(call) for call in calls)
        return self.head + (self.between or self.tail + self.head).join(each) + self.tail

    def _arguments(self, call: Call) -> str:
        arguments, pairs = call["function"]["arguments"], self.pairs
        if pairs is None:
            return json.dumps(arguments, ensure_ascii=False)
        written = []
        for key, value in arguments.items():
            raw = isinstance(value, str) and pairs.string_form
            before, _, after = (raw or pairs.form).partition("VALUE")
            written.append(
                before.replace("KEY", key) + (value if raw else json.dumps(value, ensure_ascii=False)) + after
            )
        return pairs.separator.join(written)


@dataclass(frozen=True)
class ReasoningFormat:
    """An answer is: (opening REASONING closing)? answer_opening ANSWER."""

    opening: str
    closing: str
    answer_opening: str = ""
    around: tuple[str, ...] = ()  # other markers that are not part of the answer


def _loose(text: str) -> str:
    """A pattern for `text` with any spacing. NAME in it stands for the tool's name."""
    words = (re.escape(word).replace("NAME", r"(?P<name>[\w.\-]+)") for word in text.split())
    return r"\s*".join(words)


def _field(opening: str, closing: str, content: str = "json", **content_args: Any) -> dict[str, Any]:
    """From patterns. An empty `closing` is the end of the answer. Without a name in `opening`, the content has it."""
    found: dict[str, Any] = {"open_pattern": opening, "repeats": True, "content": content, "content_args": content_args}
    if "(?P<name>" in opening:
        found["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    return found | ({"close_pattern": closing} if closing else {})


def _objects(opening: str, closing: str, sign: str = "") -> CallFormat:
    """Each call is a JSON object between two markers."""
    head, tail = f'{opening}\n{{"name": "', f"}}\n{closing}"
    parsed = _field(rf"\s*{re.escape(opening)}", re.escape(closing))
    return CallFormat(head, '", "arguments": ', f"{tail}\n{head}", tail, parsed, sign=sign)


def _list(opening: str, closing: str, sign: str = "") -> CallFormat:
    """The calls are one JSON list."""
    parsed = _field(rf"\s*{re.escape(opening)}", re.escape(closing))
    return CallFormat(f'{opening}[{{"name": "', '", "arguments": ', '}, {"name": "', f"}}]{closing}", parsed, sign=sign)


def _tagged(
    call: str, separator: str, pairs: Pairs | None = None, section: str = "CALLS", sign: str = ""
) -> CallFormat:
    """`call` has NAME and ARGUMENTS in it, and `section` has CALLS."""
    (before, _, after), (opening, _, closing) = call.partition("ARGUMENTS"), section.partition("CALLS")
    start, _, middle = before.partition("NAME")
    patterns = rf"\s*{_loose(before)}", _loose(after)
    if pairs:
        key = pairs.form.replace('string="false"', 'string="FLAG"')
        lead, _, end = key.partition("VALUE")
        tag = _loose(lead).replace("KEY", r"(?P<key>[^<>\n]+?)").replace("FLAG", r"\w+")
        newline = r"\n?" * lead.endswith("\n")
        parsed = _field(*patterns, "xml-inline", tag_pattern=f"{tag}{newline}(?P<value>.*?){newline}{_loose(end)}")
    else:
        parsed = _field(*patterns)
    around = tuple(marker.strip() for marker in (opening, closing) if marker)
    return CallFormat(opening + start, middle, after + separator + start, after + closing, parsed, pairs, around, sign)


def _raw(form: str) -> Pairs:
    return Pairs(form, form)


def _dsml(section: str) -> CallFormat:
    pair = '<｜DSML｜parameter name="KEY" string="{}">VALUE</｜DSML｜parameter>\n'
    call, pairs = (
        '<｜DSML｜invoke name="NAME">\nARGUMENTS</｜DSML｜invoke>',
        Pairs(pair.format("false"), pair.format("true")),
    )
    return _tagged(call, "\n", pairs, f"<｜DSML｜{section}>\nCALLS\n</｜DSML｜{section}>")


_PARAMETERS = _raw("<parameter=KEY>\nVALUE\n</parameter>\n")
_NAME = r"(?P<name>[\w.\-]+)"
_KIMI_CALL = "<|tool_call_begin|>functions."
_COMMAND_CALL = '\n    {"tool_call_id": "0", "tool_name": "'

# fmt: off
CALL_FORMATS = {
    "Hermes": _objects("<tool_call>", "</tool_call>", sign="<tool_call>"),
    "Qwen3-Coder": _tagged("<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>", "\n", _PARAMETERS),
    "Seed": _tagged("<seed:tool_call>\n<function=NAME>\nARGUMENTS</function>\n</seed:tool_call>", "\n",
                    _raw("<parameter=KEY>VALUE</parameter>\n")),
    "GLM": _tagged("<tool_call>NAME\nARGUMENTS</tool_call>", "\n",
                   _raw("<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n")),
    "MiniMax": _tagged('<invoke name="NAME">\nARGUMENTS</invoke>', "\n",
                       _raw('<parameter name="KEY">VALUE</parameter>\n'),
                       "<minimax:tool_call>\nCALLS\n</minimax:tool_call>"),
    "DeepSeek-V3.1": _tagged("<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGUMENTS<｜tool▁call▁end｜>", "", None,
                             "<｜tool▁calls▁begin｜>CALLS<｜tool▁calls▁end｜>"),
    "DeepSeek-V3": _tagged("<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n"
                           "```<｜tool▁call▁end｜>", "\n", None, "<｜tool▁calls▁begin｜>CALLS<｜tool▁calls▁end｜>"),
    "DeepSeek-V3.2": _dsml("function_calls"),
    "DeepSeek-V4": _dsml("tool_calls"),
    "Kimi-K2": CallFormat(
        f"<|tool_calls_section_begin|>{_KIMI_CALL}", ":0<|tool_call_argument_begin|>", f"<|tool_call_end|>{_KIMI_CALL}",
        "<|tool_call_end|><|tool_calls_section_end|>",
        _field(_loose(f"{_KIMI_CALL}NAME") + r":\d+\s*<\|tool_call_argument_begin\|>", r"<\|tool_call_end\|>"),
        around=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"), sign="<|tool_call_argument_begin|>"),
    "gpt-oss": CallFormat(
        "<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", None, "",
        _field(rf"(?:<\|channel\|>\w+)? to=functions\.{_NAME}(?:[\w ]|<\|(?:channel|constrain)\|>)*<\|message\|>",
               r"<\|(?:call|end)\|>"), sign="to=functions."),
    "Gemma 4": CallFormat(
        "<|tool_call>call:", "{", "}<tool_call|><|tool_call>call:", "}<tool_call|>",
        _field(rf"\s*<\|tool_call>call:{_NAME}", r"<tool_call\|>", unquoted_keys=True, string_delims=[['<|"|>'] * 2]),
        Pairs("KEY:VALUE", 'KEY:<|"|>VALUE<|"|>', ",")),
    "LFM2": CallFormat(
        "<|tool_call_start|>[", "(", "), ", ")]<|tool_call_end|>",
        _field(r"\s*<\|tool_call_start\|>", r"<\|tool_call_end\|>", "python-call-list"),
        Pairs("KEY=VALUE", "", ", "), sign="<|tool_call_start|>"),
    "Mistral": CallFormat(
        "[TOOL_CALLS]", "[ARGS]", "[TOOL_CALLS]", "",
        _field(rf"\s*\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]", r"(?=\[TOOL_CALLS\])"), sign="[ARGS]"),
    "Mistral Nemo": _list("[TOOL_CALLS]", "", sign="[TOOL_CALLS]"),
    "Granite 3": _list("<|tool_call|>", "", sign="<|tool_call|>"),
    "Nemotron": _list("<TOOLCALL>", "</TOOLCALL>"),
    "Apriel": _list("<tool_calls>", "</tool_calls>"),
    "Command": CallFormat(
        f"<|START_ACTION|>[{_COMMAND_CALL}", '", "parameters": ', f"}},{_COMMAND_CALL}", "}\n]<|END_ACTION|>",
        _field(r"<\|START_ACTION\|>", r"<\|END_ACTION\|>")),
    "Llama 3": CallFormat(
        '{"name": "', '", "parameters": ', None, "}",
        _field(r'\A\s*(?:<\|python_tag\|>)?(?=\{\s*"(?:name|type)")', ""), bare=True),
}

# A model's is the first whose opening is in its chat template's source, or else is one of its tokens.
REASONING_FORMATS = (
    ReasoningFormat("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>",
                    ("<|channel|>commentary<|message|>", "<|end|>", "<|start|>assistant")),
    ReasoningFormat("<|channel>thought\n", "<channel|>"),
    ReasoningFormat("<|START_THINKING|>", "<|END_THINKING|>", "",
                    ("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>")),
    ReasoningFormat("<|inner_prefix|>", "<|inner_suffix|>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
    *(ReasoningFormat(f"<{tag}>", f"</{tag}>") for tag in ("seed:think", "mm:think", "think")),
)
# fmt: on
