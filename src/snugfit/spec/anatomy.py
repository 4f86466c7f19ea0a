"""What a model is made of, and the memory its forward pass takes. No weights are needed to know either."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil, prod
from typing import Literal

from snugfit.spec.mesh import Cut, Region
from snugfit.spec.scheme import DEVICE_ALIGNMENT, DEVICE_RUN_ROWS, ITEM_BYTES, TILE_ROWS, Layout, Scheme
from snugfit.spec.sizes import MIB, ceil_div, round_up

OUTER = "outer"  # the unit of every tensor outside the repeated blocks
SKETCH_RANK, EXPERT_SKETCH_RANK = 128, 8
POOL_RANK = 64  # of the inputs that a stack's experts share
SLAB_BYTES = 4 * MIB  # a matrix on disk is read in runs of rows about this large

# linear: multiplied by. embedding: rows are looked up. head: gives the logits, and may be the embedding too.
# dense: anything else. Such a tensor is never quantized and always resident.
Role = Literal["linear", "embedding", "head", "dense"]
# The masks with which a device has fused (flash) attention, and so needs no whole score matrix.
Fusion = Literal["any", "boolean", "none"]


@dataclass(frozen=True)
class Param:
    """One tensor of the state dict. Tied tensors appear once."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    unit: str
    role: Role = "dense"
    reason: str = ""  # why it is not quantized, or for an imported matrix what it is quantized again from
    transposed: bool = False  # the model holds it as [in, out]
    scheme: Scheme | None = None
    cut: Cut | None = None  # `shape` is then that of one rank's part

    @property
    def is_matrix(self) -> bool:
        return self.role != "dense"

    @property
    def experts(self) -> int:
        """How many matrices are stacked in this one, or 0 for a plain matrix."""
        return self.shape[0] if len(self.shape) == 3 else 0

    @property
    def rows(self) -> int:
        return self.shape[-1 if self.transposed else -2]

    @property
    def cols(self) -> int:
        return self.shape[-2 if self.transposed else -1]

    @property
    def count(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(layout.nbytes for layout in self.layouts().values())

    @property
    def cycled(self) -> bool:
        """Whether every token reads all of it."""
        return self.is_matrix and not self.experts and self.role != "embedding"

    @property
    def grid_bytes(self) -> int:
        """The size of its scales and zero-points."""
        return sum(layout.nbytes for part, layout in self.layouts().items() if part not in ("codes", "values"))

    @property
    def dense_bytes(self) -> int:
        return self.count * ITEM_BYTES[self.dtype]

    @property
    def sketch_rank(self) -> int:
        """How many main directions of its inputs calibration keeps. Experts are many, and see few tokens each."""
        return EXPERT_SKETCH_RANK if self.experts else min(SKETCH_RANK, self.cols // 4)

    def resized(self, size: int, columns: bool, cut: Cut | None) -> "Param":
        """With that many rows or columns. A vector has only rows."""
        shape = list(self.shape)
        shape[-1 if len(shape) == 1 or columns != self.transposed else -2] = size
        return replace(self, shape=tuple(shape), cut=cut)

    def whole(self) -> "Param":
        return self.resized(self.cut.bounds[-1], self.cut.columns, None) if self.cut else self

    def each_expert(self) -> Sequence[int | None]:
        return range(self.experts) or (None,)

    def layouts(self) -> dict[str, Layout]:
        """The tensors that hold it, by part name."""
        if self.scheme is None:
            return {"values": Layout(self.shape, self.dtype)}
        return self.scheme.layouts(self.rows, self.cols, self.experts)

    def slab_bytes(self, rows: int) -> int:
        if self.scheme is None:
            return rows * self.cols * ITEM_BYTES[self.dtype]
        return sum(layout.nbytes for layout in self.scheme.layouts(rows, self.cols).values())

    def device_bytes(self, rows: int | None = None) -> int:
        """Room on an accelerator for all of it, or for `rows` rows of one matrix, in any kernel's layout."""
        if not self.is_matrix:
            return round_up(self.nbytes, DEVICE_ALIGNMENT)
        if rows is None:
            return self.device_bytes(self.rows) * (self.experts or 1)
        if self.scheme is None:
            return round_up(self.slab_bytes(rows), DEVICE_ALIGNMENT)
        return self.scheme.device_bytes(rows, self.cols)

    def slabs(self, step: int | None = None) -> list[tuple[int, int]]:
        """Row ranges of nearly equal size, or of `step` rows, that cover one matrix. Each starts on a tile."""
        step = step or self.slab_rows()
        return [(start, min(start + step, self.rows)) for start in range(0, self.rows, step)]

    def runs(self, rows: range) -> Iterator[tuple[int, int]]:
        """Ranges that cover those rows, of at most a slab each in float32."""
        step = max(SLAB_BYTES // 4 // self.cols, 1)
        return ((start, min(start + step, rows.stop)) for start in rows[::step])

    def slab_rows(self) -> int:
        count = ceil_div(self.slab_bytes(self.rows), SLAB_BYTES)
        return min(ceil_div(self.rows, count * TILE_ROWS) * TILE_ROWS, self.rows, DEVICE_RUN_ROWS)


@dataclass(frozen=True)
class Anatomy:
    model_type: str
    dtype: str  # of activations
    params: tuple[Param, ...]  # matrices in order of use, then the rest
    units: tuple[str, ...]  # the blocks in order of use, then OUTER
    vocab_size: int
    max_context: int | None
    active_experts: int = 0  # per token
    buffer_bytes: int = 0  # tables the model computes for itself
    exits: frozenset[str] = frozenset()  # blocks whose output goes to the code around the blocks
    joined: frozenset[str] = frozenset()  # blocks that share tensors with earlier ones, so no cut may come before them
    borrowed: frozenset[str] = frozenset()  # tensors that belong to both a block and the code around the blocks
    buffers: frozenset[str] = frozenset()  # tensors that are stored but never trained
    linears: frozenset[str] = frozenset()  # weights of the modules that PEFT can put an adapter on
    regions: tuple[Region, ...] = ()
    tied_head: bool = False
    fusable: bool = False  # the CPU kernel can run all of every block within transformers' forward
    obstacle: str = "its parts are unknown"  # why the native runner cannot run it. Empty if it can.
    # How its decode step can be captured on an accelerator: from its block specs, through transformers, or not at all.
    graph_form: Literal["spec", "static", ""] = ""
    rotary_values: int = 0  # in the rotary tables of a graph from block specs, for each position
    workspace_floats: int = 0  # that native programs need for each token
    mask_bytes: int = 1  # of attention masks in transformers' forward, for each query and key
    windows: tuple[tuple[int, int], ...] = ()  # of each sliding layer: its window, and the values cached for a token
    state_bytes: int = 0  # of one sequence's recurrent state, in the native runner
    expert_pairs: tuple[tuple[str, str], ...] = ()  # the two stacks of each module of experts that the kernel can run
    standard_cache: bool = False  # it uses transformers' DynamicCache, with one key for each token
    rotates_by_length: bool = False  # its rotary factors depend on the longest sequence of a pass
    rewinds: bool = False  # its KV cache can give back its last tokens, as speculative decoding needs

    @property
    def blocks(self) -> tuple[str, ...]:
        return self.units[:-1]

    @property
    def pools_windows(self) -> bool:
        """Whether a sliding layer whose window spans the context is in the KV pool, where the kernel can fill it."""
        return self.fusable or not self.obstacle

    @property
    def matrices(self) -> tuple[Param, ...]:
        return tuple(param for param in self.params if param.is_matrix)

    @property
    def weight_bytes(self) -> int:
        return sum(param.nbytes for param in self.params)

    @property
    def bits(self) -> float | None:
        """The mean width of the quantized linears' codes, or None if there are none."""
        widths = [(p.scheme.bits, p.count) for p in self.params if p.scheme and p.role == "linear"]
        if not widths:
            return None
        mean = round(sum(bits * count for bits, count in widths) / sum(count for _, count in widths), 2)
        return int(mean) if mean.is_integer() else mean

    def with_schemes(self, schemes: Mapping[str, Scheme]) -> "Anatomy":
        return replace(self, params=tuple(replace(p, scheme=schemes.get(p.name)) for p in self.params))

    def bytes_per_token(self, param: Param) -> int:
        """How much of `param` is read to decode one token."""
        if param.role == "embedding":
            return param.slab_bytes(TILE_ROWS)
        if param.is_matrix and 0 < self.active_experts < param.experts:
            return param.nbytes * self.active_experts // param.experts
        return param.nbytes


@dataclass(frozen=True)
class Footprint:
    """The KV cache and activations, with the context full and prefill in chunks of `chunk` tokens per sequence."""

    chunk: int
    cache_bytes: int
    full_attention_bytes: int  # the part of the cache that is plain keys and values for every token
    activation_bytes: int
    logit_bytes: int  # for each position of each sequence
    carry_bytes: int  # activations that are alive between two blocks
    block_caches: Mapping[str, tuple[int, int]]  # each block's share of cache_bytes, and of full_attention_bytes
    narrow_share: float = 1.0  # their size at 8 bits, as a share of full_attention_bytes
    narrow: bool = False  # the KV cache is at 8 bits
    traced_bytes: tuple[int, int] = (0, 0)  # activations of transformers' forward on the first chunk, and on the last
    workspace_bytes: int = 0  # of native programs, beside the activations
    graph_bytes: int = 0  # of temporaries and tables that captured steps keep, on each accelerator

    @property
    def largest_layer_bytes(self) -> int:
        """The largest block's KV cache, at full width."""
        largest = max((size for size, _ in self.block_caches.values()), default=0)
        return ceil(largest / self.narrow_share) if self.narrow else largest

    def narrowed(self, in_place: bool) -> "Footprint":
        """With the cache at 8 bits. Unless attention reads that `in_place`, it widens one block's at a time."""
        caches = {
            name: (whole - full + (less := ceil(full * self.narrow_share)), less)
            for name, (whole, full) in self.block_caches.items()
        }
        full = ceil(self.full_attention_bytes * self.narrow_share)
        widened = 0 if in_place else max((size for _, size in self.block_caches.values()), default=0)
        return replace(
            self,
            cache_bytes=self.cache_bytes - self.full_attention_bytes + full,
            full_attention_bytes=full,
            activation_bytes=self.activation_bytes + widened,
            block_caches=caches,
            narrow=True,
        )
