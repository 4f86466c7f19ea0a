"""Tensors put aside on disk, in a file that vanishes with the process."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from snugfit.files.tensors import raw_bytes
from snugfit.spec.errors import SnugfitError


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

    def __enter__(self) -> "Spill":
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def put(self, tensor: Tensor) -> Spilled:
        reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        flat = tensor.detach().as_strided((reach + 1 if tensor.numel() else 0,), (1,))
        spilled = Spilled(self.nbytes, len(flat), tuple(tensor.shape), tensor.stride(), tensor.dtype)
        data = raw_bytes(flat)
        try:
            while len(data):
                written = os.pwrite(self._file.fileno(), data, self.nbytes)
                data, self.nbytes = data[written:], self.nbytes + written
        except OSError as error:
            raise self._failure(error) from error
        return spilled

    def get(self, spilled: Spilled) -> Tensor:
        flat = torch.empty(spilled.count, dtype=spilled.dtype)
        data, offset = raw_bytes(flat), spilled.offset
        while len(data):
            count = os.preadv(self._file.fileno(), [data], offset)
            assert count, "read after clear()"
            data, offset = data[count:], offset + count
        return flat.as_strided(spilled.shape, spilled.strides)

    def keep(self, tensor: Tensor) -> Callable[[], Tensor]:
        return partial(self.get, self.put(tensor))

    def clear(self) -> None:
        self.nbytes = 0

    def _failure(self, error: OSError) -> SnugfitError:
        return SnugfitError(f"Cannot write a working file in {self._folder}: {error.strerror}.")
