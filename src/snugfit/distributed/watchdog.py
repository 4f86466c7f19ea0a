"""The watchdog: detects any rank's failure and interrupts this one, so that none hangs in a collective."""

import os
import threading
import time
from collections.abc import Callable

from snugfit.distributed.failure import Failure, failure_from
from snugfit.distributed.interrupts import Interrupts
from snugfit.distributed.peers import Peer
from snugfit.distributed.stalls import StallDetector

POLL_SECONDS = 0.25
ROOT_CAUSE_SECONDS = 10  # that a rank whose collective broke waits to be told the cause
NOTICE_SECONDS = 1  # for the main thread to notice a failure or Ctrl-C by itself
GRACE_SECONDS = 60  # for it to come back to the interpreter after a failure, before the process is ended
INTERRUPTED = "it was interrupted."
_COLLECTIVE_WORDS = ("gloo", "ccl", "connection", "broken pipe", "socket", "tcpstore", "pair closure")


class Watchdog:
    """Polls on a thread of its own. Rank 0 has every other rank as a peer, and forwards what any reports.

    Time is counted in polls, so none passes while this process is suspended.
    """

    def __init__(
        self, rank: int, peers: list[Peer], unblock: Callable[[Failure], None], watches_silence: bool = True
    ) -> None:
        """After a failure, `unblock` must make any collective that this rank waits in raise."""
        self.failure: Failure | None = None
        self.peers, self.stall = peers, StallDetector()
        self.keeps_model = False  # the job is done but its model is still in use, so a rank that exits has not failed
        self._rank, self._unblock, self._watches_silence = rank, unblock, watches_silence
        self._lock, self._stopped, self._failed = threading.RLock(), threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="snugfit-watchdog", daemon=True)
        self._unblocking: threading.Thread | None = None
        self._interrupts: Interrupts | None = None
        self._noticed = False  # the main thread knows of the failure
        self._since_failure = 0.0
        self._since_request: float | None = None  # seconds since a stop signal that is unanswered

    def start(self, interrupts: bool = True) -> None:
        if interrupts and threading.current_thread() is threading.main_thread():
            self._interrupts = Interrupts(self._raise_once)
        self._thread.start()

    def release_signals(self) -> None:
        """Gives the main thread's signals back to the program."""
        self._noticed = True
        with self._lock:
            interrupts, self._interrupts = self._interrupts, None
        if interrupts:
            interrupts.close()

    def stop(self) -> None:
        self.release_signals()
        with self._lock:
            self._stopped.set()
            for peer in self.peers:
                peer.leave()
        if self._unblocking:
            self._unblocking.join(GRACE_SECONDS)

    def check(self) -> None:
        if self.failure:
            self._noticed = True
            raise self.failure.error()

    def blame(self, error: BaseException) -> Failure:
        """Reports this rank's error. A collective's error is usually another rank's fault, so it waits for that."""
        self._noticed = True
        secondary = isinstance(error, RuntimeError) and any(word in str(error).lower() for word in _COLLECTIVE_WORDS)
        for _ in range(round(ROOT_CAUSE_SECONDS / POLL_SECONDS) if secondary else 0):
            self._failed.wait(POLL_SECONDS)
        return self.report(failure_from(self._rank, error))

    def report(self, failure: Failure) -> Failure:
        """Returns the first failure, which is the one that counts."""
        with self._lock:
            if self.failure is None:
                self.failure = failure
                for peer in self.peers:
                    peer.tell(failure)
                self._unblocking = threading.Thread(target=self._unblock, args=(failure,), daemon=True)
                self._unblocking.start()
                self._failed.set()
            return self.failure

    def _watch(self) -> None:
        last = time.monotonic()
        while not self._stopped.wait(POLL_SECONDS):
            before, last = last, time.monotonic()
            seconds = min(last - before, 2 * POLL_SECONDS)
            with self._lock:
                if self._stopped.is_set():
                    return
                self._poll_peers(seconds)
                if self._interrupts:
                    self._check_signals(self._interrupts, seconds)
                    self._interrupt_main_thread(self._interrupts, seconds)

    def _poll_peers(self, seconds: float) -> None:
        found: list[Failure | None] = [failure for peer in self.peers for failure in peer.exchange()]
        if self.failure:
            return
        found += [peer.ending() for peer in self.peers if not self.keeps_model]
        found += [peer.silence(seconds) for peer in self.peers if self._watches_silence]
        if cause := self.stall.cause(seconds):
            found.append(Failure(self._rank, cause))
        if failure := next(filter(None, found), None):
            self.report(failure)

    def _check_signals(self, interrupts: Interrupts, seconds: float) -> None:
        """A main thread that does not answer is blocked in a collective, and only failing the job frees it."""
        if interrupts.urgent() and self._since_request is None:
            self._since_request = 0.0
            interrupts.wake_main()
        elif interrupts.answered or self._since_request is None:
            self._since_request = None
        else:
            self._since_request += seconds
            if self._since_request > NOTICE_SECONDS:
                self.report(Failure(self._rank, INTERRUPTED))

    def _interrupt_main_thread(self, interrupts: Interrupts, seconds: float) -> None:
        """Raises the failure in the main thread. Only if that thread never answers is the process ended."""
        if self.failure is None:
            return
        before, self._since_failure = self._since_failure, self._since_failure + seconds
        if before <= NOTICE_SECONDS < self._since_failure and not self._noticed:
            interrupts.wake_main()
        overdue = self._since_failure > GRACE_SECONDS or (self._since_request or 0) > 5 * NOTICE_SECONDS
        if overdue and not interrupts.answered:
            self.failure.announce()
            os._exit(self.failure.error().exit_code)

    def _raise_once(self) -> None:
        """Unless Ctrl-C on this rank was the cause, since its KeyboardInterrupt is coming."""
        if not self._noticed and self.failure != Failure(self._rank, INTERRUPTED):
            self.check()
