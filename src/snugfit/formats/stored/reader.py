"""Reads a stored model, whole tensors or slabs, and checks what it reads."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from math import prod
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from snugfit.formats.stored.integrity import verify_files
from snugfit.formats.stored.manifest import Entry, fetch_manifest, part_key
from snugfit.hub.model_files import ModelFiles
from snugfit.io.number_formats import Published
from snugfit.io.safetensors import open_safetensors
from snugfit.io.tensors import FileTensor, OpenFile, raw_bytes
from snugfit.quant.packed import Grid, PackedWeight, carve, expert_parts
from snugfit.spec.anatomy import Param
from snugfit.spec.errors import InputError
from snugfit.spec.progress import QUIET, Progress
from snugfit.spec.scheme import CHUNK_COLS, COLUMN_PARTS, ITEM_BYTES, TILE_ROWS, VECTOR_BYTES, Layout, Scheme
from snugfit.spec.sizes import PAGE_BYTES, ceil_div, round_up
from snugfit.system.host import allocate_shares


class Store:
    def __init__(self, origin: ModelFiles, progress: Progress) -> None:
        self.manifest = manifest = fetch_manifest(origin)
        self._entries = manifest.entries
        files = {}
        for filename in dict.fromkeys(entry.file for entry in manifest.entries.values()):
            path = origin.fetch(filename, progress)
            if path is None:
                raise InputError(f"{origin.folder / filename} is missing.")
            files[filename] = open_safetensors(path)
        self._parts: dict[str, dict[str, FileTensor]] = {name: {} for name in manifest.entries}
        for name, entry in manifest.entries.items():
            for part, layout in entry.param.layouts().items():
                found = files[entry.file].get(entry.key(part))
                if found is None or Layout(found.shape, found.dtype) != layout:
                    raise InputError(f"{origin.folder / entry.file} does not hold {name} as the manifest describes it.")
                self._parts[name][part] = found
        self._values: dict[str, Published] = {}  # that take the place of stored tensors
        self._unmapped: frozenset[OpenFile] = frozenset()  # what was replaced in these would count towards RSS

    def with_values(self, values: Mapping[str, Published]) -> "Store":
        """A reader that gives these floats in place of its own tensors."""
        other = copy.copy(self)
        other._values, other._parts = dict(values), self._parts | {name: {} for name in values}
        other._unmapped = frozenset(found.file for name in values for found in self._parts.get(name, {}).values())
        return other

    def with_entries(self, entries: Sequence[Entry], tensors: Mapping[str, FileTensor]) -> "Store":
        """A reader that has these tensors of another file in place of its own."""
        other, named = copy.copy(self), {entry.param.name: entry for entry in entries}
        other._entries = {**self._entries, **named}
        other._parts = self._parts | {n: {part: tensors[e.key(part)] for part in e.checksums} for n, e in named.items()}
        other._values = {name: values for name, values in self._values.items() if name not in named}
        return other

    def read(self, param: Param) -> Tensor:
        """A tensor that was left dense."""
        for part, found in self._parts[param.name].items():
            self._compare(param, part, found.checksum())
        values = self._floats(param).read(getattr(torch, param.dtype))
        return values[param.cut.start : param.cut.stop].clone() if param.cut else values

    def read_packed(self, param: Param, buffer: Tensor, codes: bool = True) -> dict[str, Tensor]:
        """The parts of a whole matrix or stack, in the bytes of `buffer`."""
        parts = carve(buffer, {part: layout for part, layout in param.layouts().items() if codes or part != "codes"})
        if param.cut:
            self.verify(param)
            for expert in param.each_expert():
                self._fill(param, expert, 0, expert_parts(parts, expert))
            return parts
        for part, tensor in parts.items():
            self._parts[param.name][part].read_into(tensor)
            self._compare(param, part, xxhash.xxh3_64_hexdigest(raw_bytes(tensor)))
        return parts

    def map_files(self) -> dict[OpenFile, Tensor | None]:
        """Memory-maps the files. Each counts in full towards RSS until the last view of it is gone."""
        files = {found.file for parts in self._parts.values() for found in parts.values()}
        return {file: file.map() for file in files - self._unmapped}

    def view_packed(self, param: Param, mapped: Mapping[OpenFile, Tensor | None]) -> dict[str, Tensor] | None:
        """As `read_packed` but without a copy. None unless its file is in `mapped` and its parts are aligned."""
        parts = {}
        for part, found in self._parts[param.name].items():
            if (whole := mapped.get(found.file)) is None or found.offset % ITEM_BYTES[found.dtype]:
                return None
            data = whole[found.offset : found.offset + found.nbytes]
            self._compare(param, part, xxhash.xxh3_64_hexdigest(raw_bytes(data)))
            parts[part] = data.view(getattr(torch, found.dtype)).view(found.shape)
        return parts

    def verify(self, param: Param) -> None:
        """Checks a whole matrix before it is read in slabs, which have no checksums of their own."""
        for part, found in self._parts[param.name].items() if not param.cut or param.cut.checks(param.name) else ():
            self._compare(param, part, found.checksum())

    @contextmanager
    def verifying(self, param: Param) -> Iterator[Callable[[int, PackedWeight], None]]:
        """As `verify`, from the slabs themselves, which spares reading them twice. Give it each one's first row."""
        digests = {part: xxhash.xxh3_64() for part in self._parts[param.name]}

        def add(start: int, slab: PackedWeight) -> None:
            for part, tensor in slab.parts().items() if not param.cut else ():
                if part not in COLUMN_PARTS or not start:
                    digests[part].update(raw_bytes(tensor))

        yield add
        if param.cut:
            self.verify(param)
        for part, digest in digests.items() if not param.cut else ():
            self._compare(param, part, digest.hexdigest())

    def parts(self, param: Param) -> Mapping[str, FileTensor]:
        """The tensor's parts as they are in the file, unchecked."""
        return self._parts[param.name]

    def read_slab(self, param: Param, expert: int | None, start: int, stop: int, buffer: Tensor) -> PackedWeight:
        """Rows `start` to `stop` of one matrix, in the bytes of `buffer`."""
        assert param.scheme is not None
        parts = carve(buffer, _layouts(param.scheme, stop - start, param.cols))
        self._fill(param, expert, start, parts)
        return PackedWeight(param.scheme, stop - start, param.cols, **parts)

    def read_rows(self, param: Param, expert: int | None, start: int, stop: int) -> Tensor:
        """The values of those rows, in float32."""
        if self.has_codes(param):
            return self.read_grid(param, expert, start, stop)[1]
        stored, rows, cols = self._floats(param), range(start, stop), range(param.cols)
        block = stored.block(expert or 0, cols, rows).T if param.transposed else stored.block(expert or 0, rows, cols)
        return block.float().contiguous()

    def has_codes(self, param: Param) -> bool:
        return bool(param.scheme) and param.name not in self._values

    def _floats(self, param: Param) -> Published:
        return self._values.get(param.name) or Published(self._parts[param.name]["values"])

    def read_grid(self, param: Param, expert: int | None, start: int, stop: int) -> tuple[Grid, Tensor]:
        """The codes of any rows of a packed matrix, and their values in float32."""
        assert param.scheme is not None
        first = start - start % TILE_ROWS
        buffer = torch.empty(param.slab_bytes(stop - first) + 1024, dtype=torch.uint8)  # with room to align its parts
        packed = self.read_slab(param, expert, first, stop, buffer)
        grid = packed.unpack().rows_from(start - first)
        return grid, packed.by_input(grid.dequantize(param.scheme))

    def _fill(self, param: Param, expert: int | None, start: int, parts: Mapping[str, Tensor]) -> None:
        assert param.scheme is not None
        file, offsets = self.locate(param, expert, start)
        if not (param.cut and param.cut.columns):
            for part, tensor in parts.items():
                file.read_into(raw_bytes(tensor), offsets[part])
            return
        first, cols = param.cut.start, param.whole().cols
        widths = {"codes": CHUNK_COLS, "block_scales": param.scheme.block_cols(cols)}
        for part, tensor in parts.items():
            found = self._parts[param.name][part]
            if part == "channel_scales":
                file.read_into(raw_bytes(tensor), offsets[part] + first * tensor.itemsize)
                continue
            # Within each tile, its chunks, groups or blocks are one run of bytes.
            each, count = tensor[0, 0].nbytes, found.shape[2 if param.experts else 1]
            skipped = first // widths.get(part, param.scheme.group_cols(cols))
            for index, tile in enumerate(tensor):
                file.read_into(raw_bytes(tile), offsets[part] + (index * count + skipped) * each)

    def locate(self, param: Param, expert: int | None, start: int = 0) -> tuple[OpenFile, dict[str, int]]:
        """The file that holds one matrix, and where each of its parts is from row `start` on."""
        start += param.cut.start if param.cut and not param.cut.columns else 0
        return _locate(self._parts[param.name], param, expert, start)

    def _compare(self, param: Param, part: str, checksum: str) -> None:
        if checksum != self._entries[param.name].checksums[part]:
            raise InputError(
                f"{self._parts[param.name][part].file.path} is damaged: {param.name} fails its checksum. "
                "Copy or quantize the model again; if it is in the cache, `snugfit cache remove` it first."
            )


