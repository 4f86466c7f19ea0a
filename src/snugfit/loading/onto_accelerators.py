"""Puts a model's tensors on accelerators, in pinned memory or on disk, as its plan says."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from snugfit.backends.registry import backend_for
from snugfit.formats.stored.reader import Store
from snugfit.kernels.dispatch import Slab
from snugfit.loading.onto_host import Weights
from snugfit.modeling.skeleton import Model
from snugfit.offload.device_loader import DeviceLoader
from snugfit.offload.device_prefetch import DevicePrefetcher
from snugfit.offload.disk_prefetch import LockedReader
from snugfit.offload.pinned import PinnedSlabs
from snugfit.offload.streamed import StreamedMatrix
from snugfit.planner.memory import slot_bytes
from snugfit.spec.anatomy import OUTER, Param
from snugfit.spec.hardware import HOST
from snugfit.spec.plan import AcceleratorPlan, Plan
from snugfit.system import host
from snugfit.weights.install import install, weight_tensor
from snugfit.weights.matrix import Matrix
from snugfit.weights.routing import RemoteMatrix, route
from snugfit.weights.weight_tensor import WeightTensor


def on_accelerators(weights: Weights, plan: Plan) -> Iterator[tuple[Param, Tensor]]:
    backend = backend_for(plan.accelerators[0].name)
    backend.release_pinned()
    pinned, shared = PinnedSlabs(plan.pinned_bytes, backend.pinned), LockedReader(weights)
    for accelerator in plan.accelerators:
        if accelerator.params:
            yield from _on_accelerator(weights, shared, pinned, plan, accelerator)


def _on_accelerator(
    weights: Weights, shared: LockedReader, pinned: PinnedSlabs, plan: Plan, accelerator: AcceleratorPlan
) -> Iterator[tuple[Param, Tensor]]:
    loader = DeviceLoader(torch.device(accelerator.name), accelerator.tile_weights)
    params, offloaded = [param for param in plan.anatomy.params if param.name in accelerator.params], plan.offloaded
    for param in params:
        if param.scheme:
            loader.kernel(param)  # its trial runs while the device is still empty
    away = [param for param in params if param.name in offloaded]
    prefetcher = (
        DevicePrefetcher(loader, away, plan.streamed, shared, pinned, plan.slots, plan.recomputed) if away else None
    )
    sizes = {param.name: param.device_bytes() for param in params if param.is_matrix and param.name not in offloaded}
    buffers = host.allocate_shares(sizes, loader.allocate)
    staging = host.allocate(slot_bytes(param for param in params if param.is_matrix))
    for param in params:
        if not param.is_matrix:
            yield param, weights.read(param).to(loader.device)
            continue
        _verify(weights, param)
        read = partial(_read, shared, staging, param)
        matrix: Matrix
        if prefetcher and param.name in offloaded:
            if param.name in plan.pinned:
                prefetcher.pin(param, read)
            matrix = StreamedMatrix(param, prefetcher)
        elif param.scheme or _is_remote(param, loader.device, plan):
            matrix = loader.resident(param, read, buffers[param.name])
        else:
            yield param, loader.plain(param, read, buffers[param.name])
            continue
        yield param, reachable(matrix, loader.device, plan)


def reachable(matrix: Matrix, device: torch.device, plan: Plan) -> WeightTensor:
    """The WeightTensor for a matrix on `device`. Code outside the blocks sees it on the first device."""
    if not _is_remote(matrix.param, device, plan):
        return weight_tensor(matrix, device)
    first_device = torch.device(plan.accelerators[0].name)
    return weight_tensor(RemoteMatrix(matrix, device, first_device), first_device)


def _is_remote(param: Param, device: torch.device, plan: Plan) -> bool:
    away = bool(plan.accelerators) and str(device) != plan.accelerators[0].name
    return (bool(plan.accelerators) and param.name in plan.anatomy.borrowed) or (param.unit == OUTER and away)


def connect(model: Model, plan: Plan) -> None:
    """Moves computed buffers, such as rotary tables, to the devices that use them, and routes activations."""
    first_device = torch.device(plan.accelerators[0].name)
    blocks = _block_devices(plan)
    for name, buffer in list(model.named_non_persistent_buffers(remove_duplicate=False)):
        device = next((device for block, device in blocks.items() if name.startswith(f"{block}.")), first_device)
        install(model, [name], buffer.to(device))
    route(model, first_device, blocks, plan.anatomy.exits)


def declare_devices(model: Model, plan: Plan) -> None:
    """Without a device map, `pipeline` moves a model to the first accelerator. With one, it takes no `device`."""
    first_device = torch.device(plan.accelerators[0].name if plan.accelerators else HOST)
    devices = {"": first_device} | _block_devices(plan)
    if torch.accelerator.is_available() and any(device.index != 0 for device in devices.values()):
        vars(model)["hf_device_map"] = devices


def _block_devices(plan: Plan) -> dict[str, torch.device]:
    return {block: torch.device(accelerator.name) for accelerator in plan.accelerators for block in accelerator.blocks}


def _verify(weights: Weights, param: Param) -> None:
    if isinstance(weights, Store):
        weights.verify(param)


def _read(reader: LockedReader, staging: Tensor, param: Param, expert: int | None, start: int, stop: int) -> Slab:
    return reader.read_slab(param, expert, start, stop, staging)
