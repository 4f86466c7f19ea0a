"""Pinned staging buffers that move offloaded training state between the host and an accelerator.

The host queues work ahead of the device. So one piece is uploaded during the matmul with the one before, and a
piece of gradient is accumulated on the host while the next is computed.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from snugfit.backends.copies import Copier, Event
from snugfit.backends.registry import backend_for
from snugfit.planner.memory import STAGING_SLOTS


@dataclass
class _Slot:
    pinned: Tensor
    buffer: Tensor  # on the device
    released: Event  # after the last computation that read `buffer`
    sent: Event = None  # after the last copy out of `pinned`


class StagingBuffers:
    def __init__(self, device: torch.device, nbytes: int) -> None:
        backend = backend_for(device)
        self._copier = Copier(device)
        buffers = [torch.empty(nbytes, dtype=torch.uint8, device=device) for _ in range(STAGING_SLOTS)]
        for buffer in buffers:
            self._copier.record_stream(buffer)
        self._uploads = deque(_Slot(backend.pinned(nbytes), buffer, self._copier.computed()) for buffer in buffers)
        self._free = [backend.pinned(nbytes) for _ in range(STAGING_SLOTS)]
        self._downloads: deque[tuple[Tensor, Tensor, Event, Callable[[Tensor], None]]] = deque()

    def upload(self, piece: Tensor, dtype: torch.dtype) -> Tensor:
        """Copies a flat piece to the device. The result is valid until the next call."""
        self._uploads[0].released = self._copier.computed()
        self._uploads.rotate(-1)
        slot, nbytes = self._uploads[0], len(piece) * dtype.itemsize
        self._copier.block_until(slot.sent)
        slot.pinned[:nbytes].view(dtype).copy_(piece)
        slot.sent = self._copier.send([slot.pinned[:nbytes]], slot.buffer, slot.released)
        self._copier.compute_after(slot.sent)
        return slot.buffer[:nbytes].view(dtype)

    def download(self, piece: Tensor, use: Callable[[Tensor], None]) -> None:
        """Calls `use` with a copy on the host, at the latest in `drain`."""
        if not self._free:
            self._deliver()
        pinned = self._free.pop()
        copy = pinned[: piece.nbytes].view(piece.dtype).view(piece.shape)
        self._downloads.append((pinned, copy, self._copier.receive(piece, copy), use))

    def drain(self) -> None:
        while self._downloads:
            self._deliver()

    def _deliver(self) -> None:
        pinned, copy, arrived, use = self._downloads.popleft()
        self._copier.block_until(arrived)
        self._free.append(pinned)
        use(copy)
