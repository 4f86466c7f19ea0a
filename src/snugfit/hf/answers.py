"""A conversation as tokens, and which of them are the assistant's."""

import json
import re
from bisect import bisect_left
from datetime import datetime
from typing import Any

from jinja2 import TemplateError

from snugfit.files.examples import Example, Message
from snugfit.hf.tokenizer import Tokenizer, check_unicode, encode, leading_tokens
from snugfit.spec.errors import InputError, summarize

_DATE = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")  # a template's call for today's date
Span = tuple[int, int]  # of characters


class Marker:
    """With `raw`, or without a chat template, messages follow each other as they are, as in `run --raw`."""

    def __init__(self, tokenizer: Tokenizer, raw: bool, now: datetime) -> None:
        """`now` is for templates that write the date."""
        self._now = now
        self._tokenizer, self._templated = tokenizer, bool(tokenizer.chat_template) and not raw
        self.lead = leading_tokens(tokenizer)
        self.end = [tokenizer.eos_token_id] if isinstance(tokenizer.eos_token_id, int) else []
        self._stops = {*tokenizer.all_special_ids, *getattr(tokenizer, "added_tokens_decoder", ())}

    def mark(self, example: Example, most_chars: int) -> tuple[list[int], list[bool]]:
        """Of the first `most_chars` characters. An answer's tokens include the one that ends it."""
        text, spans = self._rendered(example) if self._templated else self._joined(example)
        ids, starts, stops = self._tokens(text[:most_chars])
        learned = [False] * len(ids)
        for start, stop in spans:
            first, last = bisect_left(stops, start + 1), bisect_left(starts, stop)
            if self._templated and first < last and stops[last - 1] > stop and ids[last - 1] in self._stops:
                last -= 1  # the next turn's first token, which only began as the rendering's last did
                while last > first + 1 and not text[starts[last - 1] : stops[last - 1]].strip():
                    last -= 1
            if self._templated and first < last and ids[last - 1] not in self._stops:
                closing = next((at for at in range(last, len(ids)) if text[starts[at] : stops[at]].strip()), None)
                last = closing + 1 if closing is not None and ids[closing] in self._stops else last
            learned[first:last] = [True] * (last - first)
        if self._templated:
            return ids, learned
        end = self.end if len(text) <= most_chars and spans[-1][1] == len(text) else []
        return self.lead + ids + end, [False] * len(self.lead) + learned + [True] * len(end)

    def _joined(self, example: Example) -> tuple[str, list[Span]]:
        text, spans, answers = "", [], example.answers
        for index, message in enumerate(example.messages):
            start, content = len(text), message["content"]
            apart = not text or text[-1].isspace() or content[:1].isspace()
            text += content if apart else f"\n{content}"  # which the model learns to write before its answer
            spans += [(start, len(text))] * (index in answers)
        return text, spans

    def _rendered(self, example: Example) -> tuple[str, list[Span]]:
        """Some templates rewrite a turn once another follows it, so its text is looked for too."""
        messages, spans = example.messages, list[Span]()
        text = self._render(messages, example, False)
        for index in example.answers:
            asked = self._render(messages[:index], example, True) if index else ""
            start, exact = len(_shared(asked, text)), bool(asked) and text.startswith(asked)
            if not exact and index:  # at least past the message before
                before, floor = messages[index - 1]["content"].strip(), spans[-1][1] if spans else 0
                start = max(start, at + len(before)) if (at := text.find(before, floor)) >= 0 else start
            upto = text if index + 1 == len(messages) else self._render(messages[: index + 1], example, False)
            stop = len(_shared(upto, text).rstrip())
            content = messages[index]["content"].rpartition("</think>")[2].strip()
            found = text.find(content, start)
            if found >= 0 and content and (stop < found + len(content) or not exact):
                start, stop = found, found + len(content)
            spans.append((start, max(start, stop)))
        return text, spans

    def _render(self, messages: list[Message], example: Example, inviting: bool) -> str:
        try:
            template = self._tokenizer.get_chat_template(tools=example.tools)
            dated = _DATE.sub(lambda call: json.dumps(self._now.strftime(call[2]), ensure_ascii=False), template)
            text: Any = self._tokenizer.apply_chat_template(
                messages, tools=example.tools, chat_template=dated, add_generation_prompt=inviting, tokenize=False
            )
        except (TemplateError, ValueError, TypeError) as error:
            raise InputError(f"The model's chat template failed: {summarize(error)} --raw skips it.") from error
        return str(text)

    def _tokens(self, text: str) -> tuple[list[int], list[int], list[int]]:
        """Each with where it starts and stops in the text."""
        check_unicode(text)
        if getattr(self._tokenizer, "is_fast", False):
            found = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            ids, offsets = found["input_ids"], found["offset_mapping"]
            # Some tokenizers leave a token's spaces out of its offsets.
            stops = [stop for _, stop in offsets]
            return ids, [min(start, before) for (start, _), before in zip(offsets, [0, *stops], strict=False)], stops
        ids = encode(self._tokenizer, text, False)
        stops = [len(self._tokenizer.decode(ids[: count + 1])) for count in range(len(ids))]
        return ids, [0, *stops[:-1]], stops


def _shared(first: str, second: str) -> str:
    """The start that both have."""
    return first[: bisect_left(range(len(first)), True, key=lambda last: not second.startswith(first[: last + 1]))]
