"""Constrained decoding with llguidance: which tokens a grammar allows next. Imported on first use."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from torch import Tensor

from snugfit.engine.chat_format import ChatFormat
from snugfit.engine.grammar_trial import LIMITS, GrammarTrial
from snugfit.modeling.tokenizer import token_bytes
from snugfit.planner.text_memory import MATCHER_BYTES
from snugfit.spec.errors import InputError
from snugfit.system.forks import ForkSafeLock
from snugfit.system.host import release_memory

KNOWN_GRAMMARS = 1024


@dataclass
class _Vocabulary:
    """As llguidance reads one. From a tokenizer of transformers, it would make a whole second tokenizer."""

    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return []  # it would tokenize forced text, which our grammars turn off


class Constraints:
    """Makes a model's constraints. It holds a trie of the vocabulary."""

    def __init__(self, form: ChatFormat, size: int, stops: Sequence[int]) -> None:
        if not stops:
            raise InputError("The model has no stop token, so its answers cannot be held to a grammar.")
        controls, known = {*form.controls, *form.special.ids, *stops}, min(size, len(form.tokenizer))
        # The head may have rows that are no token. Like control tokens, no text can match those.
        special = [token for token in range(size) if token in controls or token >= known]
        tokens = [*map(token_bytes(form.tokenizer), range(known)), *(b"<%d>" % token for token in range(known, size))]
        wrapper = TokenizerWrapper(_Vocabulary(tokens, special, stops[0]))
        self._tokenizer = LLTokenizer(wrapper, eos_token=list(stops), slices=LLTokenizer.json_slices())
        tokens.clear()
        release_memory()
        self._trial, self._trying = GrammarTrial(MATCHER_BYTES), ForkSafeLock()
        self._sound = deque[int](maxlen=KNOWN_GRAMMARS)  # hashes of those that have passed the trial

    def new(self, grammar: str) -> "Constraint":
        if hash(grammar) not in self._sound:
            with self._trying.lock:
                if error := self._trial.error(grammar):
                    raise InputError(f"The schema cannot be enforced: {_cause(error)}")
            self._sound.append(hash(grammar))
        return Constraint(self._tokenizer, grammar)


class Constraint:
    """One answer's place in its grammar."""

    def __init__(self, tokenizer: LLTokenizer, grammar: str) -> None:
        self._tokenizer, self._grammar, self._tokens = tokenizer, grammar, list[int]()
        self._matcher: LLMatcher | None = None  # a sequence that waits holds none

    def forbidden(self) -> Tensor:
        """[vocabulary] booleans, on the host."""
        allowed = self._current().compute_logit_bias()
        if self._current().is_error():  # the lexer's cache of states may be full
            self.clear()
            allowed = (matcher := self._current()).compute_logit_bias()
            if matcher.is_error():
                raise InputError(f"The answer cannot be held to its schema: {_cause(matcher.get_error())}")
        return torch.frombuffer(bytearray(allowed), dtype=torch.uint8) == 0

    def advance(self, token: int) -> None:
        matcher = self._current()
        self._tokens.append(token)
        if not (matcher.is_stopped() or matcher.consume_token(token)):
            self.clear()  # and the error is reported, if it comes again

    def clear(self) -> None:
        self._matcher = None

    def _current(self) -> LLMatcher:
        if self._matcher is None:
            self._matcher = LLMatcher(self._tokenizer, self._grammar, log_level=0, limits=LIMITS)
            self._matcher.consume_tokens(self._tokens)
        return self._matcher


def _cause(error: str) -> str:
    """Without the place in the grammar, which the user did not write."""
    line = error.strip().splitlines()[0]
    return (line.partition("): ")[2] if line.startswith("at ") else line)[:300]
