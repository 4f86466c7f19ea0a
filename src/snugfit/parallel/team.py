"""Rank 0 leads: it reads the data, plans and reports. For the rest it calls a function on every rank, itself too."""

import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

from snugfit.backends.registry import CPU
from snugfit.parallel.groups import ALONE, Groups, form_groups
from snugfit.parallel.launch import PATIENCE, Seat, joined, started
from snugfit.parallel.sentry import Sentry
from snugfit.spec.errors import SnugfitError
from snugfit.spec.mesh import Mesh
from snugfit.spec.progress import QUIET, Progress

T = TypeVar("T")
Errors = tuple[type[Exception], ...]


@dataclass
class Member:
    """What a rank keeps between calls."""

    seat: Seat = field(default_factory=Seat)
    device: torch.device = CPU
    progress: Progress = QUIET
    groups: Groups = ALONE
    work: Any = None
    signalled: Callable[[], bool] = lambda: False  # whether this rank has been asked to stop
    stack: ExitStack = field(default_factory=ExitStack)  # closed when the team breaks up


@dataclass(frozen=True)
class _Order:
    """With no function it is the last, and has the leader's result or its error."""

    function: Callable[..., Any] | None
    arguments: tuple[Any, ...]
    shared: Errors = ()


class Team:
    """A team of one until it `join`s torchrun's ranks or `start`s its own."""

    def __init__(self, progress: Progress = QUIET) -> None:
        self.member = Member(progress=progress)
        self.sentry: Sentry | None = None
        self._stack, self._calling, self._result = ExitStack(), False, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with self._stack, self.member.stack:
            if self.sentry is None or self.member.seat.rank:
                return
            if not self._calling and not self.sentry.failure:
                stopped = error if error is None or isinstance(error, SnugfitError) else SnugfitError("Rank 0 stopped.")
                self.sentry.stop()
                self._send(_Order(None, (self._result, stopped)))
            elif error and not self.sentry.failure:
                self.sentry.blame(SnugfitError("it was interrupted."))

    @property
    def size(self) -> int:
        return self.member.seat.size

    def join(self, seat: Seat, device: torch.device) -> None:
        self.sentry = self._stack.enter_context(joined(seat, device))
        self.member.seat, self.member.device = seat, device
        self.member.progress = QUIET if seat.rank else self.member.progress

    def start(self, mesh: Mesh, devices: Sequence[torch.device], threads: int) -> None:
        """Gives each rank its place. Unless they are there already, it first starts one on each of the `devices`."""
        if mesh.size == 1:
            return
        if self.sentry is None:
            self.sentry = self._stack.enter_context(started(devices, threads))
            self.member.seat, self.member.device = Seat(0, mesh.size, mesh.size), devices[0]
        self.call(_take_place, mesh, threads)

    def call(self, function: Callable[..., T], *arguments: Any, shared: Errors = (), **own: Any) -> list[T]:
        """Each rank's `function(member, *arguments)`. Only the leader's gets the keywords.

        An error ends the team, unless it is of a `shared` kind, which every rank raises at the same point.
        """
        if self.sentry is None:
            return [function(self.member, *arguments, **own)]
        self._calling, results = True, [None] * self.size
        try:
            self._send(_Order(function, arguments, shared))
            result, error = self._obey(_Order(function, arguments, shared), own)
            dist.gather_object(result, results)
        except Exception as failure:
            raise self.sentry.blame(failure).error() from failure
        self._calling = False
        if error:
            raise error
        return results  # type: ignore[return-value]

    def conclude(self, result: T) -> T:
        """What `follow` returns on the other ranks."""
        self._result = result  # type: ignore[assignment]
        return result

    def follow(self, verbose: bool = False) -> Any:
        assert self.sentry is not None
        try:
            while (order := self._send(None)).function:
                dist.gather_object(self._obey(order, {})[0])
        except Exception as failure:
            if self.sentry.blame(failure).rank == self.member.seat.rank and verbose:
                traceback.print_exc()
            threading.Event().wait()  # the sentry ends the process
        self.sentry.stop()
        result, error = order.arguments
        if error:
            raise error
        return result

    def _obey(self, order: _Order, own: dict[str, Any]) -> tuple[Any, Exception | None]:
        assert order.function is not None
        try:
            return order.function(self.member, *order.arguments, **own), None
        except order.shared as error:
            return None, error

    def _send(self, order: _Order | None) -> _Order:
        held: list[Any] = [order]
        dist.broadcast_object_list(held, src=0, device=CPU)
        received: _Order = order or held[0]
        return received


def _take_place(member: Member, mesh: Mesh, threads: int) -> None:
    member.stack.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(threads)
    member.groups = form_groups(mesh, member.device, member.seat.per_host, PATIENCE)
