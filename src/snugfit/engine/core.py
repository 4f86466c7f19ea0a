"""The engine's step: schedule, run the model, sample.

There is no engine thread. A caller that waits for its sequence takes steps for all sequences, one caller at a time.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from snugfit.engine.kv_pool import KVPool
from snugfit.engine.scheduler import Scheduler, next_span
from snugfit.engine.sequence import Sequence
from snugfit.engine.speculative import Speculator
from snugfit.runners.guard import Guard
from snugfit.runners.step import Branch, Runner, Span, Step
from snugfit.spec.errors import SnugfitError
from snugfit.system.workers import torch_threads

POLL_SECONDS = 0.05  # how soon a waiting caller notices that work outside the engine has let go of the model
SHORT_STEP = 16  # tokens


class EngineCore:
    def __init__(self, guard: Guard, runner: Runner, speculator: Speculator | None) -> None:
        self.guard, self.runner, self._speculator = guard, runner, speculator
        self.pool = KVPool(guard.plan, guard.sliding_window)
        self.scheduler = Scheduler(guard.plan, self.pool, guard.rope.is_long)
        self._stepping = False

    def submit(self, sequence: Sequence) -> None:
        self.scheduler.waiting.append(sequence)

    def cancel(self, sequence: Sequence) -> None:
        """Its slot is free at once, or else when the step that another thread is taking ends."""
        sequence.cancelled = not sequence.finished
        sequence.changed.set()
        if self.guard.lock.acquire(blocking=False):
            try:
                if not self._stepping:
                    self._check_and_retire()
            finally:
                self.guard.lock.release()

    def run_until(self, sequence: Sequence, ready: Callable[[], object] = bool) -> None:
        """Until the sequence has ended, or `ready()`."""
        while not (sequence.done or ready()):
            if not self.guard.lock.acquire(blocking=False):
                sequence.changed.wait(POLL_SECONDS)
                sequence.changed.clear()
                continue
            try:
                if not sequence.done:
                    self.step()
            finally:
                self.guard.lock.release()
        for other in self.scheduler.running[:]:  # so that one of their callers takes the next step
            other.changed.set()

    def step(self) -> None:
        """Call it with the guard's lock. An error in the forward pass becomes that of every running sequence."""
        if self._stepping:  # this is a fork's child, and another thread was in the middle of a step
            self._abort(SnugfitError("The process forked during this answer."))
        self._stepping = True
        try:
            self._retire()
            # Decided once: a request that another thread submits meanwhile must not start before the model is checked.
            self._check_model(admitting := self.scheduler.can_admit)
            if work := self._schedule(admitting):
                step = self.pool.step([(sequence.slot, span) for sequence, span in work if sequence.slot])
                with self._threads(step), torch.no_grad():
                    outputs = self.runner.execute(step)
                    for (sequence, span), logits in zip(work, outputs, strict=True):
                        self._sample(sequence, span, logits)
            self._check_and_retire()
        except Exception as error:
            if not self.scheduler.running:
                raise
            self._abort(error)
        except BaseException:
            self._abort(SnugfitError("The engine was interrupted."))
            raise
        finally:
            self._stepping = False

    def _threads(self, step: Step) -> AbstractContextManager[None]:
        """Fewer beside a busy process, for a short step of a model whose results do not depend on their count.

        Threads that wait for the disk queue for a core as they wake, which would look the same.
        """
        most, tokens = torch.get_num_threads(), sum(len(span.tokens) for span in step.spans)
        plan = self.guard.plan
        governed = tokens <= SHORT_STEP and (plan.page_cache or not plan.streamed) and self.runner.all_native
        threads = self.guard.governor.threads(most) if governed else most
        return nullcontext() if threads == most else torch_threads(threads)

    def _check_model(self, due: bool) -> None:
        """Due when a sequence starts or ends. Keys and values are not reused once the model has changed."""
        if due and self.runner.refresh(self._give_back):
            self.pool.forget_tokens()

    def _check_and_retire(self) -> None:
        self._check_model(any(each.done for each in self.scheduler.running))
        self._retire()

    def _schedule(self, admitting: bool) -> list[tuple[Sequence, Span]]:
        work = [(sequence, next_span(sequence, 1)) for sequence in self.scheduler.decoding()]
        if work and self._speculator:
            work = self._speculator.extend(work, self.runner.takes_branches)
        used = sum(len(span.tokens) + len(span.branches) for _, span in work)
        return work + self.scheduler.prefills(max(self.guard.plan.step_tokens - used, 0), admitting)

    def _sample(self, sequence: Sequence, span: Span, logits: Tensor) -> None:
        """Appends a token, and one more for each draft token that turns out to be the sample."""
        slot, tokens = sequence.slot, sequence.tokens
        if slot is None or span.length < len(tokens):  # a chunk in the middle of a prompt
            return
        try:
            for row, drafted in enumerate([*span.tokens[len(span.tokens) - span.outputs + 1 :], None]):
                if sequence.sample(logits[row]) != drafted or sequence.done:
                    break
                sequence.accepted_tokens += 1
            if not sequence.done and (picked := Branch(len(tokens) - 1, tokens[-1])) in span.branches:
                sequence.accepted_tokens += 1
                self.pool.follow(slot, index := span.branches.index(picked), picked)
                sequence.sample(logits[span.outputs + index])
        except Exception as error:  # it harms no other sequence
            sequence.fail(error)
        finally:
            del slot.tokens[max(len(tokens) - 1, slot.floor) :]  # rejected draft tokens

    def _give_back(self) -> bool:
        """Lets `model.generate` have the KV memory, unless a sequence is still running."""
        if all(sequence.done for sequence in self.scheduler.running) and not self._stepping:
            self._retire()
            self.pool.clear()
            return True
        return False

    def _retire(self) -> None:
        for sequence in self.scheduler.retire():
            sequence.sampler.clear()
            if self._speculator:
                self._speculator.release(sequence)

    def _abort(self, error: BaseException) -> None:
        for sequence in self.scheduler.running:
            sequence.slot = None
            if not sequence.finished:
                sequence.fail(error)
        self._retire()
        self.pool.clear()
