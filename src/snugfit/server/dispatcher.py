"""Runs the engine on the main thread, for requests that another thread receives."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue

from snugfit.engine.answer_parser import Delta
from snugfit.engine.engine import Engine
from snugfit.engine.request import Reply, Request
from snugfit.engine.sampler import Logprobs
from snugfit.planner.text_memory import answer_bytes
from snugfit.server.metrics import Metrics
from snugfit.server.queries import Query

POST_SECONDS = 0.025  # between a stream's chunks at least, since each takes a core from the kernel for a while


@dataclass(frozen=True)
class Update:
    """What is new in one of a query's answers. The last has the whole `reply`."""

    index: int
    deltas: list[Delta]
    logprobs: list[Logprobs]
    reply: Reply | None


class Job:
    """Make it on the event loop, which reads its `updates`."""

    def __init__(self, query: Query) -> None:
        self.query, self.arrival = query, time.perf_counter()
        self.updates: asyncio.Queue[Update | Exception] = asyncio.Queue()
        self.unstarted = deque(enumerate(query.choices()))
        self._loop = asyncio.get_running_loop()

    def post(self, update: Update | Exception) -> None:
        with suppress(RuntimeError):  # the loop has closed, so nobody waits for it
            self._loop.call_soon_threadsafe(self.updates.put_nowait, update)


@dataclass(eq=False)
class _Running:
    job: Job
    index: int
    request: Request
    tokens: int = 0  # that have been reported
    reported: float = 0.0  # when


@dataclass(eq=False)
class Dispatcher:
    """First come, first served. An answer starts when a slot is free, so one that waits holds only its prompt."""

    engine: Engine
    metrics: Metrics
    _inbox: SimpleQueue[Callable[[], object]] = field(default_factory=SimpleQueue)
    _waiting: deque[Job] = field(default_factory=deque)
    _running: list[_Running] = field(default_factory=list)
    _begun: set[Job] = field(default_factory=set)  # whose answers take memory, until their clients have them

    def submit(self, job: Job) -> None:
        """Any thread may call it, like the next two."""
        self._inbox.put(partial(self._waiting.append, job))

    def leave(self, job: Job) -> None:
        """Ends its answers, if they still run, and frees what it held."""
        self._inbox.put(partial(self._drop, job))

    def wake(self) -> None:
        self._inbox.put(lambda: None)

    def turn(self) -> None:
        """Takes a step, or else waits for something to do."""
        self._admit()
        self.metrics.observe_queue(len(self._running), len(self._waiting))
        if not self._running:
            self._inbox.get()()
        else:
            self._step()
        while not self._inbox.empty():
            self._inbox.get()()

    def abort(self, error: Exception) -> None:
        while not self._inbox.empty():
            self._inbox.get()()
        for job in {*self._waiting, *(each.job for each in self._running)}:
            self._fail(job, error)

    def _admit(self) -> None:
        workload = self.engine.plan.workload
        while self._waiting and len(self._running) < workload.batch:
            if sum(job.query.answer_bytes for job in self._begun | {self._waiting[0]}) > answer_bytes(workload):
                return
            self._begun.add(job := self._waiting[0])
            index, choice = job.unstarted.popleft()
            if not job.unstarted:
                self._waiting.popleft()
            try:
                self._running.append(_Running(job, index, self.engine.start(*choice)))
            except Exception as error:
                self._fail(job, error)

    def _step(self) -> None:
        try:
            self.engine.step()
        except Exception as error:  # none of the answers could start
            for job in {each.job for each in self._running}:
                self._fail(job, error)
        for each in self._running[:]:
            try:
                if each in self._running:  # unless another answer of its job has failed
                    self._report(each)
            except Exception as error:
                self._fail(each.job, error)

    def _report(self, running: _Running) -> None:
        request, job, before = running.request, running.job, running.tokens
        reply = request.result() if request.sequence.done else None
        if not reply and time.perf_counter() < running.reported + POST_SECONDS:
            return
        running.tokens, deltas = len(request.answer.ids), [*request.answer.deltas]
        request.answer.deltas.clear()
        if running.tokens > before:
            self.metrics.observe_tokens(running.tokens - before, None if before else time.perf_counter() - job.arrival)
        if reply:
            self._running.remove(running)
            self.metrics.observe_reply(reply)
        logprobs = request.sequence.sampler.logprobs[before:]
        if reply or (job.query.stream and (deltas or logprobs)):
            running.reported = time.perf_counter()
            job.post(Update(running.index, deltas, logprobs, reply))

    def _fail(self, job: Job, error: Exception) -> None:
        self._drop(job)
        job.post(error)

    def _drop(self, job: Job) -> None:
        for each in [each for each in self._running if each.job is job]:
            each.request.cancel()
            self._running.remove(each)
        if job in self._waiting:
            self._waiting.remove(job)
        self._begun.discard(job)
