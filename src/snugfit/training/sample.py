"""One of the training prompts, whose answer is shown before and after."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from snugfit.modeling.tokenizer import Tokenizer, token_bytes

ANSWER_TOKENS = 24


@dataclass(frozen=True)
class Answers:
    prompt: str
    before: str
    after: str


class Spellings:
    """Decodes tokens in a few bytes each, since the plan has no room for the tokenizer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        pieces = [*map(token_bytes(tokenizer), range(len(tokenizer)))]
        self._bytes, self._starts = b"".join(pieces), array("i", accumulate(map(len, pieces), initial=0))

    def decode(self, ids: Sequence[int]) -> str:
        known = (token for token in ids if token + 1 < len(self._starts))
        return b"".join(self._bytes[self._starts[n] : self._starts[n + 1]] for n in known).decode(errors="replace")
