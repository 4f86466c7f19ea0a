"""What to make of a checkpoint. Two jobs with the same identity write the same model."""

from dataclasses import dataclass
from typing import Any

from snugfit.hf.source import Source
from snugfit.planner import widths
from snugfit.spec.anatomy import Anatomy
from snugfit.spec.errors import InputError
from snugfit.spec.scheme import WIDTHS
from snugfit.spec.settings import Recipe
from snugfit.spec.sizes import MIB, ceil_div, format_size

HEADER_BYTES = 640  # at most, for one tensor in its file's header
FILE_BYTES = 4096  # of padding in each file


@dataclass(frozen=True)
class Job:
    """Give `bits` or `size_bytes`."""

    source: Source
    recipe: Recipe
    calibration: str | None  # names the text
    bits: float | None = None
    mixed: bool = False  # `bits` is the mean
    size_bytes: int | None = None  # of the weight files

    def __post_init__(self) -> None:
        if self.source.stored:
            raise InputError(f"{self.source.name} is quantized already. Name the model that it was made from.")
        if self.size_bytes is not None:
            least = widths.smallest_size(self.source.anatomy, WIDTHS[0], self.recipe) + self._overhead()
            if self.size_bytes < least:
                raise InputError(
                    f"{self.source.name} cannot be made {format_size(self.size_bytes)}. "
                    f"At {WIDTHS[0]} bits it needs --size {ceil_div(least, MIB)}MiB."
                )

    @property
    def measures_sensitivity(self) -> bool:
        return self.mixed or self.size_bytes is not None

    def identity(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The `source` and `settings` of the manifest."""
        settings = {
            "method": self.recipe.method,
            "bits": self.bits,
            "mixed": self.measures_sensitivity,
            "size_bytes": self.size_bytes,
            "group_size": self.recipe.group_size,
            "dtype": self.source.anatomy.dtype,
            "calibration": self.calibration if self.recipe.calibrated or self.measures_sensitivity else None,
        }
        return {"model": self.source.name, "revision": self.source.origin.revision()}, settings

    def weight_bytes(self) -> int:
        """At most."""
        if self.size_bytes is None:
            assert self.bits is not None
            return widths.size_at(self.source.anatomy, self.bits, self.recipe)
        widest = widths.smallest_size(self.source.anatomy, WIDTHS[-1], self.recipe)
        return min(self.size_bytes - self._overhead(), widest)

    def anatomy(self, sensitivity: dict[str, float]) -> Anatomy:
        """With a scheme for every matrix."""
        anatomy = self.source.anatomy
        if not self.measures_sensitivity:
            assert self.bits is not None
            return widths.uniform(anatomy, int(self.bits), self.recipe)
        choices = widths.AUTO_WIDTHS if self.size_bytes is None else WIDTHS
        return widths.allocate(anatomy, sensitivity, self.weight_bytes(), choices, self.recipe)

    def _overhead(self) -> int:
        anatomy = self.source.anatomy
        return len(anatomy.units) * FILE_BYTES + len(anatomy.params) * HEADER_BYTES
