"""What an export changed, measured on every value as it is written."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from math import sqrt
from pathlib import Path
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Change:
    """Tensors that were not written exactly. Errors are root-mean-square, relative to their values."""

    action: str  # rounded, quantized or requantized
    form: str  # that they were written in
    reason: str
    tensors: int
    error: float
    worst_tensor: str
    worst_error: float
    adapter_error: float | None  # relative to what the adapter adds to them

    def __str__(self) -> str:
        return (
            f"{self.action.capitalize()} {self.tensors:,} tensor{'s' * (self.tensors > 1)} to {self.form}, "
            f"since {self.reason}. Their values moved by {self.error:.2%}, "
            f"and by {self.worst_error:.2%} in {self.worst_tensor}."
        )


@dataclass(frozen=True)
class Exported:
    """What `export` wrote. With no `changes`, it holds every weight exactly."""

    path: Path
    format: str
    size_bytes: int
    changes: tuple[Change, ...]
    notes: tuple[str, ...]  # what else the other program will do differently
    planned_peak_bytes: Mapping[str, int]  # by device, as is the measured peak
    measured_peak_bytes: Mapping[str, int]

    @property
    def exact(self) -> bool:
        return not self.changes

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"path": str(self.path), "exact": self.exact}


@dataclass
class Loss:
    """One tensor's export error, as sums of squares."""

    action: str
    form: str
    reason: str
    lost: float = 0.0
    signal: float = 0.0
    update: float = 0.0  # of an adapter

    def add(self, values: Tensor, written: Tensor, update: float) -> None:
        self.lost += float((written - values).norm()) ** 2
        self.signal += float(values.norm()) ** 2
        self.update += update

    @property
    def error(self) -> float:
        return _ratio(self.lost, self.signal)


def summed(losses: Mapping[str, Loss]) -> tuple[Change, ...]:
    alike: dict[tuple[str, str, str], dict[str, Loss]] = defaultdict(dict)
    for name, loss in losses.items():
        if loss.lost:
            alike[loss.action, loss.form, loss.reason][name] = loss
    changes = []
    for kind, found in alike.items():
        lost, signal, update = (
            sum(getattr(each, key) for each in found.values()) for key in ("lost", "signal", "update")
        )
        worst = max(found, key=lambda name: found[name].error)
        share = _ratio(lost, update) if update else None
        changes.append(Change(*kind, len(found), _ratio(lost, signal), worst, found[worst].error, share))
    return tuple(sorted(changes, key=lambda change: -change.error))


def _ratio(lost: float, signal: float) -> float:
    return float(f"{sqrt(lost / signal):.4g}") if signal else 0.0
