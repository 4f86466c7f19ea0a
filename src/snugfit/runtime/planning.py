"""Gathers what the planner needs: the machine as it is now, the model, and what the cache holds."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from snugfit.backends.registry import open_devices
from snugfit.backends.survey import common_dtypes
from snugfit.convert.calibration import from_file
from snugfit.convert.job import Job
from snugfit.devices import cpu
from snugfit.hf.source import Source, open_source
from snugfit.planner.advice import make_plan
from snugfit.planner.memory import QUANTIZER_RESIDUE_BYTES
from snugfit.planner.search import Request
from snugfit.runtime.machine import this_machine
from snugfit.spec.anatomy import Anatomy
from snugfit.spec.errors import DoesNotFitError, InputError
from snugfit.spec.fit import Fit
from snugfit.spec.hardware import HOST, Hardware
from snugfit.spec.plan import Plan
from snugfit.spec.settings import Recipe
from snugfit.store.cache import cache_path, cached_variants
from snugfit.store.manifest import MANIFEST_FILE, Manifest, read_manifest


def plan_here(model: str | os.PathLike[str], fit: Fit) -> tuple[Source, Plan]:
    devices = start_devices(fit)
    source = open_source(model, fit.dtype, fit.trust_remote_code, common_dtypes(devices))
    return source, make_plan(request_for(source, fit, this_machine(fit.limits, devices, source.anatomy.dtype)))


def start_devices(fit: Fit) -> tuple[torch.device, ...]:
    cpu.tame_allocators()
    devices = open_devices(fit.devices, fit.limits)
    fit.limits.of(HOST, [str(device) for device in devices] or [HOST])  # a wrong name is refused before any download
    return devices


def settle(source: Source, plan: Plan, anatomy: Anatomy) -> Plan:
    """The plan for the widths that quantizing really chose. Until then a mixture's split was provisional."""
    if not plan.stages:
        weights = anatomy.weight_bytes + anatomy.buffer_bytes - plan.disk_bytes
        return replace(plan, anatomy=anatomy, memory=replace(plan.memory, weights=weights))
    if not (plan.mixed and plan.quantize_peak_bytes):
        return replace(plan, anatomy=anatomy)
    hardware = replace(plan.hardware, process_bytes=plan.hardware.process_bytes + QUANTIZER_RESIDUE_BYTES)
    final = require_fit(source.name, make_plan(Request(anatomy, source.measure, hardware, plan.workload, "none")))
    return with_quantizing(final, plan)


def with_quantizing(plan: Plan, earlier: Plan) -> Plan:
    """`plan`, which is for weights that exist, with the bits and the peaks of the `earlier` one that made them."""
    peaks = {stage.name: stage.quantize_peak_bytes for stage in earlier.stages}
    return replace(
        plan,
        bits=earlier.bits,
        mixed=earlier.mixed,
        quantize_peak_bytes=earlier.quantize_peak_bytes,
        stages=tuple(replace(stage, quantize_peak_bytes=peaks[stage.name]) for stage in plan.stages),
    )


def request_for(source: Source, fit: Fit, hardware: Hardware, use_cache: bool = True) -> Request:
    request = Request(source.anatomy, source.measure, hardware, fit.workload(source.anatomy), fit.bits, fit.recipe)
    if not source.stored:
        return replace(request, cached=_cached(source, fit)) if use_cache else request
    manifest = stored_manifest(source)
    anatomy = manifest.apply(source.anatomy, source.name)
    if isinstance(fit.bits, int) and fit.bits != anatomy.bits:
        raise InputError(
            f"{source.name} is stored at {anatomy.bits} bits, not {fit.bits}. "
            "Leave out --bits, or name the model that it was made from."
        )
    if any(
        value not in (getattr(Recipe(), key), manifest.settings.get(key)) for key, value in vars(fit.recipe).items()
    ):
        raise InputError(f"{source.name} is quantized already. Leave out --method and --group-size.")
    return replace(request, anatomy=anatomy)


def stored_manifest(source: Source) -> Manifest:
    source.origin.fetch(MANIFEST_FILE)
    return read_manifest(source.origin.folder)


def cache_job(source: Source, fit: Fit, bits: float, mixed: bool) -> tuple[Job, Path]:
    """The quantizing that a plan calls for, and where in the cache its result goes."""
    job = Job(source, fit.recipe, from_file().name, bits, mixed)
    return job, cache_path(*job.identity())


def require_fit(name: str, plan: Plan) -> Plan:
    if not plan.fits:
        raise DoesNotFitError(plan.refusal(name))
    return plan


def _cached(source: Source, fit: Fit) -> dict[tuple[float, bool], Anatomy]:
    found = {}
    for folder in cached_variants({"model": source.name, "revision": source.origin.revision()}):
        with suppress(InputError, KeyError):  # a damaged entry is reported if a plan comes to need it
            manifest = read_manifest(folder)
            key = manifest.settings["bits"], manifest.settings["mixed"]
            if cache_job(source, fit, *key)[1] == folder:
                found[key] = manifest.apply(source.anatomy, source.name)
    return found
