"""Brings ranks together: those that torchrun started, or processes that this one starts on its own machine."""

import atexit
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

import torch
import torch.distributed as dist

from snugfit.backends.registry import CPU, backend_for
from snugfit.parallel.sentry import POLL_SECONDS, Failure, Sentry
from snugfit.spec.errors import InputError

PATIENCE = timedelta(days=30)  # a rank may wait for a person. It is the sentry that notices a dead one.
_JOINS = itertools.count()


@dataclass(frozen=True)
class Seat:
    rank: int = 0
    size: int = 1
    per_host: int = 1


def torchrun_seat() -> Seat | None:
    names = "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"
    if not all(os.environ.get(name, "").isdigit() for name in (*names, "MASTER_PORT")):
        return None
    seat = Seat(*(int(os.environ[name]) for name in names))
    if seat.size % seat.per_host:
        raise InputError("Every host must run as many ranks: give torchrun the same --nproc-per-node on each.")
    return seat if seat.size > 1 else None


def _init_group(device: torch.device, **options: object) -> None:
    """Gloo carries what is on the host, such as the leader's orders."""
    backend = backend_for(device)
    if backend.collective is None or not dist.is_available():
        raise InputError(f"This torch has no collectives for {device.type} devices, so it cannot run several ranks.")
    if device != CPU:
        backend.module.set_device(device.index)
    names = "gloo" if device == CPU else f"cpu:gloo,{device.type}:{backend.collective}"
    dist.init_process_group(names, timeout=PATIENCE, **options)  # type: ignore[arg-type]


@contextmanager
def joined(seat: Seat, device: torch.device) -> Iterator[Sentry]:
    """The process group stays, as the program that torchrun runs may have made it or may use it."""
    if not dist.is_initialized():
        _init_group(device)
        atexit.register(_leave)
    if "cpu:" not in dist.get_backend_config():
        raise InputError('This program\'s process group has no backend for the host. Make it with "cpu:gloo,..." too.')
    own = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(seconds=60))
    prefix = f"snugfit/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_JOINS)}"

    def speaks(failure: Failure) -> bool:
        """Once on each host."""
        first = seat.rank - seat.rank % seat.per_host
        return seat.rank == first + (failure.rank == first and "sign of life" in failure.cause)

    sentry = Sentry(dist.PrefixStore(prefix, own), seat.rank, speaks)
    dist.all_reduce(torch.zeros(1))  # so that none listens before all are there
    sentry.unblock = None if device == CPU else _abort
    sentry.start(watched=(seat.rank + 1) % seat.size)
    try:
        yield sentry
    finally:
        sentry.stop()


@contextmanager
def started(devices: Sequence[torch.device], threads: int) -> Iterator[Sentry]:
    """This process is rank 0, on the first device. The ranks meet through a file, and talk over loopback."""
    if dist.is_available() and dist.is_initialized():
        raise InputError("This process is in a process group already, so snugfit cannot start ranks of its own.")
    children: list[Popen[bytes]] = []
    loopback = {backend_for(device).socket_variable: "lo" for device in (CPU, devices[0])}
    with tempfile.TemporaryDirectory(prefix="snugfit-") as folder, _environment(loopback):
        store = dist.FileStore(str(Path(folder, "store")))
        sentry = Sentry(store, 0, lambda failure: True, children)
        try:
            for rank, device in enumerate(devices[1:], 1):
                line = [
                    sys.executable,
                    "-P",
                    "-m",
                    "snugfit.parallel.rank",
                    folder,
                    str(rank),
                    str(len(devices)),
                    str(device),
                ]
                own = {"OMP_NUM_THREADS": str(threads), "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
                # In a session of its own, so that Ctrl-C reaches the leader alone. It ends when its input does.
                children.append(Popen(line, stdin=PIPE, stdout=DEVNULL, env=os.environ | own, start_new_session=True))
            sentry.unblock = None if devices[0] == CPU else _abort
            sentry.start()
            while not sentry.failure and not store.check([f"ready/{rank}" for rank in range(1, len(devices))]):
                time.sleep(POLL_SECONDS / 5)
            if sentry.failure:
                raise sentry.failure.error()
            meet(store, Seat(0, len(devices), len(devices)), devices[0])
            yield sentry
        finally:
            sentry.stop()
            for child in children:
                child.kill()
                child.communicate()
            if sentry.unblock:
                sentry.unblock()
            _leave()


def meet(store: dist.Store, seat: Seat, device: torch.device) -> None:
    _init_group(device, store=dist.PrefixStore("group", store), rank=seat.rank, world_size=seat.size)


def _abort() -> None:
    """A device's communicators would wait for ranks that are gone."""
    with suppress(Exception):
        dist.distributed_c10d._abort_process_group()


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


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
