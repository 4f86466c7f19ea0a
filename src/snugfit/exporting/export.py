"""A whole export: refuse what the format cannot hold, plan the memory, write the weights, and commit."""

import os
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from snugfit.distributed.controller import Controller
from snugfit.exporting import gguf_file, hf_folder
from snugfit.exporting.job import Job, QuantizedBase, Writer
from snugfit.exporting.merged_weights import Weights
from snugfit.exporting.mixes import solve_mix
from snugfit.exporting.report import Change, Exported, summed
from snugfit.formats.huggingface.reader import Checkpoint
from snugfit.formats.peft.adapter import with_adapter
from snugfit.formats.peft.overlay import overlaid
from snugfit.formats.stored.manifest import fetch_manifest, read_manifest
from snugfit.formats.stored.model_cache import writing_cache
from snugfit.formats.stored.reader import Store
from snugfit.io.atomic_write import AtomicWrite, atomic_write
from snugfit.jobs.quantization import quantize_within
from snugfit.loading.assembly import open_cached
from snugfit.loading.machine import this_machine
from snugfit.loading.planning import cache_job, kept_job, may_keep
from snugfit.loading.sources import open_model
from snugfit.modeling.source import Source, open_source
from snugfit.planner.advice import memory_option
from snugfit.planner.imports import forms_for
from snugfit.planner.memory import export_peak
from snugfit.quantizing.calibration import built_in
from snugfit.spec.checks import check_choice
from snugfit.spec.errors import DoesNotFitError, InputError
from snugfit.spec.hardware import HOST
from snugfit.spec.options import Options
from snugfit.spec.progress import Progress
from snugfit.spec.settings import Mixed
from snugfit.spec.sizes import format_size
from snugfit.spec.targets import GGUF, HF, TARGETS, Target
from snugfit.system import host


def open_job(
    model: str | os.PathLike[str],
    format: str,
    target: Target | None,
    bits: int | None,
    method: str | None,
    fit: Options,
) -> Job:
    """The bits of `fit` are those of the base that its adapter is merged into."""
    if target and target.format != format:
        raise InputError(f"{target.name} takes --format {target.format}, not {format}.")
    mix = target if target and target.is_mix else None
    if mix and bits:
        raise InputError(f"{mix.name} sets its own widths. Leave out --bits.")
    if method is not None:
        if mix is None:
            raise InputError("--method needs --type.")
        check_choice("method", method, ("best", "default"))
    if format == HF and bits:
        raise InputError("The hf format is dense. Leave out --bits, or choose gguf or compressed-tensors.")
    source, base, fit = _open_base(model, fit, keeps=format != HF and not (mix or bits))
    if fit.bits != "auto" and fit.adapter is None:
        raise InputError("--base-bits needs --adapter.")
    manifest = fetch_manifest(source.origin) if source.stored else None
    if (
        manifest
        and isinstance(fit.bits, int)
        and not manifest.has_width(fit.bits, manifest.apply(source.unadapted.anatomy, source.name))
    ):
        raise InputError(f"{source.name} is quantized already. Leave out --base-bits.")
    made_for = TARGETS.get(str(manifest.settings.get("target"))) if manifest else None
    if made_for and made_for.is_mix:
        mix, made_for = mix or (made_for if format == GGUF and not (target or bits or fit.adapter) else None), None
    target = next((each for each in (target, made_for, *TARGETS.values()) if each and each.format == format), None)
    if target and bits:
        target.check_bits(bits)
    job = Job(source, manifest, target, bits, base, mix, method)
    if method and not job.solves:
        raise InputError(f"{source.name} is quantized to that type already. Leave out --method.")
    return job


def _open_base(
    model: str | os.PathLike[str], fit: Options, keeps: bool
) -> tuple[Source, QuantizedBase | None, Options]:
    """The dtype of `fit` is that of the export, and has no say in how the base is quantized.

    If it `keeps` them, a quantized checkpoint's codes are exported through the model cache.
    """
    source, trained = open_model(model, replace(fit, dtype="auto"))
    bits, base, fit = trained.bits, None, replace(fit, adapter=trained.adapter)
    forms = (
        forms_for(source.imported, bits) if not source.stored and may_keep(source, trained) and source.imported else ()
    )
    if forms and (keeps or bits != "auto"):
        base = QuantizedBase(*kept_job(source, forms[0]), trained)
    elif not source.stored and isinstance(bits, int | Mixed):
        mean, mixed = (bits.mean, True) if isinstance(bits, Mixed) else (bits, False)
        base = QuantizedBase(*cache_job(source, trained.recipe, mean, mixed), trained)
    if fit.adapter or fit.dtype != "auto":
        source = open_source(source.origin, fit.dtype, fit.trust_remote_code)
    return with_adapter(source, fit.adapter, merging=True) if fit.adapter else source, base, fit


