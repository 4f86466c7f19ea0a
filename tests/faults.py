"""Runs the command in forked children that meet a fault: a kill, or a file system that is full or read-only."""

import ctypes
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from io import StringIO
from pathlib import Path

import torch

from snugfit.cli.main import main

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000  # from linux/sched.h
_MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MS_REC, _MS_PRIVATE = 1, 32, 4096, 1 << 14, 1 << 18  # from linux/mount.h
_CHANGES = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.truncate")

# Children come from a process that has only imported, which saves seconds each.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["faults", "snugfit.api", "snugfit.exporting.export", "transformers.models.llama.modeling_llama"]
)


@dataclass
class Ending:
    code: int
    out: str = ""
    err: str = ""
    changes: int = 0  # to files under the watched folder

    @property
    def killed(self):
        return self.code == -signal.SIGKILL


class Child:
    """Calls `function` in a process of its own."""

    def __init__(self, function, *arguments):
        self._receiver, sender = CONTEXT.Pipe(False)
        self.process = CONTEXT.Process(target=_serve, args=(sender, dict(os.environ), function, arguments))
        self.process.start()
        sender.close()

    def result(self):
        try:
            assert self._receiver.poll(300), "it hangs"
            result = self._receiver.recv()
        except EOFError:
            self.process.join()
            return Ending(self.process.exitcode)
        finally:
            self.process.kill()
            self.process.join()
        return result


def _serve(sender, environment, function, arguments):
    from snugfit.exporting import gguf_file
    from snugfit.formats.huggingface import writer as saving

    gc.freeze()
    os.environ.update(environment)
    torch.set_num_threads(1)
    saving.SHARD_BYTES = gguf_file.STEP_BYTES = 60_000  # so that a tiny export has parts to resume from
    sender.send(function(*arguments))


def run(*arguments):
    """The command, in this process."""
    with redirect_stdout(StringIO()) as out, redirect_stderr(StringIO()) as err:
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            return Ending(stop.code, out.getvalue(), err.getvalue())
    raise AssertionError("the command always exits")


def run_until(arguments, folder, change=None, delay=0.0):
    """SIGKILL comes `delay` seconds after the command has begun its `change`th change under `folder`."""
    count = 0

    def watch(event, details):
        nonlocal count
        writes = event != "open" or details[2] & (os.O_WRONLY | os.O_RDWR)
        # Trees are removed by relative names.
        if event in _CHANGES and writes and (str(details[0]).startswith(str(folder)) or event in _CHANGES[3:5]):
            count += 1
            if count == change:
                threading.Timer(delay, _kill).start() if delay else _kill()

    sys.addaudithook(watch)
    ending = run(*arguments)
    if change and count >= change:
        time.sleep(60)  # the kill is on its way
    ending.changes = count
    return ending


def _kill():
    os.kill(os.getpid(), signal.SIGKILL)


def own_mounts():
    """From here on, what this process mounts is seen by no other. False where the system does not allow that."""
    user, group = os.getuid(), os.getgid()
    if ctypes.CDLL(None).unshare(_CLONE_NEWNS | (_CLONE_NEWUSER if user else 0)):
        return False
    for name, text in (
        {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}.items() if user else ()
    ):
        Path("/proc/self", name).write_text(text)
    return not ctypes.CDLL(None).mount(None, b"/", None, _MS_REC | _MS_PRIVATE, None)


def mount_disk(folder, nbytes, again=False):
    _mount(b"tmpfs", folder, b"tmpfs", _MS_REMOUNT * again, f"size={nbytes}".encode())


def mount_read_only(folder):
    _mount(bytes(folder), folder, None, _MS_BIND, None)
    locked = os.statvfs(folder).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
    _mount(None, folder, None, _MS_BIND | _MS_REMOUNT | _MS_RDONLY | locked, None)


def _mount(source, folder, kind, flags, options):
    libc = ctypes.CDLL(None, use_errno=True)
    assert not libc.mount(source, bytes(folder), kind, flags, options), os.strerror(ctypes.get_errno())
