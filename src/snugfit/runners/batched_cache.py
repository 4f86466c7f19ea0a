"""Shows the caches of several sequences to transformers as one left-padded batch, for one forward pass."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicLayer
from transformers.cache_utils import LinearAttentionLayer

from snugfit.modeling.kv_cache import can_rewind
from snugfit.runners.step import Span

STATES = ("conv_states", "recurrent_states")


class BatchedAttentionLayer(DynamicLayer):
    """Every row ends at the last column. A row with fewer new tokens has dummies first, whose keys are dropped."""

    def __init__(self, layers: Sequence[Any], spans: Sequence[Span]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._layers, self._counts = layers, [len(span.tokens) for span in spans]
        self._length = max(span.length for span in spans) - max(self._counts)
        self.is_sliding, self.sliding_window = layers[0].is_sliding, getattr(layers[0], "sliding_window", None)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        width, _ = self.get_mask_sizes(key_states.shape[-2])
        keys, values = (new.new_zeros(*new.shape[:-2], width, new.shape[-1]) for new in (key_states, value_states))
        for row, (layer, count) in enumerate(zip(self._layers, self._counts, strict=True)):
            own = layer.update(key_states[row, None, ..., -count:, :], value_states[row, None, ..., -count:, :])
            for padded, part in zip((keys, values), own, strict=True):
                padded[row, ..., -part.shape[-2] :, :] = part[0]
        self._length += key_states.shape[-2]
        return keys, values

    def get_seq_length(self) -> int:
        return self._length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        offset = max(self._length - self.sliding_window + 1, 0) if self.sliding_window else 0
        return self._length - offset + query_length, offset


@contextmanager
def batched(caches: Sequence[list[Any]], spans: Sequence[Span]) -> Iterator[list[Any]]:
    """One list of layers that stands for each sequence's own. Recurrent state moves there, and back afterwards."""
    columns = list(zip(*caches, strict=True))
    merged = [_merge(layers, spans) for layers in columns]
    yield merged
    for layers, whole in zip(columns, merged, strict=True):
        if type(whole) is LinearAttentionLayer:
            _split(whole, layers, spans)


def _merge(layers: Sequence[Any], spans: Sequence[Span]) -> Any:
    if can_rewind(layers[0]):
        return BatchedAttentionLayer(layers, spans)
    whole = copy.copy(layers[0])
    if type(whole) is LinearAttentionLayer:
        for name in STATES:
            own = [vars(layer).pop(name) for layer in layers]
            stacked = {key: None if t is None else torch.cat([each[key] for each in own]) for key, t in own[0].items()}
            setattr(whole, name, stacked)
        whole.cumulative_length_linear = whole.cumulative_length_linear.new_tensor(max(span.past for span in spans))
    return whole


def _split(whole: Any, layers: Sequence[Any], spans: Sequence[Span]) -> None:
    for name in STATES:
        stacked = vars(whole).pop(name)
        for row, layer in enumerate(layers):
            setattr(layer, name, {key: None if t is None else t[row, None].clone() for key, t in stacked.items()})
    for layer, span in zip(layers, spans, strict=True):
        layer.cumulative_length_linear.fill_(span.length)