def export_within(job: Job, format: str, output: Path, fit: Options, progress: Progress) -> Exported:
    kind = gguf_file if format == GGUF else hf_folder
    new_writer: Callable[[Job], Writer] = gguf_file.GgufWriter if format == GGUF else hf_folder.CheckpointWriter
    identities = list(job.identities())

    def is_finished() -> bool:
        record = kind.read_record(output)
        if record is not None and not any(identity.items() <= record.items() for identity in identities):
            raise InputError(f"{output} holds an export of another model or with other settings. Name a new one.")
        return record is not None

    is_finished()  # an output that is taken is refused before any planning
    peak, spare_bytes = _plan(job, format, fit)
    writer, solving_notes = new_writer(job), list[str]()
    with atomic_write(output, identities[0], is_finished, progress) as pending:
        if pending is None:
            record = kind.read_record(output) or {}
            if not kind.is_intact(output, record):
                raise InputError(f"{output} is damaged or was changed since its export. Delete it, or name a new one.")
            changes = _recorded_changes(record, output)
            progress.note(f"{output} holds this export already.")
        else:
            solved, nbytes = None, writer.nbytes
            if job.base or job.solves:
                del writer  # with its tokenizer, as calibration loads its own
                if job.base:
                    peak = max(peak, _quantize_base(job.base, fit, progress))
                    job = replace(job, manifest=read_manifest(job.base.folder))
                if job.solves:
                    if not any(pending.folder.glob("*/")):
                        pending.require_room("The export and its working copy", 2 * nbytes)
                    dense = partial(export_within, replace(job, target=None, mix=None), HF, fit=fit, progress=progress)
                    solved, own_peak, solving_notes = solve_mix(job, pending, fit, dense, progress)
                    peak = max(peak, own_peak)
                writer = new_writer(job)
            pending.require_room("The export", writer.nbytes)
            changes = _write(job, writer, pending, solved, spare_bytes, progress)
            writer.commit(pending, identities[0] | {"changes": [asdict(change) for change in changes]})
    nbytes = sum(path.stat().st_size for path in (output, *output.rglob("*")) if path.is_file())
    notes = (*writer.notes, *solving_notes, *_notes(job, changes))
    return Exported(output, format, nbytes, changes, notes, {HOST: peak}, {HOST: host.peak_bytes()})


def _quantize_base(base: QuantizedBase, fit: Options, progress: Progress) -> int:
    """Quantizes the adapter's base into the cache, unless it is there. Returns the planned peak in bytes."""
    if base.folder.exists():
        return 0
    host.release_memory(collect=True)
    with Controller(progress) as controller, writing_cache():
        return quantize_within(
            base.job, built_in(), base.folder, this_machine(fit.limits, threads=fit.threads), 1, controller
        ).planned_peak_bytes[HOST]


def _recorded_changes(record: dict[str, Any], output: Path) -> tuple[Change, ...]:
    try:
        return tuple(Change(**change) for change in record["changes"])
    except (KeyError, TypeError) as error:
        raise InputError(f"The record of the export in {output} is damaged.") from error


def _plan(job: Job, format: str, fit: Options) -> tuple[int, int]:
    """Returns the planned peak and the bytes that it leaves of the limit."""
    host.tune_allocators()
    hardware = this_machine(fit.limits, threads=fit.threads)
    peak, limit = export_peak(job.source.anatomy, hardware, job.adapter, format == GGUF), hardware.limit_bytes
    if peak > limit:
        raise DoesNotFitError(
            f"Exporting {job.source.name} needs {format_size(peak)}, which is {format_size(peak - limit)} over the "
            f"limit of {format_size(limit)}.\n{memory_option(peak)} would fit."
        )
    return peak, limit - peak


def _write(
    job: Job, writer: Writer, pending: AtomicWrite, solved: Store | None, spare_bytes: int, progress: Progress
) -> tuple[Change, ...]:
    reader = overlaid(_open_reader(job, spare_bytes, progress), job.source)
    with progress.task("Exporting", sum(param.count for param in job.params)) as advance:
        weights = Weights(reader, job.adapter, advance, solved)
        steps, done = writer.steps(pending, weights), pending.recall("steps") or {}
        checksums = done.get("checksums", [])
        if checksums and checksums == [step.checksum() for step in steps[: len(checksums)]]:
            weights.restore(done["losses"])
            progress.note(f"Resuming after {len(checksums)} of {len(steps)} parts.")
            advance(sum(param.count for param in job.params if param.name in weights.losses))
        else:
            checksums = []
        for step in steps[len(checksums) :]:
            step.write()
            checksums.append(step.checksum())
            pending.remember(
                "steps", {"checksums": checksums, "losses": weights.state()}, finished=bool(weights.losses)
            )
    return summed(weights.losses)


def _open_reader(job: Job, spare_bytes: int, progress: Progress) -> Store | Checkpoint:
    source = job.source.unadapted
    if job.base:
        return open_cached(job.base.folder, job.base.fit, progress)
    if source.stored:
        return Store(source.origin, progress)
    reader = Checkpoint(source.origin, source.skeleton(), source.anatomy, progress)
    wide = tuple(replace(param, dtype="float32") for param in source.anatomy.params)
    reader.check_room(replace(source.anatomy, params=wide), spare_bytes)
    return reader


def _notes(job: Job, changes: tuple[Change, ...]) -> list[str]:
    notes = []
    if job.solves and job.manifest and not job.adapter:
        notes.append("This rounds the stored model's weights a second time. The original model would lose less.")
    elif job.target and not job.mix and any(change.action != "rounded" for change in changes):
        start = "export it as hf with the adapter, then" if job.adapter else "take the original model, and"
        notes.append(
            f"For the least error at a size, {start} run `snugfit quantize --for {job.target.name}`. "
            "That calibrates, and its result exports exactly." + " Or give --type." * (job.target.format == GGUF)
        )
    if job.tokenizer_origin != job.source.origin:
        notes.append("The tokenizer and chat template are those that were saved with the adapter.")
    if job.source.multimodal:
        notes.append("Only the text model is exported.")
    return notes
