"""The engine's KV cache tensors: for each full-attention layer, one row of tokens that all sequences share."""

from collections.abc import Iterable
from functools import partial
from itertools import chain

from torch import Tensor

from snugfit.modeling.kv_cache import KVMemory, PreallocatedLayer, RingLayer
from snugfit.runners.step import Span, Step

MOVE_TOKENS = 256  # copied at a time, since overlapping ranges need a temporary


class KVStorage:
    """A layer's tensors are [1, kv heads, size, head size], and are made when the layer first has keys to store."""

    def __init__(self, memory: KVMemory, size: int, rows: int) -> None:
        """A sliding layer may be here too, as `rows` rings side by side: one for each slot."""
        self._memory, self._size, self._rows = memory, size, rows
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}
        self._rings: dict[int, tuple[Tensor, Tensor]] = {}
        self.ring_rows: dict[int, int] = {}  # by slot

    @property
    def held(self) -> dict[int, tuple[Tensor, Tensor]]:
        return self._layers | self._rings

    def ring_layer(self, index: int, window: int, size: int, span: Span) -> RingLayer:
        """A transformers cache layer over the span's ring of `size` tokens."""
        return RingLayer(partial(self._ring, index, min(size, self._size), span.slot), window, span.past)

    def ring_size(self, index: int) -> int:
        return self._rings[index][0].shape[-2] // self._rows

    def assign_rings(self, step: Step) -> None:
        """A fork gets a copy of its source's, or the ring itself if nothing else needs that."""
        rows = self.ring_rows
        for index in range(len(step.forks) + 1):
            needed = {*step.live, *(source for source, _ in step.forks[index:])}
            for slot in rows.keys() - needed:
                del rows[slot]
            if index < len(step.forks) and (source := step.forks[index][0]) in rows:
                target, shared = step.forks[index][1], {*step.live, *(each for each, _ in step.forks[index + 1 :])}
                if source not in shared:
                    rows[target] = rows.pop(source)
                elif target in needed:
                    for ring in chain.from_iterable(self._rings.values()):
                        ring.chunk(self._rows, -2)[self._row(target)].copy_(ring.chunk(self._rows, -2)[rows[source]])

    def tensors(self, index: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Of one layer, for keys and values like these."""
        if index not in self._layers:
            # Layers whose device the plan cannot tell are counted but not preallocated, so they are made here.
            taken = self._memory.take(self._size, keys, values)
            self._layers[index] = taken or (_new(keys, self._size), _new(values, self._size))
        return self._layers[index]

    def layer(self, index: int, span: Span) -> PreallocatedLayer:
        """A transformers cache layer over the span's part of the pool."""
        layer = self._memory.layer_type(partial(self._views, index, span), span.length)
        if span.past and index in self._layers:
            layer.open(*self._layers[index])
            layer.resize(span.past)
        return layer

    def move(self, source: int, target: int, count: int) -> None:
        move_tokens(self._layers.values(), source, target, count)

    def _row(self, slot: int) -> int:
        if slot not in self.ring_rows:
            self.ring_rows[slot] = min(set(range(self._rows)) - set(self.ring_rows.values()))
        return self.ring_rows[slot]

    def _ring(self, index: int, size: int, slot: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if index not in self._rings:
            self._rings[index] = _new(keys, self._rows * size), _new(values, self._rows * size)
        keys, values = self._rings[index]
        return keys.narrow(-2, start := self._row(slot) * size, size), values.narrow(-2, start, size)

    def _views(self, index: int, span: Span, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.tensors(index, keys, values)
        return keys.narrow(-2, span.offset, span.length), values.narrow(-2, span.offset, span.length)


def _new(like: Tensor, tokens: int) -> Tensor:
    return like.new_empty(*like.shape[:-2], tokens, like.shape[-1])


def move_tokens(layers: Iterable[tuple[Tensor, Tensor]], source: int, target: int, count: int) -> None:
    """Like memmove, along the tokens of each layer's keys and values."""
    starts = range(0, count, MOVE_TOKENS)[:: 1 if target < source else -1]
    for tensor in chain.from_iterable(layers):
        for start in starts:
            size = min(MOVE_TOKENS, count - start)
            piece = tensor.narrow(-2, source + start, size)
            tensor.narrow(-2, target + start, size).copy_(piece.clone() if abs(target - source) < size else piece)
