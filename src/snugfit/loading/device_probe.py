"""A short benchmark of an accelerator and of the kernels that a plan would use, saved in the model cache."""

import hashlib
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from snugfit.backends.graphs import Pools, Recording
from snugfit.backends.registry import backend_for
from snugfit.formats.stored.model_cache import cache_root
from snugfit.io.text import read_json, write_json
from snugfit.loading.speed_probe import KEPT_SECONDS
from snugfit.offload.device_loader import DeviceLoader
from snugfit.planner.memory import has_kernel
from snugfit.spec.anatomy import Param
from snugfit.spec.errors import InputError
from snugfit.spec.hardware import Accelerator, DeviceSpeeds, Hardware
from snugfit.spec.plan import Plan
from snugfit.spec.sizes import MIB

PROBE_BYTES = 256 * MIB  # more than a GPU's cache. A plan must have twice that for weights.
LINK_BYTES = 16 * MIB
ROWS, COLS, MANY_TOKENS, SMALL_KERNELS = 8192, 4096, 1024, 200
FILLER = 0x3C  # a normal number in any format


def with_known_speeds(hardware: Hardware) -> Hardware:
    """From earlier probes. Under torchrun the devices are other processes', and keep the typical ones."""
    if hardware.ranks:
        return hardware
    return replace(hardware, accelerators=tuple(replace(each, speeds=_known(each)) for each in hardware.accelerators))


def probe_accelerators(plan: Plan) -> tuple[Accelerator, ...]:
    """The plan's, with what its forecast needs measured, on those that have room for that within their peak."""
    roomy = {stage.name for stage in plan.accelerators if stage.memory.weights >= 2 * PROBE_BYTES}
    if plan.fits and not plan.hardware.ranks and not plan.training:
        for device in (each for each in with_known_speeds(plan.hardware).accelerators if each.name in roomy):
            _probe(replace(device, speeds=_known(device)), plan)
    return with_known_speeds(plan.hardware).accelerators


def _path(device: Accelerator) -> Path:
    """One file for each model of device."""
    backend = backend_for(device.name)
    identity = backend.model(torch.device(device.name)), backend.versions(), torch.__version__
    return cache_root() / f"speeds-{hashlib.sha256(repr(identity).encode()).hexdigest()[:8]}.json"


def _known(device: Accelerator) -> DeviceSpeeds:
    with suppress(InputError, OSError, TypeError, AttributeError):
        if time.time() - (path := _path(device)).stat().st_mtime < KEPT_SECONDS:
            speeds = DeviceSpeeds(**read_json(path))
            rates = (value for name, value in vars(speeds).items() if name not in ("reading", "measured"))
            if all(0 < rate < 1e18 for rate in (*rates, *speeds.reading.values())):
                return speeds
    return DeviceSpeeds()


def _probe(accelerator: Accelerator, plan: Plan) -> None:
    speeds, dtype, packed = accelerator.speeds, plan.anatomy.dtype, (p for p in plan.anatomy.matrices if p.scheme)
    schemes = {p.scheme.speed_key: p.scheme for p in packed if p.scheme and has_kernel(accelerator.abilities, p)}
    if (speeds.measured and schemes.keys() <= speeds.reading.keys()) or not accelerator.abilities.captures:
        return
    loader = DeviceLoader(torch.device(accelerator.name), PROBE_BYTES // 64)
    with torch.inference_mode(), suppress(OSError, RuntimeError):  # the typical speeds will do
        buffer, reading = loader.allocate(PROBE_BYTES).fill_(FILLER), dict(speeds.reading)
        speeds = speeds if speeds.measured else _basics(buffer)
        for key in schemes.keys() - reading.keys():
            param = Param("", (ROWS, COLS), dtype, "", "linear", scheme=schemes[key])
            reading[key] = _weights_per_second(loader, param, buffer)
        cache_root().mkdir(parents=True, exist_ok=True)
        write_json(_path(accelerator), asdict(replace(speeds, reading=reading)))
    buffer = None  # type: ignore[assignment]
    loader.backend.module.empty_cache()


def _basics(buffer: Tensor) -> DeviceSpeeds:
    device, (first, second) = buffer.device, buffer.chunk(2)
    weight, source = first.view(torch.float16).view(-1, COLS)[:COLS], backend_for(device).pinned(LINK_BYTES)
    small = second[:64].view(torch.float16)
    return DeviceSpeeds(
        len(buffer) / replayed_seconds(partial(second.copy_, first), device),
        LINK_BYTES / _seconds(partial(second[:LINK_BYTES].copy_, source, non_blocking=True), device),
        MANY_TOKENS * weight.numel() / replayed_seconds(lambda: weight[:MANY_TOKENS] @ weight, device),
        replayed_seconds(lambda: [small.neg_() for _ in range(SMALL_KERNELS)], device) / SMALL_KERNELS,
        measured=True,
    )


def _weights_per_second(loader: DeviceLoader, param: Param, buffer: Tensor) -> float:
    """Of one token, through the kernel that would take such a matrix."""
    kernel, pieces = loader.kernel(param), buffer.split(param.device_bytes())[:-1]
    weights = [loader.view(param, param.rows, piece) for piece in pieces]
    x = buffer.new_ones((1, param.cols), dtype=getattr(torch, param.dtype))
    seconds = replayed_seconds(lambda: [kernel.multiply(x, each) for each in weights], buffer.device)  # type: ignore[arg-type]
    return len(weights) * param.count / seconds


def replayed_seconds(work: Callable[[], object], device: torch.device) -> float:
    """As a graph, so that Python's launches do not count."""
    work()
    (recording := Recording(Pools())).capture([device], work)
    return _seconds(recording.replay, device)


def _seconds(work: Callable[[], object], device: torch.device, runs: int = 5) -> float:
    work()
    backend_for(device).synchronize(device)
    start = time.perf_counter()
    for _ in range(runs):
        work()
    backend_for(device).synchronize(device)
    return (time.perf_counter() - start) / runs
