"""Lets the watchdog thread see signals, and interrupt the main thread.

Python runs a signal's handler only when the main thread is back in the interpreter. While that waits in a collective,
Ctrl-C would do nothing.
"""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress

WAKE_SIGNAL = signal.SIGURG  # which is ignored by default, so that a late one does no harm


class Interrupts:
    """Create and close it on the main thread. `on_wake` runs there, and may raise."""

    def __init__(self, on_wake: Callable[[], None]) -> None:
        self.answered = True  # the main thread has been in the interpreter since the last `wake_main`
        self._on_wake, self._requests = on_wake, 0
        self._reader, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._other_writer = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        self._other_handler = signal.signal(WAKE_SIGNAL, self._answer)

    def close(self) -> None:
        signal.signal(WAKE_SIGNAL, self._other_handler or signal.SIG_DFL)
        signal.set_wakeup_fd(self._other_writer)
        self._read_signals()
        os.close(self._reader)
        os.close(self._writer)

    def wake_main(self) -> None:
        self.answered = False
        signal.pthread_kill(threading.main_thread().ident or 0, WAKE_SIGNAL)

    def urgent(self) -> bool:
        """Whether a stop signal has come that must act at once. A program may defer the first one."""
        requests = [number for number in self._read_signals() if number in (signal.SIGINT, signal.SIGTERM)]
        self._requests += len(requests)
        raises = any(signal.getsignal(number) is signal.default_int_handler for number in requests)
        return raises or (bool(requests) and self._requests > 1)

    def _read_signals(self) -> bytes:
        """The numbers of the signals since the last call. An event loop that was listening gets them too."""
        numbers = b""
        with suppress(OSError):
            numbers = os.read(self._reader, 4096)
            if self._other_writer >= 0:
                os.write(self._other_writer, numbers)
        return numbers

    def _answer(self, number: int, frame: object) -> None:
        self.answered = True
        self._on_wake()
