"""Rendezvous for the watchdogs: connects each of torchrun's ranks to rank 0, whose address is in torchrun's store."""

import json
import os
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist

from snugfit.distributed.peers import Peer
from snugfit.distributed.world import RankInfo

GREETING_SECONDS, GREETING_BYTES = 60, 4096
Pause = Callable[[], None]  # waits a moment for ranks that are not there yet, and may raise


def connect(store: dist.Store, rank_info: RankInfo, pause: Pause) -> list[Peer]:
    """Returns once every rank is there. Ranks may come far apart, since the program may have other work first."""
    return [_connect_to_rank0(store, rank_info, pause)] if rank_info.rank else _accept_ranks(store, rank_info, pause)


def _accept_ranks(store: dist.Store, rank_info: RankInfo, pause: Pause) -> list[Peer]:
    (family, host), token = _own_address(), secrets.token_hex(16)
    found: dict[int, tuple[socket.socket, int | None]] = {}
    with socket.create_server((host, 0), family=family, backlog=rank_info.size) as server:
        store.set("rank0", json.dumps([host, server.getsockname()[1], token]))
        server.setblocking(False)
        while len(found) < rank_info.size - 1:
            try:
                connection, _ = server.accept()
            except BlockingIOError:
                pause()
                continue
            if greeting := _read_greeting(connection, token):
                found[greeting["rank"]] = connection, _pid(greeting)
            else:
                connection.close()
    for connection, _ in found.values():
        _greet(connection, 0, token)
    return [Peer(rank, *found[rank]) for rank in sorted(found)]


def _connect_to_rank0(store: dist.Store, rank_info: RankInfo, pause: Pause) -> Peer:
    while not store.check(["rank0"]):
        pause()
    host, port, token = json.loads(store.get("rank0"))
    connection = socket.create_connection((host, port))
    _greet(connection, rank_info.rank, token)
    while not _readable(connection):
        pause()
    greeting = _read_greeting(connection, token)
    return Peer(0, connection, _pid(greeting) if greeting else None)


def _own_address() -> tuple[socket.AddressFamily, str]:
    """The address that gloo uses, which the other hosts must be able to reach anyway."""
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    addresses = [(each.family, each.address) for each in psutil.net_if_addrs().get(interface, ())]
    if not addresses:
        with suppress(socket.gaierror):
            addresses = [(each[0], str(each[4][0])) for each in socket.getaddrinfo(socket.gethostname(), 0)]
    for family, host in addresses:
        if family in (socket.AF_INET, socket.AF_INET6):
            with suppress(OSError), socket.create_server((host, 0), family=family):
                return family, host
    return socket.AF_INET, "127.0.0.1"


def _greet(connection: socket.socket, rank: int, token: str) -> None:
    greeting = {"rank": rank, "token": token, "pid": os.getpid(), "system": _pid_namespace()}
    connection.sendall(json.dumps(greeting).encode() + b"\n")


def _read_greeting(connection: socket.socket, token: str) -> dict[str, Any] | None:
    """None if the other end is not one of this job's ranks."""
    connection.settimeout(GREETING_SECONDS)
    with suppress(OSError, ValueError), connection.makefile("rb", buffering=0) as file:
        greeting = json.loads(file.readline(GREETING_BYTES))
        if isinstance(greeting, dict) and greeting.get("token") == token:
            return greeting
    return None


def _readable(connection: socket.socket) -> bool:
    try:
        connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except BlockingIOError:
        return False
    return True


def _pid(greeting: dict[str, Any]) -> int | None:
    """The peer's process id, if it is in this host's PID namespace."""
    return greeting["pid"] if greeting["system"] == _pid_namespace() else None


def _pid_namespace() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text() + str(Path("/proc/self/ns/pid").readlink())
