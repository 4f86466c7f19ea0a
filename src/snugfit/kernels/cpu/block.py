"""The fused decoder block of the CPU kernel. Every tensor is checked here, since the kernel takes raw pointers."""

import threading
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from snugfit.kernels.cpu import native
from snugfit.kernels.cpu.native import DTYPES, Operand
from snugfit.spec.scheme import cache_row_bytes
from snugfit.spec.sizes import MIB, round_up
from snugfit.system.host import allocate

LANES, MAX_HEAD_SIZE = 8, 256
KEPT_WORKSPACE_BYTES = 2 * MIB  # a larger one is freed after each forward pass

Step = IntEnum("Step", "ENTER PROJECT_IN ROTATE ATTEND PROJECT_OUT RENORMALIZE WIDEN GATE NARROW LEAVE END", start=0)
# Of the query, key, value, output, gate, up and down projections.
PROJECTION_STEPS = (*[Step.PROJECT_IN] * 3, Step.PROJECT_OUT, Step.WIDEN, Step.WIDEN, Step.NARROW)
NO_CACHE = (0, 0, 0, 0), (0, 0, 0, 0), 0, 0, False, 0, 0, 0
_INT8, _SEGMENT_FIELDS = 3, 5  # as in csrc/numbers.h and csrc/block.h


@dataclass(frozen=True)
class BlockShape:
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_size: int
    scaling: float  # of attention's scores

    @property
    def supported(self) -> bool:
        whole = not (self.hidden % LANES or self.head_size % LANES or self.heads % self.kv_heads)
        return whole and self.head_size <= MAX_HEAD_SIZE

    @cached_property
    def columns(self) -> list[tuple[range, range]]:
        """Where each projection's input and output lie in a token's row of the workspace, after the residual."""

        def runs(start: int, *widths: int) -> list[range]:
            return [range(*ends) for ends in pairwise(accumulate(widths, initial=start))]

        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        normed, query, key, value, mixed = runs(self.hidden, self.hidden, queries, keys, keys, queries)
        gate, up = runs(normed.stop, self.inner, self.inner)
        sources = normed, normed, normed, mixed, normed, normed, gate
        return list(zip(sources, (query, key, value, normed, gate, up, normed), strict=True))

    @cached_property
    def stride(self) -> int:
        """An odd count of cache lines, so that tokens fall in different cache sets."""
        return round_up(max(run.stop for pair in self.columns for run in pair), 32) + 16


class Workspace(threading.local):
    """Float32 rows that a model's blocks share. Fresh pages for each block would cost a tenth of a prompt's time."""

    rows: Tensor | None = None

    def __deepcopy__(self, memo: object) -> "Workspace":
        return Workspace()

    def take(self, tokens: int, stride: int) -> Tensor:
        if self.rows is None or self.rows.shape != (tokens, stride):
            self.rows, nbytes = None, 4 * tokens * stride
            with torch.inference_mode(False):
                large = nbytes > KEPT_WORKSPACE_BYTES
                buffer = allocate(nbytes) if large else torch.empty(nbytes, dtype=torch.uint8, device="cpu")
                self.rows = buffer.view(torch.float32).view(tokens, stride)
        return self.rows

    def trim(self) -> None:
        """Call it after a forward pass, so that a prefill's rows do not stay."""
        if self.rows is not None and self.rows.nbytes > KEPT_WORKSPACE_BYTES:
            self.rows = None


class Block:
    """`weights` has None for each projection that the caller does. The caller keeps the vectors alive."""

    def __init__(
        self,
        shape: BlockShape,
        weights: Sequence[Operand | None],
        biases: Sequence[tuple[int, int]],
        norms: Sequence[tuple[tuple[int, int], float]],
        instruction_set: str,
    ) -> None:
        projections = []
        for weight, bias, (source, target) in zip(weights, biases, shape.columns, strict=True):
            if weight and (weight.rows, weight.cols) != (len(target), len(source)):
                raise ValueError(f"a {weight.rows} x {weight.cols} projection does not belong in {shape}")
            projections.append((weight.description if weight else None, bias, source.start, target.start))
        sizes = shape.hidden, shape.inner, shape.stride, shape.heads, shape.kv_heads, shape.head_size
        self.description = native._native.block(projections, list(norms), *sizes, shape.scaling)  # type: ignore[attr-defined]
        self.shape, self.weights, self.instruction_set = shape, weights, instruction_set


