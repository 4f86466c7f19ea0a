"""Readers of a model's weights that give an adapter's values for the tensors that it overrides."""

import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from snugfit.formats.huggingface.reader import Checkpoint
from snugfit.formats.peft.names import MAGNITUDES
from snugfit.formats.peft.overrides import DOWN, UP
from snugfit.formats.stored.model_cache import cache_root, writing_cache
from snugfit.formats.stored.reader import Store
from snugfit.formats.stored.writer import write_file
from snugfit.io.atomic_write import writing
from snugfit.io.number_formats import Published
from snugfit.io.safetensors import open_safetensors
from snugfit.io.tensors import FileTensor
from snugfit.modeling.source import Source
from snugfit.quant.packed import pack
from snugfit.quant.rtn import round_to_nearest
from snugfit.spec.anatomy import Anatomy, Param
from snugfit.spec.errors import InputError
from snugfit.spec.scheme import TILE_ROWS
from snugfit.spec.tuning import Override
from snugfit.weights.lora import row_norms

RUN_WEIGHTS = 2**18  # quantized at a time


@dataclass(frozen=True, kw_only=True)
class _Vocabulary(Published):
    """A tensor with a row for each token, computed as it is read. `data` is not used."""

    param: Param
    override: Override
    tensors: Mapping[str, FileTensor]  # the adapter's
    base: Store | Checkpoint
    old: Param  # that `base` has for it

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.param.shape

    def read(self, dtype: torch.dtype) -> Tensor:
        if len(self.shape) > 1:
            return super().read(dtype)
        bias, count = self.base.read(self.old), self.shape[0]
        return torch.cat([bias, bias.mean().expand(max(count - len(bias), 0))])[:count].to(dtype)

    def block(self, matrix: int, rows: range, cols: range) -> Tensor:
        values = self._adapted(rows) * self._dora_factors
        for row in self._token_places.keys() & rows:
            trained = Published(self.tensors[self.override.token_rows])
            values[row - rows.start] = trained.stored_rows(0, place := self._token_places[row], place + 1)
        return values[:, cols.start : cols.stop]

    def _adapted(self, rows: range) -> Tensor:
        if self.override.saved:
            values = Published(self.tensors[self.override.saved]).stored_rows(0, rows.start, rows.stop).float()
        else:
            known = range(rows.start, min(rows.stop, self.old.rows))
            parts = [self.base.read_rows(self.old, None, known.start, known.stop)] if known else []
            values = torch.cat([*parts, self._mean.expand(new, -1)]) if (new := len(rows) - len(known)) else parts[0]
        if not (lora := self.override.lora):
            return values
        down, up = (Published(self.tensors[f"{lora.key}.{half}"]) for half in (DOWN, UP))
        return values.addmm_(
            down.block(0, range(lora.rank), rows).float().T, up.read(torch.float32).T, alpha=lora.scale
        )

    @cached_property
    def _mean(self) -> Tensor:
        runs = (self.base.read_rows(self.old, None, *run) for run in self.old.runs(range(self.old.rows)))
        return sum((run.sum(0) for run in runs), torch.zeros(())) / self.old.rows

    @cached_property
    def _token_places(self) -> dict[int, int]:
        return {token: place for place, token in enumerate(self.override.tokens)}

    @cached_property
    def _dora_factors(self) -> Tensor:
        """An embedding's outputs are its columns, so DoRA scales those."""
        if not ((lora := self.override.lora) and lora.dora):
            return torch.ones(())
        runs = (self._adapted(range(*run)) for run in self.param.runs(range(self.param.rows)))
        norms = row_norms(sum((run.square().sum(0) for run in runs), torch.zeros(())))
        return self.tensors[f"{lora.key}.{MAGNITUDES}"].read().float() / norms


def _keys(override: Override) -> list[str]:
    leaves = (DOWN, UP, *[MAGNITUDES] * lora.dora) if (lora := override.lora) else ()
    return [*filter(None, (override.saved, override.token_rows)), *(f"{lora.key}.{leaf}" for leaf in leaves if lora)]


def overlaid(weights: Store | Checkpoint, source: Source) -> Store | Checkpoint:
    """`weights` are those of the source's base. What the adapter overrides is read as floats."""
    if not (source.adapter and source.adapter.overrides):
        return weights
    base, tensors = source.unadapted, open_safetensors(source.adapter.path)
    stored = weights.manifest.apply(base.anatomy, base.name) if isinstance(weights, Store) else base.anatomy
    old, values = {param.name: replace(param, dtype="float32") for param in stored.params}, dict[str, Published]()
    for key in (key for override in source.adapter.overrides.values() for key in _keys(override)):
        if not all(piece.isfinite().all() for piece in tensors[key].pieces()):
            raise InputError(f"{key} in {source.adapter.path} is not finite.")
    for param in source.anatomy.params:
        if (override := source.adapter.overrides.get(param.name)) is None:
            continue
        if _keys(override) == [override.saved]:
            values[param.name] = Published(tensors[override.saved])
            continue
        unused = next(iter(tensors.values()))
        values[param.name] = _Vocabulary(
            unused, param=param, override=override, tensors=tensors, base=weights, old=old[override.base]
        )
    return weights.with_values(values)


def packed_overlay(weights: Store | Checkpoint, source: Source, anatomy: Anatomy) -> Store | Checkpoint:
    """As `overlaid`, and quantized where `anatomy` has a scheme. The codes' file lasts as long as their reader."""
    dense, names = overlaid(weights, source), source.adapter.overrides if source.adapter else {}
    params = [param for param in anatomy.params if param.scheme and param.name in names]
    if not params:
        return dense
    assert isinstance(dense, Store)

    def pieces(param: Param) -> Iterator[tuple[str, Tensor]]:
        assert param.scheme is not None
        for expert in param.each_expert():
            for start, stop in param.slabs(max(RUN_WEIGHTS // param.cols // TILE_ROWS, 1) * TILE_ROWS):
                grid = round_to_nearest(dense.read_rows(param, expert, start, stop), param.scheme)
                if not grid.scales.isfinite().all():
                    raise InputError(f"The adapter gives {param.name} values that are too large to quantize.")
                yield from pack(grid, param.scheme).parts().items()

    with writing_cache(), writing(cache_root()):
        cache_root().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache_root()) as file:
            entries = write_file(path := Path(f"/proc/self/fd/{file.fileno()}"), params, pieces)
            return dense.with_entries(entries, open_safetensors(path))
