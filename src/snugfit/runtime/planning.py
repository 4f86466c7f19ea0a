"""Gathers what the planner needs: the machine as it is now, the model, and what the cache holds."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from snugfit.convert.calibration import from_file
from snugfit.convert.job import Job
from snugfit.devices import cpu
from snugfit.hf.source import Source, open_source
from snugfit.kernels.dispatch import vector_kernel
from snugfit.planner.advice import make_plan
from snugfit.planner.search import Request
from snugfit.spec.anatomy import Anatomy
from snugfit.spec.errors import DoesNotFitError, InputError
from snugfit.spec.fit import Fit
from snugfit.spec.hardware import Hardware, Limits
from snugfit.spec.plan import Plan
from snugfit.spec.settings import Recipe
from snugfit.spec.sizes import MIB, round_up
from snugfit.store.cache import cache_path, cached_variants
from snugfit.store.manifest import MANIFEST_FILE, Manifest, read_manifest

# The process's size varies a little between starts, and the plan should not.
PROCESS_STEP_BYTES = 8 * MIB


def plan_here(model: str | os.PathLike[str], fit: Fit) -> tuple[Source, Plan]:
    cpu.tame_allocators()
    source = open_source(model, fit.dtype, fit.trust_remote_code)
    return source, make_plan(request_for(source, fit, this_machine(fit.limits)))


def this_machine(limits: Limits, compute: str = "cpu") -> Hardware:
    cpu.release_memory(collect=True)
    startup_bytes = cpu.resident_bytes()
    cpu.shed_code()
    return Hardware(
        limit_bytes=cpu.limit_bytes(limits.of("cpu", compute)),
        process_bytes=round_up(cpu.resident_bytes(), PROCESS_STEP_BYTES),
        threads=torch.get_num_threads(),
        disk_bytes=limits.of("disk", compute),
        native_kernel=vector_kernel() is not None,
        startup_bytes=round_up(startup_bytes + PROCESS_STEP_BYTES, PROCESS_STEP_BYTES),
    )


def other_machine(machine: Limits, limits: Limits) -> Hardware:
    """Its interpreter, libraries and threads are taken to be like this one's."""

    def least(name: str) -> int | None:
        return min((size for size in (machine.of(name), limits.of(name)) if size is not None), default=None)

    size = least("cpu")
    if size is None or machine.of("cpu") is None:
        raise InputError("--hardware needs the machine's memory, as in cpu=16GiB.")
    return replace(this_machine(Limits()), limit_bytes=size, disk_bytes=least("disk"), native_kernel=True)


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
