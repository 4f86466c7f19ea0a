"""Spawns ranks on this machine, with this process as rank 0. They meet in a file store, and talk over loopback."""

import os
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired

import torch
import torch.distributed as dist

from snugfit.distributed import world
from snugfit.distributed.failure import Failure
from snugfit.distributed.peers import Peer
from snugfit.distributed.watchdog import POLL_SECONDS, Watchdog
from snugfit.spec.errors import InputError

EXIT_SECONDS = 10  # to wait for a killed rank, which a hung driver can keep from ever exiting


@contextmanager
def started(devices: Sequence[torch.device], threads: int) -> Iterator[Watchdog]:
    """There is a rank for each of the `devices`, and this process has the first."""
    if dist.is_available() and dist.is_initialized():
        raise InputError("This process is in a process group already, so snugfit cannot start ranks of its own.")
    children: list[Popen[bytes]] = []

    def unblock(failure: Failure) -> None:
        for child in children:
            child.kill()  # which also ends any gloo collective that rank 0 waits in
        world.abort(devices[0])

    with tempfile.TemporaryDirectory(prefix="snugfit-") as folder, _environment(world.loopback(devices[0])):
        store, watchdog = dist.FileStore(str(Path(folder, "store"))), Watchdog(0, [], unblock)
        try:
            for rank, device in enumerate(devices[1:], 1):
                ours, theirs = socket.socketpair()
                with theirs:
                    children.append(
                        child := _start([folder, str(rank), str(len(devices)), str(device)], theirs, threads)
                    )
                watchdog.peers.append(Peer(rank, ours, child.pid, child))
            watchdog.start()
            while not store.check([f"ready/{rank}" for rank in range(1, len(devices))]):
                watchdog.check()
                time.sleep(POLL_SECONDS / 5)
            _init_world(watchdog, store, devices)
            yield watchdog
        finally:
            watchdog.stop()
            _kill_all(children)
            world.abort(devices[0])
            world.leave()


def _start(arguments: list[str], connection: socket.socket, threads: int) -> Popen[bytes]:
    """In a session of its own, so that Ctrl-C reaches only rank 0. It exits when its stdin is closed."""
    line = [sys.executable, "-P", "-m", "snugfit.distributed.worker_main", *arguments, str(connection.fileno())]
    own = {"OMP_NUM_THREADS": str(threads), "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    return Popen(
        line, stdin=PIPE, stdout=DEVNULL, env=os.environ | own, start_new_session=True, pass_fds=[connection.fileno()]
    )


def _init_world(watchdog: Watchdog, store: dist.Store, devices: Sequence[torch.device]) -> None:
    try:
        world.init_world(store, world.RankInfo(0, len(devices), len(devices)), devices[0])
    except RuntimeError as error:
        raise watchdog.blame(error).error() from error


def _kill_all(children: Sequence[Popen[bytes]]) -> None:
    for child in children:
        child.kill()
    for child in children:
        with suppress(TimeoutExpired):
            child.communicate(timeout=EXIT_SECONDS)


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            del os.environ[name]
            os.environ.update({} if value is None else {name: value})