class Call:
    """One block's work on [rows, tokens, hidden]. `suits` must hold for its tensors."""

    def __init__(
        self,
        block: Block,
        hidden: Tensor,
        cos: Tensor,
        sin: Tensor,
        mask: Tensor | None,
        space: Workspace,
        threads: int = 0,
    ) -> None:
        self.block, self.mask, (self.rows, self.tokens, _) = block, mask, hidden.shape
        self._hidden, self._angles = hidden.contiguous(), (cos.contiguous(), sin.contiguous())
        self.out = torch.empty_like(self._hidden)
        self.workspace = space.take(self.rows * self.tokens, block.shape.stride)
        seen = (0, 0, 0) if mask is None else (mask.data_ptr(), mask.stride(0) * (len(mask) > 1), mask.stride(2))
        self._tokens = (
            self.workspace.data_ptr(),
            self._angles[0].data_ptr(),
            self._angles[1].data_ptr(),
            self.tokens * (cos.shape[0] > 1),
            self.rows,
            self.tokens,
            DTYPES[hidden.dtype],
            threads or torch.get_num_threads(),
            *seen,
        )
        self._cache: tuple[Any, ...] = NO_CACHE

    @staticmethod
    def suits(shape: BlockShape, hidden: Tensor, cos: Tensor, sin: Tensor, mask: object) -> bool:
        if type(hidden) is not Tensor or hidden.dim() != 3 or hidden.dtype not in DTYPES or not hidden.is_cpu:
            return False
        (rows, tokens, width), angles = hidden.shape, cos.shape
        if width != shape.hidden or not rows * tokens or angles != sin.shape or not (cos.is_cpu and sin.is_cpu):
            return False
        if angles not in ((1, tokens, shape.head_size), (rows, tokens, shape.head_size)):
            return False
        if not cos.dtype == sin.dtype == hidden.dtype:
            return False
        return mask is None or (
            type(mask) is Tensor
            and (mask.dtype, mask.is_cpu, mask.stride(-1)) == (torch.bool, True, 1)
            and mask.shape[:-1] in ((1, 1, tokens), (rows, 1, tokens))
        )

    def columns(self, run: range) -> Tensor:
        """[rows, tokens, len(run)] of the workspace."""
        return self.workspace[:, run.start : run.stop].view(self.rows, self.tokens, -1)

    def use_cache(self, keys: Tensor, values: Tensor, append: bool) -> None:
        """Each is [rows, kv heads, length, head size], or rows of an 8-bit cache. They end with these tokens."""
        length = keys.shape[2]
        if length < self.tokens or (self.mask is not None and self.mask.shape[-1] != length):
            raise ValueError(f"a cache of {length:,} tokens does not match the new tokens or their attention mask")
        *places, dtype = _describe_cache(self.block.shape, self.rows, keys, values)
        self._held, self._cache = (keys, values), (*places, length, dtype, append, 0, 0, 0)

    def run(self, first: int, stop: int) -> None:
        block, arguments = self.block, (self._hidden.data_ptr(), self.out.data_ptr(), self._tokens, self._cache)
        try:
            native._native.run_block(block.instruction_set, block.description, first, stop, arguments)  # type: ignore[attr-defined]
        except EOFError:
            native.cut_short(*filter(None, block.weights))


