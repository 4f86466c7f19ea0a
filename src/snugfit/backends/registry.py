"""Finds the backends and their devices, and opens those that a user names."""

import warnings
from collections.abc import Sequence
from functools import cache

import torch

from snugfit.backends.backend import Backend
from snugfit.backends.cpu import Cpu
from snugfit.backends.cuda import Cuda
from snugfit.backends.generic import Generic
from snugfit.backends.npu import Npu
from snugfit.spec.errors import InputError, summarize
from snugfit.spec.hardware import HOST, Limits, kind_of

CPU = torch.device(HOST)
VENDORS = (Cuda(), Npu())
_NAMED = {backend.kind: backend for backend in (Cpu(), *VENDORS)}


def backend_for(device: str | torch.device) -> Backend:
    """For a device or a kind of device, which this machine need not have."""
    kind = kind_of(str(device))
    return _NAMED.get(kind) or _generic(kind)


@cache
def _generic(kind: str) -> Backend:
    if not hasattr(getattr(torch, kind, None), "device_count"):
        raise InputError(f"{kind} cannot be used: it is not a kind of device. `snugfit devices` lists what is here.")
    return Generic(kind)


def accelerator_backends() -> list[Backend]:
    for backend in VENDORS:
        backend.load()
    other = torch.accelerator.current_accelerator()
    return [*VENDORS, *([_generic(other.type)] if other and other.type not in _NAMED else [])]


def visible(backend: Backend) -> list[torch.device]:
    return [torch.device(backend.kind, index) for index in range(backend.count())]


def open_devices(
    names: Sequence[str], limits: Limits, most: int | None = None, only: int | None = None
) -> tuple[torch.device, ...]:
    """The accelerators to use, initialized. With none, the CPU computes.

    Without `names` they are those that `limits` names, or else all that work. `most` bounds how many are taken,
    and `only` picks one of them by index, for a rank.
    """
    if tuple(names) == (HOST,):
        return ()
    if len(kinds := set(map(kind_of, names or limits.accelerators))) > 1:
        raise InputError(f"One process cannot compute on both {' and '.join(sorted(kinds))}. Name one kind of device.")
    if kinds == {HOST}:
        raise InputError(f"{','.join(names)} cannot be used: the host is named {HOST}, with no number.")
    backends = [*map(backend_for, kinds)] or accelerator_backends()
    for backend in backends:
        for notice in backend.notices():
            if not kinds or backend.count() or notice != backend.absence():  # which the error below gives
                warnings.warn(notice, stacklevel=1)
    if only is not None:
        offered = [device for name in names or limits.accelerators for device in _named(name)]
        offered = [*dict.fromkeys(offered)] or next(filter(None, map(visible, backends)), list[torch.device]())
        if offered and only >= len(offered):
            raise InputError(f"There are more ranks on this host than its {len(offered)} devices.")
        return tuple(map(_start, offered[only : only + 1]))
    if names or limits.accelerators:
        chosen = dict.fromkeys(device for name in names or limits.accelerators for device in _named(name))
        return tuple(map(_start, list(chosen)[:most]))
    working: list[torch.device] = []
    for device in next(filter(None, map(visible, backends)), list[torch.device]()):
        try:
            working += [_start(device)] if len(working) != most else []
        except InputError as error:
            warnings.warn(f"{error} It is left out.", stacklevel=1)
    return tuple(working)


def _named(name: str) -> list[torch.device]:
    backend = backend_for(name)
    present = visible(backend)
    if not present:
        raise InputError(f"The device {name} cannot be used: {backend.absence()}")
    found = [device for device in present if name in (backend.kind, str(device))]
    if not found:
        raise InputError(f"The device {name} cannot be used: the visible ones are {', '.join(map(str, present))}.")
    return found


def _start(device: torch.device) -> torch.device:
    """Initializes the device, so that its runtime's memory, there and on the host, is known before planning."""
    try:
        backend_for(device).configure()
        probe = torch.ones(8, 8, dtype=torch.float32, device=device)
        (probe @ probe).cpu()
    except Exception as error:
        raise InputError(f"The device {device} cannot be used: {summarize(error).rstrip('.')}.") from error
    return device
