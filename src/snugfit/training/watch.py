"""Looks up from the work at every product, in both passes: for a request to stop, and at the resident set."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psutil

from snugfit.devices import cpu
from snugfit.hf.skeleton import Model
from snugfit.layers.install import matrices_of
from snugfit.planner.memory import SLAB_SCRATCH_BYTES
from snugfit.spec.plan import Plan

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StoppedError(Exception):
    """A signal came. The state is that of the last whole step."""


class Watch:
    def __init__(self, model: Model, plan: Plan) -> None:
        self.signal: int | None = None
        self._process = psutil.Process()
        self._matrices = matrices_of(model)
        # The heap keeps what is freed, and is trimmed while there is still room for all that may come before next time.
        margin = (plan.training.burst_bytes if plan.training else 0) + SLAB_SCRATCH_BYTES
        self._ceiling_bytes = None if plan.stages else plan.memory.total - margin

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The first Ctrl-C or SIGTERM is put off until the end of this, and a second acts at once."""
        with ExitStack() as stack:
            stack.callback(self._deliver)
            if self._ceiling_bytes:
                stack.enter_context(cpu.reusing_heap())
            for matrix in self._matrices:
                matrix.on_use = self._look
                stack.callback(setattr, matrix, "on_use", None)
            own = threading.current_thread() is threading.main_thread()
            before = {number: signal.getsignal(number) for number in SIGNALS if own}
            self._before = {
                number: handler for number, handler in before.items() if handler not in (None, signal.SIG_IGN)
            }
            stack.callback(self._restore)
            for number in self._before:
                signal.signal(number, self._note)
            yield

    def _look(self) -> None:
        if self.signal:
            raise StoppedError
        if self._ceiling_bytes and self._process.memory_info().rss > self._ceiling_bytes:
            cpu.release_memory()

    def _note(self, number: int, frame: object) -> None:
        self.signal = number
        self._restore()

    def _restore(self) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _deliver(self) -> None:
        if self.signal:
            signal.raise_signal(self.signal)
