"""Joins the tensors of each quantized layer in a checkpoint, by their names, and checks that their shapes agree."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any, get_args

import torch

from snugfit.formats.quantized.floats import NVFP4, BitsAndBytes, Fp4
from snugfit.formats.quantized.integers import Awq, Gptq, RowMajor, ZeroConvention, gptq_zeros, integer_scheme
from snugfit.formats.quantized.tensor import Quantized, read_rows, read_small
from snugfit.hub.repository import RemoteFile
from snugfit.io.number_formats import Published
from snugfit.io.tensors import FileTensor
from snugfit.modeling.checkpoint_files import HEADER_READERS, weight_groups
from snugfit.spec.errors import InputError, summarize
from snugfit.spec.gguf_types import MXFP4
from snugfit.spec.scheme import CHUNK_COLS, Scheme
from snugfit.spec.sizes import ceil_div

Settings = Mapping[str, Any]
_BNB_STATES = {f"weight.quant_state.bitsandbytes__{kind}": kind for kind in ("nf4", "fp4")}
_UNUSED = ("weight_shape", "weight_format", "input_global_scale", "input_scale")  # activations are not rounded so


@dataclass(frozen=True)
class _Bias(Published):
    """AutoGPTQ gives every layer one, which is zero if the model has none."""

    def is_unused(self) -> bool:
        return isinstance(self.data.file, RemoteFile) or not self.data.read().any()


class _Layer:
    """The tensors whose names start with `stem`. Those that are taken leave the checkpoint."""

    def __init__(self, tensors: dict[str, Published], stem: str) -> None:
        self._tensors, self._stem = tensors, stem

    def find(self, leaf: str, *shapes: tuple[int, ...]) -> FileTensor | None:
        found = self._tensors.pop(self._stem + leaf, None)
        if found and shapes and found.shape not in shapes:
            raise ValueError(f"its {leaf} is {found.shape}, not {shapes[0]}")
        return found.data if found else None

    def take(self, leaf: str, *shapes: tuple[int, ...]) -> FileTensor:
        if (found := self.find(leaf, *shapes)) is None:
            raise ValueError(f"it has no {leaf}")
        return found


def join_quantized(tensors: dict[str, Published], settings: Settings) -> None:
    """Each quantized layer becomes one tensor, under the name of its weight."""

    def join(name: str) -> None:
        leaf, read = found[name]
        stem, file = name.removesuffix(leaf), tensors[name].data.file
        with _explaining(stem.rstrip("._"), str(file.path)):
            weight = read(layer := _Layer(tensors, stem), settings)
        tensors[stem if leaf == "_blocks" else f"{stem}weight"] = weight
        for unused in _UNUSED:
            layer.find(unused)
        if leaf == "qweight" and (bias := layer.find("bias")):
            tensors[f"{stem}bias"] = _Bias(bias)

    found = {name: reader for name in tensors if (reader := _reader(name, tensors, settings))}
    with ThreadPoolExecutor(HEADER_READERS) as pool:  # some need a few bytes of a file that is on the Hub
        list(pool.map(join, found))


def _reader(
    name: str, tensors: Mapping[str, Published], settings: Settings
) -> tuple[str, Callable[[_Layer, Settings], Quantized]] | None:
    """The end of the name, and the function that reads its layer, if this is the tensor that marks a format."""
    dtype, method, leaf = tensors[name].data.dtype, settings.get("quant_method"), name.rpartition(".")[2]
    if leaf == "qweight" and method in ("gptq", "awq"):
        return leaf, _gptq if method == "gptq" else _awq
    if leaf == "weight_packed":
        return leaf, _compressed_fp4 if dtype == "uint8" else _compressed_packed
    if leaf == "weight" and dtype == "int8" and method == "compressed-tensors":
        return leaf, _compressed_int8
    if name.endswith("_blocks") and dtype == "uint8":
        return "_blocks", _mxfp4_experts
    marks = {"SCB": _llm_int8, "weight_scale_2": _modelopt} | dict.fromkeys(_BNB_STATES, _bitsandbytes)
    return next(((mark, read) for mark, read in marks.items() if name.endswith(f".{mark}")), None)


@contextmanager
def _explaining(layer: str, file: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
        raise InputError(f"The quantized layer {layer} in {file} cannot be read: {summarize(error)}.") from error


def _integers(
    kind: str, bits: int, dims: tuple[int, int], groups: int, sizes: list[Any], **how: bool
) -> dict[str, Any]:
    """The fields that all integer formats have. `sizes` are the group sizes that the config names."""
    named = [size for size in sizes if isinstance(size, int) and size > 0 and ceil_div(dims[1], size) == groups]
    group = named[0] if named else dims[1] // groups
    if bits not in range(1, 9) or ceil_div(dims[1], group) != groups:
        raise ValueError(f"{groups} groups of {bits}-bit codes do not make its {dims[1]} inputs")
    scheme = integer_scheme(
        bits, group, dims[1], "signed" if how.get("symmetric") else "none", bool(how.get("permuted"))
    )
    refit_bits = 6 if bits <= 4 else 8
    return {"kind": kind, "dims": dims, "bits": bits, "group": group, "scheme": scheme, "refit_bits": refit_bits}


def _is_permuted(groups: FileTensor | None, promised: bool) -> bool:
    """Before the download, the config's word is taken for it."""
    if groups is None or isinstance(groups.file, RemoteFile):
        return groups is not None and promised
    return bool((groups.read().diff() < 0).any())


