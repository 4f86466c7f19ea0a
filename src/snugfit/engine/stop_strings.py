"""Ends a stream of text at the first of some strings."""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, strings: Sequence[str]) -> None:
        self._strings, self.found = strings, False
        self.held = ""  # text that may yet turn out to begin one

    def feed(self, new: str, final: bool = False) -> str:
        """The text that is now known to come before any of them."""
        if self.found:
            return ""
        text, self.held = self.held + new, ""
        if starts := [at for each in self._strings if (at := text.find(each)) >= 0]:
            self.found = True
            return text[: min(starts)]
        begun = (at for at in range(len(text)) if any(each.startswith(text[at:]) for each in self._strings))
        cut = len(text) if final else next(begun, len(text))
        self.held = text[cut:]
        return text[:cut]
