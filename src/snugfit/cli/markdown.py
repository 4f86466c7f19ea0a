"""Shows Markdown as it streams. Finished blocks are printed once, and the last one is redrawn."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment, Segments

from snugfit.cli.terminal import escaped

LEAST_SECONDS, TIME_SHARE = 0.08, 20  # between redraws, which also take at most a twentieth of the time

# Without HTML, since rich would drop whatever looks like a tag.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable(["reference", "image"])


@contextmanager
def streaming_markdown() -> Iterator[Callable[[str], None]]:
    """Gives a function that takes each piece of the text."""
    options = {"auto_refresh": False, "transient": True, "redirect_stdout": False, "redirect_stderr": False}
    with Live(console=Console(), **options) as live:  # type: ignore[arg-type]
        view = _View(live)
        try:
            yield view.add
        finally:
            view.draw(final=True)


class _View:
    def __init__(self, live: Live) -> None:
        self._live, self._console = live, live.console
        self._text, self._started, self._due = "", False, 0.0

    def add(self, piece: str) -> None:
        self._text += piece.replace("\r", "")
        if (start := time.monotonic()) >= self._due:
            self.draw(final=False)
            self._due = start + max(LEAST_SECONDS, TIME_SHARE * (time.monotonic() - start))

    def draw(self, final: bool) -> None:
        lines = self._text.split("\n")
        # Only whole lines decide where a block starts, since the next piece may change what the last line is.
        starts = [each.map[0] for each in _PARSER.parse("\n".join(lines[:-1])) if each.map and not each.level]
        cut = len(lines) if final else max(starts, default=0)
        finished, self._text = self._render("\n".join(lines[:cut])), "\n".join(lines[cut:])
        self._started |= bool(finished)
        shown = self._render(self._text)[-max(self._console.height - 2, 1) :]
        self._live.update(_joined(shown), refresh=not finished)
        if finished:
            self._console.print(_joined(finished))

    def _render(self, text: str) -> list[list[Segment]]:
        markdown = Markdown("", code_theme="ansi_dark", hyperlinks=False)
        markdown.parsed = _with_line_breaks(_PARSER.parse(escaped(text)))
        lines = self._console.render_lines(markdown, self._console.options.update(height=None), pad=False)
        while lines and not any(segment.text.strip() for segment in lines[0]):
            del lines[0]
        # Again, since entities and links can spell control characters too.
        safe = [[Segment(escaped(each.text).replace("\r", ""), each.style) for each in line] for line in lines]
        return [[], *safe] if safe and self._started else safe


def _with_line_breaks(tokens: list[Token]) -> list[Token]:
    """A model means its line breaks, as in a poem."""
    for child in (child for token in tokens for child in token.children or ()):
        child.type = "hardbreak" if child.type == "softbreak" else child.type
    return tokens


def _joined(lines: list[list[Segment]]) -> Segments:
    return Segments([segment for line in lines for segment in (*line, Segment.line())])
