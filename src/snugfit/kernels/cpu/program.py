"""Runs programs of native operations on a batch of tokens. Tensors are checked here: the kernel takes raw pointers."""

import ctypes
import threading
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snugfit.kernels.cpu import native
from snugfit.kernels.cpu.native import DTYPES, Operand
from snugfit.kernels.cpu.operations import LOGITS
from snugfit.spec.scheme import cache_row_bytes
from snugfit.spec.sizes import MIB
from snugfit.system.host import allocate

KEPT_WORKSPACE_BYTES = 4 * MIB  # a larger one is freed after each forward pass
_INT8, _SEGMENT_FIELDS = 3, 7  # as in csrc/numbers.h and csrc/program.h
_LAYER_FIELDS = 9

Step = bytes | Callable[["Batch"], None]  # encoded operations, or work that Python does between them


@dataclass(frozen=True)
class Program:
    steps: list[Step]
    stride: int  # floats in a token's row of the workspace
    least_rows: int  # of the workspace, so that one token's experts are computed together
    instruction_set: str
    held: Sequence[object] = ()  # all that the operations have addresses of
    calls_modules: bool = False  # some step calls a module, which takes memory of its own

    def run(self, batch: "Batch", threads: int = 0) -> None:
        threads = threads or torch.get_num_threads()
        try:
            for step in self.steps:
                if isinstance(step, bytes):
                    native._native.run(self.instruction_set, step, bytes(batch.fields), threads)  # type: ignore[attr-defined]
                else:
                    step(batch)
        except EOFError:
            native.cut_short(*(each for each in self.held if isinstance(each, Operand)))


class Workspace(threading.local):
    """Floats that a model's programs share. Fresh pages for each block would cost a tenth of a prompt's time."""

    floats: Tensor | None = None

    def __deepcopy__(self, memo: object) -> "Workspace":
        return Workspace()

    def take(self, program: Program, tokens: int) -> Tensor:
        rows = max(tokens, program.least_rows)
        if self.floats is None or len(self.floats) < rows * program.stride:
            self.floats = None
            with torch.inference_mode(False):
                self.floats = allocate(4 * rows * program.stride).view(torch.float32)
        return self.floats.as_strided((rows, program.stride), (program.stride, 1))

    def trim(self) -> None:
        """Call it after a forward pass, so that a prefill's rows do not stay."""
        if self.floats is not None and self.floats.nbytes > KEPT_WORKSPACE_BYTES:
            self.floats = None


class _Fields(ctypes.Structure):
    _NAMES = """workspace stride rows tokens dtype input output ids wanted outputs logits vocabulary
        tables layers segments segment_count positions mask mask_row_stride mask_token_stride"""
    _fields_ = tuple((name, ctypes.c_int64) for name in _NAMES.split())


class Sequences:
    """How a batch's tokens divide among sequences, and where each sequence lies in the KV cache."""

    def __init__(self) -> None:
        self.segments, self.positions, self.end = array("q"), array("q"), 0

    def add(self, offset: int, past: int, count: int, branches: Sequence[int] = (), state: int = 0) -> None:
        """`count` tokens follow `past` cached ones. Then come tree candidates for the positions in `branches`.

        `state` is the address of a list of addresses: each layer's sliding-window or recurrent state.
        """
        if min(offset, past, count - 1) < 0 or not all(past < position < past + count for position in branches):
            raise ValueError(f"{count} tokens after {past} at {offset}, with branches at {branches}, make no sense")
        total = count + len(branches)
        self.segments.extend((len(self.positions), total, len(branches), 0, offset, past + total, state))
        self.positions.extend((*range(past, past + count), *branches))
        self.end = max(self.end, offset + past + total)

    @classmethod
    def of_rows(cls, rows: int, count: int, past: int, length: int) -> "Sequences":
        """Each in its own row of a cache of `length` tokens."""
        sequences = cls()
        for row in range(rows):
            sequences.segments.extend((row * count, count, 0, row, 0, length, 0))
        sequences.positions, sequences.end = array("q", range(past, past + count)) * rows, length
        return sequences


