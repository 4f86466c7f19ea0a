"""The plan: every decision about bits and placement, and the memory that follows."""

from dataclasses import asdict, dataclass
from typing import Any

from snugfit.spec.anatomy import Anatomy, Footprint
from snugfit.spec.settings import Workload


@dataclass(frozen=True)
class Memory:
    """Bytes of the peak resident set, by use."""

    runtime: int
    weights: int
    cache: int
    activations: int
    logits: int
    scratch: int
    prefetch: int

    @property
    def total(self) -> int:
        return sum(asdict(self).values())


@dataclass(frozen=True)
class DevicePlan:
    name: str
    limit_bytes: int
    weight_bytes: int
    peak_bytes: int


@dataclass(frozen=True)
class Plan:
    """How a model will run within a limit. `to_dict()` is what `snugfit plan --json` prints."""

    anatomy: Anatomy  # with the scheme of every quantized tensor
    workload: Workload
    footprint: Footprint
    bits: float | None  # None: the checkpoint's own precision
    mixed: bool  # `bits` is a mean, to be shared out by sensitivity when the model is quantized
    streamed: frozenset[str]  # names of the matrices that stay on disk
    slots: int  # buffers they stream through
    limit_bytes: int
    memory: Memory
    quantize_peak_bytes: int  # 0 when nothing has to be quantized
    startup_peak_bytes: int  # before any weight is loaded
    tokens_per_second: float
    problem: str = ""  # why it does not fit
    advice: tuple[str, ...] = ()

    @property
    def fits(self) -> bool:
        return not self.problem

    @property
    def peak_bytes(self) -> int:
        return max(self.memory.total, self.quantize_peak_bytes, self.startup_peak_bytes)

    @property
    def devices(self) -> tuple[DevicePlan, ...]:
        return (DevicePlan("cpu", self.limit_bytes, self.memory.weights, self.peak_bytes),)

    @property
    def disk_bytes(self) -> int:
        return sum(param.nbytes for param in self.anatomy.params if param.name in self.streamed)

    @property
    def streamed_bytes_per_token(self) -> int:
        return sum(self.anatomy.bytes_per_token(p) for p in self.anatomy.params if p.name in self.streamed)

    def refusal(self, model: str) -> str:
        return "\n".join([f"{model} does not fit. {self.problem}", *self.advice])

    def to_dict(self) -> dict[str, Any]:
        return {
            "fits": self.fits,
            "bits": self.bits,
            "dtype": self.anatomy.dtype,
            "context": self.workload.context,
            "batch": self.workload.batch,
            "devices": [asdict(device) for device in self.devices],
            "memory_bytes": asdict(self.memory),
            "quantize_peak_bytes": self.quantize_peak_bytes,
            "startup_peak_bytes": self.startup_peak_bytes,
            "disk_bytes": self.disk_bytes,
            "streamed_bytes_per_token": self.streamed_bytes_per_token,
            "tokens_per_second": round(self.tokens_per_second, 3),
            "problem": self.problem or None,
            "advice": list(self.advice),
        }
