"""Looks up from the work: for a request to stop, and before each product at the resident set."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import psutil

from snugfit.distributed.controller import Worker
from snugfit.modeling.skeleton import Model
from snugfit.planner.memory import SLAB_SCRATCH_BYTES
from snugfit.spec.errors import SnugfitError
from snugfit.spec.plan import Plan
from snugfit.system import host
from snugfit.weights.install import matrices_of

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class StoppedError(SnugfitError):
    """A signal came. The state is that of the last whole step."""


class Signals:
    """After `defer`, the first Ctrl-C, SIGTERM or SIGHUP is put off until the end of this. A second acts at once."""

    def __init__(self) -> None:
        self._came: int | None = None
        self._before: dict[Any, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._restore()
        if self._came:
            signal.raise_signal(self._came)

    def defer(self) -> None:
        for number in SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) not in (None, signal.SIG_IGN):
                self._before[number] = signal.signal(number, self._note)

    def follow(self, worker: Worker) -> None:
        """On a rank that leaves it to the leader to stop."""
        self.defer()
        worker.signalled = lambda: bool(self._came)

    def check(self) -> None:
        if self._came:
            raise StoppedError("Training was stopped by a signal.")

    def _note(self, number: int, frame: object) -> None:
        self._came = self._came or number
        self._restore(keep=signal.SIGHUP)  # a terminal that closes may send several

    def _restore(self, keep: int | None = None) -> None:
        for number in self._before.keys() - {keep}:
            signal.signal(number, self._before.pop(number))


@contextmanager
def watching(model: Model, plan: Plan, stop: Callable[[], None] | None) -> Iterator[None]:
    """The host's heap keeps what is freed, and is trimmed while there is still room for all that may come next."""
    assert plan.training is not None
    process, ceiling = psutil.Process(), plan.memory.total - plan.training.burst_bytes - SLAB_SCRATCH_BYTES

    def look() -> None:
        if stop:
            stop()
        if not plan.accelerators and process.memory_info().rss > ceiling:
            host.release_memory()

    with ExitStack() as stack:
        if not plan.accelerators:
            stack.enter_context(host.reusing_heap())
        for matrix in matrices_of(model):
            matrix.on_use = look
        yield
