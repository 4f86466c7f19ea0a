"""The KV cache's memory, which is allocated once, and transformers cache layers that live in it."""

import gc
import weakref
from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer
from transformers.cache_utils import DynamicSlidingWindowLayer, LinearAttentionLayer

from snugfit.backends.copies import move
from snugfit.quant.cache_rows import decode_rows, encode_rows
from snugfit.spec.errors import DoesNotFitError
from snugfit.spec.scheme import cache_row_bytes
from snugfit.spec.sizes import round_up
from snugfit.system.host import allocate

Allocate = Callable[[Tensor, Tensor], tuple[Tensor, Tensor] | None]  # buffers for keys and values like these


class KVMemory:
    """The planned KV cache's bytes on each device. One transformers cache, or the engine, has them at a time.

    `window` is as in `is_plain`. `absent` are the layers of other pipeline stages.
    """

    def __init__(
        self, sizes: Mapping[str, int], narrow: bool = False, window: int | None = None, absent: Container[int] = ()
    ) -> None:
        self.layer_type, self._window, self._absent = Int8Layer if narrow else PreallocatedLayer, window, absent
        self._sizes = {torch.device(name): nbytes for name, nbytes in sizes.items() if nbytes}
        self._buffers: dict[torch.device, Tensor] = {}
        self._used: dict[torch.device, int] = {}
        self._borrowers: weakref.WeakSet[PreallocatedLayer] = weakref.WeakSet()
        self._give_back: Callable[[], bool] | None = None

    def __deepcopy__(self, memo: object) -> "KVMemory":
        return KVMemory({}, self.layer_type is Int8Layer, self._window, self._absent)

    def reserve(self) -> None:
        """Takes the pages now, so that a shortage shows at once and not in the middle of an answer."""
        with torch.inference_mode(False):
            for device in self._sizes.keys() - self._buffers.keys():
                nbytes, host = self._sizes[device], device.type == "cpu"
                buffer = allocate(nbytes).zero_() if host else torch.empty(nbytes, dtype=torch.uint8, device=device)
                self._buffers[device] = buffer

    def release(self) -> None:
        if self._reclaim():
            self._buffers = {}

    @property
    def is_lent(self) -> bool:
        return bool(self._borrowers or self._give_back)

    @property
    def borrowed(self) -> bool:
        """Whether a transformers cache has it."""
        return bool(self._borrowers)

    def take_back(self) -> None:
        """From a cache that will not be used again."""
        self._borrowers.clear()

    def is_preallocated(self, index: int, layer: object) -> bool:
        """Whether this memory is planned for that layer of a fresh cache."""
        return is_plain(layer, self._window) and index not in self._absent

    def holds(self, cache: Any, rows: int, length: int) -> bool:
        """Whether it has room for that cache at that size."""
        first = next((layer for layer in getattr(cache, "layers", ()) if layer in self._borrowers), None)
        return first is not None and length <= first.capacity and (not first.buffers or len(first.buffers[0]) == rows)

    def backs(self, cache: Any) -> bool:
        return any(layer in self._borrowers for layer in getattr(cache, "layers", ()))

    def lend(self, cache: DynamicCache, capacity: int) -> None:
        """Gives the cache's plain layers room for `capacity` tokens, unless the memory is still in use."""
        if not self._sizes:
            self._reclaim()  # an idle engine's sliding windows and recurrent state
        if not (self._sizes and self._vacate()):
            return
        for index, layer in enumerate(cache.layers):
            if self.is_preallocated(index, layer):
                cache.layers[index] = borrower = self.layer_type(partial(self.take, capacity), capacity)
                self._borrowers.add(borrower)
            elif is_plain(layer, self._window):
                cache.layers[index] = DynamicLayer()  # so that every pipeline stage can crop its cache alike

    def claim(self, give_back: Callable[[], bool]) -> bool:
        """For the engine. Returns whether the memory is newly its own. `give_back` lets go of it, or returns False."""
        if self._give_back == give_back:
            return False
        if not self._vacate():
            raise DoesNotFitError(
                "The model's KV cache is in use by what an earlier `generate` returned. Delete that, and try again."
            )
        self._give_back = give_back
        return True

    def take(self, capacity: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor] | None:
        """Two buffers of [batch, heads, capacity, head size], or None if there is no room."""
        first, second = self._take(keys, capacity), self._take(values, capacity)
        return None if first is None or second is None else (first, second)

    def _take(self, like: Tensor, capacity: int) -> Tensor | None:
        shape = torch.Size((*like.shape[:-2], capacity, like.shape[-1]))
        buffer, start = self._buffers.get(like.device), self._used.get(like.device, 0)
        stop = start + shape.numel() * like.element_size()
        if buffer is None or stop > len(buffer):
            return None
        self._used[like.device] = round_up(stop, 4)
        # An alias made this way has a version counter of its own, and works in and out of inference mode.
        with torch.inference_mode(False):
            storage, offset = buffer.untyped_storage(), start // like.element_size()
            return like.new_empty(0).set_(storage, offset, (shape.numel(),), (1,)).view(shape)

    def _reclaim(self) -> bool:
        if self._give_back and self._give_back():
            self._give_back = None
        return self._give_back is None

    def _vacate(self) -> bool:
        if self._borrowers:
            gc.collect()
        if self._borrowers or not self._reclaim():
            return False
        self.reserve()
        self._used = {}
        return True


