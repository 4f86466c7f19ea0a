"""A checkpoint's tensors under the names and shapes that the model wants, read a slab at a time."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from snugfit.files.published import Published
from snugfit.hf.hub import Origin
from snugfit.hf.shards import open_shards
from snugfit.hf.skeleton import Model
from snugfit.layers.install import aliases
from snugfit.planner.memory import SLAB_SCRATCH_BYTES, conversion_bytes
from snugfit.spec.anatomy import Anatomy, Param
from snugfit.spec.errors import DoesNotFitError, InputError, summarize
from snugfit.spec.progress import Progress
from snugfit.spec.scheme import ITEM_BYTES
from snugfit.spec.sizes import format_size


@dataclass(eq=False)
class _Conversion:
    """One of transformers' recipes for joining, splitting or permuting tensors, with its ingredients."""

    converter: Any
    first_target: str
    sources: dict[str, list[tuple[str, Published]]] = field(default_factory=dict)  # by pattern

    def run(self, model: Model, dtype: torch.dtype, expert: int | None = None, meta: bool = False) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for pattern, sources in self.sources.items():
            for key, source in sources if expert is None else sources[expert : expert + 1]:
                read = partial(torch.empty, source.shape, device="meta") if meta else source.read
                converter.add_tensor(self.first_target, key, pattern, partial(read, dtype=dtype))
        results = converter.convert(self.first_target, model=model, config=model.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}

    def per_expert(self, param: Param) -> bool:
        return all("*" in pattern and len(found) == param.experts for pattern, found in self.sources.items())


class Checkpoint:
    """Checks at once that every tensor of the model is there, in the right shape."""

    def __init__(self, origin: Origin, skeleton: Model, anatomy: Anatomy, progress: Progress) -> None:
        self._name, self._model = origin.name, skeleton
        self._last: tuple[tuple[str, int | None], Tensor] | None = None
        found = dict(self._resolve(open_shards(origin, progress)))
        self._sources: dict[str, tuple[str, Published | _Conversion]] = {}
        names = aliases(skeleton)
        for param in anatomy.params:
            present = [name for name in names[param.name] if name in found]
            if not present:
                raise InputError(f"The checkpoint of {origin.name} has no tensor for {param.name}.")
            source, shape = found[present[0]]
            if shape != param.shape:
                raise InputError(f"{param.name} is {shape} in {origin.name}, but its config calls for {param.shape}.")
            self._check_tie(param, [found[name][0] for name in present])
            self._sources[param.name] = present[0], source

    def check_room(self, anatomy: Anatomy, spare_bytes: int) -> None:
        """A plan cannot know that a tensor is published in pieces that must be converted together."""
        for param in anatomy.params:
            source = self._sources[param.name][1]
            if isinstance(source, _Conversion):
                count = sum(torch.Size(found.shape).numel() for group in source.sources.values() for _, found in group)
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
        if isinstance(source, _Conversion) and not source.per_expert(param) and not param.cut:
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
        """The same in a tensor of their own, also for a dense tensor of two or three dimensions."""
        out = torch.empty(stop - start, param.cols, dtype=getattr(torch, param.dtype))
        self._fill(out, param, expert, start)
        return out

    def _fill(self, out: Tensor, param: Param, expert: int | None, start: int) -> None:
        source, cut = self._sources[param.name][1], param.cut
        top, left = (0, cut.start) if cut and cut.columns else (cut.start if cut else 0, 0)
        rows, cols = slice(top + start, top + start + len(out)), slice(left, left + param.cols)
        if isinstance(source, _Conversion):
            matrix = self._converted(source, param, expert)
            out.copy_((matrix.T if param.transposed else matrix)[rows, cols])
        elif source.flipped == param.transposed:
            source.fill(out, expert or 0, rows.start, left)
        else:  # our rows are the file's columns
            for first in range(0, param.cols, source.rows_per_read()):
                last = min(first + source.rows_per_read(), param.cols)
                out[:, first:last] = source.stored_rows(expert or 0, left + first, left + last)[:, rows].T

    def _converted(self, source: _Conversion, param: Param, expert: int | None) -> Tensor:
        """The last result is kept, since a matrix's slabs are read one after another."""
        piece = expert if source.per_expert(param) else None
        if self._last is None or self._last[0] != (param.name, piece):
            self._last = None
            results = source.run(self._model, getattr(torch, param.dtype), piece)
            self._last = (param.name, piece), results[self._sources[param.name][0]]
        return self._last[1] if expert is None else self._last[1][expert if piece is None else 0]

    def _resolve(self, tensors: dict[str, Published]) -> Iterator[tuple[str, tuple[Any, tuple[int, ...]]]]:
        """Each name in the model that the checkpoint fills, with its source and shape."""
        model, wanted = self._model, self._model.state_dict()
        transforms = get_model_conversion_mapping(model)
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        conversions: dict[str, _Conversion] = {}
        for key in sorted(tensors, key=dot_natural_key):
            attempts = (
                rename_source_key(spelling, *rules, model.base_model_prefix, wanted)
                for spelling in _spellings(key)
                for rules in ((renamings, converters), ([], []))
            )
            name, pattern = next((attempt for attempt in attempts if attempt[0] in wanted), (None, None))
            if name is not None and pattern is None:
                yield name, (tensors[key], tensors[key].shape)
            elif name is not None and pattern is not None:
                conversion = conversions.setdefault(name, _Conversion(by_pattern[pattern], name))
                conversion.sources.setdefault(pattern, []).append((key, tensors[key]))
        for name, conversion in conversions.items():
            try:
                results = conversion.run(model, torch.float32, meta=True)
            except Exception as error:
                raise InputError(
                    f"The tensors for {name} in {self._name} are incomplete or misshapen: {summarize(error)}"
                ) from error
            yield from ((target, (conversion, tuple(result.shape))) for target, result in results.items())

    def _check_tie(self, param: Param, sources: list[Any]) -> None:
        if len(sources) > 1 and len(param.shape) == 2 and all(isinstance(s, Published) for s in sources):
            first, *others = (source.stored_rows(0, 0, min(8, *param.shape)).float() for source in sources)
            if not all(first.shape == other.shape and torch.allclose(first, other, rtol=0.01) for other in others):
                raise InputError(
                    f"The config of {self._name} ties {param.name} to another tensor, but the checkpoint gives "
                    "them different values. Set tie_word_embeddings to false in config.json."
                )


def _spellings(key: str) -> list[str]:
    """The key, and what it would be if the text model had been saved without the multimodal one around it."""
    before, nested, after = key.partition("language_model.")
    return [key, before + after, after] if nested else [key]
