"""Keeps special tokens that a user's text spells apart from those that a chat template writes.

A spelled token is escaped with a mark inside it before the text goes through the template. The marks are removed when
the result is tokenized, and the escaped tokens are encoded as plain text.
"""

import re
import secrets
from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from snugfit.modeling.tokenizer import Tokenizer, check_unicode, encode

_MARK = f"M{secrets.token_hex(12)}M"  # letters and digits, which no template's filter escapes
_CUT = f"C{secrets.token_hex(12)}C"  # inside an added token that is not special, which a tokenizer always matches


class Token(NamedTuple):
    id: int
    start: int  # in characters
    stop: int


class SpecialTokens:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = getattr(tokenizer, "added_tokens_decoder", {})
        self.added: dict[int, str] = {index: token.content for index, token in added.items()}
        self.ids = {*tokenizer.all_special_ids, *(index for index, token in added.items() if token.special)}
        self.pattern = any_of([self.text_of(token) for token in self.ids])

    def text_of(self, token: int) -> str:
        return self.added.get(token) or str(self._tokenizer.decode([token]))

    def protect(self, value: Any, thinks: bool = False) -> Any:
        """Escapes the special tokens spelled in any JSON value. With `thinks`, reasoning tags stay real tokens."""
        if isinstance(value, list):
            return [self.protect(each) for each in value]
        if isinstance(value, dict):
            return {self.protect(key): self.protect(each) for key, each in value.items()}

        def marked(match: re.Match[str]) -> str:
            text, middle = match[0], len(match[0]) // 2
            return text if thinks and re.fullmatch(r"(?i)\W+think\W+", text) else text[:middle] + _MARK + text[middle:]

        return self.pattern.sub(marked, value) if isinstance(value, str) else value

    def encode(self, text: str) -> list[int]:
        """Tokenizes text that may have escape marks."""
        first, *rest = text.split(_CUT)
        skipped = len(self._encode("\n")) if rest else 0  # SentencePiece puts a space before a text's start
        return self._encode(first) + [token for piece in rest for token in self._encode(f"\n{piece}")[skipped:]]

    def _encode(self, text: str) -> list[int]:
        if _MARK in text:
            return [token.id for token in self.tokenize(text)]
        return encode(self._tokenizer, text, False, True)

    def tokenize(self, text: str) -> list[Token]:
        """Like `encode`, with each token's offsets in `text`."""
        plain, tokens = unmarked(text), self._tokens(unmarked(text), raw=True)
        marks = [found.start() - count * len(_MARK) for count, found in enumerate(re.finditer(_MARK, text))]
        if not marks:
            return tokens

        def moved(place: int) -> int:
            return place + bisect_left(marks, place) * len(_MARK)

        return [Token(each.id, moved(each.start), moved(each.stop)) for each in self._respelled(plain, tokens, marks)]

    def _respelled(self, plain: str, tokens: list[Token], marks: list[int]) -> Iterator[Token]:
        """Each stretch between two real special tokens is tokenized again, as text, if it has a mark."""

        def has_mark(start: int, stop: int) -> bool:
            return bisect_left(marks, start) < bisect_left(marks, stop)

        real = [i for i, each in enumerate(tokens) if each.id in self.ids and not has_mark(each.start, each.stop)]
        for before, after in pairwise([-1, *real, len(tokens)]):
            start = tokens[before].stop if before >= 0 else 0
            stop = tokens[after].start if after < len(tokens) else len(plain)
            if has_mark(start, stop):
                lead = "\n" if before >= 0 and self._spaces_only_the_start(tokens[before].id) else ""
                again = self._tokens(lead + plain[start:stop], raw=False)[len(self._tokens(lead, raw=False)) :]
                yield from (Token(t.id, t.start + start - len(lead), t.stop + start - len(lead)) for t in again)
            else:
                yield from tokens[before + 1 : after]
            yield from tokens[after : after + 1]

    def _spaces_only_the_start(self, special: int) -> bool:
        """SentencePiece may put a space before a whole text, and none after a special token."""
        return self.encode(f"{self.text_of(special)}a")[1:] != self.encode("a")

    def _tokens(self, text: str, raw: bool) -> list[Token]:
        check_unicode(text)
        if not getattr(self._tokenizer, "is_fast", False):
            ids = encode(self._tokenizer, text, False, raw)
            stops = [len(self._tokenizer.decode(ids[: count + 1])) for count in range(len(ids))]
            return [Token(*each) for each in zip(ids, [0, *stops], stops, strict=False)]
        options = {"add_special_tokens": False, "split_special_tokens": not raw, "verbose": False}
        found = self._tokenizer(text, return_offsets_mapping=True, **options)
        # Some tokenizers leave a token's spaces out of its offsets.
        spans = pairwise([(0, 0), *found["offset_mapping"]])
        return [
            Token(token, min(start, before), stop)
            for token, ((_, before), (start, stop)) in zip(found["input_ids"], spans, strict=True)
        ]


def unmarked(text: str) -> str:
    return text.replace(_MARK, "").replace(_CUT, "")


def cut_apart(text: str, tokens: re.Pattern[str]) -> str:
    """Escapes added tokens that are not special, for `SpecialTokens.encode`."""
    return tokens.sub(lambda match: match[0][:-1] + _CUT + match[0][-1], text)


def any_of(texts: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(filter(str.strip, texts), key=len, reverse=True))) or "(?!)")
