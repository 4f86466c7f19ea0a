"""Puts a model's tensors in the host's memory, or leaves them on disk, as its plan says."""

import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from snugfit.formats.huggingface.reader import Checkpoint
from snugfit.formats.stored.reader import DirectReader, Store, buffer_bytes
from snugfit.kernels.cpu import native
from snugfit.kernels.dispatch import kernel_for, vector_kernel
from snugfit.offload.disk_prefetch import DiskPrefetcher
from snugfit.offload.expert_pool import ExpertPool
from snugfit.offload.streamed import StreamedMatrix
from snugfit.spec.anatomy import Param
from snugfit.spec.plan import Plan, expert_slot_bytes
from snugfit.spec.sizes import MIB
from snugfit.system import host
from snugfit.weights.install import weight_tensor
from snugfit.weights.matrix import CachedStack, Matrix, ResidentMatrix

Weights = Store | Checkpoint
Operands = dict[str, native.Operand]  # by name

DIRECT_READERS = 3  # threads, where the kernel does not do the reading
MAPPED_DENSE_BYTES = 4 * MIB
LOADERS = 4  # threads that read and check a store


def on_host(weights: Weights, plan: Plan) -> Iterator[tuple[Param, Tensor]]:
    params = plan.anatomy.params
    streamed = _streamed(weights, plan)
    if isinstance(weights, Checkpoint):
        yield from ((p, weight_tensor(streamed[p.name]) if p.name in streamed else weights.read(p)) for p in params)
        return
    sizes = {p.name: buffer_bytes(p) for p in params if p.scheme and p.name not in streamed}
    buffers = host.allocate_shares(sizes)  # their pages are not taken until they are written
    # Dense tensors are copied, and would count a second time in their mapped files.
    mapping = plan.page_cache and not streamed and sum(p.nbytes for p in params if not p.scheme) <= MAPPED_DENSE_BYTES
    mapped = weights.map_files() if mapping and plan.mesh.size == 1 else {}

    def read(param: Param) -> dict[str, Tensor] | None:
        if param.name in streamed:
            weights.verify(param)
        if param.name not in buffers:
            return None
        return weights.view_packed(param, mapped) or weights.read_packed(param, buffers[param.name])

    pool = ThreadPoolExecutor(min(torch.get_num_threads(), LOADERS), "snugfit-loader")
    try:
        for param, parts in zip(params, pool.map(read, params), strict=True):
            matrix = ResidentMatrix(param, parts) if parts else streamed.get(param.name)
            yield param, weight_tensor(matrix) if matrix else weights.read(param)
    finally:
        pool.shutdown(cancel_futures=True)


def _streamed(weights: Weights, plan: Plan) -> dict[str, Matrix]:
    params = [param for param in plan.anatomy.params if param.name in plan.streamed]
    if not params:
        return {}
    # The kernel reads whole rows.
    compiled = all(p.scheme and kernel_for(p.scheme) and not (p.cut and p.cut.columns) for p in params)
    operands: Operands = {}
    direct = isinstance(weights, Store) and not plan.page_cache and _reads_direct(weights, params)
    if isinstance(weights, Store) and direct:
        cycled = [param for param in params if plan.kept_grids and param.cycled]
        reader = DirectReader(weights, cycled)
        operands = (
            _from_disk(weights, reader, cycled, plan.slots - 1) if compiled and cycled and not plan.training else {}
        )
        prefetcher = DiskPrefetcher(
            reader, params, 1 if operands else plan.slots, threads=DIRECT_READERS, recomputed=plan.recomputed
        )
    elif isinstance(weights, Store) and plan.page_cache and compiled:
        # Copying from the page cache takes CPU time, so a prefetch thread would only compete with the matmuls.
        operands = {param.name: _in_file(weights, param) for param in params}
        prefetcher = DiskPrefetcher(weights, params, slots=1)
    else:
        prefetcher = DiskPrefetcher(weights, params, plan.slots, recomputed=plan.recomputed)
    matrices = {param.name: StreamedMatrix(param, prefetcher, operands.get(param.name)) for param in params}
    if isinstance(weights, Store) and compiled:
        _cache_experts(weights, plan, matrices, direct)
    kept = plan.kept_experts
    return {name: ExpertPool(m, kept[name]) if name in kept and not m.cached else m for name, m in matrices.items()}


def _cache_experts(store: Store, plan: Plan, matrices: dict[str, StreamedMatrix], direct: bool) -> None:
    if not (pairs := plan.cached_pairs):
        return
    kept = [min(plan.kept_experts.get(stack.name, 0) for stack in pair) for pair in pairs]
    sizes = [(pair[0].experts, count, expert_slot_bytes(pair)) for pair, count in zip(pairs, kept, strict=True)]
    cache = native.ExpertCache(sizes, plan.expert_slots * direct)
    for layer, pair in enumerate(pairs):
        for stack in pair:
            matrices[stack.name].cached = CachedStack(_in_file(store, stack, direct), cache, layer)


def _reads_direct(store: Store, params: list[Param]) -> bool:
    for file in {store.locate(param, None)[0] for param in params}:
        if file.direct is None:
            warnings.warn(f"The file system of {file.path.parent} cannot bypass the page cache.", stacklevel=1)
            return False
    return True


def _from_disk(store: Store, reader: DirectReader, params: list[Param], slots: int) -> Operands:
    places = [(param, *store.locate(param, None)) for param in params]
    matrices = [(param, file, offsets["codes"], reader.grids[param.name]) for param, file, offsets in places]
    return native.in_stream(matrices, max(slots, 1), vector_kernel() or "")


def _in_file(store: Store, param: Param, direct: bool = False) -> native.Operand:
    file, offsets = store.locate(param, None)
    descriptor = file.direct if direct else file.descriptor
    assert descriptor is not None
    return native.packed_stack(param, offsets, vector_kernel() or "", file, descriptor)
