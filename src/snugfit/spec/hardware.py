"""The machine a plan is for, and the limits a user puts on it."""

import re
from dataclasses import dataclass

from snugfit.spec.errors import InputError
from snugfit.spec.sizes import parse_size

_ACCELERATOR = re.compile(r"(cuda|npu|xpu|mps)(:\d+)?")


@dataclass(frozen=True)
class Limits:
    """Bytes allowed. None where the user named no limit."""

    cpu: int | None = None
    disk: int | None = None


@dataclass(frozen=True)
class Hardware:
    limit_bytes: int  # for the resident set of the whole process
    process_bytes: int  # what the process holds before any weight is loaded
    threads: int
    disk_bytes: int | None = None  # of weights that may stay on disk; None for any amount
    native_kernel: bool = True
    # Typical of a desktop with an NVMe drive. They feed the speed estimate and no decision.
    memory_bytes_per_second: float = 25e9
    disk_bytes_per_second: float = 2e9


def parse_limits(spec: str | int | None) -> Limits:
    """`2GiB`, or by name: `cpu=2GiB,disk=0`."""
    if spec is None:
        return Limits()
    if "=" not in str(spec):
        return Limits(cpu=parse_size(spec))
    sizes: dict[str, int] = {}
    for item in filter(str.strip, str(spec).split(",")):
        name, equals, size = item.partition("=")
        name = name.strip().lower()
        if _ACCELERATOR.fullmatch(name):
            raise InputError(f"This version of snugfit runs on the CPU only, so it cannot plan for {name}.")
        if not equals or name not in ("cpu", "disk"):
            raise InputError(f"{item.strip()[:40]!r} is not a limit. Write limits like cpu=8GiB,disk=100GB.")
        if name in sizes:
            raise InputError(f"The limit for {name} is given twice.")
        sizes[name] = parse_size(size)
    return Limits(**sizes)


def check_run_device(device: str) -> None:
    if str(device).strip().lower() not in ("auto", "cpu"):
        raise InputError(f"This version of snugfit runs models on the CPU only, not on {str(device)[:40]!r}.")