class KVLayers:
    """Each layer's keys and values: [rows, kv heads, tokens, head size], or the rows of an 8-bit cache."""

    def __init__(self) -> None:
        self.fields, self.size = array("q"), 2**62
        self._held: list[Tensor] = []

    def skip(self) -> None:
        """For a layer that has none, or keeps them in each sequence's state."""
        self.fields.extend([0] * _LAYER_FIELDS)

    def add(self, keys: Tensor, values: Tensor, rows: int, kv_heads: int, head_size: int) -> None:
        narrow = keys.dtype == torch.uint8
        expected = rows, kv_heads, keys.shape[2], cache_row_bytes(head_size) if narrow else head_size
        if not keys.shape == values.shape == expected or keys.dtype != values.dtype:
            raise ValueError(f"a KV cache of {tuple(keys.shape)} and {tuple(values.shape)} is not {expected}")
        for held in (keys, values):
            if held.stride(-1) != 1 or not held.is_cpu:
                raise ValueError("the kernel needs each key and value in one piece, in the host's memory")
            self.fields.extend((held.data_ptr(), *(stride * held.itemsize for stride in held.stride()[:3])))
        self.fields.append(_INT8 if narrow else DTYPES[keys.dtype])
        self._held += keys, values
        self.size = min(self.size, keys.shape[2])


class Batch:
    """What a program works on. `shape` is how Python's steps see the tokens: (rows, tokens of each)."""

    def __init__(self, workspace: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> None:
        self.workspace, self.shape, self.dtype, self.tokens = workspace, shape, dtype, shape[0] * shape[1]
        self.fields = _Fields(workspace.data_ptr(), workspace.stride(0), len(workspace), self.tokens, DTYPES[dtype])
        self.cache: Any = None  # transformers' own, for a step that updates it
        self._held: dict[str, Any] = {}

    def columns(self, at: int, width: int, selected: bool = False) -> Tensor:
        """[rows, tokens, width] of the workspace, or the logits."""
        if at == LOGITS:
            return self.logits[None]
        shape = (1, self.fields.outputs) if selected else self.shape
        return self.workspace[: shape[0] * shape[1], at : at + width].view(*shape, width)

    def use_hidden(self, hidden: Tensor) -> Tensor:
        """For Load. Returns the tensor that Store fills."""
        source = hidden.contiguous()
        self._point(input=source, output=(out := torch.empty_like(source)))
        return out

    def use_tokens(self, ids: list[int], wanted: list[int], vocabulary: int) -> None:
        self.ids, self.logits = ids, torch.empty(len(wanted), vocabulary, dtype=torch.float32, device="cpu")
        self._point(ids=array("q", ids), wanted=array("q", wanted), logits=self.logits)
        self.fields.outputs, self.fields.vocabulary = len(wanted), vocabulary

    def use_tables(self, tables: Sequence[tuple[Tensor, Tensor]], widths: Sequence[int]) -> None:
        """Cosines and sines of [tokens, width], for Rotate."""
        fields = array("q")
        for pair, width in zip(tables, widths, strict=True):
            for table in pair:
                if (table.numel(), table.dtype, table.is_contiguous()) != (self.tokens * width, pair[0].dtype, True):
                    raise ValueError(f"a rotary table of {tuple(table.shape)} is not for {self.tokens} x {width}")
            fields.extend((pair[0].data_ptr(), pair[1].data_ptr(), width, DTYPES[pair[0].dtype]))
        self._point(tables=fields)
        self._held["angles"] = tables

    def use_cache(self, layers: KVLayers, sequences: Sequences) -> None:
        if sequences.end > layers.size or len(sequences.positions) != self.tokens:
            raise ValueError(f"{self.tokens} tokens that end at {sequences.end} do not suit a cache of {layers.size}")
        self._point(layers=layers.fields, segments=sequences.segments, positions=sequences.positions)
        self._held["cache"], self.fields.segment_count = layers, len(sequences.segments) // _SEGMENT_FIELDS

    def use_mask(self, mask: Tensor, length: int) -> None:
        """Boolean, of [1 or rows, 1, tokens, length]."""
        if mask.shape[-1] != length:
            raise ValueError(f"a cache of {length:,} tokens does not match the attention mask")
        self._point(mask=mask)
        self.fields.mask_row_stride, self.fields.mask_token_stride = mask.stride(0) * (len(mask) > 1), mask.stride(2)

    def _point(self, **buffers: Any) -> None:
        self._held |= buffers
        for name, buffer in buffers.items():
            setattr(self.fields, name, buffer.buffer_info()[0] if isinstance(buffer, array) else buffer.data_ptr())
