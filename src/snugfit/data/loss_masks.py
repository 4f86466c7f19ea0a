"""Loss masks: a conversation as tokens, and which of them are the assistant's answers and their stop tokens.

An answer is what the template adds to the prompt that asks for it. Many templates rewrite an answer once another turn
follows it, and drop its reasoning, say. Such an answer is learned in an example of its own, which ends with it.
transformers' `return_assistant_tokens_mask` needs generation tags, which few templates have, and misses such rewrites.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from snugfit.data.chat_template import ChatTemplate, Tools, common_length, shows, tokenizer_stops
from snugfit.data.messages import Message
from snugfit.data.shapes import Example
from snugfit.data.special_tokens import any_of
from snugfit.io.text import PIECE_CHARS
from snugfit.modeling.tokenizer import Tokenizer, leading_tokens
from snugfit.spec.errors import InputError

_CHARS_PER_TOKEN = 24  # more than any tokenizer averages
_SHORT_CHARS = 2**15  # a text this short is tokenized whole, at up to 500 bytes of memory a token
_SEAM_TOKENS = 64  # the most tokens that cutting a text in two can add
_ANCHOR_CHARS = 24  # of context before a generation prompt, to tell it from the same words inside an answer
Span = tuple[int, int]  # start and stop, in characters
Marked = tuple[list[int], list[bool]]  # tokens, and whether each is learned


@dataclass(frozen=True)
class _Answer:
    """An answer as the template renders it when it is the last turn."""

    text: str  # the conversation, up to and including the answer's stop token
    start: int  # where the answer begins
    core: int  # where the data's own words begin. Before that is only markup, such as an empty thought.
    header: int  # where the generation prompt begins


class Marker:
    """Builds loss masks. With `raw`, or without a chat template, messages are just joined, as in `run --raw`."""

    def __init__(self, tokenizer: Tokenizer, raw: bool, now: datetime, stops: Iterable[int] = ()) -> None:
        """`now` is for templates that write the date, and `stops` are the model's own stop tokens."""
        self.raw, self._templated = raw, bool(tokenizer.chat_template) and not raw
        self._template = ChatTemplate(tokenizer, now)
        self.special, self.lead = self._template.special, leading_tokens(tokenizer)
        stops = [*(own := tokenizer_stops(tokenizer)), *stops]
        self.end = [tokenizer.eos_token_id] if isinstance(tokenizer.eos_token_id, int) else stops[:1]
        self._closer = own[-1:] or self.end  # the end of a turn, or else of a text
        self._stops = {self.special.text_of(token): token for token in stops if token in range(len(tokenizer))}
        self._stop = any_of([*self._stops])
        self.used_stops: set[int] = set()  # the stop tokens that have ended an answer

    def mark(self, example: Example, most_tokens: int, truncate: bool = True) -> Iterator[tuple[Marked, bool]]:
        """Yields one or more sequences, each with whether it was cut somewhere past `most_tokens`.

        Without `truncate`, a sequence that would be cut is not tokenized, and comes back empty.
        """
        for text, spans in self._rendered(example) if self._templated else [self._joined(example)]:
            chars = self._enough_chars(text, most_tokens)
            cut = chars < len(text)
            tokens = self.special.tokenize(text[:chars]) if truncate or not cut else []
            ids, learned, ahead = [token.id for token in tokens], [], spans[::-1]
            for token in tokens:
                while ahead and ahead[-1][1] <= token.start:
                    ahead.pop()
                learned.append(bool(ahead) and token.stop > ahead[-1][0])
            if not self._templated:
                end = self.end * (not cut)
                ids, learned = self.lead + ids + end, [False] * len(self.lead) + learned + [True] * len(end)
                self.used_stops.update(end)
            yield (ids, learned), cut

    def _enough_chars(self, text: str, tokens: int) -> int:
        """The length of a prefix with more than `tokens` tokens, counted piece by piece to bound the memory."""
        most_chars = min(len(text), _CHARS_PER_TOKEN * tokens)
        for start in range(0, most_chars, PIECE_CHARS) if most_chars > _SHORT_CHARS else ():
            tokens -= len(self.special.encode(text[start : start + PIECE_CHARS])) - _SEAM_TOKENS
            if tokens < 0:
                return start + PIECE_CHARS
        return most_chars

    def _joined(self, example: Example) -> tuple[str, list[Span]]:
        text, spans, answers = "", [], example.answers
        if example.tools or any(m.get("tool_calls") or m.get("reasoning_content") for m in example.messages):
            raise InputError("Tools, tool calls and reasoning need a chat template, and none is used.")
        for index, message in enumerate(example.messages[: answers[-1] + 1]):
            start, content = len(text), message["content"] if self.raw else self.special.protect(message["content"])
            apart = not text or text[-1].isspace() or content[:1].isspace()
            text += content if apart else f"\n{content}"  # the model learns this newline with its answer
            spans += [(start, len(text))] * (index in answers)
        return text, spans

    def _rendered(self, example: Example) -> list[tuple[str, list[Span]]]:
        """Texts with their learned spans. Going backwards, an answer shares a longer text that has it unchanged."""
        wanted = set(example.answers)
        tagged = [message | {"learned": index in wanted} for index, message in enumerate(example.messages)]
        messages, tools = self._template.prepare(tagged, example.tools, answered=True)
        indices = [index for index, message in enumerate(messages) if message.pop("learned", False)]
        texts: list[tuple[str, list[Span]]] = []
        for index in reversed(indices):
            answer = self._answer(messages[: index + 1], tools)
            if texts and (span := _within(answer, texts[-1][0])):
                texts[-1][1].insert(0, span)
            else:
                self._template.check_context(answer.text, messages[:index], tools)
                texts.append((answer.text, [(answer.start, len(answer.text))]))
        return texts[::-1]

    def _answer(self, messages: list[Message], tools: Tools) -> _Answer:
        render, message = self._template.render, messages[-1]
        text, asked = render(messages, tools, False), render(messages[:-1], tools, True) if messages[:-1] else ""
        start = header = common_length(asked, text)
        if start < len(asked):  # the prompt opens reasoning that this answer lacks, or earlier turns were rewritten
            header = common_length(asked, render(messages[:-1], tools, False))
            start = len(re.sub(r"[<\[][^<>\[\]\s]*\Z", "", text[:start]))  # two tags may only begin alike
            before = messages[-2]["content"].strip()
            if (
                before
                and before in asked[:start]
                and before not in asked[start:]
                and not self._stop.search(asked, start)
            ):
                header = min(header, start)  # some templates write a generation prompt even unasked
        if start < header and (anchor := asked[max(header - _ANCHOR_CHARS, 0) :]) in text:
            text, start = asked + text.rpartition(anchor)[2], len(asked)  # after the prompt that inference will give
        elif start < header or not asked:
            start = header = _search(text, message)
        core, end = _places(text, start, message)
        return _Answer(self._closed(text, end, messages, tools), start, core, header)

    def _closed(self, text: str, end: int, messages: list[Message], tools: Tools) -> str:
        """Cuts the text after the first stop token past `end`. Where the template writes none, one is added."""
        if not self._stop.search(text, end):
            text = text.rstrip()
            text += self._next_header(text[end - 1 :], messages, tools) or "".join(
                map(self.special.text_of, self._closer)
            )
        if found := self._stop.search(text, end):
            self.used_stops.add(self._stops[found[0]])
        return text[: found.end()] if found else text

    def _next_header(self, ending: str, messages: list[Message], tools: Tools) -> str:
        """The start of the turn after the answer with that `ending`, if that is a stop token."""
        follower = {"role": "tool" if messages[-1].get("tool_calls") else "user", "content": "Trialfollower"}
        with suppress(InputError):
            longer = self._template.render([*messages, follower], tools, False)
            # The answer's own text may have been rewritten, so the header is found from the other end.
            turn = longer[: longer.rfind(follower["content"])]
            if stops := [*re.finditer(rf"\s*(?:{self._stop.pattern})", turn)]:
                return stops[-1][0] if turn[: stops[-1].start()].endswith(ending) else ""
        return ""


