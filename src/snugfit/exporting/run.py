"""A whole export: what cannot be held is refused first, then come the limit, the weights and the result."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from snugfit.devices import cpu
from snugfit.exporting import checkpoint, gguf_file
from snugfit.exporting.job import Job, Writer
from snugfit.exporting.report import Change, Exported, summed
from snugfit.exporting.weights import Weights
from snugfit.files.draft import Draft, drafting
from snugfit.hf.checkpoint import Checkpoint
from snugfit.hf.source import open_source
from snugfit.planner.advice import memory_option
from snugfit.planner.memory import export_peak
from snugfit.runtime.machine import this_machine
from snugfit.spec.errors import DoesNotFitError, InputError
from snugfit.spec.hardware import HOST, Limits
from snugfit.spec.progress import Progress
from snugfit.spec.sizes import format_size
from snugfit.spec.targets import GGUF, HF, TARGETS, Target
from snugfit.store.adapter import open_adapter
from snugfit.store.manifest import fetch_manifest
from snugfit.store.reader import Store

NOTABLE_ADAPTER_ERROR = 0.1


def open_job(
    model: str | os.PathLike[str],
    format: str,
    target: Target | None,
    bits: int | None,
    adapter: str | None,
    dtype: str,
    trust_remote_code: bool,
) -> Job:
    if target and target.format != format:
        raise InputError(f"{target.name} takes --format {target.format}, not {format}.")
    if format == HF and bits:
        raise InputError("The hf format is dense. Leave out --bits, or choose gguf or compressed-tensors.")
    source = open_source(model, dtype, trust_remote_code)
    manifest = fetch_manifest(source.origin) if source.stored else None
    made_for = TARGETS.get(str(manifest.settings.get("target"))) if manifest else None
    target = next((each for each in (target, made_for, *TARGETS.values()) if each and each.format == format), None)
    if target and bits:
        target.check_bits(bits)
    merged = open_adapter(adapter, source) if adapter else None
    if (
        merged
        and source.anatomy.tied_head
        and any(p.role == "head" and p.name in merged.layers for p in source.anatomy.params)
    ):
        raise InputError(f"{adapter} adapts the head, which is the embedding too, so it cannot be merged.")
    return Job(source, manifest, merged, target, bits)


def export_within(job: Job, format: str, output: Path, limits: Limits, progress: Progress) -> Exported:
    read_record = gguf_file.read_record if format == GGUF else checkpoint.read_record
    identity = job.identity()

    def is_finished() -> bool:
        record = read_record(output)
        if record is not None and any(record.get(key) != value for key, value in identity.items()):
            raise InputError(f"{output} holds an export of another model or with other settings. Name a new one.")
        return record is not None

    is_finished()  # an output that is taken is refused before any planning
    peak, spare_bytes = _plan(job, format, limits)
    writer: Writer = gguf_file.GgufWriter(job) if format == GGUF else checkpoint.CheckpointWriter(job)
    with drafting(output, identity, is_finished, progress) as draft:
        if draft is None:
            record = read_record(output) or {}
            if not writer.is_intact(output, record):
                raise InputError(f"{output} is damaged or was changed since its export. Delete it, or name a new one.")
            changes = _recorded_changes(record, output)
            progress.note(f"{output} holds this export already.")
        else:
            draft.require_room("The export", writer.nbytes)
            changes = _write(job, writer, draft, spare_bytes, progress)
            writer.commit(draft, identity | {"changes": [asdict(change) for change in changes]})
    nbytes = sum(path.stat().st_size for path in (output, *output.rglob("*")) if path.is_file())
    notes = (*writer.notes, *_notes(job, changes))
    return Exported(output, format, nbytes, changes, notes, {HOST: peak}, {HOST: cpu.peak_bytes()})


def _recorded_changes(record: dict[str, Any], output: Path) -> tuple[Change, ...]:
    try:
        return tuple(Change(**change) for change in record["changes"])
    except (KeyError, TypeError) as error:
        raise InputError(f"The record of the export in {output} is damaged.") from error


def _plan(job: Job, format: str, limits: Limits) -> tuple[int, int]:
    """The peak, and what that leaves of the limit."""
    cpu.tame_allocators()
    hardware = this_machine(limits)
    peak, limit = export_peak(job.source.anatomy, hardware, job.adapter, format == GGUF), hardware.limit_bytes
    if peak > limit:
        raise DoesNotFitError(
            f"Exporting {job.source.name} needs {format_size(peak)}, which is {format_size(peak - limit)} over the "
            f"limit of {format_size(limit)}.\n{memory_option(peak)} would fit."
        )
    return peak, limit - peak


def _write(job: Job, writer: Writer, draft: Draft, spare_bytes: int, progress: Progress) -> tuple[Change, ...]:
    reader = _open_reader(job, spare_bytes, progress)
    done = draft.recall("steps")
    if not done or not done["sizes"].items() <= _sizes(draft).items():  # a file has been cut or deleted since
        done = {"count": 0, "losses": {}}
    with progress.task("Exporting", sum(param.count for param in job.params)) as advance:
        weights = Weights(reader, job.adapter, advance)
        weights.restore(done["losses"])
        steps = writer.steps(draft, weights)
        if done["count"]:
            progress.note(f"Resuming after {done['count']} of {len(steps)} parts.")
            advance(sum(param.count for param in job.params if param.name in weights.losses))
        for count, step in [*enumerate(steps, 1)][done["count"] :]:
            step()
            note = {"count": count, "losses": weights.state(), "sizes": _sizes(draft)}
            draft.remember("steps", note, finished=bool(weights.losses))
    return summed(weights.losses)


def _sizes(draft: Draft) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in draft.folder.iterdir()}


def _open_reader(job: Job, spare_bytes: int, progress: Progress) -> Store | Checkpoint:
    source = job.source
    if source.stored:
        return Store(source.origin, progress)
    reader = Checkpoint(source.origin, source.skeleton(), source.anatomy, progress)
    wide = tuple(replace(param, dtype="float32") for param in source.anatomy.params)
    reader.check_room(replace(source.anatomy, params=wide), spare_bytes)
    return reader


def _notes(job: Job, changes: tuple[Change, ...]) -> list[str]:
    notes = []
    if job.target and any(change.action != "rounded" for change in changes):
        start = "export it as hf with the adapter, then" if job.adapter else "take the original model, and"
        notes.append(
            f"For the least error at a size, {start} run `snugfit quantize --for {job.target.name}`. "
            "That calibrates, and its result exports exactly."
        )
    if any((change.adapter_error or 0) > NOTABLE_ADAPTER_ERROR for change in changes):
        notes.append(
            "The rounding is not small beside what the adapter adds, so check the result's answers. "
            "Only `--format hf --dtype float32` merges exactly."
        )
    if job.tokenizer_origin != job.source.origin:
        notes.append("The tokenizer and chat template are those that were saved with the adapter.")
    if job.source.multimodal:
        notes.append("Only the text model is exported.")
    return notes
