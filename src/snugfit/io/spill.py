"""Tensors spilled to disk, in a temporary file that vanishes with the process."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from snugfit.io.tensors import raw_bytes
from snugfit.spec.errors import WriteError
from snugfit.spec.sizes import PAGE_BYTES, round_up


@dataclass(frozen=True)
class Spilled:
    offset: int
    count: int  # of elements, from the first to the last that the strides reach
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Spill:
    """`folder` should be on a real disk: the system's temporary folder is often in memory."""

    def __init__(self, folder: Path) -> None:
        self.nbytes = 0
        self._folder = folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        except OSError as error:
            raise self._failure(error) from error
        self.descriptor = self._file.fileno()

    def __enter__(self) -> "Spill":
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def put(self, tensor: Tensor) -> Spilled:
        reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        flat = tensor.detach().as_strided((reach + 1 if tensor.numel() else 0,), (1,))
        spilled = Spilled(self.nbytes, len(flat), tuple(tensor.shape), tensor.stride(), tensor.dtype)
        self.write(self.nbytes, flat)
        self.nbytes += flat.nbytes
        return spilled

    def get(self, spilled: Spilled) -> Tensor:
        flat = torch.empty(spilled.count, dtype=spilled.dtype)
        self.read(spilled.offset, flat)
        return flat.as_strided(spilled.shape, spilled.strides)

    def reserve(self, nbytes: int) -> int:
        """Returns the offset of `nbytes` zeros. They are allocated at once, so that the disk cannot fill up later."""
        offset = round_up(self.nbytes, PAGE_BYTES)
        try:
            os.posix_fallocate(self.descriptor, offset, max(nbytes, 1))
        except OSError as error:
            raise self._failure(error) from error
        self.nbytes = offset + nbytes
        return offset

    def write(self, offset: int, tensor: Tensor) -> None:
        data = raw_bytes(tensor)
        try:
            while len(data):
                count = os.pwrite(self.descriptor, data, offset)
                data, offset = data[count:], offset + count
        except OSError as error:
            raise self._failure(error) from error

    def read(self, offset: int, tensor: Tensor) -> None:
        data = raw_bytes(tensor)
        while len(data):
            count = os.preadv(self.descriptor, [data], offset)
            assert count, "read past what was written"
            data, offset = data[count:], offset + count

    def keep(self, tensor: Tensor) -> Callable[[], Tensor]:
        return partial(self.get, self.put(tensor))

    def clear(self) -> None:
        self.nbytes = 0

    def _failure(self, error: OSError) -> WriteError:
        return WriteError(f"Cannot write a working file in {self._folder}: {error.strerror}.")
