"""Prefetches offloaded weights to an accelerator, through a few buffers, on a copy stream that runs ahead.

Three waits prevent races. A matmul waits for its slab's copy. A copy waits for the last matmul that read its
buffer. The disk reader waits for the copy out of its own buffer.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field

import torch
from torch import Tensor

from snugfit.backends.copies import Copier, Event
from snugfit.kernels.dispatch import Slab
from snugfit.offload.device_loader import DeviceLoader, Read, fill
from snugfit.offload.disk_prefetch import DiskPrefetcher, SlabReader
from snugfit.offload.order import PrefetchOrder
from snugfit.offload.pinned import PinnedSlabs
from snugfit.planner.memory import device_slot_bytes, pinned_buffer_bytes
from snugfit.quant.packed import PackedWeight
from snugfit.spec.anatomy import Param
from snugfit.spec.scheme import TILE_ROWS, VECTOR_BYTES


@dataclass(eq=False)
class _Slot:
    buffer: Tensor
    released: Event  # after the last computation that read it
    ready: Event = None  # after the last copy into it
    views: dict[object, Slab] = field(default_factory=dict)  # by shape and layout


class _RawReader:
    """Gives the bytes that a slab was read into."""

    def __init__(self, reader: SlabReader) -> None:
        self._reader = reader

    def read_slab(self, param: Param, expert: int | None, start: int, stop: int, buffer: Tensor) -> Tensor:
        self._reader.read_slab(param, expert, start, stop, buffer)
        return buffer[: param.device_bytes(stop - start)]


class DevicePrefetcher:
    """Serves `params`, which are in order of use. Any other order is slower, never wrong.

    Those in `on_disk` come from `reader`. The others must each be given to `pin` or to `share` first.
    """

    def __init__(
        self,
        loader: DeviceLoader,
        params: Sequence[Param],
        on_disk: Set[str],
        reader: SlabReader,
        pinned: PinnedSlabs,
        slots: int,
        recomputed: Set[str] | None = None,
    ) -> None:
        self.lock = threading.RLock()  # held while a fetched slab is in use
        self._loader, self._on_disk, self._pinned = loader, on_disk, pinned
        self._copier, size = Copier(loader.device), device_slot_bytes(params)
        region = loader.allocate((slots + any(param.scheme for param in params)) * size)
        self._copier.record_stream(region)
        buffers = [_Slot(buffer, self._copier.computed()) for buffer in region.split(size)]
        self._spare, self._free, self._repacked = buffers[0], deque(buffers[1:slots]), buffers[-1]
        self._disk = None
        if streamed := [param for param in params if param.name in on_disk]:
            staging = loader.backend.pinned(pinned_buffer_bytes(streamed, slots))
            self._disk = DiskPrefetcher(_RawReader(reader), streamed, slots, staging, recomputed=recomputed)
        self._order = PrefetchOrder(params, recomputed)
        self._shared: dict[str, Callable[[int | None], PackedWeight | Tensor]] = {}
        self._pending: deque[tuple[int, _Slot]] = deque()
        self._in_use: _Slot | None = None
        self._disk_copied: Event = None

    def pin(self, param: Param, read: Read) -> None:
        """Stores the matrix in pinned memory, after the device has repacked each slab for its kernel."""
        for expert in param.each_expert():
            for start, stop in param.slabs():
                self._loader.load(param, expert, start, stop, read, self._spare.buffer)
                self._pinned.put((param.name, expert, start), self._spare.buffer[: param.device_bytes(stop - start)])
        self._spare.released = self._copier.computed()

    def share(self, param: Param, weight: Callable[[int | None], PackedWeight | Tensor]) -> None:
        """For a matrix that the host computes with too, and so keeps in the stored layout. `weight` takes an expert."""
        self._shared[param.name] = weight

    def lookup_rows(self, param: Param) -> int:
        return TILE_ROWS if param.name in self._on_disk else param.slab_rows()

    def fetch(self, param: Param, expert: int | None, start: int, stop: int) -> Slab:
        """Valid until the next call."""
        self._release()
        if (param.name, start, stop) not in self._order:
            self._send(self._spare, param, expert, start, stop)
            self._in_use = self._spare
        else:
            position = self._order.seek((param.name, start, stop))
            while self._pending and self._pending[0][0] != position:
                self._free.append(self._pending.popleft()[1])
            if not self._pending:
                self._order.restart(position)
            self._prefetch()
            self._in_use = self._pending.popleft()[1]
        self._copier.compute_after(self._in_use.ready)
        stored = param.name in self._on_disk or param.name in self._shared
        slab = self._view(self._in_use, param, stop - start, stored)
        if not isinstance(slab, PackedWeight):
            return slab
        repacked = self._view(self._repacked, param, stop - start, stored=False)
        fill(repacked, 0, slab)
        return repacked

    def _release(self) -> None:
        if self._in_use is not None:
            self._in_use.released = self._copier.computed()
            if self._in_use is not self._spare:
                self._free.append(self._in_use)
            self._in_use = None

    def _prefetch(self) -> None:
        while self._free:
            position, param, start, stop = self._order.take()
            self._send(self._free[0], param, None, start, stop)
            self._pending.append((position, self._free.popleft()))

    def _send(self, slot: _Slot, param: Param, expert: int | None, start: int, stop: int) -> None:
        if shared := self._shared.get(param.name):
            whole = shared(expert)
            parts = [whole[start:stop]] if isinstance(whole, Tensor) else whole.slab(start, stop).parts().values()
            sources = [part.flatten().view(torch.uint8) for part in parts]
            slot.ready = self._copier.send(sources, slot.buffer, slot.released, VECTOR_BYTES)
            return
        if self._disk is None or param.name not in self._on_disk:
            slot.ready = self._copier.send(self._pinned.get((param.name, expert, start)), slot.buffer, slot.released)
            return
        self._copier.block_until(self._disk_copied)  # the next fetch from disk reuses the last one's buffer
        raw = self._disk.fetch(param, expert, start, stop)
        assert isinstance(raw, Tensor)
        slot.ready = self._disk_copied = self._copier.send([raw], slot.buffer, slot.released)

    def _view(self, slot: _Slot, param: Param, rows: int, stored: bool) -> Slab:
        key = param.scheme, rows, param.cols, param.dtype, param.role, stored
        if key not in slot.views:
            with torch.inference_mode(False):  # it is written to in and out of that mode
                slot.views[key] = (self._loader.view_stored if stored else self._loader.view)(param, rows, slot.buffer)
        return slot.views[key]
