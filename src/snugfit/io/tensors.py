"""Tensors in files, read by byte range. Mapped pages count towards RSS, so only resident weights are mapped."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from snugfit.spec.errors import InputError
from snugfit.spec.sizes import MIB, PAGE_BYTES, round_up

_MADV_POPULATE_READ = 22  # from linux/mman.h


def raw_bytes(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, valid while the tensor lives."""
    assert tensor.is_cpu
    assert tensor.is_contiguous()
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


class OpenFile:
    """Held open from the start, so that deleting or replacing the file cannot disturb a running model."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise InputError(f"{path} is missing.")
        try:
            self.descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise InputError(f"Cannot open {path}: {error.strerror}.") from error
        weakref.finalize(self, os.close, self.descriptor)
        self.size = os.fstat(self.descriptor).st_size

    @cached_property
    def direct(self) -> int | None:
        """An O_DIRECT descriptor, which bypasses the page cache, or None if the file system has no support for it."""
        try:
            descriptor = os.open(f"/proc/self/fd/{self.descriptor}", os.O_RDONLY | os.O_DIRECT)
            weakref.finalize(self, os.close, descriptor)
            with mmap.mmap(-1, PAGE_BYTES) as page:
                os.preadv(descriptor, [page], 0)
        except (OSError, AttributeError):
            return None
        return descriptor

    def map(self) -> Tensor | None:
        """Memory-maps the whole file for as long as the tensor lives. None if the file system cannot."""
        try:
            region = mmap.mmap(self.descriptor, self.size, access=mmap.ACCESS_COPY)
        except (OSError, ValueError):
            return None
        for advice in (mmap.MADV_HUGEPAGE, _MADV_POPULATE_READ):
            with suppress(OSError):
                region.madvise(advice)
        with torch.inference_mode(False):
            return torch.frombuffer(region, dtype=torch.uint8)

    def read_direct(self, pages: memoryview, offset: int, nbytes: int) -> slice:
        """Reads the whole pages around a range into the start of `pages`, and says where in them the range is."""
        assert self.direct is not None
        skipped, done = offset % PAGE_BYTES, 0
        while done < skipped + nbytes:
            rest = pages[done : round_up(skipped + nbytes, PAGE_BYTES)]
            count = 0 if done % PAGE_BYTES else os.preadv(self.direct, [rest], offset - skipped + done)
            if not count:
                raise InputError(f"{self.path} is cut short: it ends before byte {offset + nbytes:,}.")
            done += count
        return slice(skipped, skipped + nbytes)

    def read(self, offset: int, count: int) -> bytearray:
        self.read_into(memoryview(content := bytearray(count)), offset)
        return content

    def read_into(self, target: memoryview, offset: int) -> None:
        while len(target):
            count = os.preadv(self.descriptor, [target], offset)
            if not count:
                raise InputError(f"{self.path} is cut short: it ends before byte {offset + len(target):,}.")
            target, offset = target[count:], offset + count


@dataclass(frozen=True)
class FileTensor:
    """A row-major tensor at `offset` bytes into a file."""

    file: OpenFile
    offset: int
    shape: tuple[int, ...]
    dtype: str

    def __post_init__(self) -> None:
        if self.offset + self.nbytes > self.file.size:
            missing = self.offset + self.nbytes - self.file.size
            raise InputError(f"{self.file.path} is cut short by at least {missing:,} bytes.")

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.torch_dtype.itemsize

    def read(self, first: int = 0, count: int | None = None) -> Tensor:
        """`count` elements from element `first` on, flat."""
        out = torch.empty(prod(self.shape) - first if count is None else count, dtype=self.torch_dtype)
        self.read_into(out, first)
        return out

    def pieces(self) -> Iterator[Tensor]:
        """Yields the whole tensor, flat, a MiB at a time."""
        count, step = prod(self.shape), MIB // self.torch_dtype.itemsize
        return (self.read(first, min(step, count - first)) for first in range(0, count, step))

    def checksum(self) -> str:
        """XXH3-64."""
        digest, scratch = xxhash.xxh3_64(), memoryview(bytearray(min(MIB, self.nbytes)))
        for start in range(0, self.nbytes, MIB):
            self.file.read_into(piece := scratch[: self.nbytes - start], self.offset + start)
            digest.update(piece)
        return digest.hexdigest()

    def read_into(self, out: Tensor, first: int = 0) -> None:
        self.file.read_into(raw_bytes(out), self.offset + first * self.torch_dtype.itemsize)

    def read_strided(self, out: Tensor, first: int, stride: int) -> None:
        """Fills each row of `out` from `stride` elements after the row before."""
        if out.shape[1] == stride:
            self.read_into(out, first)
            return
        target, size = raw_bytes(out), out.itemsize
        width, start = out.shape[1] * size, self.offset + first * size
        for row in range(len(out)):
            self.file.read_into(target[row * width : (row + 1) * width], start + row * stride * size)


def file_checksum(path: Path, start: int = 0) -> str:
    """The XXH3-64 of a file's bytes from `start` on."""
    file = OpenFile(path)
    return FileTensor(file, start, (file.size - start,), "uint8").checksum()
