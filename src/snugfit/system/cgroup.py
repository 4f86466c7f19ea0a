"""A container's limits on memory and processor time, from cgroup v1 or v2."""

from collections.abc import Iterator
from pathlib import Path

# Files for the limits and the usage, and memory.stat's lines for page cache, which the kernel can reclaim.
# Above memory.high a process is not killed, but throttled until it all but stops.
_V1 = (("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_inactive_file", "total_active_file"))
_V2 = (("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file"))
_INHERITED = "hierarchical_memory_limit"  # in v1's memory.stat: the least limit above, even of a group that is hidden
_UNLIMITED = 2**60  # v1 writes "no limit" as a number near 2^63


def allowances(root: Path = Path("/")) -> Iterator[tuple[int, int]]:
    """(limit, bytes in use) of this process's group and of each group above it that has a limit."""
    for folder in _groups(root, "memory"):
        stat = dict(line.split()[:2] for line in read_setting(folder / "memory.stat").splitlines() if " " in line)
        for limit_files, usage_file, cache_lines in (_V1, _V2):
            written = [text for name in limit_files if (text := read_setting(folder / name).strip())]
            limits = [int(text) for text in (*written, stat.get(_INHERITED, "")) if text.isdigit()]
            if written and min(limits, default=_UNLIMITED) < _UNLIMITED:
                cache = sum(int(stat.get(line, 0)) for line in cache_lines)
                yield min(limits), max(int(read_setting(folder / usage_file) or 0) - cache, 0)


def cpu_quotas(root: Path = Path("/")) -> Iterator[float]:
    """How many cores' time is allowed to this process's group, and to each group above it that has a quota."""
    for folder in _groups(root, "cpu"):
        text = read_setting(folder / "cpu.max") or " ".join(
            read_setting(folder / f"cpu.cfs_{n}_us") for n in ("quota", "period")
        )
        numbers = text.split()  # with no quota, the first is "max" or -1
        if len(numbers) == 2 and all(map(str.isdigit, numbers)):
            yield int(numbers[0]) / int(numbers[1])


def _groups(root: Path, controller: str) -> Iterator[Path]:
    # Each walk ends at the mount, which inside a container is the container's own group.
    for line in read_setting(root / "proc/self/cgroup").splitlines() or ["0::/", f"0:{controller}:/"]:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            inside = Path(group.lstrip("/"))
            for mount in dict.fromkeys((controllers, controllers and controller)):
                for part in (inside, *inside.parents):
                    yield root / "sys/fs/cgroup" / mount / part


def read_setting(path: Path) -> str:
    """A file under /sys or /proc, or nothing if this kernel has none."""
    try:
        return path.read_text()
    except OSError:
        return ""
