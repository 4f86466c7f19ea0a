"""Threads that take independent jobs from a queue, and run each with one of torch's threads.

OpenMP splits every operation evenly and spins at its end, so one descheduled thread holds up all the others. Here a
slow thread only takes fewer jobs. And a job's result cannot depend on how many threads there are.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from snugfit.system.cores import restoring_threads
from snugfit.system.forks import stop_workers

T = TypeVar("T")


@dataclass(frozen=True)
class Workers:
    """Without a pool, the caller does every job itself. Jobs run without gradients, and must not start others."""

    count: int = 1
    _pool: ThreadPoolExecutor | None = None
    _turns: AbstractContextManager[object] = field(default_factory=suppress)

    def at_most(self, count: int) -> "Workers":
        """The same threads, of which only `count` work at a time."""
        return self if count >= self.count else Workers(count, self._pool, threading.Semaphore(count))

    def run(self, jobs: Iterable[Callable[[], object]]) -> None:
        """Does every job, in any order. The caller takes part, so short jobs do not wait for a thread to wake."""
        queue = deque(jobs)

        def drain() -> None:
            try:
                while (job := _take(queue)) is not None:
                    job()
            finally:
                queue.clear()

        helpers = [self._submit(drain) for _ in range(min(self.count, len(queue)) - 1)]
        try:
            with torch.no_grad():
                drain()
        finally:
            started = _settle(helpers)
        for helper in started:
            helper.result()

    def results(self, jobs: Iterable[Callable[[], T]]) -> Generator[T, None, None]:
        """Each job's result, in order. At most two for each thread are made ahead."""
        if self.count == 1:
            yield from (self._work(job, torch.is_inference_mode_enabled()) for job in jobs)
            return
        ahead: deque[Future[T]] = deque()
        try:
            for job in jobs:
                ahead.append(self._submit(job))
                if len(ahead) > 2 * self.count:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        finally:
            _settle(ahead)

    def _submit(self, job: Callable[[], T]) -> Future[T]:
        assert self._pool is not None
        return self._pool.submit(self._work, job, torch.is_inference_mode_enabled())

    def _work(self, job: Callable[[], T], inference: bool) -> T:
        with self._turns, torch.inference_mode(inference), torch.no_grad():
            return job()


CALLER = Workers()


@contextmanager
def single_threaded_workers() -> Iterator[Workers]:
    """As many workers as torch has threads.

    Meanwhile the caller's own operations are like theirs: on one thread, without autocast.
    """
    count = torch.get_num_threads()
    stop_workers()
    pool = ThreadPoolExecutor(count, "snugfit-worker", _use_one_thread)
    with torch_threads(1), torch.autocast("cpu", enabled=False), pool:
        yield Workers(count, pool)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    with restoring_threads():
        torch.set_num_threads(count)
        yield


def _use_one_thread() -> None:
    torch.get_num_threads()  # a thread's first call sets its count, and would undo ours
    torch.set_num_threads(1)


def _take(queue: deque[T]) -> T | None:
    try:
        return queue.popleft()
    except IndexError:
        return None


def _settle(futures: Iterable[Future[T]]) -> list[Future[T]]:
    """Cancels those that have not started, waits for the others, and returns them."""
    started = [future for future in futures if not future.cancel()]
    wait(started)
    return started
