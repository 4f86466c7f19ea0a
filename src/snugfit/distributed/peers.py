"""Heartbeats and failure reports between two ranks, over a dedicated socket.

These do not go through torch's store. A frozen rank may hold a file store's lock, and torchrun's store stands still
while Ctrl-Z has torchrun suspended, though its ranks go on.
"""

import json
import socket
from contextlib import suppress
from dataclasses import asdict
from subprocess import Popen, TimeoutExpired
from typing import Any

import psutil

from snugfit.distributed.failure import Failure, failure_from_exit

# A rank counts as frozen after this many seconds without a heartbeat. One that is inside a long call that holds
# the GIL cannot send any, so the limit depends on what else can be seen of it.
IDLE_SECONDS = 15  # its process is on this host, and idle
UNSEEN_SECONDS = 60  # it is on another host
BUSY_SECONDS = 600  # its process computes, or waits for a disk
BUSY_SHARE = 0.2  # of a core


class Peer:
    """Each message is a line of JSON, and an empty line is a heartbeat. No method blocks on the other rank."""

    def __init__(
        self, rank: int, connection: socket.socket, pid: int | None = None, child: Popen[bytes] | None = None
    ) -> None:
        """It has a `pid` if it is on this host, and is a `child` if this process started it."""
        self.rank, self.process = rank, None
        with suppress(psutil.Error):
            self.process = None if pid is None else psutil.Process(pid)
        self.left = False  # it has said that it is done
        self.closed = False
        self._connection, self._child = connection, child
        self._unsent, self._unread = b"", b""
        self._silent_seconds = self._idle_seconds = self._cpu_seconds = 0.0
        connection.setblocking(False)

    def tell(self, failure: Failure) -> None:
        self._send(json.dumps({"failure": asdict(failure)}))

    def leave(self) -> None:
        self._send(json.dumps({"left": True}))
        self._receive()  # closing with input unread would reset the connection, and could lose what was just sent
        self._connection.close()

    def exchange(self) -> list[Failure]:
        """Sends a heartbeat, and returns the failures that have been reported since the last call."""
        self._send(None if self._unsent else "")
        messages = self._receive()
        self.left |= any("left" in message for message in messages)
        return [Failure(**message["failure"]) for message in messages if "failure" in message]

    def ending(self) -> Failure | None:
        """The failure, if the rank is gone without having said that it is done."""
        if self.left:
            return None
        if self._child and (self.closed or self._child.poll() is not None):
            with suppress(TimeoutExpired):
                return failure_from_exit(self.rank, self._child.wait(5))
        return Failure(self.rank, "it was killed, or its machine was lost.", silent=True) if self.closed else None

    def silence(self, seconds: float) -> Failure | None:
        """Adds `seconds` to the time without a heartbeat, and returns a failure once that is too long."""
        if self.left or self.closed:
            return None
        self._silent_seconds += seconds
        self._idle_seconds = (
            0.0 if self._silent_seconds > 1 and self._is_busy(seconds) else self._idle_seconds + seconds
        )
        limit = IDLE_SECONDS if self.process else UNSEEN_SECONDS
        if self._idle_seconds < limit and self._silent_seconds < BUSY_SECONDS:
            return None
        return silent_for(self.rank, limit if self._idle_seconds >= limit else BUSY_SECONDS)

    def _is_busy(self, seconds: float) -> bool:
        if self.process is None:
            return False
        try:
            before, self._cpu_seconds = self._cpu_seconds, sum(self.process.cpu_times()[:2])
            status = self.process.status()
        except psutil.Error:
            return False
        computes = self._cpu_seconds - before > BUSY_SHARE * seconds
        return computes or status in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)

    def _send(self, line: str | None) -> None:
        self._unsent += b"" if line is None else f"{line}\n".encode()
        with suppress(OSError):  # a full buffer is tried again, and a closed connection shows when it is read
            self._unsent = self._unsent[self._connection.send(self._unsent, socket.MSG_NOSIGNAL) :]

    def _receive(self) -> list[dict[str, Any]]:
        try:
            while data := self._connection.recv(2**16):
                self._unread += data
                self._silent_seconds = self._idle_seconds = 0.0
            self.closed = True
        except OSError as error:
            self.closed |= not isinstance(error, BlockingIOError)
        *lines, self._unread = self._unread.split(b"\n")
        return [json.loads(line) for line in lines if line]


def silent_for(rank: int, seconds: float) -> Failure:
    return Failure(rank, f"it gave no sign of life for {seconds:g} seconds. It is stopped or hangs.", silent=True)
