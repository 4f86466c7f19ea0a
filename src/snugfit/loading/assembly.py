"""Carries a plan out: the one place where a model is put together."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from snugfit.backends.survey import cap_allocators, explaining_out_of_memory
from snugfit.distributed.groups import ALONE, Groups
from snugfit.distributed.parallelize import parallelize, stage_model_for
from snugfit.distributed.stages import Stages
from snugfit.formats.huggingface.reader import Checkpoint
from snugfit.formats.peft.overlay import packed_overlay
from snugfit.formats.peft.tensors import AdapterReader
from snugfit.formats.stored.model_cache import writing_cache
from snugfit.formats.stored.reader import Store
from snugfit.hub.model_files import ModelFiles
from snugfit.kernels.dispatch import slow_path_notice
from snugfit.loading.onto_accelerators import connect, declare_devices, on_accelerators
from snugfit.loading.onto_host import Weights, on_host
from snugfit.loading.planning import Planned, cache_job, settle
from snugfit.loading.save_pretrained import Saver
from snugfit.modeling.footprint import declare_footprint
from snugfit.modeling.generation_config import adopt_generation_config
from snugfit.modeling.grouped_attention import attend_in_groups
from snugfit.modeling.latent_attention import attend_latently
from snugfit.modeling.quantizer import declare_quantized
from snugfit.modeling.skeleton import Model, compute_buffers
from snugfit.modeling.source import Source
from snugfit.modeling.tokenizer import encode
from snugfit.planner.shares import rank_plan
from snugfit.quantizing.calibration import built_in
from snugfit.quantizing.pipeline import convert
from snugfit.runners.graph_trial import graph_decoder
from snugfit.runners.guard import Guard
from snugfit.spec.anatomy import Param
from snugfit.spec.errors import InputError
from snugfit.spec.hardware import HOST
from snugfit.spec.options import Options
from snugfit.spec.plan import Plan
from snugfit.spec.progress import Progress
from snugfit.system import host
from snugfit.weights.install import (
    aliases,
    as_weight_tensor,
    attach,
    forbid_moves,
    install,
    leave_out_of_adapters,
    prevent_weight_copies,
)

TOKENIZER_SAMPLE = "The quick brown fox, 12345 times:\n    def jump(self): return 'überall'  # 你好"


@dataclass(frozen=True)
class Loaded:
    model: Model
    guard: Guard
    plan: Plan  # with several ranks, this one's share
    draft: "Loaded | None" = None


def prepare(planned: Planned, progress: Progress, groups: Groups = ALONE) -> Callable[[], Loaded]:
    """Does all the downloading and quantizing, while nothing is loaded. The result loads the model and its draft."""
    if planned.draft:
        _check_tokenizers(planned.source, planned.draft.source)
    weights, whole, plan = share_out(planned, progress, groups)
    load_draft = planned.draft and prepare(planned.draft, progress)

    def load() -> Loaded:
        loaded = assemble(planned.source, weights, plan, progress, groups, whole)
        return replace(loaded, draft=load_draft()) if load_draft else loaded

    return load


def _check_tokenizers(source: Source, draft: Source) -> None:
    """With another tokenizer a draft would be wrong every time. They are loaded in turn, as the plan counts one."""

    def sample(each: Source) -> list[int] | None:
        tokenizer = each.tokenizer()
        return None if tokenizer is None else encode(tokenizer, TOKENIZER_SAMPLE, special_tokens=False)

    ours, theirs = map(sample, (source, draft))
    host.release_memory(collect=True)
    if ours and theirs and ours != theirs:
        raise InputError(f"{draft.name} has another tokenizer than {source.name}, so it cannot be its draft.")


def share_out(planned: Planned, progress: Progress, groups: Groups) -> tuple[Weights, Plan, Plan]:
    """As `obtain_weights`, and with this rank's own plan."""
    weights, plan = obtain_weights(planned.source, planned.fit, planned.plan, progress, groups)
    return weights, plan, rank_plan(plan, groups.rank, str(groups.device))


def obtain_weights(
    source: Source, fit: Options, plan: Plan, progress: Progress, groups: Groups = ALONE
) -> tuple[Weights, Plan]:
    """Downloads and quantizes if need be. The plan comes back with the widths that were really chosen."""
    weights, plan = obtain_base_weights(source, fit, plan, progress, groups)
    return packed_overlay(weights, source, plan.anatomy), plan


