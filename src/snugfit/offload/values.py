"""Storage for training state: flat float32 arrays in memory or offloaded to disk, accessed a piece at a time."""

import os
from abc import ABC, abstractmethod
from contextlib import suppress

import torch
from torch import Tensor

from snugfit.io.spill import Spill
from snugfit.spec.sizes import KIB
from snugfit.spec.training import STATE_BYTES

ADVICE_BYTES = 128 * KIB  # Linux reads at most a disk's readahead window for one piece of advice


class Values(ABC):
    tensor: Tensor | None = None  # all of them, if they are in memory

    @abstractmethod
    def read(self, piece: slice, buffer: Tensor) -> Tensor:
        """A view, or a copy at the start of `buffer`. After changing either, `write` it."""

    @abstractmethod
    def write(self, piece: slice, values: Tensor) -> None: ...

    def prefetch(self, piece: slice) -> None:  # noqa: B027
        """Hints that the piece will be read soon."""


class InMemory(Values):
    tensor: Tensor

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def read(self, piece: slice, buffer: Tensor) -> Tensor:
        return self.tensor[piece]

    def write(self, piece: slice, values: Tensor) -> None:
        own = self.tensor[piece]
        if (values.device, values.data_ptr()) != (own.device, own.data_ptr()):
            own.copy_(values)


class OnDisk(Values):
    """Starts as zeros. I/O goes through the page cache, whose readahead and writeback overlap the computation.

    What was never written is not read. Linux would cache it in single pages, where a write takes large folios, and
    every later copy and writeback of single pages costs about twice as much.
    """

    def __init__(self, spill: Spill, count: int) -> None:
        self._spill, self._offset = spill, spill.reserve(count * STATE_BYTES)
        self._written = 0  # all values from here on are zeros

    def read(self, piece: slice, buffer: Tensor) -> Tensor:
        values = buffer[: piece.stop - piece.start]
        if piece.start >= self._written:
            return values.zero_()
        self._spill.read(self._offset + piece.start * STATE_BYTES, values)
        return values

    def write(self, piece: slice, values: Tensor) -> None:
        self._spill.write(self._offset + piece.start * STATE_BYTES, values.to("cpu", torch.float32))
        self._written = max(self._written, piece.stop)

    def prefetch(self, piece: slice) -> None:
        with suppress(OSError, AttributeError):
            for start in range(piece.start * STATE_BYTES, min(piece.stop, self._written) * STATE_BYTES, ADVICE_BYTES):
                os.posix_fadvise(self._spill.descriptor, self._offset + start, ADVICE_BYTES, os.POSIX_FADV_WILLNEED)
