"""Carries a plan out: the one place where a model is put together."""

import warnings
from dataclasses import dataclass, replace

from torch import Tensor

from snugfit.convert.calibration import from_file
from snugfit.convert.pipeline import convert
from snugfit.devices import cpu
from snugfit.devices.accelerator import CPU
from snugfit.hf.checkpoint import Checkpoint
from snugfit.hf.generate import adopt_generation_config
from snugfit.hf.guard import Guard
from snugfit.hf.hub import Origin
from snugfit.hf.skeleton import Model, compute_buffers
from snugfit.hf.source import Source
from snugfit.kernels.dispatch import slow_path_notice
from snugfit.layers.install import aliases, install, refuse_saving, stand_in
from snugfit.layers.matrix import ResidentMatrix
from snugfit.offload.ring import Ring
from snugfit.offload.streamed import StreamedMatrix
from snugfit.runtime.planning import cache_job, stored_manifest
from snugfit.spec.fit import Fit
from snugfit.spec.plan import Plan
from snugfit.spec.progress import Progress
from snugfit.store.manifest import read_manifest
from snugfit.store.reader import Store, buffer_bytes

Weights = Store | Checkpoint


@dataclass(frozen=True)
class Loaded:
    model: Model
    guard: Guard
    plan: Plan


def obtain_weights(source: Source, fit: Fit, plan: Plan, progress: Progress) -> tuple[Weights, Plan]:
    """Downloads and quantizes if need be. The plan comes back with the widths that were really chosen."""
    spare_bytes = plan.limit_bytes - plan.memory.total
    if source.stored:
        return Store(source.origin, stored_manifest(source), progress), plan
    if plan.bits is None:
        checkpoint = Checkpoint(source.origin, source.skeleton(), source.anatomy, progress)
        checkpoint.check_room(source.anatomy, spare_bytes)
        return checkpoint, plan
    job, folder = cache_job(source, fit, plan.bits, plan.mixed)
    convert(job, from_file(), folder, CPU, plan.limit_bytes - plan.quantize_peak_bytes, progress)
    manifest = read_manifest(folder)
    anatomy = manifest.apply(source.anatomy, source.name)
    memory = replace(plan.memory, weights=anatomy.weight_bytes + anatomy.buffer_bytes - plan.disk_bytes)
    return Store(Origin(str(folder), folder, None), manifest, progress), replace(plan, anatomy=anatomy, memory=memory)


def assemble(source: Source, weights: Weights, plan: Plan, progress: Progress) -> Loaded:
    if plan.bits is not None and (notice := slow_path_notice()):
        warnings.warn(notice, stacklevel=3)
    model = source.skeleton()
    compute_buffers(model)
    _load_weights(model, weights, plan, progress)
    adopt_generation_config(model, source.origin.fetch("generation_config.json"))
    if plan.bits is not None or plan.streamed:
        refuse_saving(model)
    vars(model)["snugfit_plan"] = plan
    cpu.release_memory(collect=True)
    guard = Guard(model, plan)
    guard.arena.reserve()
    return Loaded(model, guard, plan)


def _load_weights(model: Model, weights: Weights, plan: Plan, progress: Progress) -> None:
    names, params = aliases(model), plan.anatomy.params
    streamed = [param for param in params if param.name in plan.streamed]
    ring = Ring(weights, streamed, plan.slots) if streamed else None
    sizes = {p.name: buffer_bytes(p) for p in params if p.scheme and p.name not in plan.streamed}
    # One region for all packed weights, so that huge pages can back it.
    buffers = dict(zip(sizes, cpu.allocate(sum(sizes.values())).split([*sizes.values()]), strict=True)) if sizes else {}
    with progress.task("Loading", plan.anatomy.weight_bytes) as advance:
        for param in params:
            tensor: Tensor
            if ring and param.name in plan.streamed:
                if isinstance(weights, Store):
                    weights.verify(param)
                tensor = stand_in(StreamedMatrix(param, ring))
            elif param.scheme:
                assert isinstance(weights, Store)
                tensor = stand_in(ResidentMatrix(param, weights.read_packed(param, buffers[param.name])))
            else:
                tensor = weights.read(param)
            install(model, names[param.name], tensor)
            advance(param.nbytes)
