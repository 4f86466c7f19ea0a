"""Fork safety: keeps a loaded model usable in a child, which has its parent's locks but only one of its threads."""

import ctypes
import os
import threading
import weakref

_OMP_PAUSE_SOFT = 1  # from omp.h


class ForkAware:
    """An object with locks or threads of its own. Its three methods are called around every `os.fork`."""

    def watch_forks(self) -> None:
        """Call it once the object is fully constructed."""
        _WATCHING.add(self)

    def before_fork(self) -> None:
        pass

    def in_parent(self) -> None:
        pass

    def in_child(self) -> None:
        pass


class ForkSafeLock(ForkAware):
    """A reentrant lock. A copy of it, or a fork's child, has a new one."""

    def __init__(self) -> None:
        self.in_child()
        self.watch_forks()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ForkSafeLock, ()

    def in_child(self) -> None:
        self.lock = threading.RLock()


_WATCHING: weakref.WeakSet[ForkAware] = weakref.WeakSet()
_FORKING = threading.local()  # `prepared` lists the objects whose `before_fork` has run


def stop_workers() -> None:
    """Ends the calling thread's OpenMP workers. They start again when they are next needed."""
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)


def _before() -> None:
    _FORKING.prepared = []
    for each in list(_WATCHING):
        each.before_fork()
        _FORKING.prepared.append(each)
    stop_workers()  # GNU OpenMP would wait for ever, in the child, for workers that are not there


def _in_parent() -> None:
    while _FORKING.prepared:
        _FORKING.prepared.pop().in_parent()


def _in_child() -> None:
    while _FORKING.prepared:
        _FORKING.prepared.pop().in_child()


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
