"""What the benchmarks share. It imports no torch: a child's peak memory starts from its parent's."""

import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

MIB = 2**20
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@dataclass(frozen=True)
class Run:
    output: bytes
    seconds: float
    peak_bytes: int  # ru_maxrss, as the system reports it to the parent

    @property
    def result(self) -> Any:
        return json.loads(self.output.splitlines()[-1])

    @property
    def results(self) -> list[Any]:
        return [json.loads(line) for line in self.output.splitlines()]


def python(*arguments: object, **environment: str) -> Run:
    start = time.perf_counter()
    line = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(line, stdout=subprocess.PIPE, env=os.environ | environment) as child:
        assert child.stdout is not None
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(line)[:300]}")
    return Run(output, time.perf_counter() - start, usage.ru_maxrss * 1024)


def snugfit(*arguments: object, **environment: str) -> Run:
    return python("-m", "snugfit", *arguments, "--device", "cpu", "--json", **environment)


def in_turns(*trials: Callable[[], float], rounds: int) -> list[float]:
    """The median of each, after a round that warms them up."""
    results = [[trial() for trial in trials] for _ in range(1 + rounds)]
    return [median(found) for found in zip(*results[1:], strict=True)]


class Scorecard:
    """Prints Markdown tables, and exits with 1 if a target was missed."""

    def __init__(self, *packages: str) -> None:
        self._verdicts: list[tuple[str, str, str, str]] = []
        info = Path("/proc/cpuinfo").read_text()
        name = next((line.partition(": ")[2] for line in info.splitlines() if "model name" in line), platform.machine())
        vectors = "AVX-512 VNNI" if "avx512_vnni" in info else "AVX2" if "avx2" in info else "no AVX2"
        versions = ", ".join(f"{package} {version(package)}" for package in ("torch", "transformers", *packages))
        print(f"{name} ({vectors}), {len(os.sched_getaffinity(0))} cores; {versions}", flush=True)

    def header(self, *names: str) -> None:
        print()
        self.row(*names)
        print("|---" * len(names) + "|")

    def row(self, *cells: object) -> None:
        print("|", " | ".join(map(str, cells)), "|", flush=True)

    def target(self, name: str, ratio: float, least: float | None = None, most: float | None = None) -> None:
        met = (least is None or ratio >= least) and (most is None or ratio <= most)
        bounds = [f"{word} {bound}" for word, bound in (("at least", least), ("at most", most)) if bound is not None]
        verdict = "" if not bounds else "met" if met else "MISSED"
        self._verdicts.append((name, f"{ratio:.3f}", ", ".join(bounds), verdict))

    def finish(self) -> None:
        self.header("Ratio", "Measured", "Target", "")
        for verdict in self._verdicts:
            self.row(*verdict)
        sys.exit(any(verdict[-1] == "MISSED" for verdict in self._verdicts))
