"""Turns block specs into native operations.

A token's row of the workspace has the residual, then a part's input, then its result, and then the part's own columns.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

from torch import nn

from snugfit.kernels.cpu import operations as op
from snugfit.kernels.cpu.operations import Runs
from snugfit.kernels.cpu.program import Batch
from snugfit.runners.builder import Builder, NotNativeError
from snugfit.spec.blocks import (
    MLP,
    Activation,
    Attention,
    BlockSpec,
    DeltaNet,
    Linear,
    Mixture,
    Norm,
    Opaque,
    Router,
    ShortConvolution,
)

RESIDUAL = 0
_IDENTITY, _SIGMOID, _SILU = Activation("identity"), Activation("sigmoid"), Activation("swish")
_L2_EPSILON = 1e-6  # of a delta rule's queries and keys

Update = Callable[[int, int], Callable[[Batch], None]]  # makes a step, from the columns of the keys and the values


@dataclass(frozen=True)
class Place:
    """What a block needs to know of the batch."""

    layer: int = 0  # of the KV cache, and of each sequence's state
    table: int = 0  # of rotary angles
    table_width: int = 0
    window: int = 0
    ring: int = 0  # tokens that each sequence's state has room for, if the keys and values are there
    update: Update | None = None  # if Python adds the keys and values to the cache
    following: tuple[nn.Module, BlockSpec] | None = None  # the next block, if this one is to prefetch its experts


def lower_block(builder: Builder, spec: BlockSpec, place: Place, last: bool = False) -> None:
    """After the `last` block only the tokens that need logits are left, and it skips what the others do not need."""
    _Block(builder, spec, place).lower(last)


def _after(start: int, *widths: int) -> list[int]:
    """Where each of those runs of columns starts, and where the last ends."""
    return list(accumulate(widths, initial=start))


class _Block:
    def __init__(self, builder: Builder, spec: BlockSpec, place: Place) -> None:
        self.b, self.spec, self.place = builder, spec, place
        self.normed, self.result, self.own = _after(spec.hidden, spec.hidden, spec.hidden)

    def lower(self, last: bool) -> None:
        b, spec, mixer = self.b, self.spec, self.spec.mixer
        if b.prefetched is not b.root and not last:
            self._prefetch(spec, self.own + spec.feed_forward.floats, deferred=False)
        source = self._before(spec.mixer_norms[0])
        if isinstance(mixer, Attention):
            self._attention(mixer, source)
        elif isinstance(mixer, DeltaNet):
            self._delta_net(mixer, source)
        else:
            self._short_convolution(mixer, source)
        if last:
            b.add(op.Select(self.own + mixer.output.cols))
            b.selected = True
        b.project(self.own, (mixer.output, self.result))
        self._after(spec.mixer_norms[1])
        source = source if spec.parallel else self._before(spec.feed_forward_norms[0])
        if isinstance(part := spec.feed_forward, Opaque):
            b.call_module(part.path, source, spec.hidden, self.result, spec.hidden)
        elif isinstance(part, Mixture):
            self._mixture(part, source)
        else:
            b.project(source, *self._side_by_side(part.inputs, self.own))
            self._finish_mlp(part, self.own, self.result)
        self._after(spec.feed_forward_norms[1])
        b.add(op.Round(RESIDUAL, spec.hidden))  # as between two fused blocks, so that both runners agree

    def _before(self, norm: Norm | None) -> int:
        if norm:
            self.b.normalize(norm, Runs(RESIDUAL, self.spec.hidden), self.normed)
        return self.normed if norm else RESIDUAL

    def _after(self, norm: Norm | None) -> None:
        if norm:
            self.b.normalize(norm, Runs(self.result, self.spec.hidden), self.result)
        self.b.add(op.Add(self.result, RESIDUAL, self.spec.hidden, factor=self.spec.scale))

    @staticmethod
    def _side_by_side(linears: tuple[Linear, ...], start: int) -> list[tuple[Linear, int]]:
        return list(zip(linears, _after(start, *(each.rows for each in linears)), strict=False))

    # Each mixer leaves the input of its output projection in the first of its own columns.

    def _attention(self, spec: Attention, source: int) -> None:
        b, place, size = self.b, self.place, spec.head_size
        queries, keys = spec.heads * size, spec.kv_heads * size
        _, query, projected, key, value, end = _after(
            self.own, queries, queries * spec.gated, queries << spec.gated, keys, keys
        )
        b.project(source, *self._side_by_side(spec.inputs, projected))
        if spec.gated:
            b.add(op.Scale(Runs(projected, size, spec.heads, 2 * size), query))
        pair = Runs(query, size, spec.heads, size), Runs(key, size, spec.kv_heads, size)
        if not spec.late_norms:
            self._normalize_heads(spec, pair)
        if spec.clip:
            b.add(*(op.Scale(runs, runs.at, limit=spec.clip) for runs in (pair[0], Runs(key, end - key))))
        if spec.rotary:
            self._rotate(spec, pair)
        if spec.late_norms:
            self._normalize_heads(spec, pair)
        b.add(op.Scale(Runs(query, queries), query, spec.scaling, 0, 0, *spec.growth))
        cache = op.Keys(place.layer, spec.kv_heads, size, place.ring)
        if place.update:
            b.call(place.update(key, value))
        else:
            b.add(op.Append(cache, key, value))
        sinks = b.vector(f"{spec.path}.sinks", spec.heads) if spec.sinks else op.NO_VECTOR
        b.add(op.Attend(cache, query, spec.heads, self.own, place.window, spec.cap, sinks))
        if spec.gated:
            b.add(op.Activate(Runs(projected + size, size, spec.heads, 2 * size), self.own, self.own, _SIGMOID))

    def _normalize_heads(self, spec: Attention, pair: tuple[Runs, Runs]) -> None:
        for norm, heads in zip(spec.norms, pair, strict=False):
            self.b.normalize(norm, heads if norm.size == heads.width else Runs(heads.at, norm.size), heads.at)

    def _rotate(self, spec: Attention, pair: tuple[Runs, Runs]) -> None:
        pairs = self.place.table_width // (1 if spec.rotary == "short" else 2)
        if not 0 < 2 * pairs <= spec.head_size:
            raise NotNativeError("the rotary tables")
        forms = {
            "halves": (False, 1, pairs),
            "short": (False, 1, 0),
            "interleaved": (True, 1, 0),
            "repeated": (True, 2, 1),
        }
        self.b.add(*(op.Rotate(heads, self.place.table, pairs, *forms[str(spec.rotary)]) for heads in pair))

    def _delta_net(self, spec: DeltaNet, source: int) -> None:
        b, keys, values, heads = self.b, spec.key_heads * spec.key_size, spec.output.cols, spec.heads
        _, *starts, end = _after(self.own, values, keys, keys, values, values, heads, heads)
        query, key, value, gate, strength, step = starts
        b.project(source, *self._side_by_side(spec.inputs, query if len(spec.inputs) == 4 else end))
        if len(spec.inputs) == 2:
            self._ungroup(spec.key_heads, end, query, keys, keys, values, values)
            self._ungroup(spec.key_heads, end + spec.inputs[0].rows, strength, heads, heads)
        self._convolve(f"{spec.path}.conv1d", query, spec, spec.activation)
        for at, length in ((query, 1 / spec.key_size), (key, spec.key_size**-0.5)):  # unit vectors, and queries scaled
            runs = Runs(at, spec.key_size, spec.key_heads, spec.key_size)
            b.add(op.Normalize(runs, at, op.NO_VECTOR, op.NO_VECTOR, _L2_EPSILON / spec.key_size, length))
        rates = b.vector(f"{spec.path}.A_log", heads), b.vector(f"{spec.path}.dt_bias", heads)
        offset, sizes = 4 * (spec.taps - 1) * spec.channels, (spec.key_heads, heads, spec.key_size, spec.value_size)
        b.add(op.DeltaRule(self.place.layer, offset, (query, key, value, strength, step), self.own, sizes, *rates))
        b.normalize(spec.norm, Runs(self.own, spec.value_size, heads, spec.value_size), self.own)
        b.add(op.Activate(Runs(gate, values), self.own, self.own, _SILU))

    def _ungroup(self, groups: int, source: int, to: int, *widths: int) -> None:
        """From a share of each of those runs for each group, to the whole runs side by side."""
        for start, width in zip(_after(0, *widths), widths, strict=False):
            self.b.add(
                op.Scale(Runs(source + start // groups, width // groups, groups, sum(widths) // groups), to + start)
            )

    def _short_convolution(self, spec: ShortConvolution, source: int) -> None:
        width = spec.channels
        _, before, after, x = _after(self.own, width, width, width)
        self.b.project(source, (spec.inputs[0], before))
        self.b.add(op.Activate(Runs(before, width), x, x, _IDENTITY))
        self._convolve(f"{spec.path}.conv", x, spec, _IDENTITY)
        self.b.add(op.Activate(Runs(after, width), x, self.own, _IDENTITY))

    def _convolve(self, path: str, at: int, spec: DeltaNet | ShortConvolution, activation: Activation) -> None:
        weight, bias = (
            self.b.vector(f"{path}.weight", spec.channels * spec.taps),
            self.b.vector(f"{path}.bias", spec.channels),
        )
        self.b.add(op.Convolve(self.place.layer, at, spec.channels, spec.taps, weight, bias, activation))

    def _finish_mlp(self, spec: MLP, at: int, to: int) -> None:
        inner = spec.output.cols
        self.b.add(op.Activate(Runs(at, inner), at + inner if spec.floats > inner else op.NONE, at, spec.activation))
        self.b.project(at, (spec.output, to))

    def _mixture(self, spec: Mixture, source: int) -> None:
        b, router, experts, shared = self.b, spec.router, spec.experts, spec.shared
        widths = 2 * experts.count, experts.floats(router.top_k), experts.hidden, shared.floats if shared else 0
        _, choice, shared_result, inner, gate = _after(self.own, *widths)
        beside = self._side_by_side(shared.inputs, inner) if shared else []
        beside += [(spec.shared_gate, gate)] if spec.shared_gate else []
        self._route(router, source, beside, choice)
        if self.place.following and b.cached_experts(experts):
            own, (b.root, following) = b.root, self.place.following
            self._prefetch(following, choice, deferred=True)
            b.root = own
        b.run_experts(experts, router.top_k, source, choice, self.result)
        if shared:
            self._finish_mlp(shared, inner, shared_result)
            b.add(op.Add(shared_result, self.result, experts.hidden, gate if spec.shared_gate else op.NONE))

    def _route(self, router: Router, source: int, beside: list[tuple[Linear, int]], to: int) -> None:
        """The projections `beside` the router take the same input."""
        count = router.linear.rows
        self.b.project(source, *beside, router=(router.linear, self.own))
        correction = self.b.vector(router.correction, count) if router.correction else op.NO_VECTOR
        rule = router.sigmoid, correction, router.groups, router.normalized, router.epsilon, router.factor
        self.b.add(op.Route(self.own, count, to, router.top_k, *rule))

    def _prefetch(self, block: BlockSpec, free: int, deferred: bool) -> None:
        """The residual changes slowly, so routing it early tells the disk what to read meanwhile.

        The guess is written to the result's columns, and routing may use the part's own up to `free`.
        """
        b, spec, norm = self.b, block.feed_forward, block.feed_forward_norms[0]
        if not isinstance(spec, Mixture) or not (cached := b.cached_experts(spec.experts)):
            return
        if self.own + 2 * spec.experts.count <= free and 2 * spec.router.top_k <= block.hidden:
            if norm:
                b.normalize(norm, Runs(RESIDUAL, block.hidden), self.result)
            self._route(spec.router, self.result if norm else RESIDUAL, [], self.result)
            b.add(op.Prefetch(self.result, spec.router.top_k, spec.experts.count, *cached, deferred))
            b.prefetched = b.root
