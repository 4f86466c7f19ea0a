"""Hang detection for a rank whose main thread is stuck while its watchdog thread still sends heartbeats."""

import sys
import threading
import time

STALL_SECONDS = 600  # longer than any wait for a disk or for the Hub


class StallDetector:
    """Watches the thread that creates it. Slow work uses CPU time now and then, and a hang never does."""

    def __init__(self) -> None:
        self.armed = False  # while there is work that other ranks wait for
        self._thread = threading.get_ident()
        self._clock = time.pthread_getcpuclockid(self._thread)
        self._used, self._seconds = 0, 0.0

    def cause(self, seconds: float) -> str | None:
        """Adds `seconds` to the time without progress, and says where the thread is stuck once that is too long."""
        frame = sys._current_frames().get(self._thread) if self.armed else None
        if frame is None:
            return None
        before, self._used = self._used, time.clock_gettime_ns(self._clock)
        module = frame.f_globals.get("__name__", "")
        waits_for_others = module.startswith("torch.distributed")
        self._seconds = 0.0 if self._used != before or waits_for_others else self._seconds + seconds
        if self._seconds < STALL_SECONDS:
            return None
        return f"it has hung for {STALL_SECONDS:g} seconds, in {module}.{frame.f_code.co_qualname}."
