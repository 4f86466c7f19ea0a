"""Joins the ranks that torchrun started."""

import atexit
import itertools
import os
import socket
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import psutil
import torch
import torch.distributed as dist

from snugfit.distributed import peers, world
from snugfit.distributed.failure import Failure
from snugfit.distributed.rendezvous import connect
from snugfit.distributed.watchdog import NOTICE_SECONDS, POLL_SECONDS, Watchdog
from snugfit.distributed.world import RankInfo
from snugfit.spec.errors import InputError

LOOPBACK = "127.0.0.1"
REPORT_SECONDS = 5  # that the other ranks wait for rank 0 to report a failure and leave
_JOINS = itertools.count()
_OWN_GROUP: list[object] = []  # the process group, if it was made here and not by the program


def torchrun_rank() -> RankInfo | None:
    names = "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"
    if not all(os.environ.get(name, "").isdigit() for name in (*names, "MASTER_PORT")):
        return None
    rank_info = RankInfo(*(int(os.environ[name]) for name in names))
    if rank_info.size % rank_info.per_host:
        raise InputError("Every host must run as many ranks: give torchrun the same --nproc-per-node on each.")
    return rank_info if rank_info.size > 1 else None


@contextmanager
def joined(rank_info: RankInfo, device: torch.device) -> Iterator[Watchdog]:
    """Unless a rank fails, the process group stays, as the program may have made it or may use it."""
    if dist.is_initialized() and "cpu:" not in dist.get_backend_config():
        raise InputError('This program\'s process group has no backend for the host. Make it with "cpu:gloo,..." too.')
    if _on_one_machine(rank_info):
        os.environ.update(world.loopback(device))  # for good, since a device's library connects when it is first used
    store = dist.PrefixStore(
        f"snugfit/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_JOINS)}", _store(rank_info)
    )

    def unblock(failure: Failure) -> None:
        frozen = next((peer.process for peer in watchdog.peers if peer.rank == failure.rank), None)
        _handle_silent_rank(failure, rank_info, frozen, watchdog.keeps_model)
        world.abort_gloo()
        world.abort(device)

    watchdog = Watchdog(rank_info.rank, connect(store, rank_info, _Arrivals(rank_info).pause), unblock)
    watchdog.start()
    try:
        _init_world(watchdog, store, rank_info, device)
        yield watchdog
    finally:
        _disconnect(watchdog, rank_info)


def _on_one_machine(rank_info: RankInfo) -> bool:
    return rank_info.per_host == rank_info.size or os.environ.get("MASTER_ADDR") in (LOOPBACK, "localhost", "::1")


@cache
def _store(rank_info: RankInfo) -> dist.Store:
    """torchrun's store, or the program's. If there is neither, rank 0 hosts one."""
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" or dist.is_initialized():
        return dist.TCPStore(host, port, timeout=world.COLLECTIVE_TIMEOUT)
    listener = None
    if _on_one_machine(rank_info):  # left to itself, the store would listen on every interface
        host, listener = LOOPBACK, None if rank_info.rank else socket.create_server((LOOPBACK, port)).detach()
    return dist.TCPStore(
        host,
        port,
        is_master=not rank_info.rank,
        timeout=world.COLLECTIVE_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener,
    )


def _init_world(watchdog: Watchdog, store: dist.Store, rank_info: RankInfo, device: torch.device) -> None:
    if dist.is_initialized():
        return
    try:
        world.init_world(store, rank_info, device)
    except Exception as error:
        raise watchdog.blame(error).error() from error
    _OWN_GROUP[:] = [dist.group.WORLD]
    atexit.register(_leave)


def _leave() -> None:
    if _OWN_GROUP and _OWN_GROUP.pop() is dist.group.WORLD:
        world.leave()


def _disconnect(watchdog: Watchdog, rank_info: RankInfo) -> None:
    watchdog.release_signals()
    if watchdog.keeps_model and not watchdog.failure:
        atexit.register(watchdog.stop)
        return
    if watchdog.failure and rank_info.rank:
        # torchrun ends all ranks as soon as one exits, so rank 0 is given time to say what happened.
        (rank0,), deadline = watchdog.peers, time.monotonic() + REPORT_SECONDS
        while not (rank0.left or rank0.closed) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS / 5)
        time.sleep(NOTICE_SECONDS)
    watchdog.stop()
    if watchdog.failure:
        _leave()  # so that the program's next job makes a group that works


def _handle_silent_rank(
    failure: Failure, rank_info: RankInfo, process: psutil.Process | None, keeps_model: bool = False
) -> None:
    """For a dead or frozen rank: prints the failure if it was its host's first rank, and kills it at exit."""
    first = rank_info.rank - rank_info.rank % rank_info.per_host
    if (
        failure.silent
        and rank_info.rank == first + (failure.rank == first)
        and (keeps_model or rank_info.rank != first)
    ):
        failure.announce()
    if failure.silent and process:
        atexit.register(_kill, process)  # torchrun would wait 30 seconds for it to obey SIGTERM


def _kill(process: psutil.Process) -> None:
    with suppress(psutil.Error):
        process.kill()


class _Arrivals:
    """A rank that has not connected sends no heartbeats yet, but on this host it can be seen to be stopped."""

    def __init__(self, rank_info: RankInfo) -> None:
        self._rank_info, self._pauses, self._stopped_seconds = rank_info, 0, Counter[psutil.Process]()

    def pause(self) -> None:
        time.sleep(1 / 50)
        self._pauses += 1
        if self._pauses % 50 or "TORCHELASTIC_RUN_ID" not in os.environ:
            return
        with suppress(psutil.Error, KeyError):
            stopped = [
                each for each in psutil.Process(os.getppid()).children() if each.status() == psutil.STATUS_STOPPED
            ]
            self._stopped_seconds = Counter({each: self._stopped_seconds[each] + 1 for each in stopped})
            for process in (each for each in stopped if self._stopped_seconds[each] >= peers.IDLE_SECONDS):
                failure = peers.silent_for(int(process.environ()["RANK"]), peers.IDLE_SECONDS)
                _handle_silent_rank(failure, self._rank_info, process)
                raise failure.error()
