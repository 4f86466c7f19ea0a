"""The machine a plan is for, and the devices and limits that a user names."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from snugfit.spec.errors import InputError
from snugfit.spec.sizes import parse_size

HOST, DISK = "cpu", "disk"
MAX_DEVICES = 64

_NAME = re.compile(r"[a-z]{1,20}(:(0|[1-9]\d?))?", re.ASCII)


@dataclass(frozen=True)
class Limits:
    """Memory limits, in bytes."""

    bare: int | None = None  # for each compute device
    named: Mapping[str, int] = field(default_factory=dict)  # by device, or by kind of device

    @property
    def accelerators(self) -> tuple[str, ...]:
        return tuple(name for name in self.named if name not in (HOST, DISK))

    @property
    def host(self) -> int | None:
        """The limit on the host, should the work be done there."""
        return self.named.get(HOST, self.bare)

    def of(self, name: str, compute: Sequence[str] = (HOST,)) -> int | None:
        """The limit on `name` when the work is done on the devices `compute`. None if the user named none."""
        if unused := [key for key in self.accelerators if key not in (*compute, *map(kind_of, compute))]:
            raise InputError(f"There is a limit for {unused[0]}, but the work is done on {', '.join(compute)}.")
        found = self.named.get(name, self.named.get(kind_of(name)))
        return self.bare if found is None and name in compute else found


@dataclass(frozen=True)
class Abilities:
    """What the software for a kind of accelerator can do."""

    captures: bool = False  # a decode step can be replayed as a graph
    widths: tuple[int, ...] = ()  # at which a kernel multiplies by affine weights
    compact: bool = False  # and by those in every other layout
    expert_widths: tuple[int, ...] = ()  # at which one kernel takes all of a token's experts. 16 is unquantized.
    block_kernels: int = 60  # launched for a block with a spec
    attends_in_place: bool = False  # it reads the KV cache without gathering a copy
    collective_bytes: int = 0  # of buffers outside the allocator, for each group of ranks


@dataclass(frozen=True)
class DeviceSpeeds:
    """An accelerator's speeds. The defaults suit a card for a data centre, on PCIe 4."""

    memory_bytes_per_second: float = 800e9
    link_bytes_per_second: float = 20e9
    products_per_second: float = 60e12
    kernel_seconds: float = 3e-6  # that a small kernel adds to a graph
    # Weights a second in decode, by the `speed_key` of their scheme, with the kernel that takes them.
    reading: Mapping[str, float] = field(default_factory=dict, hash=False)
    measured: bool = False


@dataclass(frozen=True)
class Accelerator:
    name: str
    limit_bytes: int  # for the peak that its allocator reserves, and collectives' buffers
    held_bytes: int = 0  # by the process already, and by the vendor's libraries once they run
    fused_attention: bool = True  # it never builds the whole score matrix
    abilities: Abilities = Abilities()
    capped: bool = False  # the user named the limit, so the allocator is held to it
    speeds: DeviceSpeeds = DeviceSpeeds()


@dataclass(frozen=True)
class Speeds:
    """The host's speeds. The defaults suit a small desktop with an NVMe drive. Keys are bits or a dtype, as text."""

    reading: Mapping[str, float] = field(default_factory=dict)  # bytes of weights a second, in decode
    multiplying: Mapping[str, float] = field(default_factory=dict)  # weights times tokens a second, in prefill
    training: Mapping[str, float] = field(default_factory=dict)  # the same for hundreds of tokens, by dtype
    operation_seconds: float = 1.2e-6  # of one small torch operation, the unit of Python's overhead
    cached_bytes_per_second: float = 12e9  # of packed weights multiplied from the page cache
    disk_bytes_per_second: float = 2e9
    measured: bool = False
    disk_measured: bool = False  # the last two rates were measured too

    def bytes_per_second(self, key: object) -> float:
        return self.reading.get(str(key), 25e9)

    def products_per_second(self, key: object) -> float:
        return self.multiplying.get(str(key), 250e9 if key in (2, 3, 4, 5) else 80e9)


@dataclass(frozen=True)
class Hardware:
    limit_bytes: int  # for the resident set of the whole process
    process_bytes: int  # what the process holds before any weight is loaded
    threads: int
    disk_bytes: int | None = None  # of weights that may stay on disk; None for any amount
    native_kernel: bool = True
    startup_bytes: int = 0  # what it held while it imported its libraries and planned
    accelerators: tuple[Accelerator, ...] = ()  # with none, the host computes
    host_known: bool = True  # else it is taken to have whatever memory the plan needs
    spare_bytes: int = 0  # of free memory beyond the limit, which the page cache can use
    speeds: Speeds = field(default_factory=Speeds)
    hosts: int = 1  # identical machines
    ranks: int | None = None  # on each host, if they have been started already

    @property
    def abilities(self) -> Abilities | None:
        """Of its accelerators, which are all of one kind."""
        return self.accelerators[0].abilities if self.accelerators else None


def kind_of(name: str) -> str:
    return name.partition(":")[0]


def parse_limits(spec: str | int | None) -> Limits:
    """`2GiB`, or by name: `cpu=2GiB,disk=0`."""
    if spec is None:
        return Limits()
    if "=" not in str(spec):
        return Limits(parse_size(spec))
    sizes: dict[str, int] = {}
    for item in filter(str.strip, str(spec).split(",")):
        name, equals, size = item.partition("=")
        names = _expanded(name.strip().lower())
        if not equals or not names or not all(map(_NAME.fullmatch, names)):
            raise InputError(f"{item.strip()[:40]!r} is not a limit. Write limits like cpu=8GiB,disk=100GB.")
        if twice := sizes.keys() & names:
            raise InputError(f"The limit for {min(twice)} is given twice.")
        sizes |= dict.fromkeys(names, parse_size(size))
    return Limits(named=sizes)


def _expanded(name: str) -> list[str]:
    """A range such as `:0-3` is four devices."""
    match = re.fullmatch(r"([a-z]+):(\d\d?)-(\d\d?)", name, re.ASCII)
    return [f"{match[1]}:{index}" for index in range(int(match[2]), int(match[3]) + 1)] if match else [name]


def parse_devices(spec: object) -> tuple[str, ...]:
    """Devices or kinds of device, from a list or from text with commas. Empty for `auto`."""
    items = spec if isinstance(spec, list | tuple) else str(spec or "auto").split(",")
    names = tuple(name for item in items for name in _expanded(str(item).strip().lower()) if name)
    if names == ("auto",):
        return ()
    if not names or len(names) > MAX_DEVICES or not all(map(_NAME.fullmatch, names)):
        raise InputError(
            f"{str(spec)[:40]!r} is not a choice of device. Give auto, cpu, or names that `snugfit devices` lists."
        )
    if len(set(names)) < len(names):
        raise InputError(f"A device is named twice in {','.join(names)}.")
    return names
