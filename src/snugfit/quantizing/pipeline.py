"""Quantizes a checkpoint into a stored model: one file for each block, one slab in memory at a time."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from snugfit.backends.registry import CPU
from snugfit.distributed.groups import SOLO, HostGroup
from snugfit.formats.huggingface.reader import Checkpoint
from snugfit.formats.quantized.kept import imported_anatomy
from snugfit.formats.stored.integrity import write_checks
from snugfit.formats.stored.manifest import Entry, Manifest
from snugfit.formats.stored.writer import complete, finished_entries, is_whole, unit_files, writing_store
from snugfit.hub.model_files import CONFIG_FILE
from snugfit.io.atomic_write import AtomicWrite
from snugfit.io.paths import shareable_name
from snugfit.io.spill import Spill
from snugfit.io.text import read_json
from snugfit.quant.statistics import Sample, Statistics
from snugfit.quantizing.calibration import Calibration, Windows
from snugfit.quantizing.correction import ErrorCorrection
from snugfit.quantizing.host_products import uses_int16
from snugfit.quantizing.importing import warn_of_changes, write_imported
from snugfit.quantizing.job import Job
from snugfit.quantizing.observed import Backing, read_dense
from snugfit.quantizing.sensitivity import measure_sensitivity
from snugfit.quantizing.sequential_calibration import Key, SequentialCalibration
from snugfit.quantizing.solving import write_unit
from snugfit.spec.anatomy import Anatomy
from snugfit.spec.progress import Progress
from snugfit.system.host import release_memory, unmap_library_code
from snugfit.system.workers import CALLER, Workers, single_threaded_workers, torch_threads


def convert(
    job: Job,
    calibration: Calibration,
    output: Path,
    device: torch.device,
    spare_bytes: int,
    progress: Progress,
    host_group: HostGroup = SOLO,
) -> bool:
    """Does nothing and returns False if `output` is this model already.

    `spare_bytes` is what the plan leaves of the limit. The host's first rank calibrates and owns the atomic write.
    Each rank then quantizes a run of blocks, from the same statistics.
    """
    if not host_group.index:
        wrote = _convert_on_first_rank(job, calibration, output, device, spare_bytes, progress, host_group)
    elif wrote := (work := host_group.share(None)) is not None:
        checkpoint = Checkpoint(job.source.origin, job.source.skeleton(), job.source.anatomy, progress)
        _write_units(job, checkpoint, *work, device, progress, host_group)
        host_group.wait()
    host_group.wait()
    release_memory(collect=True)
    unmap_library_code()
    return wrote


def _convert_on_first_rank(
    job: Job,
    calibration: Calibration,
    output: Path,
    device: torch.device,
    spare_bytes: int,
    progress: Progress,
    host_group: HostGroup,
) -> bool:
    with writing_store(output, job.source, job.settings, progress) as pending:
        if pending is None:
            host_group.share(None)
            return False
        pending.require_room("The quantized model", job.weight_bytes())
        job.source.origin.require_disk(pending.folder, job.weight_bytes())
        if device == CPU and (notice := job.time_notice(torch.get_num_threads(), uses_int16())):
            progress.note(notice)
        source = job.source
        windows = _windows(job, calibration, pending, progress)
        checkpoint = Checkpoint(source.origin, source.skeleton(), source.anatomy, progress)
        checkpoint.check_room(source.anatomy, spare_bytes)
        if job.kept:  # the files themselves may show more than their headers did
            job = replace(job, source=replace(source, imported=imported_anatomy(source.anatomy, checkpoint.matched)))
        anatomy = job.anatomy(_sensitivity(job, checkpoint, windows, pending, device, progress))
        release_memory(collect=True)
        unmap_library_code()
        files = unit_files(anatomy)
        left = {unit: filename for unit, filename in files.items() if not _reusable(pending, filename, anatomy)}
        if len(left) < len(files):
            progress.note(f"Resuming with {len(files) - len(left)} of {len(files)} files finished.")
        _write_units(
            job, checkpoint, *host_group.share((anatomy, windows, pending, left)), device, progress, host_group
        )
        host_group.wait()
        entries = {e.param.name: e for name in files.values() for e in finished_entries(pending, name) or ()}
        _complete(job, pending.folder, entries)
        pending.commit()
    if job.kept:
        warn_of_changes(entries.values())
    return True


def _reusable(pending: AtomicWrite, filename: str, anatomy: Anatomy) -> bool:
    """Whether an interrupted run finished this file with the same bit widths. Others could pass the size limit."""
    wanted = {param.name: param.scheme.bits for param in anatomy.params if param.scheme}
    written = (entry.param for entry in finished_entries(pending, filename) or ())
    return all(p.scheme.bits == wanted.get(p.name) for p in written if p.scheme) and is_whole(pending, filename)


def _complete(job: Job, folder: Path, entries: Mapping[str, Entry]) -> None:
    origin = job.source.origin
    named = {"model": origin.name if job.cached else shareable_name(origin.name), "revision": origin.revision()}
    manifest = Manifest(named, job.settings, entries, weights=origin.fingerprint())
    complete(folder, origin, manifest, read_json(origin.folder / CONFIG_FILE))
    write_checks(folder, stored=True)


def _windows(job: Job, calibration: Calibration, pending: AtomicWrite, progress: Progress) -> Windows:
    if not job.recipe.calibrated and not job.measures_sensitivity:
        return []
    if (saved := pending.recall("calibration")) is None:
        saved = {"windows": calibration.windows(job.source, job.recipe, progress)}
        pending.remember("calibration", saved, finished=False)
        release_memory(collect=True)
    return list(saved["windows"])


def _sensitivity(
    job: Job, checkpoint: Checkpoint, windows: Windows, pending: AtomicWrite, device: torch.device, progress: Progress
) -> dict[str, float]:
    if not job.measures_sensitivity:
        return {}
    if (saved := pending.recall("sensitivity")) is None:
        scheme = job.recipe.scheme(4)
        with _workers(device == CPU) as workers:
            backing = Backing(checkpoint, device, workers)
            saved = measure_sensitivity(job.source, backing, windows, scheme, pending.folder, progress)
        pending.remember("sensitivity", saved)
    return saved


def _write_units(
    job: Job,
    checkpoint: Checkpoint,
    anatomy: Anatomy,
    windows: Windows,
    pending: AtomicWrite,
    left: dict[str, str],
    device: torch.device,
    progress: Progress,
    host_group: HostGroup,
) -> None:
    """Writes this rank's share of the files that are `left`, which maps units to file names."""
    count = 1 if job.recipe.corrects(anatomy.bits) else host_group.count  # then a block needs the one before it
    own = [*left][len(left) * host_group.index // count : len(left) * (host_group.index + 1) // count]
    if job.kept:
        _import_units(checkpoint, anatomy, pending, {unit: left[unit] for unit in own}, progress)
    else:
        _solve_units(job, checkpoint, anatomy, windows, pending, own, device, progress)


def _import_units(
    checkpoint: Checkpoint, anatomy: Anatomy, pending: AtomicWrite, files: dict[str, str], progress: Progress
) -> None:
    with single_threaded_workers() as workers, progress.task("Converting", len(files)) as advance:
        for unit, filename in files.items():
            params = [param for param in anatomy.params if param.unit == unit]
            _remember(pending, filename, write_imported(pending.folder / filename, params, checkpoint, workers))
            release_memory()
            advance(1)


def _remember(pending: AtomicWrite, filename: str, written: list[Entry]) -> None:
    pending.remember(filename, {entry.param.name: entry.to_dict() for entry in written})


def _solve_units(
    job: Job,
    checkpoint: Checkpoint,
    anatomy: Anatomy,
    windows: Windows,
    pending: AtomicWrite,
    own: list[str],
    device: torch.device,
    progress: Progress,
) -> None:
    units, files = anatomy.units[: anatomy.units.index(own[-1]) + 1] if own else (), unit_files(anatomy)
    threads = torch.get_num_threads()
    with ExitStack() as stack:
        spill, carried = (stack.enter_context(Spill(pending.folder)) for _ in range(2))
        workers = stack.enter_context(_workers(device == CPU or job.recipe.calibrated))
        backing, calibrator = Backing(checkpoint, device, workers if device == CPU else CALLER), None
        correction = ErrorCorrection(anatomy, workers, spill, carried) if job.recipe.corrects(anatomy.bits) else None
        if job.recipe.calibrated and own:
            keep = spill.keep if job.recipe.method == "best" else None
            calibrator = SequentialCalibration(job.source, backing, windows, set(own), keep, correction)
            stack.callback(calibrator.close)
        advance = stack.enter_context(progress.task("Quantizing", len(units)))
        for unit in units:
            # Other blocks run too: the next ones need their outputs.
            with nullcontext() if device == CPU else torch_threads(threads):
                observed = calibrator.run_through(unit) if calibrator else _from_last_norm(anatomy, unit, checkpoint)
            path, params = pending.folder / files[unit], [param for param in anatomy.params if param.unit == unit]
            if correction:
                correction.find_layers(unit)
            if unit in own:
                solving = replace(backing, workers=workers)
                _remember(
                    pending, files[unit], write_unit(path, params, solving, observed, job.recipe.method, correction)
                )
            del observed
            if correction:
                correction.finish(unit, path)
            if calibrator and not calibrator.pending:
                spill.clear()
            release_memory()
            advance(1)


def _workers(on_host: bool) -> AbstractContextManager[Workers]:
    return single_threaded_workers() if on_host else nullcontext(CALLER)


def _from_last_norm(anatomy: Anatomy, unit: str, checkpoint: Checkpoint) -> dict[Key, Statistics]:
    """Without calibration, the head's inputs are taken to be as large as the gains of the norm that makes them."""
    params = [param for param in anatomy.params if param.unit == unit]
    head = next((p for p in params if p.role == "head" and p.scheme and p.scheme.channel_scales), None)
    norms = [p for p in params if head and p.shape == (head.cols,) and p.name.endswith("weight")]
    if head is None or not norms:
        return {}
    statistics, tokens = Statistics(head.cols, 1), 256
    squares = tokens * read_dense(checkpoint, norms[-1]).float().square()
    statistics.add(Sample(tokens, squares, torch.zeros(head.cols, 1), None))
    return {(head.name, None): statistics}
