"""A whole training run: tokenize the data, plan, load the weights, run the loop, and write the result."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from snugfit.backends.survey import abilities_of, common_dtypes, measured_peaks
from snugfit.distributed.controller import Controller
from snugfit.formats.huggingface.config_changes import config_changes, config_identity
from snugfit.loading.launch import cluster_peaks, start_ranks
from snugfit.loading.planning import Planned, plan_for, require_fit, with_training_dtype
from snugfit.loading.sources import OTHER_SHARDS, open_model
from snugfit.modeling.source import Source
from snugfit.planner.imports import forms_for
from snugfit.spec.errors import InputError
from snugfit.spec.options import Options
from snugfit.spec.plan import Plan
from snugfit.spec.progress import Progress
from snugfit.spec.settings import AFFINE
from snugfit.spec.tuning import Earlier, Schedule, Tuning
from snugfit.system import host
from snugfit.training import worker_calls
from snugfit.training.checkpoints import Position
from snugfit.training.datasets import Datasets, Preview, tokenized
from snugfit.training.folder import RunFolder, open_run
from snugfit.training.loop import Loop, Routine, extent
from snugfit.training.metrics import Metrics, summary_writer, write_plot
from snugfit.training.monitor import Signals
from snugfit.training.results import Result
from snugfit.training.tokens import DataReport, TokenizedData


@dataclass(frozen=True)
class Job:
    name: str  # of the model, as the user gave it
    source: Source
    fit: Options
    tuning: Tuning
    devices: Sequence[torch.device]
    datasets: Datasets
    course: Schedule
    routine: Routine
    tensorboard: bool = False


@dataclass(frozen=True)
class Trained:
    """What `train` did. Losses are means over the tokens that are learned, in nats."""

    path: Path
    steps: int
    loss: float | None  # of the last step
    initial_eval_loss: float | None
    eval_loss: float | None
    data: DataReport
    plan: Plan | None  # None if the run was finished already
    measured_peak_bytes: Mapping[str, int]
    preview: Sequence[Preview] = ()  # if that was asked for, in place of training

    def to_dict(self) -> dict[str, Any]:
        figures = {key: value for key, value in vars(self).items() if key != "preview"}
        return figures | {
            "path": str(self.path),
            "data": asdict(self.data),
            "plan": self.plan and self.plan.to_dict(),
        }


def train_into(output: Path, job: Job, controller: Controller, signals: Signals) -> Trained:
    progress = controller.worker.progress
    if job.tensorboard:
        summary_writer()  # before planning, which counts what it imports
    with open_run(output) as folder, ExitStack() as stack:
        job = _with_layout(_at_recorded_commit(job, folder), folder)
        data, held_out = stack.enter_context(
            tokenized(job.datasets, job.source, job.fit, folder.started, output, progress)
        )
        identity, output_files = (
            _identity(job, folder, data),
            Result(job.source, job.fit, job.tuning, job.name, data.stop_tokens),
        )
        _check_identity(identity, folder, output_files)
        position, changes = _position(job, folder, held_out), folder.changes(asdict(job.course))
        if (result := folder.record.get("result")) and not changes:
            if (output / output_files.key_file).exists() or not position.step:
                output_files.verify(folder)
            else:
                output_files.write(folder, position.step)
            progress.note(f"{output} holds this run, finished. Nothing is trained or evaluated again.")
            folder.checkpoints.prune()
            return Trained(output, **result, data=data.report, plan=None, measured_peak_bytes=measured_peaks(()))
        _check_schedule(job, folder, position, changes, len(data), progress)
        plan = _begin(
            job,
            _plan(job, folder, [data, *filter(None, [held_out])], controller),
            folder,
            position.step,
            controller,
            signals,
        )
        assert plan.training is not None
        chosen = Earlier(plan.bits, plan.mixed, plan.training.micro_batch, plan.training.loss_tokens, plan.kept)
        entries: dict[str, Any] = {
            "identity": identity,
            "course": asdict(job.course),
            "plan": asdict(chosen),
            "result": None,
        }
        entries |= {"dataset": pinned} if (pinned := job.datasets.train.pinned) else {}
        folder.update(**entries, commit=job.source.origin.commit, config=config_identity(job.source.config))
        metrics = stack.enter_context(closing(Metrics(output, position.step, job.tensorboard)))
        loop = Loop(
            controller, plan, data, held_out, job.course, job.routine, folder.checkpoints, metrics, position, signals
        )
        signals.defer()
        loop.run()
        result = _finish(output_files, folder, loop.position)
    return Trained(output, **result, data=data.report, plan=plan, measured_peak_bytes=cluster_peaks(controller, plan))


def _begin(job: Job, planned: Planned, folder: RunFolder, step: int, controller: Controller, signals: Signals) -> Plan:
    controller.worker.progress.planned(plan := planned.plan)
    assert plan.training is not None
    written = plan.anatomy.weight_bytes * (job.tuning.task == "full")
    folder.checkpoints.check_room(plan.training.trained_count, plan.training.disk_bytes + written)
    start_ranks(controller, plan)
    # Ranks can only stop together, and so between steps.
    stop = signals.check if controller.size == 1 else None
    settled = controller.call(worker_calls.begin, planned, job.routine.seed, folder.path, step, stop=stop)[0]
    assert settled is not None
    return settled


def _at_recorded_commit(job: Job, folder: RunFolder) -> Job:
    """A resumed run uses the commit that it began with, whatever has been pushed to the Hub since."""
    origin, commit = job.source.origin, folder.commit and folder.commit.partition("/")[0]
    if job.fit.revision or not origin.commit or not commit or commit == origin.commit:
        return job
    with suppress(InputError):  # the run is of another model, or its commit is gone, so the weights decide
        return replace(job, source=open_model(origin.at(commit), job.fit, common_dtypes(job.devices))[0])
    return job


def _with_layout(job: Job, folder: RunFolder) -> Job:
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


def _check_identity(identity: Mapping[str, Any], folder: RunFolder, result: Result) -> None:
    differences = folder.differences(identity)
    if [*differences] == ["data"] and folder.has_first_labels:
        if not (folder.path / result.key_file).exists() and (steps := folder.checkpoints.steps()):
            replace(result, stop_tokens=()).write(folder, steps[-1])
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


def _identity(job: Job, folder: RunFolder, data: TokenizedData) -> dict[str, Any]:
    tuning, fit, origin = job.tuning, job.fit, job.source.origin
    recorded = str(folder.record["identity"].get("weights")) if folder.record else None
    adapter = {"rank": tuning.rank, "alpha": tuning.alpha, "dropout": tuning.dropout, "targets": sorted(tuning.targets)}
    recipe = replace(fit.recipe, layout=AFFINE) if job.source.stored else fit.recipe  # whose weights say it all
    return {
        "task": tuning.task,
        "weights": recorded if recorded and origin.has_weights(recorded) else origin.fingerprint(),
        "data": data.digest,
        "seed": job.routine.seed,
        "batch": fit.batch,
        "freeze": sorted(tuning.freeze),
        **(adapter | recipe.settings if tuning.task == "lora" else {}),
    }


def _position(job: Job, folder: RunFolder, held_out: TokenizedData | None) -> Position:
    bits = folder.record["plan"].get("bits") or "none" if folder.record else job.fit.bits
    imported, kept = job.source.imported, folder.record.get("plan", {}).get("kept")
    same = imported and kept in forms_for(imported, job.fit.bits)
    if job.fit.bits not in ("auto", bits) and not same and not job.source.stored:
        raise InputError(f"{folder.path} holds a run with bits {bits}, not {job.fit.bits}. Name a new folder.")
    position, digest = folder.checkpoints.position(), held_out.digest if held_out else None
    if position.held_out != digest:  # losses on other examples cannot be compared
        return replace(position, held_out=digest, initial_eval_loss=None, eval_loss=None)
    return position


def _check_schedule(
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


def _plan(job: Job, folder: RunFolder, sets: Sequence[TokenizedData], controller: Controller) -> Planned:
    """Plans for the longest example in the training and evaluation data."""
    earlier = folder.earlier() if folder.record else None
    context = max(data.report.longest for data in sets)
    fit = replace(job.fit, context=context, tuning=replace(job.tuning, earlier=earlier))
    fit = with_training_dtype(fit, bool(job.devices), common_dtypes(job.devices))
    planned = plan_for(job.source, None, fit, job.devices, controller, max(data.peak_bytes for data in sets))
    require_fit(job.source.name, planned.plan)
    return planned


def _finish(output_files: Result, folder: RunFolder, position: Position) -> dict[str, Any]:
    host.release_memory()
    output_files.write(folder, position.step)
    write_plot(folder.path, position.step, position.initial_eval_loss)
    losses = {key: getattr(position, key) for key in ("loss", "initial_eval_loss", "eval_loss")}
    folder.update(result=(result := {"steps": position.step} | losses))
    folder.checkpoints.prune()
    return result
