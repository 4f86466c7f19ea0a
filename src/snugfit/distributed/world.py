"""The world process group: initializing it, aborting it after a failure, and destroying it."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from snugfit.backends.registry import CPU, backend_for
from snugfit.spec.errors import InputError

COLLECTIVE_TIMEOUT = timedelta(days=30)  # a rank may wait for a person, and the watchdog detects dead ranks
_UNUSED_TAG = 0x5E7E12


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    size: int = 1
    per_host: int = 1


def loopback(device: torch.device) -> dict[str, str]:
    """The environment that keeps the collectives of the host and of `device` off the network."""
    return {backend_for(each).socket_variable: "lo" for each in (CPU, device)}


def init_world(store: dist.Store, rank_info: RankInfo, device: torch.device) -> None:
    """Gloo carries CPU tensors, such as rank 0's calls."""
    backend = backend_for(device)
    if backend.collective is None or not dist.is_available():
        raise InputError(f"This torch has no collectives for {device.type} devices, so it cannot run several ranks.")
    if device != CPU:
        backend.module.set_device(device.index)
    names = "gloo" if device == CPU else f"cpu:gloo,{device.type}:{backend.collective}"
    store, rank, size = dist.PrefixStore("group", store), rank_info.rank, rank_info.size
    dist.init_process_group(names, timeout=COLLECTIVE_TIMEOUT, store=store, rank=rank, world_size=size)


def abort_gloo() -> None:
    """Makes gloo's collectives raise, even those that another thread waits in.

    Gloo cannot abort, but it closes all of a group's connections when a receive times out.
    """
    for group in [*dist.distributed_c10d._world.pg_map]:
        for other in range(group.size()):
            if other != group.rank():
                with suppress(RuntimeError):
                    group.recv([torch.zeros(1, device=CPU)], other, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def abort(device: torch.device) -> None:
    """Aborts the device's communicators, which would otherwise wait for ranks that are gone."""
    if device != CPU:
        with suppress(Exception):
            backend_for(device).abort_collectives(device)


def leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
