"""All that the command prints. Text from models and files is shown as text, never obeyed as markup or escapes."""

import errno
import json
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TextIO, cast

from snugfit.io.streams import discard_output
from snugfit.spec.progress import Advance, Progress

LOG_SECONDS = 15  # between two lines about one task, where there is no terminal to draw a bar on

_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


def escaped(text: str) -> str:
    """With control characters spelled out."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def write(text: str, stream: TextIO | None = None, dim: bool = False) -> None:
    stream = stream or sys.stdout
    # Under torchrun, results come from rank 0, and anything else once from each host.
    if (
        "TORCHELASTIC_RUN_ID" in os.environ
        and os.environ.get("RANK" if stream is sys.stdout else "LOCAL_RANK", "0") != "0"
    ):
        return
    text = escaped(text)
    if stream.isatty():
        text = text.replace("\r", "")
        text = f"\x1b[2m{text}\x1b[22m" if dim and os.environ.get("TERM") != "dumb" else text
    encoding = stream.encoding or "utf-8"
    with _hanging_up() if stream is sys.stderr else nullcontext():
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()


@contextmanager
def _hanging_up() -> Iterator[None]:
    """Standard error that has been closed counts as SIGHUP, on which training saves its work before it stops."""
    try:
        yield
    except OSError as error:
        discard_output(2)
        if error.errno in (errno.EPIPE, errno.EIO):
            os.kill(os.getpid(), signal.SIGHUP)


class _Screen:
    """Standard error for a progress bar, which must not raise when the terminal is gone."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)

    def write(self, text: str) -> None:
        with _hanging_up():
            sys.stderr.write(text)

    def flush(self) -> None:
        with _hanging_up():
            sys.stderr.flush()


def show(*lines: str) -> None:
    """A result."""
    write("".join(f"{line}\n" for line in lines))


def tell(*lines: str) -> None:
    """Anything that is not a result."""
    write("".join(f"{line}\n" for line in lines), sys.stderr)


def whisper(text: str) -> None:
    """A piece of a model's reasoning."""
    write(text, sys.stderr, dim=True)


def show_json(content: Any) -> None:
    show(json.dumps(content, allow_nan=False))


def table(rows: Sequence[Sequence[str]], align: str) -> list[str]:
    """Indented lines. `align` has a < or a > for each column."""
    widths = [max(len(row[column]) for row in rows) for column in range(len(align))]
    cells = (zip(row, align, widths, strict=True) for row in rows)
    return ["".join(f"  {cell:{side}{width}}" for cell, side, width in row).rstrip() for row in cells]


class ProgressDisplay(Progress):
    """Progress on standard error."""

    status = ""  # shown with the task at hand

    def note(self, message: str) -> None:
        tell(message)

    @contextmanager
    def task(self, label: str, total: int) -> Iterator[Advance]:
        with (_bar if sys.stderr.isatty() else _log)(lambda: f"{label}{self.status}", total) as advance:
            yield advance


@contextmanager
def _bar(label: Callable[[], str], total: int) -> Iterator[Advance]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
    )
    console = Console(file=cast(TextIO, _Screen()))
    with progress.Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
        speed_estimate_period=3600,
    ) as bar:
        task = bar.add_task(_CONTROLS.sub("?", label()), total=total or None)
        yield lambda amount: bar.update(task, advance=amount, description=_CONTROLS.sub("?", label()))


@contextmanager
def _log(label: Callable[[], str], total: int) -> Iterator[Advance]:
    start = last = time.monotonic()
    done = 0

    def advance(amount: int) -> None:
        nonlocal done, last
        done += amount
        if total and done and time.monotonic() - last > LOG_SECONDS:
            last = time.monotonic()
            left = timedelta(seconds=round((last - start) * max(total - done, 0) / done))
            tell(f"{label()}: {done / total:.0%}, {left} left")

    yield advance
