"""One sequence's answer as it grows: its text, reasoning and tool calls."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from snugfit.engine.answer_parser import AnswerParser, Delta
from snugfit.engine.detokenizer import Detokenizer
from snugfit.engine.stop_strings import StopStrings


class Answer:
    def __init__(
        self,
        detokenizer: Callable[[Callable[[str], None]], Detokenizer],
        parser: AnswerParser | None,
        parallel: bool,
        stop: Sequence[str] = (),
    ) -> None:
        """`detokenizer` makes one that gives its text to the argument. Unless `parallel`, the first call ends it.

        The `stop` strings count only in the text, and not in reasoning or in a call.
        """
        self._stop = StopStrings(stop)
        self.deltas: deque[Delta] = deque()  # that nobody has taken yet
        self.parts: dict[str, list[Any]] = {"text": [], "reasoning": [], "tool_call": []}
        self._pieces: deque[str] = deque()
        self._text, self._parser, self._parallel = detokenizer(self._pieces.append), parser, parallel

    @property
    def ids(self) -> list[int]:
        return self._text.ids

    @property
    def stopped(self) -> bool:
        """Whether it ended by itself, and not for want of room."""
        return self._text.stopped or self._is_closed

    def add(self, token: int) -> bool:
        """Returns whether it has stopped."""
        self._text.add(token)
        self._parse()
        return self.stopped

    def finish(self) -> None:
        """Flushes what was held back. It may be called again."""
        self._text.finish()
        self._parse()
        parser, self._parser = self._parser, None
        self._keep(parser.finish(self.stopped) if parser else ())
        self._append(Delta("text", self._stop.feed("", final=True)))

    @property
    def _is_closed(self) -> bool:
        return self._stop.found or (not self._parallel and bool(self.parts["tool_call"]))

    def _parse(self) -> None:
        while self._pieces:
            piece = self._pieces.popleft()
            self._keep(self._parser.feed(piece, self._text.control_starts) if self._parser else [Delta("text", piece)])

    def _keep(self, deltas: Iterable[Delta]) -> None:
        for delta in deltas:
            if not self._is_closed:
                self._append(Delta("text", self._stop.feed(delta.value)) if delta.field == "text" else delta)

    def _append(self, delta: Delta) -> None:
        if delta.value:
            self.parts[delta.field].append(delta.value)
            self.deltas.append(delta)
