"""How many threads to compute with: one for each fast physical core that this process may use."""

import os
import re
from collections.abc import Iterator, Set
from contextlib import contextmanager
from pathlib import Path

import torch

from snugfit.system import cgroup

# Of the largest capacity. Arm's little cores have half of it or less, and the middle ones of three kinds two thirds.
FAST_SHARE = 0.6
_CPUS = "sys/devices/system/cpu"
_INTEL_FAST = "sys/devices/cpu_core/cpus"  # only on hybrid processors; see perf's intel-hybrid.txt


def use_threads(asked: int | None = None, root: Path = Path("/")) -> int:
    """Sets torch's thread count, which the CPU kernel follows, and returns it.

    If none is `asked`, the environment's count stands, as does any that is below the default already.
    """
    if asked is None and not (os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS")):
        asked = min(default_threads(root), torch.get_num_threads())
    if asked not in (None, torch.get_num_threads()):
        torch.set_num_threads(asked)
    return torch.get_num_threads()


@contextmanager
def restoring_threads() -> Iterator[None]:
    """For work that leaves no model behind to use the count that it set."""
    before = torch.get_num_threads()
    try:
        yield
    finally:
        use_threads(before)


def default_threads(root: Path = Path("/")) -> int:
    """Hyperthreads share a core's vector units, and a slow core holds up the others at the end of each operation."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    cores = {_siblings(root, cpu) for cpu in _fast(root, allowed)}
    return max(min([len(cores), *map(int, cgroup.cpu_quotas(root))]), 1)


def _fast(root: Path, cpus: Set[int]) -> Set[int]:
    """The performance cores' CPUs among these, or all of them if they are of one kind."""
    if fast := _cpu_list(root / _INTEL_FAST) & cpus:
        return fast
    capacities = {cpu: cgroup.read_setting(root / _CPUS / f"cpu{cpu}/cpu_capacity").strip() for cpu in cpus}
    if not all(map(str.isdecimal, capacities.values())):
        return cpus
    least = FAST_SHARE * max(map(int, capacities.values()))
    return {cpu for cpu, capacity in capacities.items() if int(capacity) >= least}


def _siblings(root: Path, cpu: int) -> frozenset[int]:
    """The CPUs of its physical core. The second name is the first one's in older kernels."""
    folder = root / _CPUS / f"cpu{cpu}/topology"
    return _cpu_list(folder / "core_cpus_list") or _cpu_list(folder / "thread_siblings_list") or frozenset({cpu})


def _cpu_list(path: Path) -> frozenset[int]:
    """From text like 0-3,8."""
    runs = re.findall(r"(\d+)(?:-(\d+))?", cgroup.read_setting(path))
    return frozenset(cpu for first, last in runs for cpu in range(int(first), int(last or first) + 1))
