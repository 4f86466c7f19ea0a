"""Carries pieces of trained tensors between the host and an accelerator, through a few pinned buffers.

The host queues work ahead of the device. So a piece goes up while the one before it is multiplied by, and a piece of
gradient is added up on the host while the next is computed.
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
            self._copier.adopt(buffer)
        self._up = deque(_Slot(backend.pinned(nbytes), buffer, self._copier.computed()) for buffer in buffers)
        self._free = [backend.pinned(nbytes) for _ in range(STAGING_SLOTS)]
        self._down: deque[tuple[Tensor, Tensor, Event, Callable[[Tensor], None]]] = deque()

    def upload(self, piece: Tensor, dtype: torch.dtype) -> Tensor:
        """A flat piece on the device, valid until the next call."""
        self._up[0].released = self._copier.computed()
        self._up.rotate(-1)
        slot, nbytes = self._up[0], len(piece) * dtype.itemsize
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
        self._down.append((pinned, copy, self._copier.receive(piece, copy), use))

    def drain(self) -> None:
        while self._down:
            self._deliver()

    def _deliver(self) -> None:
        pinned, copy, arrived, use = self._down.popleft()
        self._copier.block_until(arrived)
        self._free.append(pinned)
        use(copy)
