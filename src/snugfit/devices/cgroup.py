"""Container memory limits, from cgroup v1 or v2."""

from collections.abc import Iterator
from pathlib import Path

# Files for the limit and the usage, and memory.stat's lines for page cache, which the kernel can reclaim.
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file"))
_V2 = ("memory.max", "memory.current", ("inactive_file", "active_file"))
_UNLIMITED = 2**60  # v1 writes "no limit" as a number near 2^63


def allowances(root: Path = Path("/")) -> Iterator[tuple[int, int]]:
    """(limit, bytes in use) of this process's group and of each group above it that has a limit."""
    for folder in _groups(root):
        for limit_file, usage_file, cache_lines in (_V1, _V2):
            limit = _read(folder / limit_file).strip()
            if limit.isdigit() and int(limit) < _UNLIMITED:
                stat = dict(line.split()[:2] for line in _read(folder / "memory.stat").splitlines() if " " in line)
                cache = sum(int(stat.get(line, 0)) for line in cache_lines)
                yield int(limit), max(int(_read(folder / usage_file) or 0) - cache, 0)


def _groups(root: Path) -> Iterator[Path]:
    # Each walk ends at the mount, which inside a container is the container's own group.
    for line in _read(root / "proc/self/cgroup").splitlines() or ["0::/", "0:memory:/"]:
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            inside = Path(group.lstrip("/"))
            for part in (inside, *inside.parents):
                yield root / "sys/fs/cgroup" / controllers / part


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
