"""The `quantize` job: plans it within the memory limit, runs it on one or several ranks, and reports on it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from snugfit.backends.registry import CPU, open_devices
from snugfit.backends.survey import explaining_out_of_memory
from snugfit.distributed.controller import Controller, Worker
from snugfit.distributed.remote_calls import remote
from snugfit.formats.stored.manifest import read_manifest
from snugfit.formats.stored.reader import verify_store
from snugfit.loading.launch import own_peaks
from snugfit.loading.speed_probe import known_speeds
from snugfit.modeling.source import Source
from snugfit.planner.advice import memory_option
from snugfit.planner.cluster import rank_hardware, ranks_per_host
from snugfit.planner.memory import solver_bytes
from snugfit.planner.placement import plan_quantize
from snugfit.planner.request import Request
from snugfit.quantizing.calibration import Calibration, Windows, given
from snugfit.quantizing.job import Job
from snugfit.quantizing.pipeline import convert
from snugfit.quantizing.report import Report
from snugfit.spec.errors import DoesNotFitError, InputError
from snugfit.spec.hardware import HOST, Hardware, Limits
from snugfit.spec.mesh import Mesh
from snugfit.spec.settings import Recipe, Workload
from snugfit.spec.sizes import format_size
from snugfit.system.host import tune_allocators


def quantizing_devices(
    controller: Controller, names: Sequence[str], limits: Limits, ranks: int | None
) -> tuple[torch.device, ...]:
    """The accelerators that are named one by one, or as many as `ranks`, or one."""
    if controller.size > 1:
        return (controller.worker.device,) if controller.worker.device != CPU else ()
    tune_allocators()
    devices = open_devices(names, limits, most=ranks or max(len(names or limits.accelerators), 1))
    if devices and ranks and len(devices) < ranks:
        raise InputError(f"{ranks} ranks need as many devices, but there are {len(devices)}. Or use --device cpu.")
    return devices


def quantize_within(
    job: Job, calibration: Calibration, output: Path, whole: Hardware, ranks: int, controller: Controller
) -> Report:
    """Each rank works on its own accelerator, if there are any."""
    job, mesh = replace(job, speeds=known_speeds()), Mesh(dp=ranks)
    hardware, count = (rank_hardware(whole, mesh), ranks_per_host(whole, mesh)) if ranks > 1 else (whole, 1)
    peak = quantize_peak(job.source, job.recipe, hardware, job.measures_sensitivity)
    if peak > hardware.limit_bytes:
        remedies = [f"{memory_option(count * peak, named=bool(hardware.accelerators))} would fit."]
        for method in ("default",) if job.target and job.target.is_mix else ("default", "rtn"):
            if quantize_peak(job.source, Recipe(method), hardware, job.measures_sensitivity) <= hardware.limit_bytes:
                remedies.append(f"--method {method} would fit, at a cost in quality.")
                break
        raise DoesNotFitError("\n".join([_overrun(job, count * peak, whole.limit_bytes), *remedies]))
    planned = {}
    for device in hardware.accelerators:
        needed = planned[device.name] = device.held_bytes + solver_bytes(job.source.anatomy, job.recipe)
        if needed > device.limit_bytes:
            remedy = f"{memory_option(needed)} would fit on {device.name}, and --device cpu needs none of it."
            raise DoesNotFitError(f"{_overrun(job, needed, device.limit_bytes)}\n{remedy}")
    devices = [torch.device(device.name) for device in whole.accelerators] or [CPU] * ranks
    windows = []
    if ranks > 1 and (job.recipe.calibrated or job.measures_sensitivity):  # the other ranks may not see its file
        windows = calibration.windows(job.source, job.recipe, controller.worker.progress)
    controller.worker.device = devices[0]
    controller.start(mesh, devices[:ranks], hardware.threads)
    room = hardware.limit_bytes - peak, max(planned.values(), default=0)
    controller.call(_convert, job, windows, output, *room, calibration=None if windows else calibration)
    found = controller.call(own_peaks)[:count]
    measured = {str(device): own for device, (own, _) in zip(devices, found, strict=False) if device != CPU}
    planned = dict.fromkeys(measured, max(planned.values(), default=0)) | {HOST: count * peak}
    measured[HOST] = sum(process for _, process in found)
    report = Report.of(read_manifest(output).entries.values(), output)
    return replace(report, measured_peak_bytes=measured, planned_peak_bytes=planned)


@remote
def _convert(
    worker: Worker,
    job: Job,
    windows: Windows,
    output: Path,
    spare_bytes: int,
    device_bytes: int,
    calibration: Calibration | None = None,
) -> None:
    calibration = calibration or given(str(job.calibration), windows)
    with explaining_out_of_memory({str(worker.device): device_bytes} if device_bytes else {}):
        wrote = convert(job, calibration, output, worker.device, spare_bytes, worker.progress, worker.groups.host_group)
    if not wrote and not worker.groups.host_group.index:
        verify_store(output)  # here and not in convert, since loading checks each weight as it reads it


def quantize_peak(source: Source, recipe: Recipe, hardware: Hardware, mixed: bool) -> int:
    return plan_quantize(Request(source.anatomy, source.measure, hardware, Workload(2), recipe=recipe), mixed)


def _overrun(job: Job, needed: int, limit: int) -> str:
    return (
        f"Quantizing {job.source.name} needs {format_size(needed)}, which is {format_size(needed - limit)} "
        f"over the limit of {format_size(limit)}."
    )
