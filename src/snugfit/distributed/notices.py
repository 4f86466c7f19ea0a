"""Forwards the other ranks' warnings to rank 0, whose caller gets each distinct one once."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from snugfit.distributed import wire


@dataclass(frozen=True)
class Notice:
    text: str
    category: str  # the name of its class
    filename: str
    line: int
    module: str  # which warning filters match on


wire.allow(Notice)


class Notices:
    def __init__(self) -> None:
        self._seen: set[str] = set()

    @contextmanager
    def noting(self) -> Iterator[None]:
        """On rank 0: records its own warnings as they are shown, since most of the other ranks' repeat them."""
        show = warnings.showwarning

        def note(message: Warning | str, *arguments: Any, **options: Any) -> None:
            self._seen.add(str(message))
            show(message, *arguments, **options)

        warnings.showwarning = note
        try:
            yield
        finally:
            if warnings.showwarning is note:
                warnings.showwarning = show

    @contextmanager
    def collecting(self) -> Iterator[list[Notice]]:
        """On another rank: captures warnings. On exit the list holds those not seen before."""
        found: list[Notice] = []
        with warnings.catch_warnings(record=True, action="default") as caught:
            yield found
        for each in caught:
            if self._is_new(text := str(each.message)):
                found.append(Notice(text, each.category.__name__, each.filename, each.lineno, _module(each.filename)))

    def repeat(self, notice: Notice) -> None:
        """On rank 0: issues another rank's warning, subject to the caller's filters."""
        if self._is_new(notice.text):
            warnings.warn_explicit(notice.text, _category(notice.category), notice.filename, notice.line, notice.module)

    def _is_new(self, text: str) -> bool:
        new = text not in self._seen
        self._seen.add(text)
        return new


def _module(filename: str) -> str:
    modules = [(name, getattr(module, "__dict__", {})) for name, module in [*sys.modules.items()]]
    return next((name for name, attributes in modules if attributes.get("__file__") == filename), filename)


def _category(name: str) -> type[Warning]:
    """Looks among the classes that this process has loaded already."""
    waiting = [Warning]
    for kind in waiting:
        if kind.__name__ == name:
            return kind
        waiting += kind.__subclasses__()
    return UserWarning
