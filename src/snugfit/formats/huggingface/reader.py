"""Reads a checkpoint's tensors under the model's names and shapes, whole or a slab of rows at a time."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from snugfit.formats.huggingface.matching import Conversion, Matched, match_tensors
from snugfit.formats.huggingface.shards import open_shards, peek_shards
from snugfit.formats.own_layout import OwnLayout
from snugfit.hub.model_files import ModelFiles
from snugfit.io.number_formats import Published
from snugfit.io.safetensors import verify_safetensors
from snugfit.modeling.skeleton import Model
from snugfit.planner.memory import SLAB_SCRATCH_BYTES, conversion_bytes
from snugfit.spec.anatomy import Anatomy, Param
from snugfit.spec.errors import DoesNotFitError, InputError
from snugfit.spec.progress import Progress
from snugfit.spec.scheme import ITEM_BYTES
from snugfit.spec.sizes import format_size
from snugfit.system.forks import ForkSafeLock


def check_headers(origin: ModelFiles, skeleton: Model, anatomy: Anatomy) -> Matched | None:
    """Refuses a checkpoint that does not match its config, without downloading any weights. None if it cannot tell."""
    if isinstance(origin, OwnLayout):
        return origin.match(skeleton, anatomy)
    return match_tensors(origin, tensors, skeleton, anatomy) if (tensors := peek_shards(origin)) else None


def _open(origin: ModelFiles, skeleton: Model, anatomy: Anatomy, progress: Progress) -> Matched:
    origin.require_disk()
    if isinstance(origin, OwnLayout):
        for name in origin.weight_files():
            origin.fetch(name, progress)
        return origin.match(skeleton, anatomy)
    if not all((origin.folder / name).exists() for name in origin.weight_files()):
        check_headers(origin, skeleton, anatomy)
    tensors = open_shards(origin, progress)
    for path in {tensor.data.file.path for tensor in tensors.values() if tensor.data.file.path.suffix != ".bin"}:
        verify_safetensors(path)
    return match_tensors(origin, tensors, skeleton, anatomy)


class Checkpoint:
    """Opening one checks that the files hold all of the model's tensors, in the right shapes.

    Several threads may read rows at once.
    """

    def __init__(self, origin: ModelFiles, skeleton: Model, anatomy: Anatomy, progress: Progress) -> None:
        self._model, self._converting = skeleton, ForkSafeLock()
        self._last: tuple[tuple[str, int | None], Tensor] | None = None
        self.matched = matched = _open(origin, skeleton, anatomy, progress)
        for param in anatomy.params:
            _check_tie(origin.name, param, [source for _, source in matched[param.name]])
        self._sources = {name: found[0] for name, found in matched.items()}

    def with_values(self, values: Mapping[str, Published]) -> "Checkpoint":
        """A reader that gives these in place of its own."""
        other = copy.copy(self)
        other._sources = self._sources | {name: (name, tensor) for name, tensor in values.items()}
        other._converting = ForkSafeLock()
        return other

    def check_room(self, anatomy: Anatomy, spare_bytes: int) -> None:
        """Refuses a tensor whose conversion needs more memory than is spare, which the plan cannot foresee."""
        for param in anatomy.params:
            source = self._sources[param.name][1]
            if isinstance(source, Conversion):
                count = sum(torch.Size(found.shape).numel() for found in source.all_sources())
                # Its sources, their stack and the result are alive at once.
                needed = 3 * count // (param.experts if source.per_expert(param) else 1) * ITEM_BYTES[param.dtype]
                missing = needed - conversion_bytes(anatomy) - SLAB_SCRATCH_BYTES - spare_bytes
                if missing > 0:
                    raise DoesNotFitError(
                        f"{param.name} is published in a form that must be converted whole. "
                        f"Raise --memory by {format_size(missing)}."
                    )

    def read(self, param: Param) -> Tensor:
        """The whole tensor, as the model holds it."""
        name, source = self._sources[param.name]
        dtype = getattr(torch, param.dtype)
        if param.cut and not param.is_matrix:
            return self.read(param.whole())[param.cut.start : param.cut.stop].clone()
        if isinstance(source, Published) and not source.flipped and not param.cut:
            return source.read(dtype)
        if isinstance(source, Conversion) and not source.per_expert(param) and not param.cut:
            return source.run(self._model, dtype)[name].contiguous()
        out = torch.empty(param.shape, dtype=dtype)
        for expert in param.each_expert():
            matrix = out if expert is None else out[expert]
            self._fill(matrix.T if param.transposed else matrix, param, expert, 0)
        self._last = None
        return out

    def read_slab(self, param: Param, expert: int | None, start: int, stop: int, buffer: Tensor) -> Tensor:
        """Rows `start` to `stop` of one [rows, cols] matrix, in the bytes of `buffer`."""
        out = buffer[: (stop - start) * param.cols * ITEM_BYTES[param.dtype]]
        out = out.view(getattr(torch, param.dtype)).view(stop - start, param.cols)
        self._fill(out, param, expert, start)
        return out

    def read_rows(self, param: Param, expert: int | None, start: int, stop: int) -> Tensor:
        """As `read_slab`, but into a new tensor. It also reads dense tensors of two or three dimensions."""
        out = torch.empty(stop - start, param.cols, dtype=getattr(torch, param.dtype))
        self._fill(out, param, expert, start)
        return out

    def reads_across(self, param: Param) -> bool:
        """Whether the matrix's rows are columns in the file, so that a few take as long to read as many."""
        source = self._sources[param.name][1]
        return isinstance(source, Published) and source.flipped != param.transposed

    def _fill(self, out: Tensor, param: Param, expert: int | None, start: int) -> None:
        source, cut = self._sources[param.name][1], param.cut
        top, left = (0, cut.start) if cut and cut.columns else (cut.start if cut else 0, 0)
        rows, cols = slice(top + start, top + start + len(out)), slice(left, left + param.cols)
        if isinstance(source, Conversion):
            matrix = self._converted(source, param, expert)
            out.copy_((matrix.T if param.transposed else matrix)[rows, cols])
        elif source.flipped == param.transposed:
            source.fill(out, expert or 0, rows.start, left)
        elif expert is not None:  # our rows are the file's columns, and the plan has room for one whole expert
            out.copy_(
                self._cached((param.name, expert), partial(source.stored_rows, expert, 0, source.stored_shape[-2]))[
                    cols, rows
                ].T
            )
        else:
            source.fill(out.T, 0, left, rows.start)

    def _converted(self, source: Conversion, param: Param, expert: int | None) -> Tensor:
        piece, name = expert if source.per_expert(param) else None, self._sources[param.name][0]
        whole = self._cached(
            (param.name, piece), lambda: source.run(self._model, getattr(torch, param.dtype), piece)[name]
        )
        return whole if expert is None else whole[expert if piece is None else 0]

    def _cached(self, key: tuple[str, int | None], read: Callable[[], Tensor]) -> Tensor:
        """The last result is kept, since a matrix's slabs are read one after another."""
        with self._converting.lock:
            if self._last is None or self._last[0] != key:
                self._last = None
                self._last = key, read()
            return self._last[1]


def _check_tie(name: str, param: Param, sources: list[Any]) -> None:
    if len(sources) > 1 and len(param.shape) == 2 and all(isinstance(s, Published) for s in sources):
        first, *others = (source.stored_rows(0, 0, min(8, *param.shape)).float() for source in sources)
        if not all(first.shape == other.shape and torch.allclose(first, other, rtol=0.01) for other in others):
            raise InputError(
                f"The config of {name} ties {param.name} to another tensor, but the checkpoint gives "
                "them different values. Set tie_word_embeddings to false in config.json."
            )
