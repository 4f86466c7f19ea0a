"""A GGUF file's tensors under the model's names, and in its order of rows and columns."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import prod

import gguf
import torch
from torch import Tensor

from snugfit.formats.gguf.blocks import decode
from snugfit.formats.gguf.header import GgufEntry
from snugfit.formats.gguf.placement import Piece, Placement
from snugfit.formats.huggingface.matching import Matched
from snugfit.formats.quantized.floats import NVFP4
from snugfit.formats.quantized.tensor import Quantized, read_rows
from snugfit.io.number_formats import Published
from snugfit.modeling.skeleton import Model
from snugfit.quant.packed import Grid
from snugfit.spec.anatomy import Anatomy, Param
from snugfit.spec.errors import InputError
from snugfit.spec.gguf_types import READ_TYPES, REFIT_BITS

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
READ_GAP = 64  # rows that are read and thrown away, sooner than make another call
# Tensors that a file may have joined, one's rows after another's.
_JOINED = {
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


@dataclass(frozen=True, eq=False)
class _Held:
    """A piece, whose outputs start at `first` in the file's tensor."""

    piece: Piece
    entry: GgufEntry
    first: int = 0
    scale: GgufEntry | None = None  # NVFP4's, of the whole matrix or of each expert

    @cached_property
    def factors(self) -> Tensor:
        count = prod(self.entry.shape[:-2])
        return self.scale.data.read().view(torch.float32) if self.scale and self.scale.data else torch.ones(count)

    def rows(self, matrix: int, wanted: range) -> tuple[Tensor, Tensor]:
        """The bytes of those of the model's rows that it has, and their places in `wanted`."""
        outputs, data = self.piece.outputs, self.entry.data
        assert data is not None
        own = ((outputs >= wanted.start) & (outputs < wanted.stop)).nonzero()[:, 0]
        at = own + self.first + matrix * self.entry.shape[-2]
        runs = at.tensor_split((at.diff() > READ_GAP).nonzero()[:, 0] + 1) if len(at) else ()
        found = [read_rows(data, int(run[0]), int(run[-1] - run[0]) + 1)[run - run[0]] for run in runs]
        return torch.cat([torch.empty(0, data.shape[1], dtype=torch.uint8), *found]), outputs[own] - wanted.start


def values_of(data: Tensor, kind: str) -> Tensor:
    """[rows, bytes] to [rows, cols] in float32."""
    if kind in FLOATS:
        return data.view(FLOATS[kind]).float()
    return torch.from_numpy(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[kind]))


@dataclass(frozen=True, kw_only=True)
class _Floats(Published):
    held: Sequence[_Held]
    dims: tuple[int, ...]

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.dims

    def block(self, matrix: int, rows: range, cols: range) -> Tensor:
        out = torch.empty(len(rows), self.dims[-1])
        for held in self.held:
            data, places = held.rows(matrix, rows)
            if len(places):
                values, inputs = values_of(data, held.entry.kind) * held.factors[matrix], held.piece.inputs
                out[places] = values if inputs is None else values[:, inputs.argsort()]
        return out[:, cols.start : cols.stop]


@dataclass(frozen=True, kw_only=True)
class _Blocks(_Floats, Quantized):
    def grid(self, matrix: int, rows: range) -> Grid:
        data, places = map(torch.cat, zip(*(held.rows(matrix, rows) for held in self.held), strict=True))
        grid = decode(data[places.argsort()], self.kind, self.dims[-1])
        if grid.block_scales is not None and self.scheme == NVFP4:
            shares, largest = torch.empty(self.dims[-2]), self._largest_factor()
            for held in self.held:
                shares[held.piece.outputs] = held.factors[matrix] / largest
            return replace(grid, block_scales=grid.block_scales * shares[rows.start : rows.stop, None, None])
        return grid

    def columns(self) -> Tensor | None:
        if self.scheme == NVFP4:  # float16 could not hold the factors themselves
            return torch.full(self.dims[-1:], self._largest_factor())
        return None if (inputs := self.held[0].piece.inputs) is None else inputs.int()

    def _largest_factor(self) -> float:
        return max(float(held.factors.max()) for held in self.held)


@dataclass(frozen=True, kw_only=True)
class _Small(_Floats):
    def read(self, dtype: torch.dtype) -> Tensor:
        return _small_values(tuple(self.held), self.dims).to(dtype, copy=True)

    def block(self, matrix: int, rows: range, cols: range) -> Tensor:
        values = _small_values(tuple(self.held), self.dims).view(-1, *self.dims[-2:])
        return values[matrix, rows.start : rows.stop, cols.start : cols.stop].clone()