class DirectReader:
    """Reads a store's slabs with O_DIRECT, bypassing the page cache. Several threads may use it at once."""

    def __init__(self, store: Store, kept: Sequence[Param] = ()) -> None:
        """For the matrices in `kept`, the scales and zero-points are read here and stay in memory."""
        self._store = store
        sizes = {param.name: round_up(param.grid_bytes + 3 * VECTOR_BYTES, VECTOR_BYTES) for param in kept}
        buffers = allocate_shares(sizes)
        self.grids = {param.name: store.read_packed(param, buffers[param.name], codes=False) for param in kept}

    def read_slab(self, param: Param, expert: int | None, start: int, stop: int, buffer: Tensor) -> PackedWeight:
        """`buffer` must be page-aligned, with two spare pages for each part."""
        assert param.scheme is not None
        file, offsets = self._store.locate(param, expert, start)
        tiles = slice(start // TILE_ROWS, ceil_div(stop, TILE_ROWS))
        kept = self.grids.get(param.name, {})
        parts = {part: held if part in COLUMN_PARTS else held[tiles] for part, held in kept.items()}
        for part, layout in _layouts(param.scheme, stop - start, param.cols).items():
            if part in kept:
                continue
            place = file.read_direct(raw_bytes(buffer), offsets[part], layout.nbytes)
            parts[part] = buffer[place].view(getattr(torch, layout.dtype)).view(layout.shape)
            buffer = buffer[round_up(place.stop, PAGE_BYTES) :]
        return PackedWeight(param.scheme, stop - start, param.cols, **parts)


def written_slabs(tensors: Mapping[str, FileTensor], param: Param, expert: int | None) -> Iterator[PackedWeight]:
    """Reads a matrix back, unchecked, from the tensors of a file that may not be finished."""
    assert param.scheme is not None
    stored = {part: tensors[part_key(param, part)] for part in param.layouts()}
    for start, stop in param.slabs():
        buffer = torch.empty(param.slab_bytes(stop - start) + len(stored) * VECTOR_BYTES, dtype=torch.uint8)
        parts = carve(buffer, _layouts(param.scheme, stop - start, param.cols))
        file, offsets = _locate(stored, param, expert, start)
        for part, tensor in parts.items():
            file.read_into(raw_bytes(tensor), offsets[part])
        yield PackedWeight(param.scheme, stop - start, param.cols, **parts)


def _locate(
    parts: Mapping[str, FileTensor], param: Param, expert: int | None, start: int
) -> tuple[OpenFile, dict[str, int]]:
    offsets = {}
    for part, found in parts.items():
        matrix = found.shape[1:] if param.experts else found.shape
        within = 0 if part in COLUMN_PARTS else start // TILE_ROWS * prod(matrix[1:])
        offsets[part] = found.offset + ((expert or 0) * prod(matrix) + within) * ITEM_BYTES[found.dtype]
    return found.file, offsets


def buffer_bytes(param: Param) -> int:
    """The size of the buffer that `read_packed` needs."""
    return sum(round_up(layout.nbytes, VECTOR_BYTES) for layout in param.layouts().values())


@cache
def _layouts(scheme: Scheme, rows: int, cols: int) -> dict[str, Layout]:
    return scheme.layouts(rows, cols)


def verify_store(folder: Path) -> None:
    """Reads a whole stored model and checks it against its checksums."""
    verify_files(ModelFiles.local(folder))
    store = Store(ModelFiles.local(folder), QUIET)
    for entry in store.manifest.entries.values():
        store.verify(entry.param)
