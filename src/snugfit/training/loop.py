"""The training loop: steps, metrics, evaluations and checkpoints, from a run's position to its end."""

import math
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
from snugfit.training.metrics import Metrics
from snugfit.training.micro_batches import split_batch
from snugfit.training.monitor import Signals, StoppedError
from snugfit.training.state_placement import derived_seed
from snugfit.training.step import NotFiniteError, Step
from snugfit.training.tokens import TokenizedData, shuffled

SAVE_SECONDS, SAVE_SHARE = 600, 1 / 20  # the default interval, and the most time that saving may take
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
    data: TokenizedData
    held_out: TokenizedData | None
    schedule: Schedule
    routine: Routine
    checkpoints: Checkpoints
    metrics: Metrics
    position: Position
    signals: Signals

    def run(self) -> None:
        self._saved_step, self._next_save_time = self.position.step, time.monotonic() + SAVE_SECONDS
        steps, total = extent(self.schedule, self.position, len(self.data), self.plan.workload.batch)
        try:
            if self.held_out and not self.position.step:
                self.position.initial_eval_loss = self._evaluate()
            with self._progress.task("Training", total - self.position.examples) as advance:
                while self.position.step < steps:
                    self.signals.check()
                    if any(self.controller.call(worker_calls.signalled)):
                        raise StoppedError("Training was stopped by a signal to another rank.")
                    self._step(steps, total, advance)
                    self.checkpoints.prune()
                    every, step = self.routine.save_every, self.position.step
                    if step == steps or (not step % every if every else time.monotonic() > self._next_save_time):
                        self._save()
            if self.held_out and self.position.eval_loss is None:  # it was stopped in its last evaluation
                self.position.eval_loss = self._evaluate()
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
        indices = range(position.examples, min(position.examples + self.plan.workload.batch, total))
        examples = [self.data[shuffled(index, len(self.data), seed)] for index in indices]
        rate, count = self.schedule.rate(position.step + 1, steps), sum(example.label_count for example in examples)
        step = Step(
            split_batch(examples, self.plan),
            count,
            self.schedule,
            rate,
            derived_seed(seed, position.step),
            position.scale,
        )
        loss, norm, scale = self.controller.call(worker_calls.step, step, shared=(NotFiniteError,), advance=advance)[0]
        self.position = replace(
            position, step=position.step + 1, examples=indices.stop, scale=scale, loss=loss, eval_loss=None
        )
        tokens = sum(len(example.ids) for example in examples)
        entry = {"step": self.position.step, "loss": loss, "tokens_per_second": tokens / (time.perf_counter() - start)}
        entry |= {"lr": rate, "grad_norm": norm, "tokens": tokens, "epoch": indices.stop / len(self.data)}
        entry |= {"loss_scale": scale.value} if self._uses_loss_scale else {}
        try:
            every = self.routine.eval_every
            if self.held_out and (self.position.step == steps or (every and not self.position.step % every)):
                entry["eval_loss"] = self.position.eval_loss = self._evaluate()
        finally:
            self.metrics.add(entry)
        self._progress.trained(entry, steps)

    def _evaluate(self) -> float:
        data, total = self.held_out, 0.0
        assert data is not None
        with self._progress.task("Evaluating", len(data)) as advance:
            for start in range(
                0, len(data), count := max(self.plan.workload.batch, EVAL_EXAMPLES * (self.plan.mesh.pp == 1))
            ):
                self.signals.check()
                examples = [data[index] for index in range(start, min(start + count, len(data)))]
                total += self.controller.call(worker_calls.evaluate, split_batch(examples, self.plan), advance=advance)[
                    0
                ]
        if not math.isfinite(total):
            raise NotFiniteError(f"The held-out loss is {total}")
        return total / data.report.learned_tokens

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
