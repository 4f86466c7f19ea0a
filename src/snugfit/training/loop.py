"""Steps, with their figures, evaluations and checkpoints, from where a run is to its end."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from snugfit.spec.errors import SnugfitError
from snugfit.spec.progress import Advance, Progress
from snugfit.spec.settings import check_count
from snugfit.spec.sizes import ceil_div
from snugfit.spec.tuning import MAX_STEPS, Course
from snugfit.training.checkpoints import Checkpoints, Position
from snugfit.training.learner import Learner, derived_seed
from snugfit.training.metrics import Metrics
from snugfit.training.step import NotFiniteError, summed_loss, take_step
from snugfit.training.tokens import TokenizedData, shuffled
from snugfit.training.watch import StoppedError

SAVE_SECONDS, SAVE_SHARE = 600, 1 / 20  # without --save-every: that often, but for at most that share of the time
EVAL_EXAMPLES = 64  # in memory at a time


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


def extent(course: Course, position: Position, examples: int, batch: int) -> tuple[int, int]:
    """The last step, and how many examples the run will then have seen."""
    if course.steps:
        return course.steps, position.examples + (course.steps - position.step) * batch
    total = max(round((course.epochs or 1) * examples), 1)
    return position.step + ceil_div(total - position.examples, batch), total


@dataclass
class Loop:
    learner: Learner
    data: TokenizedData
    held_out: TokenizedData | None
    course: Course
    routine: Routine
    checkpoints: Checkpoints
    metrics: Metrics
    position: Position
    progress: Progress

    def run(self) -> None:
        saved, due = self.position.step, time.monotonic() + SAVE_SECONDS
        steps, total = extent(self.course, self.position, len(self.data), self.learner.plan.workload.batch)
        try:
            if self.held_out and not self.position.step:
                self.position.initial_eval_loss = self._evaluate()
            with self.progress.task("Training", total - self.position.examples) as advance:
                while self.position.step < steps:
                    self._step(steps, total, advance)
                    self.checkpoints.prune()
                    every = self.routine.save_every
                    if self.position.step == steps or (
                        not self.position.step % every if every else time.monotonic() > due
                    ):
                        start = time.monotonic()
                        self.checkpoints.save(self.learner.optimizer, self.position)
                        saved, now = self.position.step, time.monotonic()
                        due = now + max(SAVE_SECONDS, (now - start) / SAVE_SHARE)
        except StoppedError:
            self._stop(saved)
            raise
        except NotFiniteError as error:
            raise self._diverged(error) from error

    def _step(self, steps: int, total: int, advance: Advance) -> None:
        position, seed, start = self.position, self.routine.seed, time.perf_counter()
        places = range(position.examples, min(position.examples + self.learner.plan.workload.batch, total))
        examples = [self.data[shuffled(place, len(self.data), seed)] for place in places]
        rate, listeners = self.course.rate(position.step + 1, steps), iter([advance])

        def begin() -> Callable[[int], None]:
            torch.manual_seed(derived_seed(seed, position.step))
            return next(listeners, lambda amount: None)

        scale = replace(position.scale)  # an interrupted step leaves no trace
        loss, norm = take_step(self.learner, examples, self.course, rate, scale if self._scaled else None, begin)
        self.position = replace(
            position, step=position.step + 1, examples=places.stop, scale=scale, loss=loss, eval_loss=None
        )
        tokens = sum(len(example.ids) for example in examples)
        entry = {"step": self.position.step, "loss": loss, "tokens_per_second": tokens / (time.perf_counter() - start)}
        entry |= {"lr": rate, "grad_norm": norm, "tokens": tokens, "epoch": places.stop / len(self.data)}
        entry |= {"loss_scale": scale.value} if self._scaled else {}
        try:
            every = self.routine.eval_every
            if self.held_out and (self.position.step == steps or (every and not self.position.step % every)):
                entry["eval_loss"] = self.position.eval_loss = self._evaluate()
        finally:
            self.metrics.add(entry)
        self.progress.trained(entry, steps)

    @property
    def _scaled(self) -> bool:
        return self.learner.training.dtype == "float16"

    def finish(self) -> None:
        """For a run that was stopped during its last evaluation."""
        if self.held_out and self.position.eval_loss is None:
            self.position.eval_loss = self._evaluate()

    def _evaluate(self) -> float:
        data, total = self.held_out, 0.0
        assert data is not None
        with self.progress.task("Evaluating", len(data)) as advance:
            for start in range(0, len(data), EVAL_EXAMPLES):
                examples = [data[index] for index in range(start, min(start + EVAL_EXAMPLES, len(data)))]
                total += summed_loss(self.learner, examples, None, advance)
        if not math.isfinite(total):
            raise NotFiniteError(f"The held-out loss is {total}")
        return total / data.report.learned_tokens

    def _stop(self, saved: int) -> None:
        if self.position.step > saved:
            self.progress.note(f"Saving step {self.position.step:,}. Another Ctrl-C stops without it.")
            self.learner.optimizer.discard()
            self.checkpoints.save(self.learner.optimizer, self.position)
        self.progress.note(f"Stopped after step {self.position.step:,}. The same command goes on from there.")

    def _diverged(self, error: NotFiniteError) -> SnugfitError:
        steps = self.checkpoints.steps()
        if steps and steps[-1] == self.position.step and len(steps) > 1:
            self.checkpoints.remove(steps.pop())  # these are the weights that failed
        kept = f"The checkpoint of step {steps[-1]:,} is intact." if steps else "There is no checkpoint yet."
        if steps == [self.position.step]:
            kept = (
                f"The only checkpoint has these very weights: to start again, delete {self.checkpoints.path(steps[0])}."
            )
        wider = " or --dtype float32" if self._scaled else ""
        return SnugfitError(
            f"{error} after {self.position.step:,} steps, so training stops. {kept} Try a lower --lr{wider}."
        )
