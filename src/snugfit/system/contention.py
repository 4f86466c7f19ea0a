"""Decodes with fewer threads while other processes take some of the cores.

The kernel's threads take work from one another, but one that loses its core in the middle of a task holds up the rest
for a time slice, which is as long as a small model's token. So does every parallel operation of torch.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

WINDOW_SECONDS = 0.03  # over which waiting is measured
CONTENDED = 0.3  # threads that wait for a core, on average
PATIENCE = 3  # contended windows in a row. Threads that have just woken may share a core for one or two.
LEAST_HOLD_SECONDS, MOST_HOLD_SECONDS = 0.25, 4.0  # until all threads are tried again


def queued_seconds() -> float:
    """How long this process's threads have been ready to run without a core. 0 if the system does not say."""
    total = 0
    with suppress(OSError):
        for task in Path("/proc/self/task").iterdir():
            with suppress(OSError, IndexError):
                total += int((task / "schedstat").read_bytes().split()[1])
    return total / 1e9


class ThreadGovernor:
    def __init__(
        self, clock: Callable[[], float] = time.monotonic, queued: Callable[[], float] = queued_seconds
    ) -> None:
        self._clock, self._queued = clock, queued
        self._window: tuple[float, float] | None = None  # its start, and the waiting until then
        self._contended = 0  # windows in a row
        self._dropped, self._hold, self._until = 0, LEAST_HOLD_SECONDS, 0.0

    def threads(self, most: int) -> int:
        """For the next step."""
        now = self._clock()
        if most == 1 or now < self._until:
            return max(most - self._dropped, 1)
        if self._window and now - self._window[0] < WINDOW_SECONDS * max(
            most / 4, 1
        ):  # more threads take longer to ask
            return most
        last, self._window = self._window, (now, self._queued())
        if last is None:
            return most
        if (waiting := (self._window[1] - last[1]) / (now - last[0])) < CONTENDED:
            self._hold, self._contended = LEAST_HOLD_SECONDS, 0
            return most
        self._contended += 1
        if self._contended < PATIENCE:
            return most
        self._dropped, self._until, self._window = max(round(waiting), 1), now + self._hold, None
        self._hold = min(2 * self._hold, MOST_HOLD_SECONDS)
        return max(most - self._dropped, 1)
