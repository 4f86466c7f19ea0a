"""Lets another thread see signals, and get the main thread's attention.

Python runs a signal's handler only when the main thread is back in the interpreter. While that waits in a collective,
Ctrl-C would do nothing.
"""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress

POKE = signal.SIGURG  # which is ignored by default, so that a late one does no harm


class Interrupts:
    """The main thread makes and closes it. `on_poke` runs there, and may raise."""

    def __init__(self, on_poke: Callable[[], None]) -> None:
        self.answered = True  # the main thread has been in the interpreter since the last poke
        self._on_poke, self._requests = on_poke, 0
        self._reader, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._other_writer = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        self._other_handler = signal.signal(POKE, self._answer)

    def close(self) -> None:
        signal.signal(POKE, self._other_handler or signal.SIG_DFL)
        signal.set_wakeup_fd(self._other_writer)
        self._take()
        os.close(self._reader)
        os.close(self._writer)

    def poke(self) -> None:
        self.answered = False
        signal.pthread_kill(threading.main_thread().ident or 0, POKE)

    def urgent(self) -> bool:
        """Whether a request to stop has come that should act at once. A program may put off the first one."""
        requests = [number for number in self._take() if number in (signal.SIGINT, signal.SIGTERM)]
        self._requests += len(requests)
        raises = any(signal.getsignal(number) is signal.default_int_handler for number in requests)
        return raises or (bool(requests) and self._requests > 1)

    def _take(self) -> bytes:
        """The numbers of the signals since the last call. An event loop that was listening gets them too."""
        numbers = b""
        with suppress(OSError):
            numbers = os.read(self._reader, 4096)
            if self._other_writer >= 0:
                os.write(self._other_writer, numbers)
        return numbers

    def _answer(self, number: int, frame: object) -> None:
        self.answered = True
        self._on_poke()
