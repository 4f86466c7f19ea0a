"""The report on a quantized model: its size, bit widths and largest errors."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from snugfit.formats.stored.manifest import Entry
from snugfit.spec.anatomy import Param

WORST_LAYERS = 5


@dataclass(frozen=True)
class Report:
    """`errors` is each matrix's root-mean-square output error, relative to its output, as the solver estimates it."""

    params: tuple[Param, ...]
    errors: Mapping[str, float]
    path: Path | None = None
    measured_peak_bytes: Mapping[str, int] = field(default_factory=dict)  # by device, like the next
    planned_peak_bytes: Mapping[str, int] = field(default_factory=dict)

    @staticmethod
    def of(entries: Collection[Entry], path: Path) -> "Report":
        errors = {entry.param.name: entry.error for entry in entries if entry.error is not None}
        return Report(tuple(entry.param for entry in entries), errors, path)

    @property
    def size_bytes(self) -> int:
        return sum(param.nbytes for param in self.params)

    @property
    def original_bytes(self) -> int:
        return sum(param.dense_bytes for param in self.params)

    @property
    def bits_per_weight(self) -> float:
        """Over the whole model: scales, zero-points and dense tensors count."""
        return 8 * self.size_bytes / max(sum(param.count for param in self.params), 1)

    @property
    def weights_by_bits(self) -> dict[int, int]:
        counts: Counter[int] = Counter()
        for param in self.params:
            if param.scheme:
                counts[param.scheme.bits] += param.count
        return dict(sorted(counts.items()))

    @property
    def worst(self) -> list[Param]:
        return sorted((p for p in self.params if p.scheme), key=lambda p: -self.errors[p.name])[:WORST_LAYERS]

    @property
    def dense(self) -> list[Param]:
        return [param for param in self.params if param.scheme is None]

    def to_dict(self) -> dict[str, Any]:
        return {
            "path": str(self.path) if self.path else None,
            "size_bytes": self.size_bytes,
            "original_bytes": self.original_bytes,
            "bits_per_weight": round(self.bits_per_weight, 4),
            "weights_by_bits": {str(bits): count for bits, count in self.weights_by_bits.items()},
            "worst": [
                {"name": p.name, "bits": p.scheme.bits, "error": self.errors[p.name]} for p in self.worst if p.scheme
            ],
            "dense": [{"name": p.name, "bytes": p.nbytes, "reason": p.reason} for p in self.dense],
            "planned_peak_bytes": self.planned_peak_bytes,
            "measured_peak_bytes": self.measured_peak_bytes,
        }