def _gptq(layer: _Layer, settings: Settings) -> Quantized:
    codes, scales, zeros = (layer.take(leaf) for leaf in ("qweight", "scales", "qzeros"))
    (count, rows), (words, outputs) = scales.shape, codes.shape
    bits = zeros.shape[-1] * 32 // rows  # layers may differ
    if bits not in (2, 3, 4, 8):
        raise ValueError(f"it has {bits} bits, and snugfit reads GPTQ at 2, 3, 4 and 8")
    if (codes.dtype, zeros.dtype, outputs, zeros.shape) != ("int32", "int32", rows, (count, ceil_div(rows * bits, 32))):
        raise ValueError("its qweight, qzeros and scales do not match")
    groups = layer.find("g_idx", (cols := words * 32 // bits,))
    permuted = _is_permuted(groups, bool(settings.get("desc_act")) and not settings.get("static_groups"))
    fields = _integers("GPTQ", bits, (rows, cols), count, [settings.get("group_size")], permuted=permuted)
    convention = _zero_convention(zeros, bits, rows, settings)
    return Gptq(codes, scales=scales, zeros=zeros, groups=groups, convention=convention, **fields)


def _zero_convention(zeros: FileTensor, bits: int, rows: int, settings: Settings) -> ZeroConvention:
    """Configs often name the wrong one. A symmetric layer shows its own, as all its zero-points are the middle code."""
    version = re.search(r"gptqmodel:(\d+)\.(\d+)", str(settings.get("meta")).lower())
    named: ZeroConvention = "old v1" if version and (int(version[1]), int(version[2])) < (6, 1) else "v1"
    named = "v2" if str(settings.get("checkpoint_format") or settings.get("format")).lower() == "gptq_v2" else named
    if not settings.get("sym", True) or isinstance(zeros.file, RemoteFile):
        return named
    words, conventions = read_rows(zeros, 0, 1), (named, *get_args(ZeroConvention))
    found = {each: gptq_zeros(words, bits, each)[0, :rows].unique().tolist() for each in conventions}
    if fitting := [each for each, values in found.items() if values == [1 << bits - 1]]:
        return fitting[0]
    if len(found[named]) == 1:  # with several, the config has settings of its own for this layer
        raise ValueError(f"it is symmetric, but its zero-points are all {found[named][0]}")
    return named


def _awq(layer: _Layer, settings: Settings) -> Quantized:
    count, rows = (scales := layer.take("scales")).shape
    codes, zeros = layer.take("qweight"), layer.take("qzeros", (count, rows // 8))
    if (codes.dtype, zeros.dtype, codes.shape[1:]) != ("int32", "int32", (rows // 8,)):
        raise ValueError("its qweight is not in AWQ's gemm layout at 4 bits")
    fields = _integers("AWQ", 4, (rows, codes.shape[0]), count, [settings.get("group_size")])
    return Awq(codes, scales=scales, zeros=zeros, **fields)


def _compressed_packed(layer: _Layer, settings: Settings) -> Quantized:
    rows, words = (codes := layer.take("weight_packed")).shape
    widths = {group["num_bits"] for group in weight_groups(settings) if group.get("type", "int") == "int"}
    if len(widths) == 1 and isinstance(codes.file, RemoteFile):
        cols = words * 32 // min(widths)
    else:
        cols = int(read_small(layer.take("weight_shape", (2,)))[1])
    if not (fitting := [bits for bits in widths if ceil_div(cols * bits, 32) == words and codes.dtype == "int32"]):
        raise ValueError("its weight_packed has none of the widths that the config names")
    return _compressed(layer, settings, codes, fitting[0], (rows, cols))


def _compressed_int8(layer: _Layer, settings: Settings) -> Quantized:
    rows, cols = (codes := layer.take("weight")).shape
    bits = max(group["num_bits"] for group in weight_groups(settings) if group.get("type", "int") == "int")
    return _compressed(layer, settings, codes, bits, (rows, cols))


def _compressed(layer: _Layer, settings: Settings, codes: FileTensor, bits: int, dims: tuple[int, int]) -> Quantized:
    scales, named = layer.take("weight_scale"), weight_groups(settings)
    count = 1 if prod(scales.shape) == 1 else prod(scales.shape[1:])
    if prod(scales.shape) not in (1, dims[0] * count):
        raise ValueError("its scales are not those of rows or of groups")
    zeros = layer.find("weight_zero_point", scales.shape, (ceil_div(dims[0] * bits, 32), count))
    groups = layer.find("weight_g_idx", dims[1:])
    how = {"symmetric": zeros is None, "permuted": _is_permuted(groups, True)}
    fields = _integers("compressed-tensors", bits, dims, count, [each.get("group_size") for each in named], **how)
    return RowMajor(codes, scales=scales, zeros=zeros, groups=groups, **fields)


def _llm_int8(layer: _Layer, settings: Settings) -> Quantized:
    rows, cols = (codes := layer.take("weight")).shape
    fields = _integers("LLM.int8", 8, (rows, cols), 1, [], symmetric=True)
    return RowMajor(codes, scales=layer.take("SCB", (rows,)), zeros=None, divisor=127, **fields)


def _fp4(codes: FileTensor, scales: FileTensor, overall: FileTensor | None, divides: bool = False) -> Quantized:
    dims, scheme = (*codes.shape[:-1], 2 * codes.shape[-1]), NVFP4 if overall else MXFP4
    kinds = ("float8_e4m3fn",) if overall else ("uint8", "float8_e8m0fnu")
    if (
        scales.shape != (*dims[:-1], dims[-1] / scheme.group_size)
        or scales.dtype not in kinds
        or codes.dtype != "uint8"
    ):
        raise ValueError("its scales are not those of NVFP4 or MXFP4")
    kind, held = "NVFP4" if overall else "MXFP4", None if dims[-1] % CHUNK_COLS else scheme
    return Fp4(codes, kind=kind, dims=dims, scheme=held, scales=scales, overall=overall, divides=divides)


def _compressed_fp4(layer: _Layer, settings: Settings) -> Quantized:
    overall = layer.find("weight_global_scale", (), (1,))
    return _fp4(layer.take("weight_packed"), layer.take("weight_scale"), overall, divides=True)


def _modelopt(layer: _Layer, settings: Settings) -> Quantized:
    return _fp4(layer.take("weight"), layer.take("weight_scale"), layer.take("weight_scale_2", (), (1,)))


def _mxfp4_experts(layer: _Layer, settings: Settings) -> Quantized:
    """As gpt-oss has them: [experts, outputs, blocks, 16], where the model has the inputs first."""
    codes, scales = layer.take("_blocks"), layer.find("_scales")
    if scales is None or (*scales.shape, 16) != codes.shape:
        raise ValueError("it has no matching MXFP4 scales")
    dims = *scales.shape[:-1], scales.shape[-1] * MXFP4.group_size
    return Fp4(codes, flipped=True, kind="MXFP4", dims=dims, scheme=MXFP4, scales=scales)


def _bitsandbytes(layer: _Layer, settings: Settings) -> Quantized:
    stored, kind = next((found, kind) for leaf, kind in _BNB_STATES.items() if (found := layer.find(leaf)))
    state = json.loads(read_small(stored).to(torch.uint8).numpy().tobytes())
    dims, size, codes = tuple(map(int, state["shape"])), int(state["blocksize"]), layer.take("weight")
    if len(dims) < 2 or codes.nbytes != ceil_div(prod(dims), 2):
        raise ValueError(f"its weight is not of the shape {dims}")
    scales, nested = layer.take("weight.absmax", (ceil_div(prod(dims), size),)), None
    if "nested_offset" in state:
        levels, each = layer.take("weight.nested_quant_map", (256,)), int(state["nested_blocksize"])
        units = layer.take("weight.nested_absmax", (ceil_div(scales.shape[0], each),))
        nested = levels, units, each, float(state["nested_offset"])
    held = kind == "nf4" and not dims[-1] % size and not size % CHUNK_COLS
    return BitsAndBytes(
        FileTensor(codes.file, codes.offset, (codes.nbytes,), "uint8"),  # it may be stored as any dtype
        kind=kind.upper(),
        dims=dims,
        scheme=Scheme(4, size, levels="nf4") if held else None,
        refit_bits=6,
        levels=layer.take("weight.quant_map", (16,)),
        scales=scales,
        block_size=size,
        nested=nested,
    )
