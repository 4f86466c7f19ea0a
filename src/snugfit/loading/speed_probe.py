"""A short benchmark of this host's matmul and disk speeds, saved in the model cache for later forecasts."""

import hashlib
import os
import platform
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from snugfit.formats.stored.model_cache import cache_root
from snugfit.io.tensors import OpenFile, raw_bytes
from snugfit.io.text import read_json, write_json
from snugfit.kernels import dispatch
from snugfit.kernels.cpu import native
from snugfit.kernels.verification import random_inputs
from snugfit.loading.onto_host import DIRECT_READERS
from snugfit.quant.packed import PackedWeight, carve
from snugfit.spec.anatomy import SLAB_BYTES
from snugfit.spec.errors import InputError
from snugfit.spec.hardware import Speeds
from snugfit.spec.plan import Plan
from snugfit.spec.scheme import TILE_ROWS, WIDTHS, compact
from snugfit.spec.sizes import MIB
from snugfit.system import host

# The probe's buffer must be larger than the processor's caches, and fit in what the plan leaves for weights.
LEAST_BYTES, MOST_BYTES, MARGIN_BYTES = 96 * MIB, 256 * MIB, 48 * MIB
COLS, MANY_TOKENS, MANY_ROWS, TRAINED_TOKENS = 2048, 16, 2048, 256
KEPT_SECONDS = 7 * 24 * 3600  # a probe on a busy machine should not mislead for ever


def known_speeds() -> Speeds:
    """From an earlier probe, or else typical ones."""
    with suppress(InputError, OSError, TypeError, AttributeError):
        if time.time() - _path().stat().st_mtime < KEPT_SECONDS:
            speeds = Speeds(**read_json(_path()))
            rates = speeds.operation_seconds, speeds.cached_bytes_per_second, speeds.disk_bytes_per_second
            tables = (
                rate for table in (speeds.reading, speeds.multiplying, speeds.training) for rate in table.values()
            )
            if speeds.training and all(0 < rate < 1e18 for rate in (*rates, *tables)):
                return speeds
    return Speeds()


def measure_speeds(plan: Plan, known: Speeds) -> Speeds:
    """Adds what the plan's forecast needs, if its peak leaves room for that. Else returns `known` itself."""
    room = min(min(plan.peak_bytes, plan.limit_bytes) - host.resident_bytes() - MARGIN_BYTES, MOST_BYTES)
    disk = bool(plan.streamed) and not known.disk_measured
    idle = plan.accelerators and not plan.pinned  # the host would compute with nothing
    if idle or plan.shares or not plan.fits or room < LEAST_BYTES or (known.measured and not disk):
        return known
    buffer, speeds = host.allocate(room // SLAB_BYTES * SLAB_BYTES).fill_(0x3C), known  # a normal number in any format
    with torch.inference_mode():
        speeds = speeds if known.measured else _computing(buffer)
        with suppress(OSError):  # a read-only or full cache
            cache_root().mkdir(parents=True, exist_ok=True)
            speeds = _measure_reads(buffer, speeds) if disk else speeds
            write_json(_path(), asdict(speeds))
    del buffer
    host.release_memory()
    host.unmap_library_code()  # the plan was made for the process as it was before
    return speeds


def _path() -> Path:
    """One file for each kind of processor, since machines may share a home folder."""
    info = ""
    with suppress(OSError), Path("/proc/cpuinfo").open() as file:
        info = file.read(8192)
    model = re.findall(r"^(?:model|model name|cpu family|CPU part)\s*:.*", info, re.MULTILINE)[:3]
    machine = platform.machine(), model, os.cpu_count(), dispatch.vector_kernel(), torch.get_num_threads()
    return cache_root() / f"speeds-{hashlib.sha256(repr(machine).encode()).hexdigest()[:8]}.json"


def _median_seconds(work: Callable[[], object], runs: int = 3) -> float:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return sorted(times)[runs // 2]


def _packed(buffer: Tensor, bits: int) -> PackedWeight:
    scheme = replace(compact(bits), channel_scales=False)
    rows = (len(buffer) // sum(part.nbytes for part in scheme.layouts(TILE_ROWS, COLS).values()) - 1) * TILE_ROWS
    return PackedWeight(scheme, rows, COLS, **carve(buffer, scheme.layouts(rows, COLS)))


def _computing(buffer: Tensor) -> Speeds:
    x, reading, multiplying = random_inputs(MANY_TOKENS, COLS), {}, {}
    for bits in WIDTHS if dispatch.vector_kernel() else ():
        weight = _packed(buffer, bits)
        reading[str(bits)] = len(buffer) / _median_seconds(partial(dispatch.matmul, x[:1], weight))
        multiplying[str(bits)] = (
            x.numel() * MANY_ROWS / _median_seconds(partial(dispatch.matmul, x, weight.slab(0, MANY_ROWS)))
        )
    for name in ("bfloat16", "float16", "float32"):
        dense = buffer.view(getattr(torch, name)).view(-1, COLS)
        runs = dense.split(MANY_ROWS // 2)  # as large as a model's matrices are, and their copies small
        product = partial(dispatch.native_matmul, bias=None)
        reading[name] = len(buffer) / _median_seconds(lambda: [product(x[:1], run) for run in runs])  # noqa: B023
        multiplying[name] = x.numel() * len(runs[0]) / _median_seconds(partial(product, x, runs[0]))
    small = x[0, :8]
    operation = _median_seconds(lambda: [small + small for _ in range(500)], 9) / 500
    fast = (name for name in ("bfloat16", "float32") if host.multiplies_fast(getattr(torch, name)))
    return Speeds(reading, multiplying, {name: _dense_rate(buffer, name) for name in fast}, operation, measured=True)


def _dense_rate(buffer: Tensor, dtype: str) -> float:
    weight = buffer.view(getattr(torch, dtype)).view(-1, COLS // 2)[: COLS // 2]
    return TRAINED_TOKENS * weight.numel() / _median_seconds(lambda: weight[:TRAINED_TOKENS] @ weight)


def _measure_reads(buffer: Tensor, speeds: Speeds) -> Speeds:
    """Measures page cache and direct reads, on a file in the model cache, where quantized models are."""
    with tempfile.TemporaryFile(dir=cache_root()) as scratch:
        scratch.write(raw_bytes(buffer))
        scratch.flush()
        os.fsync(scratch.fileno())
        file = OpenFile(Path(f"/proc/self/fd/{scratch.fileno()}"))
    if kernel := dispatch.vector_kernel():
        weight = _packed(buffer, 4)
        offsets = {name: part.data_ptr() - buffer.data_ptr() for name, part in weight.parts().items()}
        operand = native.in_file(weight.scheme, *weight.shape, file, offsets, kernel)
        seconds = _median_seconds(partial(native.multiply, random_inputs(1, COLS), operand, None))
        speeds = replace(speeds, cached_bytes_per_second=len(buffer) / seconds)
    if file.direct is not None:
        with ThreadPoolExecutor(DIRECT_READERS) as pool:

            def read(offset: int) -> None:
                file.read_direct(raw_bytes(buffer[offset:]), offset, SLAB_BYTES)

            seconds = _median_seconds(lambda: list(pool.map(read, range(0, len(buffer), SLAB_BYTES))))
        speeds = replace(speeds, disk_bytes_per_second=len(buffer) / seconds)
    return replace(speeds, disk_measured=True)
