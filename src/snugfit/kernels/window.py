"""The part of the KV cache that each token of a step sees, in tensors on the device, so that a graph can read it."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from snugfit.quant.cache_rows import decode_rows, encode_rows

KeysAndValues = tuple[Tensor, Tensor]  # each [1, kv heads, capacity, head size], or with the rows of an 8-bit cache
NO_RING = 2**30


@dataclass(frozen=True, eq=False)
class Window:
    """A sequence's key for position p is at `start + p % ring`. A token sees the last `width` positions to its own."""

    starts: Tensor  # [tokens] int64, like positions
    positions: Tensor
    width: int
    ring: int = NO_RING

    @cached_property
    def visible(self) -> Tensor:
        """[tokens, width]. Each row ends at its token, so a short sequence is padded on the left."""
        return self._seen >= 0

    def store(self, cache: KeysAndValues, keys: Tensor, values: Tensor) -> None:
        """Each token's own, of [tokens, kv heads, head size]."""
        for held, new in zip(cache, (keys, values), strict=True):
            rows = encode_rows(new) if held.dtype == torch.uint8 else new
            _in_words(held)[0].index_copy_(1, self._own, _in_words(rows).transpose(0, 1))

    def gather(self, held: Tensor, like: Tensor) -> Tensor:
        """[tokens, kv heads, width, head size], with the dtype and the head size of `like`."""
        rows = _in_words(held)[0].index_select(1, self._places).view(held.dtype)
        rows = rows.unflatten(1, (-1, self.width)).transpose(0, 1)
        return decode_rows(rows, like) if held.dtype == torch.uint8 else rows

    def part(self, tokens: slice) -> "Window":
        return Window(self.starts[tokens], self.positions[tokens], self.width, self.ring)

    @cached_property
    def _seen(self) -> Tensor:
        return self.positions[:, None] + torch.arange(1 - self.width, 1, device=self.positions.device)

    @cached_property
    def _own(self) -> Tensor:
        return self.starts + self.positions % self.ring

    @cached_property
    def _places(self) -> Tensor:
        """The padding repeats a real key, since the rest of the cache may hold NaN."""
        return (self.starts[:, None] + self._seen.clamp(min=0) % self.ring).flatten()


def _in_words(rows: Tensor) -> Tensor:
    """Not every device can index one-byte types."""
    return rows.view(torch.int32) if rows.dtype == torch.uint8 and not rows.shape[-1] % 4 else rows
