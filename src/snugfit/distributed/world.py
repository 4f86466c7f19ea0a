"""The process group of all ranks: making it, breaking it off after a failure, and leaving it."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from snugfit.backends.registry import CPU, backend_for
from snugfit.spec.errors import InputError

PATIENCE = timedelta(days=30)  # a rank may wait for a person. It is the sentry that notices a dead one.
_UNUSED_TAG = 0x5E7E12


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    size: int = 1
    per_host: int = 1


def loopback(device: torch.device) -> dict[str, str]:
    """The environment that keeps the collectives of the host and of `device` off the network."""
    return {backend_for(each).socket_variable: "lo" for each in (CPU, device)}


def meet(store: dist.Store, rank_info: RankInfo, device: torch.device) -> None:
    """Gloo carries what is on the host, such as the leader's orders."""
    backend = backend_for(device)
    if backend.collective is None or not dist.is_available():
        raise InputError(f"This torch has no collectives for {device.type} devices, so it cannot run several ranks.")
    if device != CPU:
        backend.module.set_device(device.index)
    names = "gloo" if device == CPU else f"cpu:gloo,{device.type}:{backend.collective}"
    own = dist.PrefixStore("group", store)
    dist.init_process_group(names, timeout=PATIENCE, store=own, rank=rank_info.rank, world_size=rank_info.size)


def sever() -> None:
    """Makes the host's collectives raise, even those that another thread waits in.

    Gloo cannot abort, but it closes all of a group's connections when a receive times out.
    """
    for group in [*dist.distributed_c10d._world.pg_map]:
        for other in range(group.size()):
            if other != group.rank():
                with suppress(RuntimeError):
                    group.recv([torch.zeros(1, device=CPU)], other, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def abort(device: torch.device) -> None:
    """A device's communicators would wait for ranks that are gone."""
    if device != CPU:
        with suppress(Exception):
            dist.distributed_c10d._abort_process_group()


def leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
