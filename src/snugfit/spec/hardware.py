"""The machine a plan is for, and the limits a user puts on it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from snugfit.spec.errors import InputError
from snugfit.spec.sizes import parse_size

_NAME = re.compile(r"cpu|disk|(cuda|npu|xpu|mps)(:\d{1,3})?")


@dataclass(frozen=True)
class Limits:
    """Bytes allowed."""

    bare: int | None = None  # for the compute device
    named: Mapping[str, int] = field(default_factory=dict)

    def of(self, name: str, compute: str = "cpu") -> int | None:
        """The limit on `name` when the work is done on the device `compute`. None if the user named none."""
        if unused := [key for key in self.named if key not in ("cpu", "disk", compute, compute.partition(":")[0])]:
            raise InputError(f"There is a limit for {unused[0]}, but the work is done on {compute}.")
        found = self.named.get(name, self.named.get(name.partition(":")[0]))
        return self.bare if found is None and name == compute else found


@dataclass(frozen=True)
class Hardware:
    limit_bytes: int  # for the resident set of the whole process
    process_bytes: int  # what the process holds before any weight is loaded
    threads: int
    disk_bytes: int | None = None  # of weights that may stay on disk; None for any amount
    native_kernel: bool = True
    startup_bytes: int = 0  # what it held while it imported its libraries and planned
    # Typical of a desktop with an NVMe drive. They feed the speed estimate and no decision.
    memory_bytes_per_second: float = 25e9
    disk_bytes_per_second: float = 2e9


def parse_limits(spec: str | int | None) -> Limits:
    """`2GiB`, or by name: `cpu=2GiB,disk=0`."""
    if spec is None:
        return Limits()
    if "=" not in str(spec):
        return Limits(parse_size(spec))
    sizes: dict[str, int] = {}
    for item in filter(str.strip, str(spec).split(",")):
        name, equals, size = item.partition("=")
        name = name.strip().lower()
        if not equals or not _NAME.fullmatch(name):
            raise InputError(f"{item.strip()[:40]!r} is not a limit. Write limits like cpu=8GiB,disk=100GB.")
        if name in sizes:
            raise InputError(f"The limit for {name} is given twice.")
        sizes[name] = parse_size(size)
    return Limits(named=sizes)


def check_run_device(device: object) -> None:
    if str(device).strip().lower() not in ("auto", "cpu"):
        raise InputError(f"This version of snugfit runs models on the CPU only, not on {str(device)[:40]!r}.")