def _within(answer: _Answer, text: str) -> Span | None:
    """Where a longer conversation has the answer whole, after the same prompt. It may lack the opening markup."""
    if text.startswith(answer.text):
        return answer.start, len(answer.text)
    start = min(common_length(answer.text, text), answer.start)
    if start < answer.header:
        return None
    core = answer.text[answer.core :]
    at = text.find(core, start, answer.core + len(core))
    markup = text[start:at]
    if at < 0 or not answer.text[start : answer.core].endswith(markup):
        return None
    return at - len(markup.lstrip()), at + len(core)


def _places(text: str, start: int, message: Message) -> Span:
    """Where the first of the message's own words begin, and where the last end. Raises if any are missing."""
    first, last = len(text), start
    for kind, value in _values(message):
        if (at := text.find(value, start)) >= 0:
            first, last = min(first, at), max(last, at + len(value))
        elif kind != "tool call" or not shows(text[start:], value):
            raise InputError(
                f"The model's chat template drops the {kind} of an answer, so it cannot be learned. "
                "Use a model whose template has a place for that, or leave it out of the data."
            )
    return min(first, last), last


def _values(message: Message) -> Iterator[tuple[str, str]]:
    thought, _, said = message["content"].rpartition("</think>")
    found = [("reasoning", thought.replace("<think>", "")), ("reasoning", message.get("reasoning_content", ""))]
    found.append(("text", said))
    for call in message.get("tool_calls", ()):
        found += (("tool call", each) for each in (call["function"]["name"], *_strings(call["function"]["arguments"])))
    return ((kind, value.strip()) for kind, value in found if value.strip())


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for each in [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _strings(each)


def _search(text: str, message: Message) -> int:
    """Finds the answer by its text alone. That would miss the markup of a tool call or reasoning, so those raise."""
    values = [*_values(message)]
    if [kind for kind, _ in values] != ["text"]:
        raise InputError("The model's chat template rewrites the prompt of an answer, so its start cannot be found.")
    return max(text.rfind(values[0][1]), 0)
