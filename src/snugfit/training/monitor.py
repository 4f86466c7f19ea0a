"""Checks before each matmul for a stop signal (Ctrl-C, SIGTERM, SIGHUP) and for RSS near the limit."""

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
    """A stop signal arrived. The state is that of the last complete step."""


class Signals:
    """After `defer`, the first Ctrl-C, SIGTERM or SIGHUP is held until this context exits. A second acts at once."""

    def __init__(self) -> None:
        self._received: int | None = None
        self._old_handlers: dict[Any, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._restore()
        if self._received:
            signal.raise_signal(self._received)

    def defer(self) -> None:
        for number in SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) not in (None, signal.SIG_IGN):
                self._old_handlers[number] = signal.signal(number, self._note)

    def follow(self, worker: Worker) -> None:
        """For a rank other than 0: defers signals, and lets rank 0 ask whether one came."""
        self.defer()
        worker.signalled = lambda: bool(self._received)

    def check(self) -> None:
        if self._received:
            raise StoppedError("Training was stopped by a signal.")

    def _note(self, number: int, frame: object) -> None:
        self._received = self._received or number
        self._restore(keep=signal.SIGHUP)  # a terminal that closes may send several

    def _restore(self, keep: int | None = None) -> None:
        for number in self._old_handlers.keys() - {keep}:
            signal.signal(number, self._old_handlers.pop(number))


@contextmanager
def watching(model: Model, plan: Plan, stop: Callable[[], None] | None) -> Iterator[None]:
    """Lets the heap keep freed memory, and trims it while the limit still has room for the next allocations."""
    assert plan.training is not None
    process, ceiling = psutil.Process(), plan.memory.total - plan.training.burst_bytes - SLAB_SCRATCH_BYTES

    def check() -> None:
        if stop:
            stop()
        if not plan.accelerators and process.memory_info().rss > ceiling:
            host.release_memory()

    with ExitStack() as stack:
        if not plan.accelerators:
            stack.enter_context(host.reusing_heap())
        for matrix in matrices_of(model):
            matrix.on_use = check
        yield
