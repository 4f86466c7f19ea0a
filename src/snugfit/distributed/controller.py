"""Rank 0 is the controller: it reads the data, plans and reports, and calls functions (RPC) on every rank."""

import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import torch

from snugfit.backends.registry import CPU
from snugfit.distributed import broadcast, remote_calls, wire
from snugfit.distributed.failure import public_error, public_name
from snugfit.distributed.groups import ALONE, Groups, form_groups
from snugfit.distributed.notices import Notices
from snugfit.distributed.spawn import started
from snugfit.distributed.torchrun import joined
from snugfit.distributed.watchdog import INTERRUPTED, Watchdog
from snugfit.distributed.world import COLLECTIVE_TIMEOUT, RankInfo
from snugfit.spec.errors import SnugfitError
from snugfit.spec.mesh import Mesh
from snugfit.spec.progress import QUIET, Progress

T = TypeVar("T")
Errors = tuple[type[Exception], ...]


@dataclass
class Worker:
    """What a rank keeps between calls."""

    rank_info: RankInfo = field(default_factory=RankInfo)
    device: torch.device = CPU
    progress: Progress = QUIET
    groups: Groups = ALONE
    work: Any = None
    keeps_model: bool = False  # it holds a model that the program keeps using after the job
    signalled: Callable[[], bool] = lambda: False  # whether this rank has been asked to stop
    stack: ExitStack = field(default_factory=ExitStack)  # closed when the job ends


class Controller:
    """Runs calls in this process alone, until it `join`s torchrun's ranks or `start`s its own.

    A call is two broadcasts: the function's name with the errors that every rank may raise, then its
    arguments. The final call has no name, and its arguments are rank 0's result and error.
    """

    def __init__(self, progress: Progress = QUIET) -> None:
        self.worker = Worker(progress=progress)
        self.watchdog: Watchdog | None = None
        self._stack, self._notices = ExitStack(), Notices()
        self._calling, self._joined, self._result = False, False, None

    def __enter__(self) -> Self:
        self._stack.enter_context(self._notices.noting())
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with self._stack, self.worker.stack:
            if self.watchdog is None:
                return
            self.watchdog.keeps_model = self.worker.keeps_model and error is None
            if self._calling or self.watchdog.failure:
                self.watchdog.blame(SnugfitError(INTERRUPTED))  # which counts only if nothing has failed
            elif self._joined and not self.worker.rank_info.rank:
                self._send_final_call(self.watchdog, error)

    @property
    def size(self) -> int:
        return self.worker.rank_info.size

    def join(self, rank_info: RankInfo, device: torch.device) -> None:
        self.watchdog, self._joined = self._stack.enter_context(joined(rank_info, device)), True
        self.worker.rank_info, self.worker.device = rank_info, device
        self.worker.progress = QUIET if rank_info.rank else self.worker.progress

    def start(self, mesh: Mesh, devices: Sequence[torch.device], threads: int) -> None:
        """Forms the mesh's process groups. Unless the ranks exist already, it first spawns one for each device."""
        if mesh.size == 1:
            return
        if self.watchdog is None:
            self.watchdog = self._stack.enter_context(started(devices, threads))
            self.worker.rank_info, self.worker.device = RankInfo(0, mesh.size, mesh.size), devices[0]
        self.call(_join_mesh, mesh, threads)

    def call(self, function: Callable[..., T], *arguments: Any, shared: Errors = (), **keywords: Any) -> list[T]:
        """Each rank's `function(worker, *arguments)`, which must be `@remote`. Only rank 0 gets the keywords.

        An error ends the job, unless it is of a `shared` kind, which every rank raises at the same point.
        """
        name = remote_calls.name_of(function)
        if self.watchdog is None:
            return [function(self.worker, *arguments, **keywords)]
        self.watchdog.check()
        self._calling = True
        try:
            self._send_call(name, [kind.__name__ for kind in shared], arguments)
            result, error = self._run_call(function, arguments, keywords, [kind.__name__ for kind in shared])
            replies = [wire.decode(reply) for reply in broadcast.gather(wire.encode(None))[1:]]
        except Exception as failure:
            raise self.watchdog.blame(failure).error() from failure
        self._calling = False
        for notice in (notice for _, notices in replies for notice in notices):
            self._notices.repeat(notice)
        if error:
            raise error
        return [result, *(theirs for theirs, _ in replies)]

    def conclude(self, result: T) -> T:
        """Sets the result that `follow` returns on the other ranks."""
        self._result = result  # type: ignore[assignment]
        return result

    def follow(self, verbose: bool = False) -> Any:
        """Serves rank 0's calls. If `verbose`, a failure that began here is printed with its traceback."""
        assert self.watchdog is not None
        self._calling = True
        try:
            while (header := wire.decode(broadcast.broadcast(None)))[0] is not None:
                broadcast.gather(self._reply(self.watchdog, header[0], header[1], broadcast.broadcast(None)))
            result, error = wire.decode(broadcast.broadcast(None))
            broadcast.gather(wire.encode(None))
        except Exception as failure:
            if (first := self.watchdog.blame(failure)).rank == self.worker.rank_info.rank and verbose:
                with suppress(OSError):
                    traceback.print_exc()
            raise first.error() from failure
        self._calling = False
        if error:
            raise public_error(error[0])(error[1])
        return result

    def _send_call(self, name: str | None, shared: list[str], arguments: Sequence[Any]) -> None:
        for message in (wire.encode([name, shared]), wire.encode(arguments)):
            broadcast.broadcast(message)

    def _reply(self, watchdog: Watchdog, name: str, shared: list[str], arguments: bytearray) -> bytearray:
        watchdog.stall.armed = True
        with self._notices.collecting() as notices:
            result, _ = self._run_call(remote_calls.named(name), wire.decode(arguments), {}, shared)
        watchdog.stall.armed = False
        return wire.encode([result, notices])

    def _run_call(
        self, function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any], shared: list[str]
    ) -> tuple[Any, Exception | None]:
        try:
            return function(self.worker, *arguments, **keywords), None
        except Exception as error:
            if not any(kind.__name__ in shared for kind in type(error).__mro__):
                raise
            return None, error

    def _send_final_call(self, watchdog: Watchdog, error: BaseException | None) -> None:
        """Sends the final call. If a rank fails to receive it, rank 0's own result or error still stands."""
        stopped = error if isinstance(error, SnugfitError) else SnugfitError("Rank 0 stopped.")
        try:
            self._send_call(None, [], [self._result, [public_name(stopped), str(stopped)] if error else None])
            broadcast.gather(wire.encode(None))
        except Exception as failure:
            watchdog.blame(failure)


@remote_calls.remote
def _join_mesh(worker: Worker, mesh: Mesh, threads: int) -> None:
    worker.stack.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(threads)
    worker.groups = form_groups(mesh, worker.device, worker.rank_info.per_host, COLLECTIVE_TIMEOUT)
