"""A decode step through transformers' own forward, in a form that can be captured, for a family with no block spec.

The model sees a batch that is padded on the left to a fixed width. So every number that Python uses stays the same from
token to token, and the real positions are only in tensors.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer
from transformers.cache_utils import LinearAttentionLayer

from snugfit.modeling.kv_cache import can_rewind
from snugfit.modeling.probe import forward_options
from snugfit.runners.batched_cache import STATES
from snugfit.runners.device_step import POSITION, TOKEN, Caches, DeviceForward, DeviceStep
from snugfit.runners.step import Span

Key = tuple[int, str, int]  # a layer, the name of its states, and which of those


class StaticForward(DeviceForward):
    """Recurrent state is copied into tensors of its own before a step, and back after it."""

    name = "transformers'"

    def __init__(self, model: Any, batch: int) -> None:
        self._model, self._batch, self._layers = model, batch, DynamicCache(config=model.config).layers
        self._held: dict[Key, Tensor] = {}  # each with a row for every sequence of a batch
        self._templates: dict[int, Any] = {}  # recurrent layers, but for their states

    def __call__(self, step: DeviceStep) -> Tensor:
        cache, inputs = _StaticCache(), step.inputs
        cache.layers, cache.width = [self._layer(index, step) for index in range(len(self._layers))], step.width
        placed = {"input_ids": inputs[TOKEN, :, None], "position_ids": inputs[POSITION, :, None]}
        mask = step.window(None, inputs.device).visible.long()
        logits: Tensor = self._model(**placed, attention_mask=mask, **forward_options(self._model, cache, 1)).logits
        return logits[:, -1]

    def before(self, spans: Sequence[Span], size: int, caches: Caches) -> None:
        if not self._held:
            for key, state in _states(caches, spans[0]):
                self._held[key] = state.new_zeros(self._batch, *state.shape[1:])
                self._templates[key[0]] = template = copy.copy(caches.states[spans[0].slot][key[0]])
                template.cumulative_length_linear = torch.zeros_like(template.cumulative_length_linear)
                vars(template).update({name: dict.fromkeys(getattr(template, name)) for name in STATES})
        # The padding repeats the last token, and needs its state too if it is to write the same keys.
        for held, own in self._pairs([*spans, *[spans[-1]] * (size - len(spans))], caches):
            torch._foreach_copy_(held, own)

    def after(self, spans: Sequence[Span], caches: Caches) -> None:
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

    def _layer(self, index: int, step: DeviceStep) -> Any:
        if can_rewind(fresh := self._layers[index]):
            return _StaticLayer(step, index, getattr(fresh, "sliding_window", None))
        layer = copy.copy(self._templates.get(index, fresh))
        for name in STATES if index in self._templates else ():
            held = {key: self._held.get((index, name, key)) for key in getattr(layer, name)}
            setattr(layer, name, {key: None if t is None else t[: step.inputs.shape[1]] for key, t in held.items()})
        return layer


def _states(caches: Caches, span: Span) -> Iterator[tuple[Key, Tensor]]:
    for index, layer in caches.states.get(span.slot, {}).items():
        for name in STATES if type(layer) is LinearAttentionLayer else ():
            yield from (((index, name, key), t) for key, t in getattr(layer, name).items() if t is not None)


class _UnknownLength:
    """A model may ask for its cache's length. One that uses it would get the same at every replay."""

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("it computes with the length of its cache, which a graph would freeze")

    __bool__ = __index__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = _refuse


class _StaticCache(DynamicCache):
    width: int

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return _UnknownLength()

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return self.width - 1

    @property
    def is_compileable(self) -> bool:
        """Or transformers would look at the mask, to see whether it can be left out."""
        return True


class _StaticLayer(DynamicLayer):
    def __init__(self, step: DeviceStep, index: int, window: int | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._step, self._index, self.is_sliding, self.sliding_window = step, index, window is not None, window

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        window, held = self._step.window(self._index, key_states.device), self._step.caches.tensors[self._index]
        window.store(held, key_states.squeeze(2), value_states.squeeze(2))
        return window.gather(held[0], key_states), window.gather(held[1], value_states)

    def get_seq_length(self) -> Any:
        return _UnknownLength()

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        seen = min(self.sliding_window or self._step.width, self._step.width)
        return seen, self._step.width - seen
