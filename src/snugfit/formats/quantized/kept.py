"""Which of a model's matrices keep the codes that its checkpoint has, and those codes."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from snugfit.formats.huggingface.matching import Conversion, Matched
from snugfit.formats.quantized.tensor import Quantized
from snugfit.io.number_formats import Published
from snugfit.quant.packed import Grid
from snugfit.spec.anatomy import Anatomy, Param
from snugfit.spec.errors import InputError
from snugfit.spec.scheme import CHUNK_COLS, Scheme


def imported_anatomy(anatomy: Anatomy, matched: Matched) -> Anatomy | None:
    """With a scheme for each matrix that is quantized in the checkpoint, or None if none is.

    One that no scheme holds gets a `reason`, and a scheme to be quantized to again.
    """
    params = tuple(_imported(p, matched[p.name][0][1], anatomy) if p.is_matrix else p for p in anatomy.params)
    return replace(anatomy, params=params) if any(param.scheme for param in params) else None


def _imported(param: Param, source: Published | Conversion, anatomy: Anatomy) -> Param:
    tensors = source.all_sources() if isinstance(source, Conversion) else [source]
    if not (quantized := [each for each in tensors if isinstance(each, Quantized)]):
        return param
    scheme, looked_up = quantized[0].scheme, param.role == "embedding" or (param.role == "head" and anatomy.tied_head)
    alike = len(quantized) == len(tensors) and all(each.scheme == scheme for each in quantized)
    upright = _parts(param, source, param.each_expert()[0]) and all(t.flipped == param.transposed for t in tensors)
    if scheme and alike and upright and not (scheme.permuted and looked_up):
        return replace(param, scheme=scheme)
    bits = max(each.refit_bits for each in quantized) if len(quantized) == len(tensors) else 8
    kinds = " and ".join(sorted({each.kind for each in quantized}))
    return replace(param, scheme=Scheme(bits, CHUNK_COLS * (1 if bits <= 4 else 2), float_zeros=True), reason=kinds)


def _parts(param: Param, source: Published | Conversion, expert: int | None) -> Sequence[Published]:
    return source.stacked(param, expert) or () if isinstance(source, Conversion) else [source]


class KeptMatrix:
    """One matrix or expert that `imported_anatomy` has found to keep its codes."""

    def __init__(self, param: Param, matched: Matched, expert: int | None) -> None:
        source = matched[param.name][0][1]
        self._parts = [part for part in _parts(param, source, expert) if isinstance(part, Quantized)]
        self._matrix = 0 if isinstance(source, Conversion) else expert or 0
        self._own = [part.columns() for part in self._parts]
        self.columns = self._own[0]
        if param.scheme and param.scheme.permuted and not all(_equal(each, self.columns) for each in self._own):
            raise InputError(f"The halves of {param.name} order their columns differently. Give a --method.")

    def grid(self, start: int, stop: int) -> Grid:
        grids = []
        for part, own in zip(self._parts, self._own, strict=True):
            if rows := range(max(start, 0), min(stop, height := part.dims[-2])):
                grid = part.grid(self._matrix, rows)
                if grid.block_scales is not None and own is not None and own.is_floating_point():
                    assert self.columns is not None  # NVFP4's parts share the first one's scale
                    grid = replace(grid, block_scales=grid.block_scales * (own[0] / self.columns[0]))
                grids.append(vars(grid))
            start, stop = start - height, stop - height
        return Grid(
            **{name: torch.cat([g[name] for g in grids]) for name, part in grids[0].items() if part is not None}
        )


def _equal(first: Tensor | None, second: Tensor | None) -> bool:
    return first is not None and second is not None and torch.equal(first, second)
