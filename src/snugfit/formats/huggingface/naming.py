"""The names that checkpoints are published under, which other programs expect in place of the model's own."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from transformers.core_model_loading import revert_weight_conversion

from snugfit.modeling.skeleton import Model
from snugfit.spec.anatomy import Param


@dataclass(frozen=True)
class Part:
    """One tensor of a checkpoint: all of a tensor of the model, or some rows of one expert."""

    name: str
    expert: int | None = None
    rows: range | None = None


def published_names(model: Model, params: Sequence[Param]) -> dict[str, list[Part]]:
    """Falls back on the model's own names if publishing takes more than renaming and splitting stacked experts."""
    try:
        names = {param.name: _parts(model, param) for param in params}
        found = sorted(part.name for parts in names.values() for part in parts)
        if found == sorted(revert_weight_conversion(model, {param.name: _shaped(param) for param in params})):
            return names
    except Exception:  # a converter may fail when it gets only one of its tensors, or row numbers
        pass
    return {param.name: [Part(param.name)] for param in params}


def _shaped(param: Param) -> torch.Tensor:
    return torch.empty(param.shape, device="meta")


def _parts(model: Model, param: Param) -> list[Part]:
    shaped = revert_weight_conversion(model, {param.name: (whole := _shaped(param))})
    if [tensor is whole for tensor in shaped.values()] == [True]:
        return [Part(*shaped)]
    # Row numbers go through the same conversion, and show where each piece comes from.
    experts, rows, cols = param.shape
    numbers = torch.arange(experts * rows, dtype=torch.float64).view(experts, rows, 1)
    parts = []
    for name, piece in revert_weight_conversion(model, {param.name: numbers}).items():
        expert, start = divmod(int(piece[0, 0]), rows)
        run = numbers[expert, start : start + len(piece)]
        if param.transposed or shaped[name].shape != (len(piece), cols) or not torch.equal(piece, run):
            raise LookupError(name)
        parts.append(Part(name, expert, range(start, start + len(piece))))
    return sorted(parts, key=lambda part: (part.expert, part.rows and part.rows.start))
