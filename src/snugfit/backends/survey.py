"""Queries devices' memory and features, for the planner, `snugfit devices` and out-of-memory (OOM) messages."""

import os
import platform
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

from snugfit.backends.registry import CPU, accelerator_backends, backend_for, visible
from snugfit.planner.advice import limits_option
from snugfit.planner.cluster import collective_bytes
from snugfit.spec.errors import DoesNotFitError, summarize
from snugfit.spec.hardware import HOST, Abilities, Accelerator
from snugfit.spec.plan import Plan
from snugfit.spec.settings import DTYPES
from snugfit.spec.sizes import format_size
from snugfit.system.host import warn_of_cap

FREE_SHARE = 0.9  # the default limit, of free memory. The rest is for fragmentation and outside workspaces.

_caps: dict[torch.device, Any] = {}  # what lifts each one


def accelerator(device: torch.device, asked: int | None, dtype: str) -> Accelerator:
    """Describes the device for the planner. A limit above its free memory is lowered, with a warning."""
    backend = backend_for(device)
    _lift_cap(device)
    fused = _fuses_attention(device, getattr(torch, dtype))
    held, (free, total) = backend.allocated_bytes(device), backend.memory(device)
    if asked is not None and asked > held + free:
        warn_of_cap(asked, f"{device}'s memory ({format_size(total)})")
        asked = None
    limit = held + int(FREE_SHARE * free) if asked is None else asked
    held += backend.workspace_bytes + fused * backend.fused_bytes
    return Accelerator(str(device), limit, held, fused, backend.abilities(), capped=asked is not None)


def abilities_of(devices: Sequence[torch.device]) -> Abilities | None:
    return backend_for(devices[0]).abilities() if devices else None


def cap_allocators(plan: Plan, owner: object) -> None:
    """Holds each allocator to the limit that the user named, for as long as `owner` lives or until another plan."""
    for stage in plan.accelerators:
        if stage.capped:
            device = torch.device(stage.name)
            _lift_cap(device)
            backend_for(device).cap_memory(device, stage.limit_bytes - collective_bytes(plan.hardware, plan.mesh))
            _caps[device] = weakref.finalize(owner, backend_for(device).cap_memory, device, None)
            _caps[device].atexit = False


def _lift_cap(device: torch.device) -> None:
    if lift := _caps.pop(device, None):
        lift()


def common_dtypes(devices: Sequence[torch.device]) -> list[str]:
    supported = [backend_for(device).dtypes(device) for device in devices or [CPU]]
    return [dtype for dtype in DTYPES if all(dtype in dtypes for dtypes in supported)]


def inventory() -> dict[str, Any]:
    """What `snugfit devices --json` prints."""
    backends = [*accelerator_backends(), backend_for(CPU)]
    versions = {"snugfit": version("snugfit"), "Python": platform.python_version(), "Machine": platform.machine()}
    versions |= {"torch": str(torch.__version__), "transformers": version("transformers")}
    devices, notices = [], [notice for backend in backends for notice in backend.notices()]
    for backend in backends:
        versions |= backend.versions()
        for device in [CPU] if backend.kind == HOST else visible(backend):
            try:
                devices.append(_describe(device))
            except Exception as error:
                notices.append(f"{device} does not answer: {summarize(error)}")
    variables = [backend.visible_variable for backend in backends if backend.visible_variable]
    environment = {name: os.environ[name] for name in variables if name in os.environ}
    return {"devices": devices, "versions": versions, "environment": environment, "warnings": notices}


def _describe(device: torch.device) -> dict[str, Any]:
    backend = backend_for(device)
    free, total = backend.memory(device)
    return {
        "name": str(device),
        "model": backend.model(device),
        "free_bytes": free,
        "total_bytes": total,
        "dtypes": list(backend.dtypes(device)),
        "collective": backend.collective,
    }


def measured_peaks(names: Iterable[str]) -> dict[str, int]:
    """The peaks of these accelerators' allocators and of the host's RSS, since the process began."""
    return {name: backend_for(name).peak_bytes(torch.device(name)) for name in (*names, HOST)}


@contextmanager
def explaining_out_of_memory(planned: Mapping[str, int]) -> Iterator[None]:
    """Turns an accelerator's out-of-memory error into a DoesNotFitError. `planned` is each one's planned peak."""
    try:
        yield
    except RuntimeError as error:
        if not planned or not backend_for(next(iter(planned))).is_out_of_memory(error):
            raise
        raise DoesNotFitError(_out_of_memory_message(planned)) from error


def _out_of_memory_message(planned: Mapping[str, int]) -> str:
    backend = backend_for(next(iter(planned)))
    held = {name: backend.allocated_bytes(torch.device(name)) for name in planned}
    memory = {name: backend.memory(torch.device(name)) for name in planned}
    room = {name: held[name] + memory[name][0] for name in planned}
    name = min(planned, key=lambda name: room[name] / max(planned[name], 1))
    limits = {each: int(FREE_SHARE * size) for each, size in (room | {name: min(room[name], planned[name])}).items()}
    cause = (
        "Something else has taken memory since the plan was made."
        if room[name] < planned[name]
        else "Its memory may be fragmented, or the work was more than planned."
    )
    if room[name] >= planned[name] and (cap := _caps.get(torch.device(name))) and cap.alive:
        return (
            f"{name} reached its limit. The plan needs {format_size(planned[name])} there, and this process holds "
            f"{format_size(held[name])}. Tensors of your own count too. Free those, or raise the limit."
        )
    return (
        f"{name} ran out of memory. The plan needs {format_size(planned[name])} there; this process holds "
        f"{format_size(held[name])}, and {format_size(memory[name][0])} of {format_size(memory[name][1])} is free. "
        f"{cause}\nTry {limits_option(limits)}."
    )


class _SoftmaxWatch(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seen = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= "softmax" in func.name() or "_math" in func.name()
        return func(*args, **kwargs or {})


def _fuses_attention(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether SDPA is fused in both ways that transformers calls it. Unfused, it dispatches a separate softmax."""
    x = torch.zeros(1, 2, 8, 64, dtype=dtype, device=device)
    mask = torch.ones(1, 1, 8, 8, dtype=torch.bool, device=device)
    try:
        with torch.inference_mode(False), torch.no_grad(), _SoftmaxWatch() as watch:
            scaled_dot_product_attention(x.clone(), x.clone(), x.clone(), mask.clone())
            scaled_dot_product_attention(x.clone(), x[:, :1].clone(), x[:, :1].clone(), is_causal=True, enable_gqa=True)
    except RuntimeError:
        return False
    return not watch.seen
