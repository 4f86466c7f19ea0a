"""Gathers what the planner needs: the machine as it is now, the model, and what the model cache holds."""

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import torch

from snugfit.backends.registry import open_devices
from snugfit.backends.survey import common_dtypes
from snugfit.distributed.controller import Controller
from snugfit.formats.huggingface.reader import check_headers
from snugfit.formats.stored.manifest import fetch_manifest, read_manifest
from snugfit.formats.stored.model_cache import cache_path, cached_variants
from snugfit.formats.stored.writer import revisions
from snugfit.loading.device_probe import probe_accelerators, with_known_speeds
from snugfit.loading.launch import cluster_hardware
from snugfit.loading.machine import PROCESS_STEP_BYTES, other_machine, read_machine
from snugfit.loading.sources import open_model, open_other
from snugfit.loading.speed_probe import known_speeds, measure_speeds
from snugfit.modeling.source import Source
from snugfit.planner.memory import QUANTIZER_RESIDUE_BYTES
from snugfit.planner.plan import make_plan
from snugfit.planner.quantize_time import QUICK
from snugfit.planner.request import Request
from snugfit.planner.search import LEAST_CHUNK, resident_plan
from snugfit.quantizing.calibration import built_in
from snugfit.quantizing.job import Job
from snugfit.spec.anatomy import Anatomy
from snugfit.spec.errors import DoesNotFitError, InputError
from snugfit.spec.hardware import HOST, Hardware
from snugfit.spec.mesh import Degrees
from snugfit.spec.options import Options
from snugfit.spec.plan import Plan
from snugfit.spec.settings import AFFINE, DTYPES, KEEP_8, KEPT, MAX_CONTEXT, Bits, Recipe
from snugfit.spec.sizes import MIB
from snugfit.system import host

DRAFT_BITS, DRAFT_CHUNK = 4, 64  # a draft should take little from the model
MEASURING_BYTES = 384 * MIB  # that a processor may take for its largest image


@dataclass(frozen=True)
class Planned:
    source: Source
    fit: Options
    plan: Plan
    draft: "Planned | None" = None
    blindness: str = ""  # why it cannot read images, if that was looked into


def check_weights(source: Source) -> None:
    """What loading would refuse, as far as the headers of the files show it."""
    if not (source.stored or source.imported):
        check_headers(source.origin, source.unadapted.skeleton(), source.unadapted.anatomy)


def plan_here(model: str | os.PathLike[str], fit: Options, controller: Controller | None = None) -> Planned:
    controller = controller or Controller()
    devices = start_devices(fit, controller)
    source, draft, fit = open_sources(model, fit, common_dtypes(devices))
    fit = with_training_dtype(fit, bool(devices), common_dtypes(devices))
    return _with_vision(source, fit, lambda own: plan_for(source, draft, own, devices, controller))


def _with_vision(source: Source, fit: Options, plan: Callable[[Options], Planned]) -> Planned:
    """For images if they were asked for, or if they are offered and change nothing else."""
    if not fit.vision:
        plain = plan(fit)
        if fit.vision is False or not fit.offers_vision:
            return plain
        if source.blindness:
            return replace(plain, blindness=source.blindness)
        if plain.plan.mesh.size > 1 or plain.plan.limit_bytes - plain.plan.memory.total < MEASURING_BYTES:
            return plain
    from snugfit.vision.measuring import measure_vision  # no other limit should pay for its imports

    try:
        vision = measure_vision(source, fit.workload(source.anatomy).context)
    except InputError as error:
        if fit.vision:
            raise
        return replace(plan(fit), blindness=str(error))
    seeing = plan(replace(fit, measured_vision=vision, starts_ranks=False))
    if seeing.plan.mesh.size > 1:
        raise InputError("Images are read in one process. Leave out --tp, --pp and --dp.")
    return seeing if fit.vision or (seeing.plan.fits and seeing.plan.holds_like(plain.plan)) else plan(fit)


def plan_elsewhere(model: str | os.PathLike[str], fit: Options, hardware: str | os.PathLike[str]) -> Planned:
    """On the machine that `--hardware` describes."""
    machine = read_machine(hardware)
    source, draft, fit = open_sources(model, fit, DTYPES)
    fit = with_training_dtype(fit, bool(other_machine(machine, fit.devices, fit.limits, "").accelerators), DTYPES)
    described = other_machine(machine, fit.devices, fit.limits, (fit.tuning or source.anatomy).dtype)
    described = replace(described, threads=fit.threads or described.threads)
    return _with_vision(source, fit, lambda own: plan_on(source, draft, own, described, use_cache=False))