class PreallocatedLayer(DynamicLayer):
    """A cache layer whose keys and values are views of fixed buffers, so that a new token copies nothing."""

    def __init__(self, allocate: Allocate, capacity: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._allocate: Allocate | None = allocate
        self.capacity = capacity
        self.buffers: tuple[Tensor, Tensor] | None = None

    def __deepcopy__(self, memo: object) -> "PreallocatedLayer":
        """Of the cached tokens alone. Copying the views would copy the memory of every layer."""
        copy = type(self)(lambda *_: None, 0)
        if self.keys is not None and self.values is not None:
            copy.lazy_initialization(self.keys, self.values)
            copy.keys, copy.values = self.keys.clone(), self.values.clone()
        return copy

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.open(key_states, value_states)
        length, (keys, values) = self.get_seq_length(), self.buffers or (None, None)
        self.keys = _extended(self.keys, key_states, keys, length)
        self.values = _extended(self.values, value_states, values, length)
        return self.keys, self.values

    def grow(self, shape: tuple[int, int, int, int], dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
        """Adds [batch, heads, tokens, head size] for the CPU kernel to fill, or gives None if there is no room."""
        if self._allocate or not self.is_initialized:
            like = self.stored_like(shape[0], shape[1], shape[3], dtype)
            self.open(like, like)
        buffers, length = self.live_buffers(), self.get_seq_length() + shape[2]
        return self.resize(length) if buffers and length <= self.capacity and len(buffers[0]) == shape[0] else None

    @staticmethod
    def stored_like(rows: int, heads: int, head_size: int, dtype: torch.dtype) -> Tensor:
        """No tokens, in the form that this layer stores them on the host."""
        return torch.empty(rows, heads, 0, head_size, dtype=dtype, device="cpu")

    def live_buffers(self) -> tuple[Tensor, Tensor] | None:
        """Its buffers, unless it has none or has outgrown them."""
        if self.buffers is None or self.keys is None or self.values is None:
            return None
        moved = [self.keys.data_ptr(), self.values.data_ptr()] != [each.data_ptr() for each in self.buffers]
        return None if moved and self.keys.numel() else self.buffers

    def resize(self, length: int) -> tuple[Tensor, Tensor]:
        """Takes the first `length` tokens of its buffers to be what it holds."""
        assert self.buffers is not None
        self.keys, self.values = self.buffers[0].narrow(-2, 0, length), self.buffers[1].narrow(-2, 0, length)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        if self.get_seq_length():
            for held in (self.keys, self.values):
                assert held is not None
                held.copy_(held.index_select(0, move(beam_idx, held.device)))

    def open(self, keys: Tensor, values: Tensor) -> None:
        """Gets its buffers, for tensors like these."""
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        if self._allocate:
            self.buffers, self._allocate = self._allocate(keys, values), None


class Int8Layer(PreallocatedLayer):
    """Its keys and values are rows of bytes, as `cache_row_bytes` says. Only the fused block reads them in place."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        keys, values = super().update(encode_rows(key_states), encode_rows(value_states))
        return decode_rows(keys, key_states), decode_rows(values, value_states)

    @staticmethod
    def stored_like(rows: int, heads: int, head_size: int, dtype: torch.dtype) -> Tensor:
        return PreallocatedLayer.stored_like(rows, heads, cache_row_bytes(head_size), torch.uint8)


class RingLayer(DynamicSlidingWindowLayer):
    """A sliding layer whose key for position p is at p % size of fixed buffers, where a captured graph finds it."""

    def __init__(self, allocate: Allocate, sliding_window: int, length: int) -> None:
        super().__init__(sliding_window)
        self._allocate, self.cumulative_length = allocate, length

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        rings, past, found = self._allocate(key_states, value_states), self.cumulative_length, []
        assert rings is not None
        self.cumulative_length = stop = past + key_states.shape[-2]
        for ring, new in zip(rings, (key_states, value_states), strict=True):
            found.append(torch.cat([*_arcs(ring, max(past - self.sliding_window + 1, 0), past), new], -2))
            arcs = _arcs(ring, max(stop - ring.shape[-2], past), stop)
            sizes = [arc.shape[-2] for arc in arcs]
            for arc, own in zip(arcs, new[..., -sum(sizes) :, :].split(sizes, -2), strict=True):
                arc.copy_(own)
        return found[0], found[1]


def _arcs(ring: Tensor, start: int, stop: int) -> list[Tensor]:
    """The one or two views that hold those positions."""
    first = ring[..., start % ring.shape[-2] :, :][..., : stop - start, :]
    return [first, ring[..., :rest, :]] if (rest := stop - start - first.shape[-2]) else [first]


def is_plain(layer: object, window: int | None) -> bool:
    """Whether it holds every token's key and value. A sliding layer does, if it spans `window` tokens or more."""
    if type(layer) is DynamicSlidingWindowLayer:
        return window is not None and layer.sliding_window >= window
    return type(layer) is DynamicLayer


def can_rewind(layer: object) -> bool:
    """Whether its last tokens can be taken back. Recurrent state cannot."""
    return type(layer) in (DynamicLayer, DynamicSlidingWindowLayer, RingLayer) or isinstance(layer, PreallocatedLayer)


def can_batch(layer: object) -> bool:
    """Recurrent layers can only while every sequence decodes one token."""
    return can_rewind(layer) or type(layer) is LinearAttentionLayer or type(layer).__name__ == "DummyLayer"


def record_past(layers: list[Any], on: bool = True) -> None:
    """While on, sliding layers keep every token until they are cropped, so that tokens can be taken back."""
    for layer in layers:
        if type(layer) is DynamicSlidingWindowLayer:
            layer.record_past = on


def _extended(held: Tensor | None, new: Tensor, room: Tensor | None, length: int) -> Tensor:
    assert held is not None
    stop = length + new.shape[-2]
    if room is None or stop > room.shape[-2] or len(new) != len(room) or new.requires_grad:
        return torch.cat([held, new], dim=-2)
    if length and held.data_ptr() != room.data_ptr():
        room[..., :length, :] = held
    room[..., length:stop, :] = new
    return room[..., :stop, :]
