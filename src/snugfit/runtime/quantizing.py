"""Plans a conversion within the limit, runs it, and reports on it."""

from pathlib import Path

import torch

from snugfit.backends.survey import explaining_shortage, measured_peaks
from snugfit.convert.calibration import Calibration
from snugfit.convert.job import Job
from snugfit.convert.pipeline import convert
from snugfit.convert.report import Report
from snugfit.planner.advice import memory_option
from snugfit.planner.memory import solver_bytes
from snugfit.planner.place import plan_quantize
from snugfit.planner.request import Request
from snugfit.spec.errors import DoesNotFitError
from snugfit.spec.hardware import HOST, Hardware
from snugfit.spec.progress import Progress
from snugfit.spec.settings import Recipe, Workload
from snugfit.spec.sizes import format_size
from snugfit.store.manifest import read_manifest


def quantize_within(job: Job, calibration: Calibration, output: Path, hardware: Hardware, progress: Progress) -> Report:
    """On the hardware's accelerator, if it has one."""
    peak = _peak(job, job.recipe, hardware)
    if peak > hardware.limit_bytes:
        remedies = [f"{memory_option(peak, named=bool(hardware.accelerators))} would fit."]
        for method in ("default", "rtn"):
            if _peak(job, Recipe(method), hardware) <= hardware.limit_bytes:
                remedies.append(f"--method {method} would fit, at a cost in quality.")
                break
        raise DoesNotFitError("\n".join([_overrun(job, peak, hardware.limit_bytes), *remedies]))
    planned = {}
    for device in hardware.accelerators:
        needed = planned[device.name] = device.held_bytes + solver_bytes(job.source.anatomy, job.recipe)
        if needed > device.limit_bytes:
            remedy = f"{memory_option(needed)} would fit on {device.name}, and --device cpu needs none of it."
            raise DoesNotFitError(f"{_overrun(job, needed, device.limit_bytes)}\n{remedy}")
    with explaining_shortage(planned):
        convert(
            job, calibration, output, torch.device(next(iter(planned), HOST)), hardware.limit_bytes - peak, progress
        )
    entries = read_manifest(output).entries.values()
    errors = {entry.param.name: entry.error for entry in entries if entry.error is not None}
    return Report(
        tuple(entry.param for entry in entries), errors, output, measured_peaks(planned), planned | {HOST: peak}
    )


def _peak(job: Job, recipe: Recipe, hardware: Hardware) -> int:
    request = Request(job.source.anatomy, job.source.measure, hardware, Workload(2), recipe=recipe)
    return plan_quantize(request, job.measures_sensitivity)


def _overrun(job: Job, needed: int, limit: int) -> str:
    return (
        f"Quantizing {job.source.name} needs {format_size(needed)}, which is {format_size(needed - limit)} "
        f"over the limit of {format_size(limit)}."
    )
