"""Host memory: what is free, this process's RSS, and the allocator settings that keep RSS predictable."""

import ctypes
import gc
import mmap
import os
import re
import resource
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
import torch
from torch import Tensor

from snugfit.spec.sizes import KIB, MIB, format_size
from snugfit.system import cgroup

FREE_SHARE = 0.95  # of free memory, taken when the user names no limit
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8  # from glibc's malloc.h
_DEFAULT_MMAP_MAX = 65536
# Read-only mappings of libraries, in smaps.
_LIBRARIES = re.compile(r"^(\w+)-(\w+) r-([x-])p [^/\n]*(/.*\.so[.\d]*)\n(?:\w+:.*\n)*?Anonymous: +(\d+)", re.MULTILINE)


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def peak_bytes() -> int:
    """This process's largest resident set so far."""
    with suppress(OSError, IndexError):
        # ru_maxrss is the same figure, but starts at the parent's when a large process launches this one.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * KIB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else KIB)


def free_bytes(root: Path = Path("/")) -> int:
    return min([psutil.virtual_memory().available, *(max(limit - used, 0) for limit, used in cgroup.allowances(root))])


def limit_bytes(asked: int | None, root: Path = Path("/")) -> int:
    """The limit on RSS: `asked` if that much is available, or else most of what is free."""
    held, free = resident_bytes(), free_bytes(root)
    ceiling = min([psutil.virtual_memory().total, *(limit for limit, _ in cgroup.allowances(root))])
    if asked is not None and asked <= min(held + free, ceiling):
        return asked
    limit = min(held + int(free * FREE_SHARE), ceiling)
    if asked is not None:
        where = "this machine's RAM" if ceiling == psutil.virtual_memory().total else "this container's RAM"
        warn_of_cap(asked, f"{where} ({format_size(ceiling)})")
    return limit


def warn_of_cap(asked: int, memory: str) -> None:
    """It gives no figure for what is free, so that a process which plans several times warns once."""
    warnings.warn(
        f"The limit of {format_size(asked)} is more than is free of {memory}, so it is lowered to what is free. "
        "To plan for another machine, use --hardware.",
        stacklevel=1,
    )


def tune_allocators() -> None:
    """Stops glibc and oneDNN from keeping memory that the plan cannot count. Affects the whole process."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        # By default both thresholds rise with use, to 32 and 64 MiB, and freed tensors stay in the heap.
        libc.mallopt(_M_MMAP_THRESHOLD, 5 * MIB)
        libc.mallopt(_M_TRIM_THRESHOLD, 16 * MIB)
        libc.mallopt(_M_ARENA_MAX, 1)  # or each thread that calls a model keeps that much in a heap of its own
    # oneDNN, and torch's wrapper of it, each keep compiled code for the last 1,024 matrix shapes.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "16")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "16")


@contextmanager
def reusing_heap() -> Iterator[None]:
    """Keeps freed memory in the heap until `release_memory`: page faults can cost more than the computation."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim"):
        yield
        return
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
        tune_allocators()
        release_memory()


def release_memory(collect: bool = False) -> None:
    """Returns freed heap pages to the system."""
    if collect:
        gc.collect()
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def unmap_library_code(finished: Path | None = None) -> None:
    """Unmaps the pages of libraries' code, most of which ran once at import. What runs again is paged back in.

    Libraries in the folder `finished` lose the pages of their constants too.
    """
    with suppress(OSError):
        mappings = _LIBRARIES.findall(Path("/proc/self/smaps").read_text(errors="replace"))
        for start, stop, kind, path, modified in mappings:
            if modified == "0" and (kind == "x" or (finished and Path(path).is_relative_to(finished))):
                address, length = ctypes.c_void_p(int(start, 16)), ctypes.c_size_t(int(stop, 16) - int(start, 16))
                ctypes.CDLL(None).madvise(address, length, mmap.MADV_DONTNEED)


def allocate(nbytes: int) -> Tensor:
    """A long-lived, page-aligned uint8 buffer outside the heap, in huge pages where the system has them."""
    region = mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    with torch.inference_mode(False):
        return torch.frombuffer(region, dtype=torch.uint8)[:nbytes]


def allocate_shares(sizes: Mapping[str, int], source: Callable[[int], Tensor] = allocate) -> dict[str, Tensor]:
    """Buffers cut from one region, so that huge pages can back it and no allocator rounds each up."""
    return dict(zip(sizes, source(sum(sizes.values())).split([*sizes.values()]), strict=True)) if sizes else {}


@cache
def multiplies_fast(dtype: torch.dtype) -> bool:
    """Whether this CPU has native instructions for dense matmuls in `dtype`."""
    if dtype == torch.bfloat16:
        return bool(torch.cpu._is_avx512_bf16_supported() or has_matrix_unit())
    return dtype in (torch.float32, torch.float64)


@cache
def has_matrix_unit() -> bool:
    """Intel's AMX, with which torch multiplies bfloat16 far faster than any vector instructions can."""
    return bool(torch.cpu._is_amx_tile_supported())