def open_cached(folder: Path, fit: Options, progress: Progress) -> Store:
    store = Store(ModelFiles.local(folder), progress)
    if fit.base_checksum not in (None, store.manifest.checksum):
        warnings.warn(
            f"The base was quantized again, and has rounded a little differently than when {fit.adapter} learned on "
            "it. To keep the very same base, train and run on a folder that `snugfit quantize` wrote.",
            stacklevel=1,
        )
    return store


def obtain_base_weights(
    source: Source, fit: Options, plan: Plan, progress: Progress, groups: Groups = ALONE
) -> tuple[Weights, Plan]:
    """As `obtain_weights`, but without the values that an adapter overrides."""
    base, spare_bytes = source.unadapted, (plan.limit_bytes - plan.memory.total) // groups.host_group.count
    if source.stored:
        source.origin.require_disk()
        return Store(source.origin, progress), plan
    if plan.bits is None:
        checkpoint = Checkpoint(base.origin, base.skeleton(), base.anatomy, progress)
        checkpoint.check_room(base.anatomy, spare_bytes)
        return checkpoint, plan
    job, folder = cache_job(source, fit.recipe.on(plan.hardware.abilities), plan.bits, plan.mixed, plan.kept)
    device = torch.device(next((stage.name for stage in plan.accelerators if stage.quantize_peak_bytes), HOST))
    if plan.shares and device.type != HOST:
        device = groups.device
    spare_bytes = (plan.limit_bytes - plan.quantize_peak_bytes) // groups.host_group.count
    with explaining_out_of_memory(rank_plan(plan, groups.rank, str(groups.device)).accelerator_peaks), writing_cache():
        convert(job, built_in(), folder, device, spare_bytes, progress, groups.host_group)
    store = open_cached(folder, fit, progress)
    return store, settle(source, plan, source.with_schemes_of(store.manifest.apply(base.anatomy, base.name)))


def assemble(
    source: Source, weights: Weights, plan: Plan, progress: Progress, groups: Groups = ALONE, whole: Plan | None = None
) -> Loaded:
    """With several ranks, `plan` is this one's share of the `whole`."""
    if plan.bits is not None and not plan.accelerators and (notice := slow_path_notice()):
        warnings.warn(notice, stacklevel=3)
    model = source.skeleton()
    compute_buffers(model)
    cap_allocators(plan, model)
    with explaining_out_of_memory(plan.accelerator_peaks):
        _load_weights(model, parallelize(placed(weights, plan, progress), source.anatomy, plan, groups), weights, plan)
        prevent_weight_copies(model)
        stages = (
            Stages(model, stage_model_for(model, source, plan), whole or plan, groups) if plan.mesh.pp > 1 else None
        )
        if plan.accelerators:
            connect(model, plan)
            attend_latently(model)
            attend_in_groups(model)
        declare_devices(model, plan)
        adopt_generation_config(model, source.origin, plan.workload.adapter)
        if plan.bits is not None or plan.streamed or plan.accelerators or plan.workload.adapter or plan.mesh.size > 1:
            vars(model)["save_pretrained"] = Saver(model, source, weights, plan)
            forbid_moves(model)
            leave_out_of_adapters(model)
        if plan.bits is not None:
            declare_quantized(model)
        model.name_or_path = model.config.name_or_path = source.name  # which PEFT writes into an adapter
        vars(model)["snugfit_plan"] = whole or plan
        declare_footprint(model, plan)
        guard = Guard(model, plan, groups, stages)
        host.release_memory(collect=True)
        guard.kv_memory.reserve()
        if not plan.workload.all_logits:  # such a plan is for scoring text, and may never decode
            graph_decoder(guard)
    return Loaded(model, guard, plan)


def _load_weights(model: Model, tensors: Iterator[tuple[Param, Tensor]], weights: Weights, plan: Plan) -> None:
    names, adapter = aliases(model), plan.workload.adapter
    reader = adapter and AdapterReader(adapter, weights)
    held = {param.name for param in plan.anatomy.params}
    for param, tensor in tensors:
        if adapter and reader and param.name in adapter.layers and param.name in held:
            tensor = as_weight_tensor(tensor, param)
            attach(tensor, partial(reader.read, param))
        install(model, names[param.name], tensor)


def placed(weights: Weights, plan: Plan, progress: Progress) -> Iterator[tuple[Param, Tensor]]:
    """Each of the model's tensors, where the plan wants it."""
    with progress.task("Loading", plan.anatomy.weight_bytes) as advance:
        for param, tensor in (on_accelerators if plan.accelerators else on_host)(weights, plan):
            yield param, tensor
            advance(param.nbytes)
