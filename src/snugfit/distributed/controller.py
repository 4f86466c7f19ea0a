"""Rank 0 leads: it reads the data, plans and reports. For the rest it calls a function on every rank, itself too."""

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
from snugfit.distributed.world import PATIENCE, RankInfo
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
    lasting: bool = False  # it has a model that the program goes on to use
    signalled: Callable[[], bool] = lambda: False  # whether this rank has been asked to stop
    stack: ExitStack = field(default_factory=ExitStack)  # closed when the team breaks up


class Controller:
    """A team of one until it `join`s torchrun's ranks or `start`s its own.

    An order is two messages: the name of a call with those of the errors that it may raise on every rank, and its
    arguments. The last order has no name, and has the leader's result and its error as arguments.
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
            self.watchdog.lasting = self.worker.lasting and error is None
            if self._calling or self.watchdog.failure:
                self.watchdog.blame(SnugfitError(INTERRUPTED))  # which counts only if nothing has failed
            elif self._joined and not self.worker.rank_info.rank:
                self._dismiss(self.watchdog, error)

    @property
    def size(self) -> int:
        return self.worker.rank_info.size

    def join(self, rank_info: RankInfo, device: torch.device) -> None:
        self.watchdog, self._joined = self._stack.enter_context(joined(rank_info, device)), True
        self.worker.rank_info, self.worker.device = rank_info, device
        self.worker.progress = QUIET if rank_info.rank else self.worker.progress

    def start(self, mesh: Mesh, devices: Sequence[torch.device], threads: int) -> None:
        """Gives each rank its place. Unless they are there already, it first starts one on each of the `devices`."""
        if mesh.size == 1:
            return
        if self.watchdog is None:
            self.watchdog = self._stack.enter_context(started(devices, threads))
            self.worker.rank_info, self.worker.device = RankInfo(0, mesh.size, mesh.size), devices[0]
        self.call(_take_place, mesh, threads)

    def call(self, function: Callable[..., T], *arguments: Any, shared: Errors = (), **own: Any) -> list[T]:
        """Each rank's `function(member, *arguments)`, which must be `@remote`. Only the leader's gets the keywords.

        An error ends the team, unless it is of a `shared` kind, which every rank raises at the same point.
        """
        name = remote_calls.name_of(function)
        if self.watchdog is None:
            return [function(self.worker, *arguments, **own)]
        self.watchdog.check()
        self._calling = True
        try:
            self._order(name, [kind.__name__ for kind in shared], arguments)
            result, error = self._obey(function, arguments, own, [kind.__name__ for kind in shared])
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
        """What `follow` returns on the other ranks."""
        self._result = result  # type: ignore[assignment]
        return result

    def follow(self, verbose: bool = False) -> Any:
        """Does as the leader says. If `verbose`, a failure that began here is printed with its traceback."""
        assert self.watchdog is not None
        self._calling = True
        try:
            while (heading := wire.decode(broadcast.broadcast(None)))[0] is not None:
                broadcast.gather(self._reply(self.watchdog, heading[0], heading[1], broadcast.broadcast(None)))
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

    def _order(self, name: str | None, shared: list[str], arguments: Sequence[Any]) -> None:
        for message in (wire.encode([name, shared]), wire.encode(arguments)):
            broadcast.broadcast(message)

    def _reply(self, watchdog: Watchdog, name: str, shared: list[str], arguments: bytearray) -> bytearray:
        watchdog.stall.armed = True
        with self._notices.collecting() as notices:
            result, _ = self._obey(remote_calls.named(name), wire.decode(arguments), {}, shared)
        watchdog.stall.armed = False
        return wire.encode([result, notices])

    def _obey(
        self, function: Callable[..., Any], arguments: Sequence[Any], own: dict[str, Any], shared: list[str]
    ) -> tuple[Any, Exception | None]:
        try:
            return function(self.worker, *arguments, **own), None
        except Exception as error:
            if not any(kind.__name__ in shared for kind in type(error).__mro__):
                raise
            return None, error

    def _dismiss(self, watchdog: Watchdog, error: BaseException | None) -> None:
        """Sends the last order. If a rank fails to take it, the leader's own result or error still stands."""
        stopped = error if isinstance(error, SnugfitError) else SnugfitError("Rank 0 stopped.")
        try:
            self._order(None, [], [self._result, [public_name(stopped), str(stopped)] if error else None])
            broadcast.gather(wire.encode(None))
        except Exception as failure:
            watchdog.blame(failure)


@remote_calls.remote
def _take_place(worker: Worker, mesh: Mesh, threads: int) -> None:
    worker.stack.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(threads)
    worker.groups = form_groups(mesh, worker.device, worker.rank_info.per_host, PATIENCE)
