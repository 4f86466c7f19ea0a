"""Puts a model's tensors in the host's memory, or leaves them on disk, as its plan says."""

import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from snugfit.devices import cpu
from snugfit.hf.checkpoint import Checkpoint
from snugfit.kernels import native
from snugfit.kernels.dispatch import kernel_for
from snugfit.layers.install import stand_in
from snugfit.layers.matrix import Matrix, ResidentMatrix
from snugfit.offload.experts import ExpertPool
from snugfit.offload.ring import Ring
from snugfit.offload.streamed import StreamedMatrix
from snugfit.spec.anatomy import Param
from snugfit.spec.plan import Plan
from snugfit.store.reader import DirectReader, Store, buffer_bytes

Weights = Store | Checkpoint

DIRECT_READERS = 3  # requests in flight, so that the disk never waits for the next one
LOADERS = 4  # threads that read and check a store


def on_host(weights: Weights, plan: Plan) -> Iterator[tuple[Param, Tensor]]:
    params = plan.anatomy.params
    streamed = _streamed(weights, plan)
    if isinstance(weights, Checkpoint):
        yield from ((p, stand_in(streamed[p.name]) if p.name in streamed else weights.read(p)) for p in params)
        return
    sizes = {p.name: buffer_bytes(p) for p in params if p.scheme and p.name not in streamed}
    buffers = shares(cpu.allocate(sum(sizes.values())), sizes)  # one region, so that huge pages can back it

    def read(param: Param) -> dict[str, Tensor] | None:
        if param.name in streamed:
            weights.verify(param)
        return weights.read_packed(param, buffers[param.name]) if param.name in buffers else None

    pool = ThreadPoolExecutor(min(torch.get_num_threads(), LOADERS), "snugfit-loader")
    try:
        for param, parts in zip(params, pool.map(read, params), strict=True):
            matrix = ResidentMatrix(param, parts) if parts else streamed.get(param.name)
            yield param, stand_in(matrix) if matrix else weights.read(param)
    finally:
        pool.shutdown(cancel_futures=True)


def shares(region: Tensor, sizes: dict[str, int]) -> dict[str, Tensor]:
    return dict(zip(sizes, region.split([*sizes.values()]), strict=True)) if sizes else {}


def _streamed(weights: Weights, plan: Plan) -> dict[str, Matrix]:
    params = [param for param in plan.anatomy.params if param.name in plan.streamed]
    if not params:
        return {}
    if isinstance(weights, Store) and not plan.page_cache and _reads_direct(weights, params):
        ring = Ring(DirectReader(weights), params, plan.slots, threads=DIRECT_READERS)
        matrices = [StreamedMatrix(param, ring) for param in params]
    elif isinstance(weights, Store) and plan.page_cache and all(p.scheme and kernel_for(p.scheme) for p in params):
        # Copying from the page cache is the cores' own work, so a thread that read ahead would only compete.
        ring = Ring(weights, params, slots=1)
        matrices = [StreamedMatrix(param, ring, _operands(weights, param)) for param in params]
    else:
        ring = Ring(weights, params, plan.slots)
        matrices = [StreamedMatrix(param, ring) for param in params]
    kept = plan.kept_experts
    return {m.param.name: ExpertPool(m, kept[m.param.name]) if m.param.name in kept else m for m in matrices}


def _reads_direct(store: Store, params: list[Param]) -> bool:
    for file in {store.locate(param, None)[0] for param in params}:
        if file.direct is None:
            warnings.warn(f"The file system of {file.path.parent} cannot bypass the page cache.", stacklevel=1)
            return False
    return True


def _operands(store: Store, param: Param) -> dict[int | None, native.Operand]:
    assert param.scheme is not None
    operands, kernel = {}, kernel_for(param.scheme) or ""
    for expert in param.each_expert():
        file, offsets = store.locate(param, expert)
        operands[expert] = native.in_file(param.scheme, param.rows, param.cols, offsets, file.descriptor, file, kernel)
    return operands
