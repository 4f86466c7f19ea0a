"""The key-value cache, in memory that is set aside once and never grows or moves."""

import gc
import weakref
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache, DynamicLayer
from transformers.cache_utils import DynamicSlidingWindowLayer

from snugfit.backends.copies import move
from snugfit.spec.scheme import CACHE_SCALE_COLS, cache_row_bytes
from snugfit.spec.sizes import round_up
from snugfit.system.host import allocate


class KVMemory:
    """The planned cache's bytes on each device, lent to one cache at a time. `window` is as in `is_plain`."""

    def __init__(
        self, sizes: Mapping[str, int], narrow: bool = False, window: int | None = None, absent: Container[int] = ()
    ) -> None:
        self._narrow, self._window, self._absent = narrow, window, absent
        self._sizes = {torch.device(name): nbytes for name, nbytes in sizes.items() if nbytes}
        self._buffers: dict[torch.device, Tensor] = {}
        self._used: dict[torch.device, int] = {}
        self._borrowers: weakref.WeakSet[PreallocatedLayer] = weakref.WeakSet()

    def __deepcopy__(self, memo: object) -> "KVMemory":
        return KVMemory({})

    def reserve(self) -> None:
        """Takes the pages now, so that a shortage shows at once and not in the middle of an answer."""
        with torch.inference_mode(False):
            for device in self._sizes.keys() - self._buffers.keys():
                nbytes, host = self._sizes[device], device.type == "cpu"
                buffer = allocate(nbytes).zero_() if host else torch.empty(nbytes, dtype=torch.uint8, device=device)
                self._buffers[device] = buffer

    def release(self) -> None:
        self._buffers = {}

    @property
    def is_lent(self) -> bool:
        return bool(self._borrowers)

    def holds(self, cache: Any, rows: int, length: int) -> bool:
        """Whether it has room for that cache at that size."""
        own = (layer for layer in getattr(cache, "layers", ()) if layer in self._borrowers)
        first = next(own, None)
        room = first.rooms[0] if first is not None and first.rooms else None
        return first is not None and length <= first.capacity and (room is None or len(room) == rows)

    def backs(self, cache: Any) -> bool:
        return any(layer in self._borrowers for layer in getattr(cache, "layers", ()))

    def lend(self, cache: DynamicCache, capacity: int) -> None:
        """Gives the cache's plain layers room for `capacity` tokens, unless the last cache lives on."""
        if self._borrowers:
            gc.collect()
        if self._borrowers or not self._sizes:
            return
        self.reserve()
        self._used = {}
        for index, layer in enumerate(cache.layers):
            if is_plain(layer, self._window) and index in self._absent:
                cache.layers[index] = DynamicLayer()  # so that every stage can cut its cache back alike
            elif is_plain(layer, self._window):
                cache.layers[index] = borrower = (Int8Layer if self._narrow else PreallocatedLayer)(self, capacity)
                self._borrowers.add(borrower)

    def take(self, like: Tensor, capacity: int) -> Tensor | None:
        """[batch, heads, capacity, head size], or None if there is no room."""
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