def with_training_dtype(fit: Options, accelerated: bool, dtypes: Collection[str]) -> Options:
    """Training computes in bfloat16, in float16 without it, or in float32 on a host that emulates both."""
    if fit.tuning is None:
        return fit
    narrow = "bfloat16" if "bfloat16" in dtypes else "float16"
    best = narrow if accelerated or host.multiplies_fast(torch.bfloat16) else "float32"
    dtype = fit.dtype.removeprefix("torch.")
    return replace(fit, tuning=replace(fit.tuning, dtype=best if dtype == "auto" else dtype))


def plan_for(
    source: Source,
    draft: Source | None,
    fit: Options,
    devices: Sequence[torch.device],
    controller: Controller,
    held_bytes: int = 0,
) -> Planned:
    """On this machine as it is now. `held_bytes` is the most that the process has held for the work so far."""
    hardware = cluster_hardware(controller, fit.limits, devices, (fit.tuning or source.anatomy).dtype, fit.threads)
    hardware = replace(hardware, startup_bytes=max(hardware.startup_bytes, held_bytes + 2 * PROCESS_STEP_BYTES))
    speeds, hardware = known_speeds(), with_known_speeds(hardware)
    # Another host may lack what this one has in its cache.
    planned = plan_on(source, draft, fit, replace(hardware, speeds=speeds), use_cache=hardware.hosts == 1)
    measured, probed = measure_speeds(planned.plan, speeds), probe_accelerators(planned.plan)
    if measured is speeds and probed == hardware.accelerators:
        return planned
    return plan_on(source, draft, fit, replace(hardware, speeds=measured, accelerators=probed), hardware.hosts == 1)


def open_sources(
    model: str | os.PathLike[str], fit: Options, dtypes: Collection[str]
) -> tuple[Source, Source | None, Options]:
    """The model, its draft, and the options once the adapter has filled in its own."""
    source, settled = open_model(model, fit, dtypes)
    return source, open_other(fit.draft, source, fit, dtypes) if fit.draft else None, settled


def plan_on(source: Source, draft: Source | None, fit: Options, hardware: Hardware, use_cache: bool = True) -> Planned:
    request = request_for(source, fit, hardware, use_cache)
    drafting = _plan_draft(draft, fit, request, use_cache) if draft else None
    return Planned(source, fit, make_plan(replace(request, draft=drafting.plan if drafting else None)), drafting)


