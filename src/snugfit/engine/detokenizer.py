"""One sequence's new tokens as text, streamed up to a stop token or a stop string.

`tokenizers.DecodeStream` does not serve: tokenizers written in Python lack it, and it cannot flush its last bytes.
"""

from collections.abc import Callable, Container, Mapping, Sequence

from snugfit.engine.stop_strings import StopStrings
from snugfit.modeling.tokenizer import Tokenizer


class Detokenizer:
    """Special tokens stay in the text, as they set thoughts and tool calls apart. Only the `hidden` ones do not."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop_tokens: Container[int],
        stop_strings: Sequence[str],
        hidden: Container[int | None],
        on_text: Callable[[str], None],
        controls: Mapping[int, str] | None = None,
        lead: Sequence[int] = (),
    ) -> None:
        """`lead` stands for a text that the answer continues: SentencePiece drops the space that starts a text."""
        self.control_starts: set[int] = set()  # where in the text those of the `controls` tokens start
        self._controls = controls or {}
        self.ids: list[int] = []
        self.text, self.stopped = "", False
        self._tokenizer, self._on_text, self._hidden = tokenizer, on_text, hidden
        self._stop_tokens, self._stop_strings = stop_tokens, StopStrings(stop_strings)
        self._visible = [*lead]
        # Decoding from `_context` keeps the spaces before later tokens right.
        self._context, self._decoded = 0, len(lead)

    def add(self, token: int) -> bool:
        """Returns whether the answer has stopped."""
        if self.stopped:
            return True
        self.ids.append(token)
        self.stopped = token in self._stop_tokens
        if token not in self._hidden and not self.stopped:
            self._visible.append(token)
            new = self._new_text(final=False)
            if token in self._controls:
                self.control_starts.add(len(self.text + self._stop_strings.held) + new.rfind(self._controls[token]))
            self._emit(new, final=False)
        return self.stopped

    def finish(self) -> None:
        """Flushes the text that was held back."""
        self._emit(self._new_text(final=True), final=True)

    def _new_text(self, final: bool) -> str:
        before, after = (self._decode(self._visible[self._context : stop]) for stop in (self._decoded, None))
        # A trailing U+FFFD is the first bytes of a character that the next token completes.
        if len(after) <= len(before) or (after.endswith("\ufffd") and not final):
            return ""
        self._context, self._decoded = self._decoded, len(self._visible)
        return after[len(before) :]

    def _emit(self, new: str, final: bool) -> None:
        text = self._stop_strings.feed(new, final)
        self.stopped |= self._stop_strings.found
        if text:
            self.text += text
            self._on_text(text)

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))