class PreallocatedLayer(DynamicLayer):
    """A dynamic layer whose keys and values are views of the arena, so that a new token copies nothing."""

    def __init__(self, kv_memory: KVMemory, capacity: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.kv_memory, self.capacity = kv_memory, capacity
        self.rooms: tuple[Tensor | None, ...] = ()

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self._open(key_states, value_states)
        length = self.get_seq_length()
        self.keys = _extended(self.keys, key_states, self.rooms[0], length)
        self.values = _extended(self.values, value_states, self.rooms[1], length)
        return self.keys, self.values

    def grow(self, shape: tuple[int, int, int, int], dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
        """Adds [batch, heads, tokens, head size] for the host's kernel to fill, or gives None if there is no room."""
        if not (self.rooms and self.is_initialized):
            like = torch.empty(shape[0], shape[1], 0, shape[3], dtype=dtype, device="cpu")
            self._open(like, like)
        rooms, length = self.own_rooms(), self.get_seq_length() + shape[2]
        return self.resize(length) if rooms and length <= self.capacity and rooms[0].shape[0] == shape[0] else None

    def own_rooms(self) -> tuple[Tensor, Tensor] | None:
        """Its rooms in the arena, unless it has none or has moved out of them."""
        keys, values = self.rooms or (None, None)
        if keys is None or values is None or self.keys is None or self.values is None:
            return None
        moved = (self.keys.data_ptr(), self.values.data_ptr()) != (keys.data_ptr(), values.data_ptr())
        return None if moved and self.keys.numel() else (keys, values)

    def resize(self, length: int) -> tuple[Tensor, Tensor]:
        """Takes the first `length` tokens of its own rooms to be what it holds."""
        keys, values = self.rooms
        assert keys is not None
        assert values is not None
        self.keys, self.values = keys.narrow(2, 0, length), values.narrow(2, 0, length)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        if self.get_seq_length():
            for held in (self.keys, self.values):
                assert held is not None
                held.copy_(held.index_select(0, move(beam_idx, held.device)))

    def _open(self, keys: Tensor, values: Tensor) -> None:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        if not self.rooms:
            self.rooms = self.kv_memory.take(keys, self.capacity), self.kv_memory.take(values, self.capacity)


class Int8Layer(PreallocatedLayer):
    """Its keys and values are rows of bytes, as `cache_row_bytes` says. Only the fused block reads them in place."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        keys, values = super().update(encode_rows(key_states), encode_rows(value_states))
        return decode_rows(keys, key_states), decode_rows(values, value_states)

    def grow(self, shape: tuple[int, int, int, int], dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
        return super().grow((*shape[:3], cache_row_bytes(shape[3])), torch.uint8)


def is_plain(layer: object, window: int | None) -> bool:
    """Whether it holds every token's key and value. A sliding layer does, if it spans `window` tokens or more."""
    if type(layer) is DynamicSlidingWindowLayer:
        return window is not None and layer.sliding_window >= window
    return type(layer) is DynamicLayer


def can_rewind(layer: object) -> bool:
    """Whether its last tokens can be taken back. Recurrent state cannot."""
    return type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) or isinstance(layer, PreallocatedLayer)


def record_past(cache: Any, on: bool = True) -> Any:
    """While on, sliding layers keep every token until the next `crop`, which can then take any of them back."""
    for layer in cache.layers:
        if type(layer) is DynamicSlidingWindowLayer:
            layer.record_past = on
    return cache


def shared_length(cached: list[int], tokens: list[int]) -> int:
    """Of their common start, short of the last of `tokens`, whose logits are wanted."""
    most = min(len(cached), len(tokens) - 1)
    if cached[:most] == tokens[:most]:
        return most
    return next(index for index in range(most) if cached[index] != tokens[index])


def keep_prefix(cache: Any, tokens: int) -> bool:
    """Cuts the cache back to its first `tokens` tokens, if it is a kind that can be."""
    extra = int(cache.get_seq_length()) - tokens
    if extra > 0 and all(type(layer) is DynamicLayer or isinstance(layer, PreallocatedLayer) for layer in cache.layers):
        with torch.inference_mode():
            cache.crop(-extra)
        return True
    return extra == 0


def encode_rows(states: Tensor) -> Tensor:
    size = states.shape[-1]
    groups = pad(states.detach().float(), (0, -size % CACHE_SCALE_COLS)).unflatten(-1, (-1, CACHE_SCALE_COLS))
    scales = groups.abs().amax(-1) / 127
    codes = (groups / scales.clamp(min=1e-30)[..., None]).round().to(torch.int8).flatten(-2)[..., :size]
    return torch.cat([codes.view(torch.uint8), scales.contiguous().view(torch.uint8)], dim=-1)


def decode_rows(rows: Tensor, like: Tensor) -> Tensor:
    size = like.shape[-1]
    states = rows[..., :size].view(torch.int8).to(like.dtype)
    scales = rows[..., size:].clone(memory_format=torch.contiguous_format).view(torch.float32).to(like.dtype)
    for group, columns in enumerate(states.split(CACHE_SCALE_COLS, dim=-1)):
        columns.mul_(scales[..., group, None])
    return states


def _extended(held: Tensor | None, new: Tensor, room: Tensor | None, length: int) -> Tensor:
    assert held is not None
    stop = length + new.shape[-2]
    if room is None or stop > room.shape[-2] or len(new) != len(room) or new.requires_grad:
        return torch.cat([held, new], dim=-2)
    if length and held.data_ptr() != room.data_ptr():
        room[..., :length, :] = held
    room[..., length:stop, :] = new
    return room[..., :stop, :]
