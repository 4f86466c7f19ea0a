"""The type of a self-test check, and how one fails."""

from collections.abc import Callable

Check = Callable[[], str]  # gives a figure to report, or raises


class WrongError(Exception):
    pass


def require(fault: str | None) -> None:
    if fault:
        raise WrongError(fault)
