"""What a run keeps when it resumes, and which commands may resume it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from snugfit.backends.survey import abilities_of, common_dtypes
from snugfit.formats.huggingface.config_changes import config_changes
from snugfit.formats.peft.adapter import fingerprint
from snugfit.loading.sources import OTHER_SHARDS, open_model
from snugfit.planner.imports import forms_for
from snugfit.spec.errors import InputError
from snugfit.spec.progress import Progress
from snugfit.spec.settings import AFFINE, Mixed
from snugfit.training.checkpoints import Position
from snugfit.training.examples import Examples
from snugfit.training.folder import RunFolder
from snugfit.training.job import Job
from snugfit.training.loop import extent
from snugfit.training.results import Result
from snugfit.training.tokens import TokenizedData


def at_recorded_commit(job: Job, folder: RunFolder) -> Job:
    """A resumed run uses the commit that it began with, whatever has been pushed to the Hub since."""
    origin, commit = job.source.origin, folder.commit and folder.commit.partition("/")[0]
    if job.fit.revision or not origin.commit or not commit or commit == origin.commit:
        return job
    with suppress(InputError):  # the run is of another model, or its commit is gone, so the weights decide
        return replace(job, source=open_model(origin.at(commit), job.fit, common_dtypes(job.devices))[0])
    return job


def with_layout(job: Job, folder: RunFolder) -> Job:
    """A run keeps the layout that it began with, since its adapter has learned that one's rounding."""
    if job.source.stored:
        return job
    recipe, recorded = job.fit.recipe, folder.record.get("identity", {})
    if recorded.get("layout") and recipe.layout == AFFINE:
        raise InputError(
            f"{folder.path} holds a run with the compact layout. Name a new folder, or leave out --layout."
        )
    recipe = recipe.like(recorded or recipe.on(abilities_of(job.devices)).settings)
    return replace(job, fit=replace(job.fit, recipe=recipe))


def check_identity(identity: Mapping[str, Any], folder: RunFolder, result: Result) -> None:
    differences = folder.differences(identity)
    if [*differences] == ["data"] and folder.has_first_labels:
        if not (folder.path / result.key_file).exists() and (steps := folder.checkpoints.steps()):
            replace(result, stops=False).write(folder, steps[-1])
        merging = f"`snugfit export {result.name} --adapter {folder.path} --format hf -o merged`, and train merged"
        raise InputError(
            f"{folder.path} holds a run with other data or other labels. If the data is the same, the run's labels "
            "were wrong: it was begun by a release that cut rows to 2,048 tokens (--context 2048 does that still) and "
            "mislabelled some conversations. To carry on from what it has learned, "
            f"{f'train {folder.path}' if result.tuning.task == 'full' else f'run {merging}'} into a new folder."
        )
    if differences:
        first = next(iter(differences.values()))
        shards = f" {OTHER_SHARDS}" * ("weights" in differences)
        if "data" in differences and (pinned := folder.record.get("dataset")):
            shards += f" It began with --data {pinned}."
        raise InputError(
            f"{folder.path} holds a run with {first}.{shards} Name a new folder, or give the same options."
        )
    if changes := config_changes(folder.record.get("config"), result.source.config):
        raise InputError(
            f"{folder.path} holds a run of this model with another config: {changes}. Restore config.json, "
            "or name a new folder."
        )


def identity_of(job: Job, folder: RunFolder, data: TokenizedData) -> dict[str, Any]:
    tuning, fit, origin = job.tuning, job.fit, job.source.origin
    recorded = str(folder.record["identity"].get("weights")) if folder.record else None
    adapter = {"rank": tuning.rank, "alpha": tuning.alpha, "dropout": tuning.dropout, "targets": sorted(tuning.targets)}
    adapter |= {"dora": True} if tuning.dora else {}
    adapter |= {"adapter": fingerprint(job.source.adapter)} if job.source.adapter else {}
    recipe = replace(fit.recipe, layout=AFFINE) if job.source.stored else fit.recipe  # whose weights say it all
    return {
        "task": tuning.task,
        "weights": recorded if recorded and origin.has_weights(recorded) else origin.fingerprint(),
        "data": data.digest,
        **({"objective": tuning.objective, "beta": job.beta} if job.beta else {}),
        **({"router_loss": tuning.router_loss} if tuning.router_loss else {}),
        "seed": job.routine.seed,
        "batch": fit.batch,
        "freeze": sorted(tuning.freeze),
        **(adapter | recipe.settings if tuning.task == "lora" else {}),
    }


def position_of(job: Job, folder: RunFolder, held_out: Examples | None) -> Position:
    bits: Any = folder.record["plan"].get("bits") or "none" if folder.record else job.fit.bits
    imported, kept = job.source.imported, folder.record.get("plan", {}).get("kept")
    same = imported and kept in forms_for(imported, job.fit.bits)
    if job.fit.bits not in ("auto", bits, Mixed(bits)) and not same and not job.source.stored:
        raise InputError(f"{folder.path} holds a run with bits {bits}, not {job.fit.bits}. Name a new folder.")
    position, digest = folder.checkpoints.position(), held_out.digest if held_out else None
    folder.checkpoints.best_step = position.best and position.best[0]
    if position.held_out != digest:  # losses on other examples cannot be compared
        return replace(position, held_out=digest, initial_eval_loss=None, eval_loss=None, best=None)
    return position


def check_schedule(
    job: Job, folder: RunFolder, position: Position, changes: list[str], examples: int, progress: Progress
) -> None:
    steps, _ = extent(job.course, position, examples, job.fit.batch)
    if folder.record.get("result") and not position.step:
        raise InputError(
            f"{folder.path} holds a finished run with other settings, and no checkpoint. Name a new folder."
        )
    if steps < position.step or (steps == position.step and folder.record.get("result")):
        raise InputError(
            f"{folder.path} holds a run with other settings that has done {position.step:,} steps already. "
            "Name a new folder, or ask for more steps."
        )
    if position.step:
        changed = f", changing {' and '.join(changes)}" if changes else ""
        progress.note(f"Resuming after step {position.step:,} of {steps:,}{changed}.")
