"""The settings of one quantization job. The same settings on the same files give the same model."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from snugfit.modeling.source import Source
from snugfit.planner import bit_allocation
from snugfit.planner.imports import kept_bits, stored_form
from snugfit.planner.quantize_time import QUICK, notice, quantize_seconds
from snugfit.quantizing.targets import restrict
from snugfit.spec.anatomy import Anatomy
from snugfit.spec.errors import InputError
from snugfit.spec.gguf_types import TYPES, mixed_types
from snugfit.spec.hardware import Speeds
from snugfit.spec.scheme import WIDTHS
from snugfit.spec.settings import Recipe
from snugfit.spec.sizes import MIB, ceil_div, format_size
from snugfit.spec.targets import Target

HEADER_BYTES = 640  # at most, for one tensor in its file's header
FILE_BYTES = 4096  # of padding in each file


@dataclass(frozen=True)
class Job:
    """Give `bits`, `size_bytes` or `kept`."""

    source: Source
    recipe: Recipe
    calibration: str | None  # identifies the calibration text
    bits: float | None = None
    mixed: bool = False  # mixed precision: `bits` is the mean
    size_bytes: int | None = None  # of the weight files
    target: Target | None = None  # another runtime, which must hold the result exactly
    cached: bool = False  # the result stays on this machine, so it may name the user's folders
    kept: str = ""  # one of KEPT, for a checkpoint that is quantized already
    speeds: Speeds = field(default_factory=Speeds, compare=False)  # only to say how long it will take

    def __post_init__(self) -> None:
        if self.source.stored:
            raise InputError(f"{self.source.name} is quantized already. Name the model that it was made from.")
        if self.size_bytes is not None:
            least = bit_allocation.smallest_size(self._unquantized, self._widths[0], self.recipe) + self._overhead()
            if self.size_bytes < least:
                raise InputError(
                    f"{self.source.name} cannot be made {format_size(self.size_bytes)}. "
                    f"At {self._widths[0]} bits it needs --size {ceil_div(least, MIB)}MiB."
                )

    @property
    def measures_sensitivity(self) -> bool:
        return self.mixed or self.size_bytes is not None

    @property
    def settings(self) -> dict[str, Any]:
        """The settings as the manifest stores them."""
        if self.kept and (imported := self.source.imported):
            own = {"method": self.kept, "bits": kept_bits(imported), "mixed": False, "dtype": imported.dtype}
            return own | dict.fromkeys(("size_bytes", "group_size", "calibration"))
        return {
            "method": self.recipe.method,
            "bits": self.bits,
            "mixed": self.measures_sensitivity,
            "size_bytes": self.size_bytes,
            **(self.recipe if self.mixed else replace(self.recipe, widths=())).settings,
            "dtype": self.source.anatomy.dtype,
            "calibration": self.calibration if self.recipe.calibrated or self.measures_sensitivity else None,
        } | ({"target": self.target.name} if self.target else {})

    def weight_bytes(self) -> int:
        """An upper bound on the weights' size."""
        if self.kept or (self.target and self.target.is_mix):
            return self.anatomy({}).weight_bytes
        if self.size_bytes is None:
            assert self.bits is not None
            return bit_allocation.size_at(self._unquantized, self.bits, self.recipe)
        widest = bit_allocation.smallest_size(self._unquantized, WIDTHS[-1], self.recipe)
        return min(self.size_bytes - self._overhead(), widest)

    def seconds(self, threads: int, int16: bool) -> float:
        """A forecast, for the host."""
        return quantize_seconds(self._unquantized, self.recipe, self.measures_sensitivity, self.speeds, threads, int16)

    def time_notice(self, threads: int, int16: bool) -> str | None:
        """How long it will take on the host, and the quick way if that is long."""
        machine, anatomy = (self.speeds, threads, int16), self._unquantized
        seconds = self.seconds(threads, int16)
        # A size needs the sensitivity whatever the method, but a plan's mixed widths have a whole one below them.
        width = f" --bits {max(each for each in WIDTHS if each <= self.bits)}" if self.mixed and self.bits else ""
        quick_seconds = quantize_seconds(anatomy, QUICK, self.size_bytes is not None, *machine)
        if self.target and self.target.is_mix:
            return notice(seconds, "--method default", quantize_seconds(anatomy, Recipe(), False, *machine))
        return notice(seconds, f"--method {QUICK.method}{width}", quick_seconds)

    def anatomy(self, sensitivity: dict[str, float]) -> Anatomy:
        """The model's anatomy, with a scheme for every matrix."""
        if self.kept and self.source.imported:
            return stored_form(self.source.imported, self.kept)
        if self.target and self.target.is_mix:
            kinds = mixed_types(self.target.name, self._unquantized)
            return self._unquantized.with_schemes({name: TYPES[kind] for name, kind in kinds.items()})
        if self.measures_sensitivity:
            choices = bit_allocation.auto_widths(self.recipe) if self.size_bytes is None else self._widths
            anatomy = bit_allocation.allocate(self._unquantized, sensitivity, self.weight_bytes(), choices, self.recipe)
        else:
            assert self.bits is not None
            anatomy = bit_allocation.uniform(self._unquantized, int(self.bits), self.recipe)
        if self.target is None:
            return anatomy
        experts, schemes = any(param.experts for param in anatomy.matrices), {}
        for param in anatomy.matrices:
            assert param.scheme is not None
            # As in llama.cpp's own files, an embedding that is not the head too is no wider than the rest.
            bits = int(self.bits) if self.bits and param.role == "embedding" else param.scheme.bits
            schemes[param.name] = self.target.scheme(bits, self.recipe.group_size, experts)
        return anatomy.with_schemes(schemes)

    @cached_property
    def _unquantized(self) -> Anatomy:
        return restrict(self.source, self.target) if self.target else self.source.anatomy

    @property
    def _widths(self) -> tuple[int, ...]:
        return self.target.widths if self.target else WIDTHS

    def _overhead(self) -> int:
        anatomy = self.source.anatomy
        return len(anatomy.units) * FILE_BYTES + len(anatomy.params) * HEADER_BYTES
