"""The training loop: steps, metrics, evaluations and checkpoints, from a run's position to its end."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

from snugfit.distributed.controller import Controller
from snugfit.spec.checks import check_count
from snugfit.spec.errors import SnugfitError
from snugfit.spec.plan import Plan
from snugfit.spec.progress import Advance, Progress
from snugfit.spec.sizes import ceil_div
from snugfit.spec.tuning import MAX_STEPS, Schedule
from snugfit.training import worker_calls
from snugfit.training.checkpoint_tensors import Entry
from snugfit.training.checkpoints import Checkpoints, Position
from snugfit.training.examples import Examples
from snugfit.training.metrics import Metrics
from snugfit.training.micro_batches import split_batch
from snugfit.training.monitor import Signals, StoppedError
from snugfit.training.sample import ANSWER_TOKENS, Answers
from snugfit.training.scoring import Scorer, count_of, figures_of
from snugfit.training.state_placement import derived_seed
from snugfit.training.step import NotFiniteError, Step
from snugfit.training.tokens import shuffled

SAVE_SECONDS, SAVE_SHARE = 600, 1 / 20  # the default interval, and the most time that saving may take
EVALUATIONS, LEAST_EVAL_STEPS = 8, 5  # of a run that keeps its best step: how many at most, and how far apart


@dataclass(frozen=True)
class Routine:
    seed: int = 0
    save_every: int | None = None  # steps
    eval_every: int | None = None

    def __post_init__(self) -> None:
        check_count("seed", self.seed, 0, 2**63 - 1)
        for name, steps in (("save-every", self.save_every), ("eval-every", self.eval_every)):
            if steps is not None:
                check_count(name, steps, 1, MAX_STEPS)


def extent(schedule: Schedule, position: Position, examples: int, batch: int) -> tuple[int, int]:
    """The last step, and how many examples the run will then have seen."""
    if schedule.steps:
        return schedule.steps, position.examples + (schedule.steps - position.step) * batch
    total = max(round((schedule.epochs or 1) * examples), 1)
    return position.step + ceil_div(total - position.examples, batch), total


@dataclass
class Loop:
    controller: Controller
    plan: Plan
    scorer: Scorer
    data: Examples
    held_out: Examples | None
    schedule: Schedule
    routine: Routine
    checkpoints: Checkpoints
    metrics: Metrics
    position: Position
    signals: Signals
    keeps_best: bool
    scores_first: bool  # the reference of its preferences is the model before the first step

    def run(self) -> None:
        self._saved_step, self._next_save_time = self.position.step, time.monotonic() + SAVE_SECONDS
        steps, total = extent(self.schedule, self.position, len(self.data), self.plan.workload.batch)
        try:
            self._begin(steps)
            with self._progress.task("Training", total - self.position.examples) as advance:
                while self.position.step < steps:
                    self.signals.check()
                    if any(self.controller.call(worker_calls.signalled)):
                        raise StoppedError("Training was stopped by a signal to another rank.")
                    self._step(steps, total, advance)
                    self.checkpoints.prune()
                    every, step = self.routine.save_every, self.position.step
                    due = not step % every if every else time.monotonic() > self._next_save_time
                    if step == steps or due or (self.position.best and self.position.best[0] == step):
                        self._save()
        except StoppedError:
            if self.position.step > self._saved_step:
                self._progress.note(f"Saving step {self.position.step:,}. Another Ctrl-C stops without it.")
                self._save()
            self._progress.note(f"Stopped after step {self.position.step:,}. The same command goes on from there.")
            raise
        except BrokenPipeError:  # from a progress listener that prints
            if self.position.step > self._saved_step and self.controller.size == 1:
                self._save()
            raise
        except NotFiniteError as error:
            raise self._diverged(error) from error

    @property
    def _progress(self) -> Progress:
        return self.controller.worker.progress

    @property
    def _uses_loss_scale(self) -> bool:
        return bool(self.plan.training and self.plan.training.dtype == "float16")

    def _step(self, steps: int, total: int, advance: Advance) -> None:
        position, seed, start = self.position, self.routine.seed, time.perf_counter()
        places = range(position.examples, min(position.examples + self.plan.workload.batch, total))
        indices = [shuffled(place, len(self.data), seed) for place in places]
        examples, preferences = [*map(self.data.sequences, indices)], self.scorer.preferences(self.data, indices)
        batch, count = split_batch(examples, self.plan), count_of(examples, preferences)
        rate, step_seed = self.schedule.rate(position.step + 1, steps), derived_seed(seed, position.step)
        step = Step(batch, count, preferences, self.schedule, rate, step_seed, position.scale)
        by_rank = self.controller.call(worker_calls.step, step, shared=(NotFiniteError,), advance=advance)
        scores, norm, scale, router_loss = by_rank[0]
        figures = figures_of(scores, count, preferences)
        self.position = replace(
            position, step=position.step + 1, examples=places.stop, scale=scale, loss=figures["loss"], eval_loss=None
        )
        tokens = sum(len(each.ids) for example in examples for each in example)
        entry = {"step": self.position.step, **figures, "tokens_per_second": tokens / (time.perf_counter() - start)}
        entry |= {"lr": rate, "grad_norm": norm, "tokens": tokens, "padding": batch.padding}
        entry["epoch"] = places.stop / len(self.data)
        if router_loss is not None:
            entry["router_loss"] = router_loss
        if self._uses_loss_scale:
            entry["loss_scale"] = scale.value
        try:
            if self.held_out and self._is_evaluated(steps):
                entry |= {f"eval_{name}": value for name, value in self._evaluate(self.held_out).items()}
        finally:
            self.metrics.add(entry)
        self._progress.trained(entry, steps)

    def _is_evaluated(self, steps: int) -> bool:
        """Whether the step that was taken last is."""
        every = self.routine.eval_every or (self.keeps_best and max(ceil_div(steps, EVALUATIONS), LEAST_EVAL_STEPS))
        return self.position.step == steps or bool(every and not self.position.step % every)

    def _evaluate(self, held_out: Examples) -> dict[str, float]:
        figures, position = self.scorer.evaluate(held_out), self.position
        position.eval_loss = figures["loss"]
        if self.keeps_best and (position.best is None or position.eval_loss < position.best[1]):
            position.best = position.step, position.eval_loss
        return figures

    def _begin(self, steps: int) -> None:
        for examples in filter(None, (self.data, self.held_out)) if self.scores_first else ():
            self.scorer.keep_reference(examples, self.checkpoints.folder, self.position.step)
        if self.held_out and not self.position.step:
            self.position.initial_eval_loss = self.scorer.evaluate(self.held_out)["loss"]
        elif self.held_out and self.position.eval_loss is None and self._is_evaluated(steps):  # it was stopped in that
            self._evaluate(self.held_out)
            self.checkpoints.update(self.position)
        if not self.position.step:
            self.position.first_answer = self._answer()

    def answers(self) -> Answers | None:
        """After the run, with the weights of the step that it keeps."""
        tokens, first = self.data.tokens, self.position.first_answer
        if first is None or not (tokens.sample and tokens.spellings):
            return None
        if self.position.best and self.position.best[0] != self.position.step:
            self.controller.call(worker_calls.restore, self.checkpoints.folder, self.position.best[0])
        return Answers(tokens.sample[0], *(tokens.spellings.decode(ids or ()) for ids in (first, self._answer())))

    def _answer(self) -> list[int] | None:
        if not ((tokens := self.data.tokens).sample and tokens.spellings):
            return None
        return self.scorer.answer(tokens[tokens.sample[1]], ANSWER_TOKENS, tokens.stop_tokens)

    def _save(self) -> None:
        def write(folder: Path) -> list[dict[str, Entry]]:
            shares, faults = zip(*self.controller.call(worker_calls.save, folder), strict=True)
            if fault := next(filter(None, faults), None):
                raise NotFiniteError(fault)
            return list(shares)

        start = time.monotonic()
        self.checkpoints.prune()
        self.checkpoints.save(self.position, write)
        self._saved_step, now = self.position.step, time.monotonic()
        self._next_save_time = now + max(SAVE_SECONDS, (now - start) / SAVE_SHARE)

    def _diverged(self, error: NotFiniteError) -> SnugfitError:
        steps = self.checkpoints.steps()
        if steps and steps[-1] == self.position.step and len(steps) > 1:
            self.checkpoints.remove(steps.pop())  # these are the weights that failed
        kept = f"The checkpoint of step {steps[-1]:,} is intact." if steps else "There is no checkpoint yet."
        if steps == [self.position.step]:
            kept = (
                f"The only checkpoint has these very weights: to start again, delete {self.checkpoints.path(steps[0])}."
            )
        wider = " or --dtype float32" if self._uses_loss_scale else ""
        return SnugfitError(
            f"{error} after {self.position.step:,} steps, so training stops. {kept} Try a lower --lr{wider}."
        )
