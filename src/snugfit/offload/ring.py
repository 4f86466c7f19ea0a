"""A few fixed buffers that slabs pass through, filled by threads that read ahead of the computation."""

import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Protocol

from torch import Tensor

from snugfit.devices.cpu import allocate
from snugfit.kernels.dispatch import Slab
from snugfit.planner.memory import slot_bytes
from snugfit.spec.anatomy import Param
from snugfit.spec.scheme import TILE_ROWS


class SlabReader(Protocol):
    def read_slab(self, param: Param, expert: int | None, start: int, stop: int, buffer: Tensor) -> Slab: ...


class LockedReader:
    """For several rings to share, since readers keep state between calls."""

    def __init__(self, reader: SlabReader) -> None:
        self._reader, self._lock = reader, threading.Lock()

    def read_slab(self, param: Param, expert: int | None, start: int, stop: int, buffer: Tensor) -> Slab:
        with self._lock:
            return self._reader.read_slab(param, expert, start, stop, buffer)


def foreseeable(params: Sequence[Param]) -> list[tuple[Param, int, int]]:
    """The slabs that every token reads, in order."""
    return [(p, *rows) for p in params if p.cycled for rows in p.slabs()]


class Ring:
    """Reads the slabs of `params` ahead, round and round in order of use.

    Experts and embedding rows depend on the token, so they are read when asked for, into a slot of their own.
    Any other order than the expected one is slower, never wrong. With several `threads`, `reader` must allow that.
    """

    def __init__(
        self, reader: SlabReader, params: Sequence[Param], slots: int, region: Tensor | None = None, threads: int = 1
    ) -> None:
        self.lock = threading.RLock()  # held while a fetched slab is in use
        self._read = (reader if threads > 1 else LockedReader(reader)).read_slab
        size = slot_bytes(params)
        self._spare, *ahead = (allocate(slots * size) if region is None else region[: slots * size]).split(size)
        self._free = deque(ahead)
        self._schedule = foreseeable(params) if ahead else []
        self._places = {(param.name, start, stop): place for place, (param, start, stop) in enumerate(self._schedule)}
        self._pending: deque[tuple[int, Tensor, Future[Slab]]] = deque()
        self._in_use: Tensor | None = None
        self._next = 0
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="snugfit-reader")

    def lookup_rows(self, param: Param) -> int:
        return TILE_ROWS

    def fetch(self, param: Param, expert: int | None, start: int, stop: int) -> Slab:
        """Valid until the next call."""
        place = self._places.get((param.name, start, stop))
        if place is None:
            return self._read(param, expert, start, stop, self._spare)
        if self._in_use is not None:
            self._free.append(self._in_use)
            self._in_use = None
        while self._pending and self._pending[0][0] != place:
            _, buffer, unwanted = self._pending[0]
            if not unwanted.cancel():
                wait([unwanted])
            self._pending.popleft()
            self._free.append(buffer)
        if not self._pending:
            self._next = place
        self._read_ahead()
        wait([self._pending[0][2]])  # before the slot changes hands, in case the wait is interrupted
        _, self._in_use, future = self._pending.popleft()
        return future.result()

    def _read_ahead(self) -> None:
        while self._free:
            param, start, stop = self._schedule[self._next]
            buffer = self._free.popleft()
            self._pending.append((self._next, buffer, self._pool.submit(self._read, param, None, start, stop, buffer)))
            self._next = (self._next + 1) % len(self._schedule)