@lru_cache(1)  # a tensor is read a few rows at a time
def _small_values(pieces: tuple[_Held, ...], dims: tuple[int, ...]) -> Tensor:
    out = torch.empty(dims)
    for held in pieces:
        piece, data = held.piece, held.entry.data
        assert data is not None
        values = values_of(data.read().view(data.shape), held.entry.kind)
        own = values if piece.axis == 0 else values[:, held.first : held.first + len(piece.outputs)]
        piece.from_file(own.contiguous(), out)
    return out


def match_gguf(name: str, entries: Mapping[str, GgufEntry], model: Model, anatomy: Anatomy) -> Matched:
    placement = Placement(model.config, name)
    pieces = {param.name: placement.pieces(param) for param in anatomy.params}
    held = dict(_find({piece.name: piece for own in pieces.values() for piece in own}, entries, name))
    used = {id(entry) for each in held.values() for entry in (each.entry, each.scale)}
    layers = model.config.num_hidden_layers
    for key, entry in entries.items():
        ahead = (found := re.match(r"blk\.(\d+)\.", key)) and int(found[1]) >= layers  # for multi-token prediction
        copied = key == "output.weight" and placement.family.shared_head
        if not (id(entry) in used or ahead or copied or key.startswith("rope_") or key.endswith(".input_scale")):
            raise InputError(
                f"{name} holds {key[:200]}, which snugfit has no place for, so the answers would be wrong."
            )
    return {p.name: [(p.name, _tensor(p, [held[piece.name] for piece in pieces[p.name]]))] for p in anatomy.params}


def _find(pieces: Mapping[str, Piece], entries: Mapping[str, GgufEntry], name: str) -> Iterator[tuple[str, _Held]]:
    for key, piece in pieces.items():
        own, group = key, [key]
        for joined, parts in _JOINED.items():
            if own not in entries and (found := re.fullmatch(rf"(blk\.\d+\.)(?:{'|'.join(parts)})(\.\w+)", key)):
                own, group = found[1] + joined + found[2], [found[1] + part + found[2] for part in parts]
        if own not in entries or not all(each in pieces for each in group):
            raise InputError(f"{name} has no tensor {key}.")
        counts, entry, shape = [len(pieces[each].outputs) for each in group], entries[own], [*piece.shape]
        shape[-2 if piece.axis is None else piece.axis] = sum(counts)
        if [size for size in entry.shape if size > 1] != [size for size in shape if size > 1]:
            raise InputError(f"{own} is {entry.shape} in {name}, but its metadata calls for {tuple(shape)}.")
        if not (entry.kind in FLOATS or entry.kind in READ_TYPES or entry.kind in REFIT_BITS):
            raise InputError(f"{own} in {name} is of the type {entry.kind}, which snugfit cannot read.")
        scale = entries.get(own.removesuffix("weight") + "scale") if entry.kind == "NVFP4" else None
        if scale and (scale.kind, prod(scale.shape)) != ("F32", prod(entry.shape[:-2])):
            raise InputError(f"{own} in {name} does not have one float32 scale for each matrix.")
        yield key, _Held(piece, entry, sum(counts[: group.index(key)]), scale)


def _tensor(param: Param, held: list[_Held]) -> Published:
    kinds, (first, *_) = {each.entry.kind for each in held}, held
    data = first.entry.data
    assert data is not None
    if first.piece.axis is not None:
        return _Small(data, held=held, dims=param.shape)
    dims = *param.shape[:-2], param.rows, param.cols
    if kinds <= FLOATS.keys():
        return _Floats(data, param.transposed, held=held, dims=dims)
    scheme = READ_TYPES.get(first.entry.kind) if len(kinds) == 1 else None
    scheme = replace(scheme, permuted=True) if scheme and first.piece.inputs is not None else scheme
    if scheme and any(each.scale for each in held):
        scheme = None if scheme.permuted else NVFP4
    bits = max(REFIT_BITS.get(kind, 6 if kind in READ_TYPES and READ_TYPES[kind].bits <= 4 else 8) for kind in kinds)
    kind = " and ".join(sorted(kinds))
    return _Blocks(data, param.transposed, held=held, dims=dims, kind=kind, scheme=scheme, refit_bits=bits)
