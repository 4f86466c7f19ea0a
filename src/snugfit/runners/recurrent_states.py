"""Sequences' recurrent state for a captured step: it is copied into fixed tensors before the step, and back after."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import LinearAttentionLayer

from snugfit.runners.batched_cache import STATES
from snugfit.runners.device_step import Caches
from snugfit.runners.step import Span

Key = tuple[int, str, int]  # a layer, the name of its states, and which of those


class RecurrentStates:
    def __init__(self, model: Any, batch: int) -> None:
        self._batch, self.fresh_layers = batch, DynamicCache(config=model.config).layers
        self._held: dict[Key, Tensor] = {}  # each with a row for every sequence of a batch
        self._templates: dict[int, Any] = {}  # recurrent layers, but for their states

    def load(self, spans: Sequence[Span], size: int, caches: Caches) -> None:
        if not self._held:
            for key, state in _states(caches, spans[0]):
                self._held[key] = state.new_zeros(self._batch, *state.shape[1:])
                self._templates[key[0]] = template = copy.copy(caches.states[spans[0].slot][key[0]])
                template.cumulative_length_linear = torch.zeros_like(template.cumulative_length_linear)
                vars(template).update({name: dict.fromkeys(getattr(template, name)) for name in STATES})
        # The padding repeats the last token, and needs its state too if it is to write the same keys.
        for held, own in self._pairs([*spans, *[spans[-1]] * (size - len(spans))], caches):
            torch._foreach_copy_(held, own)

    def store(self, spans: Sequence[Span], caches: Caches) -> None:
        for held, own in self._pairs(spans, caches):
            torch._foreach_copy_(own, held)
        counts = [
            caches.states[span.slot][index].cumulative_length_linear for span in spans for index in self._templates
        ]
        for device in {count.device for count in counts}:
            torch._foreach_add_([count for count in counts if count.device == device], 1)

    def _pairs(self, spans: Sequence[Span], caches: Caches) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        """Rows of its own tensors, and the sequences' states for them, in groups that one launch can copy."""
        groups: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
        for row, span in enumerate(spans if self._held else ()):
            for key, state in _states(caches, span):
                held, own = groups.setdefault((state.device, state.dtype), ([], []))
                held.append(self._held[key][row : row + 1])
                own.append(state)
        yield from groups.values()

    def layer(self, index: int, rows: int) -> Any:
        """A transformers cache layer on the first `rows` of the fixed tensors."""
        layer = copy.copy(self._templates.get(index, self.fresh_layers[index]))
        for name in STATES if index in self._templates else ():
            held = {key: self._held.get((index, name, key)) for key in getattr(layer, name)}
            setattr(layer, name, {key: None if t is None else t[:rows] for key, t in held.items()})
        return layer


def _states(caches: Caches, span: Span) -> Iterator[tuple[Key, Tensor]]:
    for index, layer in caches.states.get(span.slot, {}).items():
        for name in STATES if type(layer) is LinearAttentionLayer else ():
            yield from (((index, name, key), t) for key, t in getattr(layer, name).items() if t is not None)
