"""Solves one of llama.cpp's mixes of types for an export, in the export's working folder."""

from collections.abc import Callable
from pathlib import Path

from snugfit.distributed.controller import Controller
from snugfit.exporting.job import Job
from snugfit.formats.stored.reader import Store
from snugfit.hub.model_files import ModelFiles
from snugfit.io.atomic_write import AtomicWrite, partial_folder
from snugfit.jobs.quantization import quantize_peak, quantize_within
from snugfit.loading.machine import this_machine
from snugfit.modeling.source import open_source
from snugfit.quantizing import job as quantizing
from snugfit.quantizing.calibration import built_in
from snugfit.quantizing.targets import recipe_for
from snugfit.spec.hardware import HOST
from snugfit.spec.options import Options
from snugfit.spec.progress import Progress
from snugfit.spec.settings import Recipe
from snugfit.system import host


def solve_mix(
    job: Job, pending: AtomicWrite, fit: Options, write_dense: Callable[[Path], object], progress: Progress
) -> tuple[Store, int, list[str]]:
    """Returns the quantized model, the planned peak in bytes, and notes.

    The solver reads a dense checkpoint, so `write_dense` first makes one of a stored model, or merges an adapter.
    """
    assert job.mix is not None
    source, folder, notes = job.source, pending.folder, []
    if job.manifest or job.adapter:
        write_dense(folder / "dense")
        source = open_source(ModelFiles.local(folder / "dense"), fit.dtype)
    host.release_memory(collect=True)
    hardware, method = this_machine(fit.limits, threads=fit.threads), job.method
    if method is None:
        begun = [each for each in ("best", "default") if _is_begun(folder / each)]
        fits = quantize_peak(source, Recipe("best"), hardware, mixed=False) <= hardware.limit_bytes
        method = begun[0] if begun else "best" if fits else "default"
        if method != "best":
            notes.append("The default method quantized it, since --method best, which loses less, needs more memory.")
    recipe = recipe_for(source, job.mix, Recipe(method), None)
    solving = quantizing.Job(source, recipe, built_in().name, job.mix.widths[0], target=job.mix)
    try:
        with Controller(progress) as controller:
            report = quantize_within(solving, built_in(), folder / method, hardware, 1, controller)
    finally:
        if _is_begun(folder / method):
            pending.remember("solving", {})  # or an error would remove the solver's finished blocks too
    return Store(ModelFiles.local(folder / method), progress), report.planned_peak_bytes[HOST], notes


def _is_begun(output: Path) -> bool:
    return output.exists() or partial_folder(output).exists()
