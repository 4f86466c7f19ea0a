"""A request to the engine: its text as it streams, and its reply."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from snugfit.engine.core import EngineCore
from snugfit.engine.detokenizer import Detokenizer
from snugfit.engine.sequence import Sequence


@dataclass(frozen=True)
class Reply:
    """What the model answered. `to_dict()` has the fields that `snugfit run --json` prints."""

    text: str
    token_ids: list[int]
    prompt_tokens: int
    cached_tokens: int  # of the prompt, that were not computed again
    prefill_tokens_per_second: float
    decode_tokens_per_second: float  # 0 for an answer of one token
    stop_reason: str  # eos (a stop token or string), length, context or cancelled
    drafted_tokens: int  # in speculative decoding
    accepted_tokens: int  # of those

    def to_dict(self) -> dict[str, Any]:
        return {"guessed_tokens" if name == "drafted_tokens" else name: value for name, value in vars(self).items()}


class Request:
    """An answer in progress. It advances while any thread waits for an answer from the same engine."""

    def __init__(
        self, core: EngineCore, sequence: Sequence, text: Detokenizer, pieces: deque[str], max_new_tokens: int | None
    ) -> None:
        self.sequence, self._core, self._text, self._pieces = sequence, core, text, pieces
        self._prompt_tokens, self._max_new_tokens = len(sequence.tokens), max_new_tokens

    def cancel(self) -> None:
        """Ends the answer where it is. Any thread may call it."""
        self._core.cancel(self.sequence)

    def __iter__(self) -> "TextStream":
        return TextStream(self)

    def next_piece(self) -> str | None:
        """Waits for more text. None after the last."""
        self._core.run_until(self.sequence, lambda: self._pieces)
        if not self._pieces:
            self.result()
        return self._pieces.popleft() if self._pieces else None

    def result(self) -> Reply:
        """Waits for the end of the answer."""
        sequence = self.sequence
        try:
            self._core.run_until(sequence)
        finally:
            self.cancel()
        if sequence.error:
            raise sequence.error
        if sequence.finished:
            self._text.finish()
        ids, times = self._text.ids[:], sequence.times
        reason = "eos" if self._text.stopped else "length" if len(ids) == self._max_new_tokens else "context"
        return Reply(
            text=self._text.text,
            token_ids=ids,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=sequence.cached_tokens,
            prefill_tokens_per_second=(self._prompt_tokens - sequence.cached_tokens) / (times[1] - times[0])
            if ids
            else 0.0,
            decode_tokens_per_second=(len(ids) - 1) / (times[-1] - times[1]) if len(ids) > 1 else 0.0,
            stop_reason=reason if sequence.finished else "cancelled",
            drafted_tokens=sequence.drafted_tokens,
            accepted_tokens=sequence.accepted_tokens,
        )


class TextStream(Iterator[str]):
    """A request's text, in pieces. Closing or dropping it cancels the request."""

    def __init__(self, request: Request) -> None:
        self._request = request

    def __next__(self) -> str:
        try:
            if (piece := self._request.next_piece()) is None:
                raise StopIteration
        except BaseException:
            self.close()
            raise
        return piece

    def close(self) -> None:
        self._request.cancel()

    __del__ = close
