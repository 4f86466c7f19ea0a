"""How work is spread over ranks: each is a process with one device, or a share of the host's cores."""

from dataclasses import dataclass
from zlib import crc32

from snugfit.spec.checks import check_count
from snugfit.spec.errors import InputError

MAX_RANKS = 4096


@dataclass(frozen=True)
class Degrees:
    """What the user asks for. None leaves it to the plan."""

    tp: int | None = None
    pp: int | None = None
    dp: int | None = None
    shard: bool | None = None

    def __post_init__(self) -> None:
        for name, degree in (("tp", self.tp), ("pp", self.pp), ("dp", self.dp)):
            if degree is not None:
                check_count(name, degree, 1, MAX_RANKS)
        if self.shard not in (None, True, False):
            raise InputError("shard takes True, False or None.")

    @property
    def named(self) -> bool:
        return bool(self.tp or self.pp or self.dp or self.shard)


@dataclass(frozen=True)
class Place:
    """Of one rank in the mesh."""

    stage: int = 0
    replica: int = 0
    part: int = 0


@dataclass(frozen=True)
class Mesh:
    tp: int = 1  # parts that each matrix is cut into
    pp: int = 1  # stages that the blocks are shared among
    dp: int = 1  # replicas that the examples are shared among
    sharded: bool = False  # each replica keeps only its share of the matrices, as in ZeRO-3

    @property
    def size(self) -> int:
        return self.tp * self.pp * self.dp

    @property
    def shards(self) -> int:
        return self.dp if self.sharded else 1

    def place(self, rank: int) -> Place:
        """Parts talk the most, so they are neighbours; stages the least, so they may be on other hosts."""
        return Place(rank // (self.tp * self.dp), rank // self.tp % self.dp, rank % self.tp)

    def options(self) -> str:
        degrees = [f"--{name} {n}" for name, n in (("tp", self.tp), ("pp", self.pp), ("dp", self.dp)) if n > 1]
        return " ".join([*degrees, *["--shard"] * self.sharded]) or "--tp 1 --pp 1 --dp 1"


@dataclass(frozen=True)
class Region:
    """A module whose `opening` matrices can be cut by rows and whose `closing` one by columns, with nothing between."""

    opening: tuple[str, ...]
    closing: str
    units: int  # that stay whole: groups of heads that share a key, or single channels
    attention: bool
    shared: tuple[str, ...] = ()  # small tensors that every unit uses


@dataclass(frozen=True)
class Cut:
    """Which rows or columns of a tensor a part holds."""

    bounds: tuple[int, ...]  # where each part starts, and where the last stops
    part: int
    columns: bool = False  # it closes a region, and the parts' results are summed
    gathered: bool = False  # it is in no region, and the parts' results are put side by side

    @property
    def start(self) -> int:
        return self.bounds[self.part]

    @property
    def stop(self) -> int:
        return self.bounds[self.part + 1]

    def checks(self, name: str) -> bool:
        """Whether this part is the one to verify the tensor, since a checksum covers all of it."""
        return crc32(name.encode()) % (len(self.bounds) - 1) == self.part