class Stack:
    """Blocks of one shape, each with keys and values of [1, kv heads, tokens, head size] that sequences share."""

    def __init__(self, blocks: Sequence[Block], caches: Sequence[tuple[Tensor, Tensor]]) -> None:
        self.blocks, self.shape, self._held = blocks, blocks[0].shape, caches
        self.caches = [_describe_cache(self.shape, 1, *cache) for cache in caches]
        if any(block.shape != self.shape for block in blocks) or len({dtype for *_, dtype in self.caches}) > 1:
            raise ValueError("the blocks differ in shape, or their KV caches in dtype")
        self.size, self.whole = min(keys.shape[2] for keys, _ in caches), all(all(block.weights) for block in blocks)
        layers = zip(blocks, self.caches, strict=True)
        self.description = b"".join(native._native.layer(b.description, *cache[:2]) for b, cache in layers)  # type: ignore[attr-defined]


class Sequences:
    """How the tokens of one flat row divide among sequences, and where each sequence lies in a stack's KV cache."""

    def __init__(self) -> None:
        self.segments, self.positions, self.end = array("q"), array("q"), 0

    def add(self, offset: int, past: int, count: int, branches: Sequence[int]) -> None:
        """`count` tokens follow `past` cached ones. Then come tree candidates for the positions in `branches`."""
        if min(offset, past, count - 1) < 0 or not all(past < position < past + count for position in branches):
            raise ValueError(f"{count} tokens after {past} at {offset}, with branches at {branches}, make no sense")
        total = count + len(branches)
        self.segments.extend((len(self.positions), total, len(branches), offset, past + total))
        self.positions.extend((*range(past, past + count), *branches))
        self.end = max(self.end, offset + past + total)


class StackCall(Call):
    """One flat row of several sequences' tokens, on its way through a stack."""

    def __init__(
        self, stack: Stack, hidden: Tensor, cos: Tensor, sin: Tensor, batch: Sequences, space: Workspace, threads: int
    ) -> None:
        fits = hidden.shape[:2] == (1, len(batch.positions)) and batch.end <= stack.size
        if not (fits and self.suits(stack.shape, hidden, cos, sin, None)):
            raise ValueError(f"{tuple(hidden.shape)} does not suit {stack.shape} with {stack.size:,} cached tokens")
        super().__init__(stack.blocks[0], hidden, cos, sin, None, space, threads)
        self._stack, self._batch = stack, batch
        self.enter(0)

    def enter(self, index: int) -> None:
        """Makes `run` work on that block, after those before it."""
        (keys, values, dtype), (address, fields) = self._stack.caches[index], self._batch.segments.buffer_info()
        segments = address, fields // _SEGMENT_FIELDS, self._batch.positions.buffer_info()[0]
        self.block, self._cache = self._stack.blocks[index], (keys, values, 0, dtype, True, *segments)
        self._hidden = self.out if index else self._hidden

    def run_all(self) -> None:
        """Every block in one native call. The stack must be `whole`: it leaves no projection to the caller."""
        stack, arguments = self._stack, (self._hidden.data_ptr(), self.out.data_ptr(), self._tokens, self._cache)
        assert stack.whole
        try:
            native._native.run_stack(self.block.instruction_set, stack.description, arguments)  # type: ignore[attr-defined]
        except EOFError:
            native.cut_short(*(weight for block in stack.blocks for weight in block.weights if weight))


def _describe_cache(shape: BlockShape, rows: int, keys: Tensor, values: Tensor) -> tuple[Any, ...]:
    narrow = keys.dtype == torch.uint8
    expected = rows, shape.kv_heads, keys.shape[2], cache_row_bytes(shape.head_size) if narrow else shape.head_size
    if not keys.shape == values.shape == expected or keys.dtype != values.dtype:
        raise ValueError(f"a cache of {tuple(keys.shape)} and {tuple(values.shape)} does not suit {shape}")
    return _place(keys), _place(values), _INT8 if narrow else DTYPES[keys.dtype]


def _place(held: Tensor) -> tuple[int, int, int, int]:
    (row, head, token, column), size = held.stride(), held.element_size()
    if column != 1 or not held.is_cpu:
        raise ValueError("the kernel needs each key and value in one piece, in the host's memory")
    return held.data_ptr(), row * size, head * size, token * size
