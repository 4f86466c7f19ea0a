"""Full tuning that does one pass for each line on standard input, and prints the seconds that it took.

python benchmarks/in_turns.py MODEL TEXT FOLDER STEPS none|disk|evicted
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import snugfit
from snugfit.spec.progress import Advance

PASSES = 8


class Turns(snugfit.Progress):
    def __init__(self, folder: str, evicting: bool) -> None:
        self._folder, self._evicting, self._start, self._count = folder, evicting, 0.0, 0

    @contextmanager
    def task(self, label: str, total: int) -> Iterator[Advance]:
        if label == "Training":
            self._pause(0)
        yield self._pause if label == "Training" else lambda amount: None

    def _pause(self, amount: int) -> None:
        seconds, self._count = time.perf_counter() - self._start, self._count + amount
        for link in Path("/proc/self/fd").iterdir() if self._evicting and self._count % PASSES == 0 else ():
            with suppress(OSError):  # as if the page cache had no room for the state
                if str(link.readlink()).startswith(self._folder):
                    os.fsync(int(link.name))
                    os.posix_fadvise(int(link.name), 0, 0, os.POSIX_FADV_DONTNEED)
        print(seconds, flush=True)
        if not sys.stdin.readline():
            sys.exit()
        self._start = time.perf_counter()


if __name__ == "__main__":
    model, text, folder, steps, where = sys.argv[1:]
    options = {"context": 512, "batch": PASSES, "micro_batch": 1, "offload": "none" if where == "none" else "disk"}
    turns = Turns(folder, where == "evicted")
    snugfit.train(model, text, folder, task="full", steps=int(steps), device="cpu", progress=turns, **options)
