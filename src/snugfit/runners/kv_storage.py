"""The engine's KV cache tensors: for each full-attention layer, one row of tokens that all sequences share."""

from collections.abc import Iterable
from functools import partial
from itertools import chain

from torch import Tensor

from snugfit.modeling.kv_cache import KVMemory, PreallocatedLayer
from snugfit.runners.step import Span

MOVE_TOKENS = 256  # copied at a time, since overlapping ranges need a temporary


class KVStorage:
    """A layer's tensors are [1, kv heads, size, head size], and are made when the layer first has keys to store."""

    def __init__(self, memory: KVMemory, size: int) -> None:
        self._memory, self._size = memory, size
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def tensors(self, index: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Of one layer, for keys and values like these."""
        if index not in self._layers:
            # Layers whose device the plan cannot tell are counted but not preallocated, so they are made here.
            self._layers[index] = self._memory.take(self._size, keys, values) or (self._new(keys), self._new(values))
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

    def _new(self, like: Tensor) -> Tensor:
        return like.new_empty(*like.shape[:-2], self._size, like.shape[-1])

    def _views(self, index: int, span: Span, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.tensors(index, keys, values)
        return keys.narrow(-2, span.offset, span.length), values.narrow(-2, span.offset, span.length)


def move_tokens(layers: Iterable[tuple[Tensor, Tensor]], source: int, target: int, count: int) -> None:
    """Like memmove, along the tokens of each layer's keys and values."""
    starts = range(0, count, MOVE_TOKENS)[:: 1 if target < source else -1]
    for tensor in chain.from_iterable(layers):
        for start in starts:
            size = min(MOVE_TOKENS, count - start)
            piece = tensor.narrow(-2, source + start, size)
            tensor.narrow(-2, target + start, size).copy_(piece.clone() if abs(target - source) < size else piece)
