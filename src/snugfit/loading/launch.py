"""A verb's work on one process or on many: joining or starting ranks, and what their machines have and used."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from snugfit.backends.registry import CPU, open_devices
from snugfit.backends.survey import measured_peaks
from snugfit.distributed import wire
from snugfit.distributed.controller import Controller, Worker
from snugfit.distributed.remote_calls import remote
from snugfit.distributed.torchrun import torchrun_rank
from snugfit.loading.machine import this_machine
from snugfit.loading.wire_types import allow_models
from snugfit.planner.cluster import device_name, ranks_per_host
from snugfit.spec.hardware import DISK, HOST, Hardware, Limits, kind_of
from snugfit.spec.plan import Plan
from snugfit.spec.progress import Progress
from snugfit.system import host

T = TypeVar("T")

allow_models()


def run_on_ranks(
    work: Callable[[Controller], T],
    names: Sequence[str],
    limits: Limits,
    progress: Progress,
    following: Callable[[Worker], None] | None = None,
) -> T:
    """Does `work` in this process. Under torchrun rank 0 does, and the others follow it to the same result."""
    wire.allow(work.__annotations__["return"])
    with Controller(progress) as controller:
        if rank_info := torchrun_rank():
            host.tune_allocators()
            controller.join(
                rank_info, next(iter(open_devices(names, limits, only=rank_info.rank % rank_info.per_host)), CPU)
            )
        if not controller.worker.rank_info.rank:
            return controller.conclude(work(controller))
        if following:
            following(controller.worker)
        result: T = controller.follow()
        return result


def cluster_hardware(
    controller: Controller, limits: Limits, devices: Sequence[torch.device], dtype: str, threads: int | None
) -> Hardware:
    """With torchrun's ranks, every host is taken to have what the poorest has."""
    if controller.size == 1:
        return this_machine(limits, devices, dtype, threads)
    count = controller.worker.rank_info.per_host
    found = controller.call(_own_hardware, limits, dtype, threads and max(threads // count, 1))
    columns = ([each.accelerators[0] for each in found[local::count]] for local in range(count * bool(devices)))
    return replace(
        found[0],
        limit_bytes=min(each.limit_bytes for each in found),
        process_bytes=max(each.process_bytes for each in found),
        threads=count * min(each.threads for each in found),
        native_kernel=all(each.native_kernel for each in found),
        accelerators=tuple(min(column, key=lambda device: device.limit_bytes) for column in columns),
        hosts=controller.size // count,
        ranks=count,
    )


@remote
def _own_hardware(worker: Worker, limits: Limits, dtype: str, threads: int | None) -> Hardware:
    own = HOST, DISK, str(worker.device), kind_of(str(worker.device))
    named = {name: size for name, size in limits.named.items() if name in own}
    return this_machine(Limits(limits.bare, named), [worker.device] * (worker.device != CPU), dtype, threads)


def start_ranks(controller: Controller, plan: Plan) -> None:
    if plan.shares:
        devices = [torch.device(device.name) for device in plan.hardware.accelerators] or [CPU] * plan.mesh.size
        controller.start(plan.mesh, devices[: plan.mesh.size], plan.shares[0].hardware.threads)


def cluster_peaks(controller: Controller, plan: Plan) -> dict[str, int]:
    """Each device's peak memory. `cpu` is the sum over the ranks of the fullest host."""
    if controller.size == 1:
        return measured_peaks(plan.accelerator_peaks)
    found, count = controller.call(own_peaks), ranks_per_host(plan.hardware, plan.mesh)
    peaks = {
        device_name(plan.hardware, plan.mesh, rank): each[0] for rank, each in enumerate(found) if plan.accelerators
    }
    return peaks | {
        HOST: max(sum(each[1] for each in found[start : start + count]) for start in range(0, controller.size, count))
    }


@remote
def own_peaks(worker: Worker) -> tuple[int, int]:
    """The peak memory of this rank's device and of its process."""
    peaks = measured_peaks([str(worker.device)])
    return peaks[str(worker.device)], peaks[HOST]
