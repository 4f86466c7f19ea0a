"""The device mesh for tensor, pipeline and data parallelism. A rank has one device, or a share of the CPU's cores."""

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
    """One rank's coordinates: its pipeline stage, data-parallel replica and tensor-parallel part."""

    stage: int = 0
    replica: int = 0
    part: int = 0


@dataclass(frozen=True)
class Mesh:
    tp: int = 1  # tensor parallel: parts that each matrix is cut into
    pp: int = 1  # pipeline parallel: stages that the blocks are divided among
    dp: int = 1  # data parallel: replicas that the examples are divided among
    sharded: bool = False  # FSDP: each replica keeps only its shard of the matrices, as in ZeRO-3

    @property
    def size(self) -> int:
        return self.tp * self.pp * self.dp

    @property
    def shards(self) -> int:
        return self.dp if self.sharded else 1

    def place(self, rank: int) -> Place:
        """Tensor-parallel ranks communicate most, so they are adjacent; stages least, so they may span hosts."""
        return Place(rank // (self.tp * self.dp), rank // self.tp % self.dp, rank % self.tp)

    def options(self) -> str:
        degrees = [f"--{name} {n}" for name, n in (("tp", self.tp), ("pp", self.pp), ("dp", self.dp)) if n > 1]
        return " ".join([*degrees, *["--shard"] * self.sharded]) or "--tp 1 --pp 1 --dp 1"


@dataclass(frozen=True)
class Region:
    """An attention or MLP module with column-parallel `opening` matrices and a row-parallel `closing` one."""

    opening: tuple[str, ...]
    closing: str
    units: int  # that cannot be split: groups of heads that share a KV head, or single channels
    attention: bool
    shared: tuple[str, ...] = ()  # small tensors that every unit uses


@dataclass(frozen=True)
class Cut:
    """Which rows (outputs) or columns (inputs) of a tensor one tensor-parallel rank holds."""

    bounds: tuple[int, ...]  # where each part starts, and where the last stops
    part: int
    columns: bool = False  # row-parallel: it closes a region, and the results are all-reduced
    gathered: bool = False  # it is in no region, and the results are all-gathered

    @property
    def start(self) -> int:
        return self.bounds[self.part]

    @property
    def stop(self) -> int:
        return self.bounds[self.part + 1]

    def checks(self, name: str) -> bool:
        """Whether this part is the one to verify the tensor, since a checksum covers all of it."""
        return crc32(name.encode()) % (len(self.bounds) - 1) == self.part
