"""Notices when any rank fails, and ends this one, so that none waits for ever in a collective."""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from subprocess import Popen
from typing import Any

from snugfit.spec.errors import DoesNotFitError, InputError, SnugfitError, summarize

POLL_SECONDS = 0.25
SILENCE_SECONDS = 15  # after which a rank that torchrun started counts as dead
GRACE_SECONDS = 10  # for the leader to leave by an exception, before it is ended
_ERRORS = {kind.exit_code: kind for kind in (SnugfitError, InputError, DoesNotFitError)}
_COLLECTIVE_WORDS = ("gloo", "ccl", "connection", "broken pipe", "socket", "tcpstore")


@dataclass(frozen=True)
class Failure:
    rank: int
    cause: str
    exit_code: int = 1

    def error(self) -> SnugfitError:
        return _ERRORS[self.exit_code](f"Rank {self.rank} failed, so all have stopped: {self.cause}")


class Sentry:
    """Keeps watch on threads of its own. The first failure that any rank writes to `store` is the one that counts."""

    def __init__(
        self, store: Any, rank: int, speaks: Callable[[Failure], bool], children: Sequence[Popen[bytes]] = ()
    ) -> None:
        self.failure: Failure | None = None
        self.unblock: Callable[[], None] | None = None  # ends a wait that the other ranks' going would not
        self._store, self._rank, self._speaks, self._children = store, rank, speaks, children
        self._over, self._failed, self._heard = threading.Event(), threading.Event(), time.monotonic()
        self._beats: tuple[int, int, float] | None = None  # the rank that is watched, its count, and when that rose

    def start(self, watched: int | None = None) -> None:
        """With a `watched` rank, each rank also gives signs of life, and listens for that one's."""
        self._beats = None if watched is None else (watched, 0, time.monotonic())
        for work in (self._poll, self._enforce):
            threading.Thread(target=work, name="snugfit-sentry", daemon=True).start()

    def stop(self) -> None:
        self._over.set()

    def blame(self, error: BaseException) -> Failure:
        """For an error in this rank's work. A collective's is an echo of another rank's, unless none owns up."""
        echo = isinstance(error, RuntimeError) and any(word in str(error).lower() for word in _COLLECTIVE_WORDS)
        if not self._failed.wait(SILENCE_SECONDS + 4 if echo else 0):
            ours = isinstance(error, SnugfitError)
            cause = str(error) if ours else f"{type(error).__name__}: {summarize(error)}"
            self.report(Failure(self._rank, cause, getattr(error, "exit_code", 1) if ours else 1))
        assert self.failure is not None
        return self.failure

    def report(self, failure: Failure) -> None:
        with suppress(Exception):
            failure = Failure(**json.loads(self._store.compare_set("failure", "", json.dumps(asdict(failure)))))
        self._settle(failure)

    def _settle(self, failure: Failure) -> None:
        self.failure = self.failure or failure
        self._failed.set()

    def _poll(self) -> None:
        while not self._over.wait(POLL_SECONDS) and not self.failure:
            with suppress(Exception):  # a store that is gone shows as silence
                if self._store.check(["failure"]):
                    self._settle(Failure(**json.loads(self._store.get("failure"))))
                if self._beats:
                    self._listen(*self._beats)
                self._heard = time.monotonic()
            for rank, child in enumerate(self._children, 1):
                if (code := child.poll()) is not None and not self._over.is_set():
                    self.report(Failure(rank, _ending(code)))

    def _listen(self, rank: int, count: int, since: float) -> None:
        self._store.add(f"beat/{self._rank}", 1)
        if (now := self._store.add(f"beat/{rank}", 0)) != count:
            self._beats = rank, now, time.monotonic()
        elif time.monotonic() - since > SILENCE_SECONDS:
            self.report(
                Failure(rank, f"it gave no sign of life for {SILENCE_SECONDS} seconds. It may have been killed.")
            )

    def _enforce(self) -> None:
        while not self._failed.wait(POLL_SECONDS):
            if self._over.is_set():
                return
            if self._beats and time.monotonic() - self._heard > SILENCE_SECONDS:
                self._settle(Failure(0, f"its machine has not answered for {SILENCE_SECONDS} seconds."))
        for child in self._children:
            child.kill()  # which also ends any collective that the leader waits in
        if self.unblock and not self._rank:
            threading.Thread(target=self.unblock, daemon=True).start()
        assert self.failure is not None
        # The others stay a moment, so that every sentry has read the cause before its collective breaks.
        if not self._over.wait(4 * POLL_SECONDS if self._rank else GRACE_SECONDS):
            if self._speaks(self.failure):
                print(f"error: {self.failure.error()}", file=sys.stderr, flush=True)
            os._exit(self.failure.exit_code)


def _ending(code: int) -> str:
    if code >= 0:
        return f"it exited with code {code}."
    reason = ", perhaps for lack of memory" if -code == signal.SIGKILL else ""
    return f"it was killed by {signal.Signals(-code).name}{reason}."
