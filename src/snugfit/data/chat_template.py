"""Applies a model's chat template. Short trial conversations show which forms of message it supports."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from snugfit.data.messages import IMAGE, REASONING_KEYS, Message, linked
from snugfit.data.special_tokens import SpecialTokens, unmarked
from snugfit.modeling.tokenizer import Tokenizer
from snugfit.spec.errors import InputError, summarize

Tools = list[Any] | None

_DATE = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")  # a template's call for today's date
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*(.*)", re.DOTALL)
_SYSTEM, _QUESTION, _ANSWER = ({"role": role, "content": f"Trial{role}"} for role in ("system", "user", "assistant"))


class ChatTemplate:
    """Rendered texts contain the escape marks of `SpecialTokens`. `now` fixes the date, for templates that write it."""

    def __init__(self, tokenizer: Tokenizer, now: datetime | None = None) -> None:
        self.tokenizer, self._now, self.special = tokenizer, now, SpecialTokens(tokenizer)

    def prepare(self, messages: list[Message], tools: Tools, answered: bool) -> tuple[list[Message], Tools]:
        """Adapts messages for `render`. A system message that would be refused or dropped joins the next user turn."""
        prepared = [self._prepared(message, tools) for message in messages]
        if any(message["role"] == "system" for message in messages) and not self._keeps_system[answered]:
            prepared = list(_without_system(prepared))
        elif any(message["role"] == "system" for message in messages[1:]) and not self._keeps_later_system:
            prepared[1:] = _without_system(prepared[1:])
        return prepared, self.special.protect(tools)

    def render(self, messages: list[Message], tools: Tools, generation_prompt: bool, **variables: Any) -> str:
        messages = [_in_parts(each) if self._takes_parts or IMAGE in each["content"] else each for each in messages]
        return self._render(messages, tools, generation_prompt, **variables)

    def check_context(self, text: str, messages: list[Message], tools: Tools) -> None:
        """Refuses tools and tool results that the template drops, as many silently do."""
        if tools:
            # In a trial conversation, a tool's name cannot come from a call or a question.
            listed = self._trial([*(m for m in messages[:1] if m["role"] == "system"), _QUESTION], tools) or text
            functions = (tool.get("function", tool) for tool in tools)
            if any(not shows(listed, str(each.get("name", ""))) for each in functions if isinstance(each, dict)):
                raise InputError(
                    "The model's chat template has no place for tools. Use a model whose template has one, or leave "
                    "them out: --columns tools= does that for a data file."
                )
        results = (part for each in messages if each["role"] == "tool" for part in each["content"].split(IMAGE))
        if not all(shows(text, part) for part in results):
            raise InputError("The model's chat template has no place for the results of tool calls.")

    @cached_property
    def end_of_turn(self) -> int | None:
        """The special token that closes an answer, or without one the token that opens the next turn."""
        last, followed = (
            self.special.encode(self._trial([_QUESTION, _ANSWER, *more]).partition(_ANSWER["content"])[2])
            for more in ([], [_QUESTION])
        )
        alike = followed[: common_length(last, followed)]
        if self.tokenizer.eos_token_id in alike:
            return int(self.tokenizer.eos_token_id)
        closing = [token for token in alike or last if token in self.special.added]
        opening = [token for token in followed if self.special.text_of(token).strip()][:1]
        return next((token for token in [*reversed(closing), *opening] if token in self.special.added), None)

    def _prepared(self, message: Message, tools: Tools) -> Message:
        thought = _THOUGHT.match(message["content"]) if message["role"] == "assistant" else None
        if thought and self._has_reasoning_channel:
            joined = f"{message.get('reasoning_content', '')}\n\n{thought[1].strip()}".strip()
            message = message | {"content": thought[2]} | ({"reasoning_content": joined} if joined else {})
        content = self.special.protect(message["content"], thinks=message["role"] == "assistant")
        message = {**self.special.protect(message), "content": content}
        if reasoning := message.get("reasoning_content"):
            source = self._source(tools)
            if keys := [key for key in REASONING_KEYS if re.search(rf"""[.'"]{key}\b""", source)]:
                message |= dict.fromkeys(keys, reasoning)
            elif "<think>" in source:
                message["content"] = f"<think>\n{reasoning.strip()}\n</think>\n\n{content}"
        if message.get("tool_calls") and not self._takes_dict_arguments:
            message["tool_calls"] = [*map(_with_text_arguments, message["tool_calls"])]
        return message

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether content must be a list of parts, as in some multimodal models' templates."""
        for form in (_QUESTION, _in_parts(_QUESTION)):
            try:
                if _QUESTION["content"] in self._render([form], None, True):
                    return form is not _QUESTION
            except InputError:
                continue
        return False

    @cached_property
    def _keeps_system(self) -> dict[bool, bool]:
        """Whether a system message survives, keyed by whether the conversation ends with an answer."""
        return {
            answered: _SYSTEM["content"] in self._trial([_SYSTEM, _QUESTION, *[_ANSWER] * answered])
            for answered in (False, True)
        }

    @cached_property
    def _keeps_later_system(self) -> bool:
        text = self._trial([_SYSTEM, _QUESTION, _ANSWER, _SYSTEM | {"content": "Triallater"}, _QUESTION, _ANSWER])
        return _SYSTEM["content"] in text and "Triallater" in text

    @cached_property
    def _has_reasoning_channel(self) -> bool:
        """Whether the template sets reasoning apart by other means than <think> tags, as gpt-oss's does."""
        text = self._trial([_QUESTION, _ANSWER | dict.fromkeys(REASONING_KEYS, "Trialthought")])
        return "Trialthought" in text and "<think>" not in text

    @cached_property
    def _takes_dict_arguments(self) -> bool:
        """Whether a call's arguments may be an object. Other templates need JSON text, or would print a dict's repr."""
        call = {"type": "function", "function": {"name": "trial", "arguments": {"trialkey": "a"}}}
        text = self._trial(linked([dict(_QUESTION), _ANSWER | {"content": "", "tool_calls": [call]}], None))
        return "trialkey" in text and "{'trialkey'" not in text

    def _trial(self, messages: list[Message], tools: Tools = None) -> str:
        try:
            return self.render(messages, tools, generation_prompt=False)
        except InputError:
            return ""

    def _source(self, tools: Tools) -> str:
        try:
            return str(self.tokenizer.get_chat_template(tools=tools))
        except ValueError as error:
            raise InputError(f"The model has no chat template to use: {summarize(error)} --raw skips it.") from error

    def _render(self, messages: list[Message], tools: Tools, generation_prompt: bool, **variables: Any) -> str:
        now = self._now or datetime.now()
        dated = _DATE.sub(lambda call: json.dumps(now.strftime(call[2]), ensure_ascii=False), self._source(tools))
        try:
            options: dict[str, Any] = {
                "chat_template": dated,
                "add_generation_prompt": generation_prompt,
                "tokenize": False,
            }
            return str(self.tokenizer.apply_chat_template(messages, tools=tools, **variables | options))
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(
                f"The model's chat template failed: {unmarked(summarize(error))} --raw skips it."
            ) from error


def tokenizer_stops(tokenizer: Tokenizer) -> list[int]:
    """The EOS token and the template's end-of-turn token. A base model's config lacks the second."""
    stops = tokenizer.eos_token_id, ChatTemplate(tokenizer).end_of_turn if tokenizer.chat_template else None
    return [token for token in dict.fromkeys(stops) if isinstance(token, int)]


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the common prefix."""
    return bisect_left(range(len(first)), True, key=lambda last: first[: last + 1] != second[: last + 1])


def shows(text: str, value: str) -> bool:
    """Whether the value's words are in the text, in order, however a template has escaped what is between them."""
    if value.strip() in text:
        return True
    at, words = 0, re.findall(r"[A-Za-z0-9]+", value)
    if not words:
        return any(json.dumps(value.strip(), ensure_ascii=escaped)[1:-1] in text for escaped in (False, True))
    return all((at := text.find(word, at) + 1) for word in words)


def _in_parts(message: Message) -> Message:
    texts = [text for text in re.split(f"({IMAGE})", message["content"]) if text] or [""]
    return message | {
        "content": [{"type": "image"} if text == IMAGE else {"type": "text", "text": text} for text in texts]
    }


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _without_system(messages: list[Message]) -> Iterator[Message]:
    held: list[str] = []
    for message in messages:
        if message["role"] == "system":
            held.append(message["content"])
            continue
        if held and message["role"] != "user":
            yield {"role": "user", "content": "\n\n".join(held)}
        elif held:
            message = message | {"content": "\n\n".join([*held, message["content"]])}
        held = []
        yield message
    if held:
        yield {"role": "user", "content": "\n\n".join(held)}