def _plan_draft(draft: Source, fit: Options, request: Request, use_cache: bool) -> Planned:
    """Plans the draft as resident even if it is too large, so that the main plan reports what does not fit."""
    if not draft.anatomy.rewinds:
        raise InputError(f"{draft.name} cannot take back a rejected token, so it cannot be a draft.")
    context = min(request.workload.context, draft.anatomy.max_context or MAX_CONTEXT)
    bits: Bits = "auto" if draft.stored else KEEP_8 if draft.imported else DRAFT_BITS
    own = Options(fit.limits, fit.devices, bits, context, fit.batch, Recipe(), fit.dtype, False, cache_bits="none")
    hardware, chunk = request.hardware, min(max(DRAFT_CHUNK // fit.batch, LEAST_CHUNK), context)
    asked = request_for(draft, own, replace(hardware, accelerators=hardware.accelerators[:1]), use_cache)
    plan = resident_plan(replace(asked, workload=replace(asked.workload, chunk=chunk)))
    return Planned(draft, own, plan)


def start_devices(fit: Options, controller: Controller | None = None) -> tuple[torch.device, ...]:
    if controller and controller.size > 1:  # each of torchrun's ranks has opened its own
        return (controller.worker.device,) if controller.worker.device.type != HOST else ()
    host.tune_allocators()
    devices = open_devices(fit.devices, fit.limits)
    fit.limits.of(HOST, [str(device) for device in devices] or [HOST])  # a wrong name is refused before any download
    return devices


def settle(source: Source, plan: Plan, anatomy: Anatomy) -> Plan:
    """The plan for the widths that quantizing really chose. Until then a mixture's split was provisional."""
    if not plan.accelerators and not plan.training and not plan.shares:
        weights = anatomy.weight_bytes + anatomy.buffer_bytes - plan.disk_bytes
        return replace(plan, anatomy=anatomy, memory=replace(plan.memory, weights=weights))
    if not (plan.mixed and plan.quantize_peak_bytes):
        return replace(plan, anatomy=anatomy)
    hardware = replace(plan.hardware, process_bytes=plan.hardware.process_bytes + QUANTIZER_RESIDUE_BYTES)
    return with_quantizing(
        require_fit(source.name, make_plan(again(source, replace(plan, anatomy=anatomy), hardware))), plan
    )


def again(source: Source, plan: Plan, hardware: Hardware) -> Request:
    """A request to place the plan's weights and KV cache again, at the widths that it gave them."""
    request = Request(
        plan.anatomy,
        source.measure,
        hardware,
        plan.workload,
        "none",
        draft=plan.draft,
        trace_training=source.trace_training,
        degrees=Degrees(1, 1, 1),
    )
    page_cache = None if plan.page_cache and not plan.streamed else plan.page_cache
    return replace(request, cache_bits=8 if plan.footprint.narrow else "none", page_cache=page_cache)


def with_quantizing(plan: Plan, earlier: Plan) -> Plan:
    """`plan`, which is for weights that exist, with the bits and the peaks of the `earlier` one that made them."""
    peaks = {stage.name: stage.quantize_peak_bytes for stage in earlier.accelerators}
    return replace(
        plan,
        bits=earlier.bits,
        mixed=earlier.mixed,
        kept=earlier.kept,
        quantize_peak_bytes=earlier.quantize_peak_bytes,
        accelerators=tuple(replace(stage, quantize_peak_bytes=peaks[stage.name]) for stage in plan.accelerators),
    )


def request_for(source: Source, fit: Options, hardware: Hardware, use_cache: bool = True) -> Request:
    workload = replace(fit.workload(source.anatomy), adapter=source.adapter)
    recipe = fit.recipe.on(hardware.abilities)
    request = Request(source.anatomy, source.measure, hardware, workload, fit.bits, recipe)
    request = replace(
        request,
        cache_bits=fit.cache_bits,
        page_cache=fit.page_cache,
        trace_training=source.trace_training,
        degrees=fit.degrees,
        starts_ranks=fit.starts_ranks,
    )
    if not source.stored:
        request = replace(request, imported=source.imported, keeps=may_keep(source, fit))
        ready = (form for form in KEPT if source.imported and kept_job(source, form)[1].exists())
        return replace(request, cached=_cached(source, recipe), converted=frozenset(ready)) if use_cache else request
    manifest = fetch_manifest(source.origin)
    anatomy = manifest.apply(source.unadapted.anatomy, source.name)
    if isinstance(fit.bits, int) and not manifest.has_width(fit.bits, anatomy):
        raise InputError(
            f"{source.name} is stored at {anatomy.bits} bits, not {fit.bits}. "
            "Leave out --bits, or name the model that it was made from."
        )
    made, asked = {"layout": AFFINE, **manifest.settings}, vars(replace(fit.recipe, widths=None))
    if any(value not in (getattr(Recipe(), key), made.get(key)) for key, value in asked.items()):
        raise InputError(f"{source.name} is quantized already. Leave out --method, --group-size and --layout.")
    return replace(request, anatomy=source.with_schemes_of(anatomy))


def may_keep(source: Source, fit: Options) -> bool:
    """Whether the options leave a quantized checkpoint its codes."""
    if fit.bits in KEPT and not source.imported:
        raise InputError(f"{source.name} has no quantized codes to keep. Choose auto, none or a width.")
    if fit.bits in KEPT and fit.chosen:
        raise InputError(f"--bits {fit.bits} quantizes nothing. Leave out --method, --group-size and --layout.")
    return not fit.chosen


def kept_job(source: Source, form: str) -> tuple[Job, Path]:
    job = Job(source.unadapted, QUICK, None, kept=form, cached=True)
    return job, cache_path({"model": source.name, "revision": source.origin.revision()}, job.settings)


def cache_job(source: Source, recipe: Recipe, bits: float, mixed: bool, kept: str = "") -> tuple[Job, Path]:
    """The quantizing that a plan calls for, and where in the cache its result goes.

    Unless a layout was chosen, an affine model that is there already serves: an adapter may have learned on it.
    """
    if kept:
        return kept_job(source, kept)
    own = Job(source.unadapted, recipe, built_in().name, bits, mixed, cached=True, speeds=known_speeds())
    jobs, named = [own, replace(own, recipe=recipe.like({}))], [*revisions(source)]
    found = [
        (job, cache_path({"model": source.name, "revision": each}, job.settings)) for job in jobs for each in named
    ]
    return next((pair for pair in found if pair[1].exists()), found[0])


def require_fit(name: str, plan: Plan) -> Plan:
    if not plan.fits:
        raise DoesNotFitError(plan.refusal(name))
    return plan


def _cached(source: Source, recipe: Recipe) -> dict[tuple[float, bool], Anatomy]:
    found = {}
    variants = (cached_variants({"model": source.name, "revision": each}) for each in revisions(source))
    for folder in chain.from_iterable(variants):
        with suppress(InputError, KeyError):  # a damaged entry is reported if a plan comes to need it
            manifest = read_manifest(folder)
            key = manifest.settings["bits"], manifest.settings["mixed"]
            if cache_job(source, recipe, *key)[1] == folder:
                found[key] = source.with_schemes_of(manifest.apply(source.unadapted.anatomy, source.name))
    return found
