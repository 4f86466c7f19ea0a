"""Puts a model's tensors on accelerators, in pinned memory or on disk, as its plan says."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor

from snugfit.backends.backend import Backend
from snugfit.backends.registry import backend_for
from snugfit.formats.huggingface.reader import Checkpoint
from snugfit.formats.stored.reader import Store, buffer_bytes
from snugfit.kernels.dispatch import Slab
from snugfit.loading.onto_host import Weights
from snugfit.modeling.skeleton import Model
from snugfit.offload.device_loader import DeviceLoader, Read
from snugfit.offload.device_prefetch import DevicePrefetcher
from snugfit.offload.disk_prefetch import LockedReader
from snugfit.offload.hosted import HostedMatrix
from snugfit.offload.pinned import PinnedSlabs
from snugfit.offload.streamed import StreamedMatrix
from snugfit.planner.forecast import host_tokens
from snugfit.planner.memory import slot_bytes
from snugfit.quant.packed import PackedWeight
from snugfit.spec.anatomy import OUTER, Param
from snugfit.spec.hardware import HOST
from snugfit.spec.plan import AcceleratorPlan, Plan
from snugfit.system import host
from snugfit.weights.install import install, weight_tensor
from snugfit.weights.matrix import DenseMatrix, Matrix, ResidentMatrix
from snugfit.weights.routing import RemoteMatrix, route
from snugfit.weights.weight_tensor import WeightTensor


def on_accelerators(weights: Weights, plan: Plan) -> Iterator[tuple[Param, Tensor]]:
    backend = backend_for(plan.accelerators[0].name)
    backend.release_pinned()
    pinned = PinnedSlabs(0 if plan.host_computes else plan.pinned_bytes, backend.pinned)
    shared = LockedReader(weights)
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
    sizes = {param.name: buffer_bytes(param) for param in away if param.name in plan.hosted}
    on_host = host.allocate_shares(sizes, partial(_shared_memory, loader.backend))
    staging = host.allocate(slot_bytes(param for param in params if param.is_matrix))
    for param in params:
        if not param.is_matrix:
            yield param, weights.read(param).to(loader.device)
            continue
        matrix: Matrix | Tensor
        if prefetcher and param.name in on_host:
            matrix = _hosted(weights, param, on_host[param.name], prefetcher, host_tokens(plan, param))
        elif prefetcher and param.name in plan.streamed:
            if isinstance(weights, Store):
                weights.verify(param)
            matrix = StreamedMatrix(param, prefetcher)
        else:
            with _reading(weights, shared, staging, param) as read:
                if prefetcher and param.name in offloaded:
                    prefetcher.pin(param, read)
                    matrix = StreamedMatrix(param, prefetcher)
                elif param.scheme or _is_remote(param, loader.device, plan):
                    matrix = loader.resident(param, read, buffers[param.name])
                else:
                    matrix = loader.plain(param, read, buffers[param.name])
        yield param, matrix if isinstance(matrix, Tensor) else reachable(matrix, loader.device, plan)


def _shared_memory(backend: Backend, nbytes: int) -> Tensor:
    backend.pin_in_place(buffer := host.allocate(nbytes))
    return buffer


def _hosted(weights: Weights, param: Param, buffer: Tensor, prefetcher: DevicePrefetcher, most_tokens: int) -> Matrix:
    if isinstance(weights, Store) and param.scheme:
        packed = ResidentMatrix(param, weights.read_packed(param, buffer))
        prefetcher.share(param, packed.weight)
        return HostedMatrix(packed, prefetcher, most_tokens)
    assert isinstance(weights, Checkpoint)
    stack = buffer[: param.nbytes].view(getattr(torch, param.dtype)).view(-1, param.rows, param.cols)
    for expert in param.each_expert():
        for start, stop in param.slabs():
            weights.read_slab(param, expert, start, stop, stack[expert or 0, start:stop].flatten().view(torch.uint8))
    prefetcher.share(param, lambda expert: stack[expert or 0])
    values = stack if param.experts else stack[0]
    return HostedMatrix(DenseMatrix(param, values.mT if param.transposed else values), prefetcher, most_tokens)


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


@contextmanager
def _reading(weights: Weights, reader: LockedReader, staging: Tensor, param: Param) -> Iterator[Read]:
    """Every slab must be read once, in order. A stored model's are checked on the way."""
    with weights.verifying(param) if isinstance(weights, Store) else nullcontext() as check:

        def read(expert: int | None, start: int, stop: int) -> Slab:
            slab = reader.read_slab(param, expert, start, stop, staging)
            if check and isinstance(slab, PackedWeight):
                check(start, slab)
            return slab

        yield read
