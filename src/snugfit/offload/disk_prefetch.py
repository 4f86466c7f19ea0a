"""Prefetches weights from disk into a ring buffer of slabs (runs of a matrix's rows), on background threads."""

import threading
from collections import deque
from collections.abc import Sequence, Set
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Protocol

from torch import Tensor

from snugfit.kernels.dispatch import Slab
from snugfit.offload.order import PrefetchOrder
from snugfit.planner.memory import slot_bytes
from snugfit.spec.anatomy import Param
from snugfit.spec.scheme import TILE_ROWS
from snugfit.system.forks import ForkAware
from snugfit.system.host import allocate


class SlabReader(Protocol):
    def read_slab(self, param: Param, expert: int | None, start: int, stop: int, buffer: Tensor) -> Slab: ...


class LockedReader:
    """Lets several prefetchers share a reader, which keeps state between calls."""

    def __init__(self, reader: SlabReader) -> None:
        self._reader, self._lock = reader, threading.Lock()

    def read_slab(self, param: Param, expert: int | None, start: int, stop: int, buffer: Tensor) -> Slab:
        with self._lock:
            return self._reader.read_slab(param, expert, start, stop, buffer)


class DiskPrefetcher(ForkAware):
    """Reads the slabs of `params` ahead, in `PrefetchOrder`. Others are read on demand, into a spare slot.

    Any other order than the expected one is slower, never wrong. With several `threads`, `reader` must allow that.
    """

    def __init__(
        self,
        reader: SlabReader,
        params: Sequence[Param],
        slots: int,
        region: Tensor | None = None,
        threads: int = 1,
        recomputed: Set[str] | None = None,
    ) -> None:
        self.lock = threading.RLock()  # held while a fetched slab is in use
        self._read = (reader if threads > 1 else LockedReader(reader)).read_slab
        size = slot_bytes(params)
        self._spare, *ahead = (allocate(slots * size) if region is None else region[: slots * size]).split(size)
        self._free = deque(ahead)
        self._order = PrefetchOrder(params if ahead else (), recomputed)
        self._pending: deque[tuple[int, Tensor, Future[Slab]]] = deque()
        self._in_use: Tensor | None = None
        self._new_pool = partial(ThreadPoolExecutor, threads, thread_name_prefix="snugfit-reader")
        self._pool = self._new_pool()
        self.watch_forks()

    def before_fork(self) -> None:
        """No slab may be in use, or half read."""
        self.lock.acquire()
        wait([future for _, _, future in list(self._pending)])

    def in_parent(self) -> None:
        self.lock.release()

    def in_child(self) -> None:
        self._free += (buffer for _, buffer, _ in self._pending)
        self._pending.clear()
        self._pool = self._new_pool()
        self.lock.release()

    def lookup_rows(self, param: Param) -> int:
        return TILE_ROWS

    def fetch(self, param: Param, expert: int | None, start: int, stop: int) -> Slab:
        """Valid until the next call."""
        if (param.name, start, stop) not in self._order:
            return self._read(param, expert, start, stop, self._spare)
        position = self._order.seek((param.name, start, stop))
        if self._in_use is not None:
            self._free.append(self._in_use)
            self._in_use = None
        while self._pending and self._pending[0][0] != position:
            _, buffer, unwanted = self._pending[0]
            if not unwanted.cancel():
                wait([unwanted])
            self._pending.popleft()
            self._free.append(buffer)
        if not self._pending:
            self._order.restart(position)
        self._read_ahead()
        wait([self._pending[0][2]])  # before the slot changes hands, in case the wait is interrupted
        _, self._in_use, future = self._pending.popleft()
        return future.result()

    def _read_ahead(self) -> None:
        while self._free:
            position, param, start, stop = self._order.take()
            buffer = self._free.popleft()
            self._pending.append((position, buffer, self._pool.submit(self._read, param, None, start, stop, buffer)))
