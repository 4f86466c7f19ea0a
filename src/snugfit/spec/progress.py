"""Progress callbacks. The library is quiet unless it is given a listener."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from snugfit.spec.errors import InputError

if TYPE_CHECKING:
    from snugfit.spec.plan import Plan

Advance = Callable[[int], None]


class Progress:
    """Ignores everything. Subclass it to listen."""

    @contextmanager
    def task(self, label: str, total: int) -> Iterator[Advance]:
        """Yields a function to call with each amount done, out of `total`."""
        yield lambda amount: None

    def note(self, message: str) -> None:
        """One line that a person watching would want to see."""

    def planned(self, plan: "Plan") -> None:
        """Training has its plan, and is about to fetch weights."""

    def trained(self, metrics: Mapping[str, float], steps: int) -> None:
        """A step is done, of `steps`. `metrics` is its line in metrics.jsonl."""


QUIET = Progress()


def check_listener(progress: object) -> None:
    if not isinstance(progress, Progress):
        raise InputError(f"progress takes an instance of a subclass of snugfit.Progress, not {progress!r:.40}.")
