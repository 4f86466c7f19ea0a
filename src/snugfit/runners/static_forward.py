"""A decode step through transformers' own forward, in a form that can be captured, for a family with no block spec.

The model sees a batch that is padded on the left to a fixed width. So every number that Python uses stays the same from
token to token, and the real positions are only in tensors.
"""

from typing import Any, NoReturn

from torch import Tensor
from transformers import DynamicCache, DynamicLayer

from snugfit.modeling.kv_cache import can_rewind
from snugfit.modeling.probe import forward_options
from snugfit.runners.device_forward import DeviceForward
from snugfit.runners.device_step import POSITION, TOKEN, DeviceStep
from snugfit.runners.recurrent_states import RecurrentStates


class StaticForward(DeviceForward):
    name = "transformers'"

    def __init__(self, model: Any, batch: int) -> None:
        self._model, self.states = model, RecurrentStates(model, batch)

    def __call__(self, step: DeviceStep) -> Tensor:
        cache, inputs = _StaticCache(), step.inputs
        cache.layers = [self._layer(index, step) for index in range(len(self.states.fresh_layers))]
        cache.width = step.width
        placed = {"input_ids": inputs[TOKEN, :, None], "position_ids": inputs[POSITION, :, None]}
        mask = step.window(None, inputs.device).visible.long()
        logits: Tensor = self._model(**placed, attention_mask=mask, **forward_options(self._model, cache, 1)).logits
        return logits[:, -1]

    def _layer(self, index: int, step: DeviceStep) -> Any:
        if can_rewind(fresh := self.states.fresh_layers[index]):
            return _StaticLayer(step, index, getattr(fresh, "sliding_window", None))
        return self.states.layer(index, step.inputs.shape[1])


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
