"""A whole training run: tokenize the data, plan, load the weights, run the loop, and write the result."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from snugfit.backends.survey import common_dtypes, measured_peaks
from snugfit.distributed.controller import Controller
from snugfit.formats.huggingface.config_changes import config_identity
from snugfit.loading.launch import cluster_peaks, start_ranks
from snugfit.loading.planning import Planned, plan_for, require_fit, with_training_dtype
from snugfit.spec.plan import Plan
from snugfit.spec.progress import Progress
from snugfit.spec.tuning import Earlier
from snugfit.system import host
from snugfit.training import worker_calls
from snugfit.training.checkpoints import Position
from snugfit.training.datasets import Preview, tokenized
from snugfit.training.defaults import Defaults, advice, chosen_defaults, usual_defaults
from snugfit.training.examples import Examples
from snugfit.training.folder import RunFolder, open_run
from snugfit.training.job import Job
from snugfit.training.loop import Loop
from snugfit.training.metrics import Metrics, curve, summary_writer, write_plot
from snugfit.training.model_card import write_card
from snugfit.training.monitor import Signals
from snugfit.training.results import Result
from snugfit.training.resuming import (
    at_recorded_commit,
    check_identity,
    check_schedule,
    identity_of,
    position_of,
    with_layout,
)
from snugfit.training.sample import Answers
from snugfit.training.scoring import Scorer
from snugfit.training.tokens import DataReport, TokenizedData

POINTS = 100  # that a run's losses are averaged into, to judge it


@dataclass(frozen=True)
class Trained:
    """What `train` did. Losses are means over the learned tokens, in nats, or over examples of preferences."""

    path: Path
    steps: int
    loss: float | None  # of the last step
    initial_eval_loss: float | None
    eval_loss: float | None
    data: DataReport
    plan: Plan | None  # None if the run was finished already
    measured_peak_bytes: Mapping[str, int]
    preview: Sequence[Preview] = ()  # if that was asked for, in place of training
    kept_step: int | None = None  # whose weights the result has, and whose `eval_loss` that is
    advice: Sequence[str] = ()  # if little was learned, or the run overfitted
    answers: Answers | None = None

    def to_dict(self) -> dict[str, Any]:
        figures = {key: value for key, value in vars(self).items() if key != "preview"}
        return figures | {
            "path": str(self.path),
            "data": asdict(self.data),
            "answers": self.answers and asdict(self.answers),
            "plan": self.plan and self.plan.to_dict(),
        }


def train_into(output: Path, job: Job, controller: Controller, signals: Signals) -> Trained:
    progress = controller.worker.progress
    if job.tensorboard:
        summary_writer()  # before planning, which counts what it imports
    with open_run(output) as folder, ExitStack() as stack:
        job = with_layout(at_recorded_commit(job, folder), folder)
        unsized = job.course.steps is None and job.course.epochs is None
        tokens, test_tokens = stack.enter_context(
            tokenized(job.datasets, job.source, job.fit, folder.started, output, progress, spells=unsized)
        )
        identity, files = identity_of(job, folder, tokens), Result(job.source, job.fit, job.tuning, job.name, tokens)
        check_identity(identity, folder, files)
        job, defaults = _with_defaults(job, folder, tokens.report, unsized, progress)
        data, held_out = _examples(job, tokens, test_tokens, defaults.held_out, progress)
        position, changes = position_of(job, folder, held_out), folder.changes(asdict(job.course))
        if (result := folder.record.get("result")) and not changes:
            if (output / files.key_file).exists() or not position.step:
                files.verify(folder)
            else:
                files.write(folder, result.get("kept_step") or position.step)
            progress.note(f"{output} holds this run, finished. Nothing is trained or evaluated again.")
            folder.checkpoints.prune()
            return Trained(output, **result, data=tokens.report, plan=None, measured_peak_bytes=measured_peaks(()))
        check_schedule(job, folder, position, changes, len(data), progress)
        keeps_best = bool(held_out and held_out.only)
        planned = _plan(job, folder, [data, *filter(None, [held_out])], controller)
        plan = _begin(job, planned, folder, position.step, keeps_best, controller, signals)
        _record(job, folder, plan, identity, defaults)
        metrics = stack.enter_context(closing(Metrics(output, position.step, job.tensorboard)))
        parts = Scorer(controller, plan, job.beta, signals.check), data, held_out, job.course, job.routine
        scores_first = bool(job.beta and (job.tuning.task == "full" or job.tuning.start))
        loop = Loop(controller, plan, *parts, folder.checkpoints, metrics, position, signals, keeps_best, scores_first)
        signals.defer()
        loop.run()
        result = _finish(files, folder, loop.position, judges=defaults.epochs is not None)
        answers, peaks = loop.answers(), cluster_peaks(controller, plan)
    return Trained(output, **result, data=tokens.report, plan=plan, measured_peak_bytes=peaks, answers=answers)


def _with_defaults(
    job: Job, folder: RunFolder, data: DataReport, unsized: bool, progress: Progress
) -> tuple[Job, Defaults]:
    defaults = folder.defaults() or usual_defaults(job.tuning)
    if choosing := unsized and not folder.record:
        defaults = chosen_defaults(job.tuning, job.source.anatomy, data, job.fit.batch, not job.datasets.held_out)
    course = replace(job.course, epochs=defaults.epochs) if unsized else job.course
    course = course if job.has_rate else replace(course, lr=defaults.lr)
    if choosing:
        progress.note(f"For this much data: --epochs {course.epochs} --lr {course.lr:g}.")
    return replace(job, course=course), defaults


def _examples(
    job: Job, tokens: TokenizedData, test_tokens: TokenizedData | None, held: int, progress: Progress
) -> tuple[Examples, Examples | None]:
    data = Examples(tokens, job.fit.batch)
    data, held_out = data.split(held) if held else (data, None)
    if held_out and not test_tokens:
        progress.note(f"{len(held_out):,} examples are held out, and the step that does best on them is kept.")
    return data, Examples(test_tokens, job.fit.batch) if test_tokens else held_out


def _begin(
    job: Job, planned: Planned, folder: RunFolder, step: int, keeps_best: bool, controller: Controller, signals: Signals
) -> Plan:
    controller.worker.progress.planned(plan := planned.plan)
    assert plan.training is not None
    experts = [param for param in plan.anatomy.matrices if param.experts]
    if experts and job.tuning.task == "lora" and not (job.tuning.targets or job.tuning.start):
        note = "The experts get no adapter. To adapt them too, which takes more memory: --targets all-linear,experts."
        controller.worker.progress.note(note)
    written = plan.anatomy.weight_bytes * (job.tuning.task == "full")
    folder.checkpoints.check_room(plan.training.trained_count, plan.training.disk_bytes + written, keeps_best)
    start_ranks(controller, plan)
    # Ranks can only stop together, and so between steps.
    stop = signals.check if controller.size == 1 else None
    settled = controller.call(worker_calls.begin, planned, job.routine.seed, folder.path, step, stop=stop)[0]
    assert settled is not None
    return settled


def _record(job: Job, folder: RunFolder, plan: Plan, identity: Mapping[str, Any], defaults: Defaults) -> None:
    assert plan.training is not None
    chosen = Earlier(plan.bits, plan.mixed, plan.training.micro_batch, plan.training.loss_tokens, plan.kept)
    settings = {"course": job.course, "plan": chosen, "defaults": defaults}
    entries: dict[str, Any] = {name: asdict(each) for name, each in settings.items()}  # type: ignore[call-overload]
    entries |= {"dataset": pinned} if (pinned := job.datasets.train.pinned) else {}
    model = {"commit": job.source.origin.commit, "config": config_identity(job.source.config)}
    folder.update(identity=identity, **entries, **model, result=None)


def _plan(job: Job, folder: RunFolder, sets: Sequence[Examples], controller: Controller) -> Planned:
    """Plans for the longest example in the training and evaluation data."""
    earlier = folder.earlier() if folder.record else None
    context = max(data.longest for data in sets)
    fit = replace(job.fit, context=context, tuning=replace(job.tuning, earlier=earlier))
    fit = with_training_dtype(fit, bool(job.devices), common_dtypes(job.devices))
    planned = plan_for(job.source, None, fit, job.devices, controller, max(data.tokens.peak_bytes for data in sets))
    require_fit(job.source.name, planned.plan)
    return planned


def _finish(files: Result, folder: RunFolder, position: Position, judges: bool) -> dict[str, Any]:
    host.release_memory()
    kept, eval_loss = position.best or (position.step, position.eval_loss)
    files.write(folder, kept)
    write_plot(folder.path, position.step, position.initial_eval_loss)
    curves = ([loss for _, loss in curve(folder.path, key, position.step, POINTS)] for key in ("loss", "eval_loss"))
    result = {"steps": position.step, "loss": position.loss, "initial_eval_loss": position.initial_eval_loss}
    result |= {"eval_loss": eval_loss, "kept_step": kept}
    said = advice(next(curves), next(curves), position) if judges else []
    write_card(folder.path, files.base_name, folder.record | {"result": result}, files.tokens.report)
    folder.update(result=(recorded := result | {"advice": said}))
    folder.checkpoints.prune()
    return recorded
