"""The key-value cache, in memory that is set aside once and never grows or moves."""

import gc
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer

from snugfit.backends.copies import move
from snugfit.devices.cpu import allocate
from snugfit.spec.sizes import round_up


class Arena:
    """The planned cache's bytes on each device, lent to one cache at a time."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self._sizes = {torch.device(name): nbytes for name, nbytes in sizes.items() if nbytes}
        self._buffers: dict[torch.device, Tensor] = {}
        self._used: dict[torch.device, int] = {}
        self._borrowers: weakref.WeakSet[ArenaLayer] = weakref.WeakSet()

    def __deepcopy__(self, memo: object) -> "Arena":
        return Arena({})

    def reserve(self) -> None:
        """Takes the pages now, so that a shortage shows at once and not in the middle of an answer."""
        with torch.inference_mode(False):
            for device in self._sizes.keys() - self._buffers.keys():
                nbytes, host = self._sizes[device], device.type == "cpu"
                buffer = allocate(nbytes).zero_() if host else torch.empty(nbytes, dtype=torch.uint8, device=device)
                self._buffers[device] = buffer

    def release(self) -> None:
        self._buffers = {}

    def backs(self, cache: Any) -> bool:
        return any(layer in self._borrowers for layer in getattr(cache, "layers", ()))

    def lend(self, cache: DynamicCache, capacity: int) -> None:
        """Gives the cache's full-attention layers room for `capacity` tokens, unless the last cache lives on."""
        if self._borrowers:
            gc.collect()
        if self._borrowers or not self._sizes:
            return
        self.reserve()
        self._used = {}
        for index, layer in enumerate(cache.layers):
            if type(layer) is DynamicLayer:
                cache.layers[index] = borrower = ArenaLayer(self, capacity)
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


class ArenaLayer(DynamicLayer):
    """A dynamic layer whose keys and values are views of the arena, so that a new token copies nothing."""

    def __init__(self, arena: Arena, capacity: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.arena, self.capacity = arena, capacity
        self.rooms: tuple[Tensor | None, ...] = ()

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        if not self.rooms:
            self.rooms = self.arena.take(key_states, self.capacity), self.arena.take(value_states, self.capacity)
        length = self.get_seq_length()
        self.keys = _extended(self.keys, key_states, self.rooms[0], length)
        self.values = _extended(self.values, value_states, self.rooms[1], length)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        if self.get_seq_length():
            for held in (self.keys, self.values):
                assert held is not None
                held.copy_(held.index_select(0, move(beam_idx, held.device)))


def _extended(held: Tensor | None, new: Tensor, room: Tensor | None, length: int) -> Tensor:
    assert held is not None
    stop = length + new.shape[-2]
    if room is None or stop > room.shape[-2] or len(new) != len(room) or new.requires_grad:
        return torch.cat([held, new], dim=-2)
    if length and held.data_ptr() != room.data_ptr():
        room[..., :length, :] = held
    room[..., length:stop, :] = new
    return room[..., :stop, :]
