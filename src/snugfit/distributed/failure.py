"""The failure that ended a distributed job, in the form that is sent to every rank."""

import signal
import sys
from contextlib import suppress
from dataclasses import dataclass

from snugfit.spec.errors import SnugfitError, summarize


@dataclass(frozen=True)
class Failure:
    rank: int
    cause: str
    kind: str = "SnugfitError"  # the name of the error's class
    silent: bool = False  # the rank is dead or frozen, so it cannot say so itself

    def error(self) -> SnugfitError:
        kind = public_error(self.kind)
        return kind(f"Rank {self.rank} failed, so all have stopped: {self.cause}")

    def announce(self) -> None:
        """Prints the failure, where no exception will reach code that would print it."""
        with suppress(OSError, ValueError):
            print(f"error: {self.error()}", file=sys.stderr, flush=True)


def failure_from(rank: int, error: BaseException) -> Failure:
    if not isinstance(error, SnugfitError):
        return Failure(rank, f"{type(error).__name__}: {summarize(error)}")
    return Failure(rank, str(error), public_name(error))


def failure_from_exit(rank: int, code: int) -> Failure:
    if code >= 0:
        return Failure(rank, f"it exited with code {code}.", silent=True)
    reason = ", perhaps for lack of memory" if -code == signal.SIGKILL else ""
    return Failure(rank, f"it was killed by {signal.Signals(-code).name}{reason}.", silent=True)


def public_name(error: SnugfitError) -> str:
    """The name of the error's nearest base class in snugfit's public errors."""
    return next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == SnugfitError.__module__)


def public_error(name: str) -> type[SnugfitError]:
    kind = getattr(sys.modules[SnugfitError.__module__], name, None)
    return kind if isinstance(kind, type) and issubclass(kind, SnugfitError) else SnugfitError
