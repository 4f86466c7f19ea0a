"""One rank's position in the device mesh, and its process groups for tensor, data and pipeline parallelism."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from snugfit.backends.registry import CPU
from snugfit.distributed import broadcast, wire
from snugfit.spec.mesh import Mesh, Place

T = TypeVar("T")
Axis = Literal["tp", "dp", "pp", "ends"]  # "ends" is the first and last pipeline stages


@dataclass(frozen=True)
class HostGroup:
    """The ranks of one host."""

    index: int = 0
    count: int = 1
    group: Any = None

    def share(self, value: T) -> T:
        """Broadcasts the value of this host's first rank."""
        if self.count == 1:
            return value
        message = broadcast.broadcast(None if self.index else wire.encode(value), self.group)
        shared: T = wire.decode(message) if self.index else value
        return shared

    def wait(self) -> None:
        if self.count > 1:
            dist.all_reduce(torch.zeros(1), group=self.group)


@dataclass(frozen=True)
class Groups:
    mesh: Mesh = field(default_factory=Mesh)
    rank: int = 0
    device: torch.device = CPU
    host_group: HostGroup = field(default_factory=HostGroup)
    devices: DeviceMesh | None = None
    ends: Any = None

    @property
    def place(self) -> Place:
        return self.mesh.place(self.rank)

    def group(self, axis: Axis) -> Any:
        assert self.devices is not None
        return self.ends if axis == "ends" else self.devices.get_group(axis)

    def all_reduce(self, tensor: Tensor, axis: Axis) -> Tensor:
        """Sums in place. The tensor goes through the accelerator, whose links are faster than the host's."""
        sent = tensor.to(self.device)
        dist.all_reduce(sent, group=self.group(axis))
        return tensor if sent is tensor else tensor.copy_(sent)

    def totals(self, values: Sequence[float]) -> list[float]:
        """Each value's sum over all ranks."""
        summed = torch.tensor(values, dtype=torch.float64)
        if self.mesh.size > 1:
            dist.all_reduce(summed)
        return list(summed.tolist())


SOLO, ALONE = HostGroup(), Groups()


def form_groups(mesh: Mesh, device: torch.device, per_host: int, timeout: Any) -> Groups:
    """Every rank must call it."""
    rank, width = dist.get_rank(), mesh.tp * mesh.dp
    devices = init_device_mesh(device.type, (mesh.pp, mesh.dp, mesh.tp), mesh_dim_names=("pp", "dp", "tp"))
    pairs = [[first, first + (mesh.pp - 1) * width] for first in range(width)]
    ends = dist.new_subgroups_by_enumeration(pairs)[0] if mesh.pp > 1 else None
    for group in (*devices.get_all_groups(), *([] if ends is None else [ends])):
        with suppress(RuntimeError, AttributeError):  # not every backend can change it
            group.set_timeout(timeout)
    host = dist.new_subgroups(per_host, timeout=timeout, backend="gloo")[0]
    return Groups(mesh, rank, device, HostGroup(rank % per_host, per_host, host), devices, ends)
