"""A request to the engine: its text as it streams, and its reply."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from snugfit.data.messages import Message
from snugfit.engine.answer import Answer
from snugfit.engine.answer_parser import Delta
from snugfit.engine.call_formats import Call
from snugfit.engine.core import EngineCore
from snugfit.engine.sampler import Logprobs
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
    reasoning: str = ""  # which `text` leaves out, like the calls
    tool_calls: list[Call] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)  # of each token, if they were asked for

    def to_dict(self) -> dict[str, Any]:
        found = {"guessed_tokens" if name == "drafted_tokens" else name: value for name, value in vars(self).items()}
        return {name: value for name, value in found.items() if value or name != "logprobs"}

    def to_message(self) -> Message:
        """As the next turn of the conversation."""
        extras = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in extras.items() if value}


class Request:
    """An answer in progress. It advances while any thread waits for an answer from the same engine."""

    def __init__(self, core: EngineCore, sequence: Sequence, answer: Answer, max_new_tokens: int | None) -> None:
        self.sequence, self.answer, self._core = sequence, answer, core
        self._prompt_tokens, self._max_new_tokens = len(sequence.tokens), max_new_tokens

    def cancel(self) -> None:
        """Ends the answer where it is. Any thread may call it."""
        self._core.cancel(self.sequence)

    def __iter__(self) -> "TextStream":
        return TextStream(self)

    def deltas(self) -> Iterator[Delta]:
        """The text, the reasoning and the tool calls, as they come. Leaving the loop early cancels the request."""
        try:
            yield from iter(self.next_delta, None)
        finally:
            self.cancel()

    def next_delta(self) -> Delta | None:
        """Waits for more. None after the last."""
        deltas = self.answer.deltas
        self._core.run_until(self.sequence, lambda: deltas)
        if not deltas:
            self.result()
        return deltas.popleft() if deltas else None

    def result(self) -> Reply:
        """Waits for the end of the answer."""
        sequence, answer = self.sequence, self.answer
        try:
            self._core.run_until(sequence)
        finally:
            self.cancel()
        if sequence.error:
            raise sequence.error
        if sequence.finished:
            answer.finish()
        ids, times = answer.ids[:], sequence.times
        reason = "eos" if answer.stopped else "length" if len(ids) == self._max_new_tokens else "context"
        return Reply(
            text="".join(answer.parts["text"]),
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
            reasoning="".join(answer.parts["reasoning"]),
            tool_calls=answer.parts["tool_call"][:],
            logprobs=sequence.sampler.logprobs[:],
        )


class TextStream(Iterator[str]):
    """A request's text, in pieces. Closing or dropping it cancels the request."""

    def __init__(self, request: Request) -> None:
        self._request = request

    def __next__(self) -> str:
        try:
            piece: str = next(each.value for each in iter(self._request.next_delta, None) if each.field == "text")
        except BaseException:
            self.close()
            raise
        return piece

    def close(self) -> None:
        self._request.cancel()

    __del__ = close
