"""Offloaded weights in pinned host memory, already in the layout that their device's kernel uses."""

from collections import deque
from collections.abc import Callable

from torch import Tensor

from snugfit.planner.memory import pinned_chunks

Key = tuple[str, int | None, int]  # a matrix's name, the expert, and the slab's first row


class PinnedSlabs:
    """One region in a few large allocations. A slab may straddle two, so none of it is wasted."""

    def __init__(self, nbytes: int, allocate: Callable[[int], Tensor]) -> None:
        self._unused = deque(map(allocate, pinned_chunks(nbytes)))
        self._slabs: dict[Key, list[Tensor]] = {}

    def put(self, key: Key, data: Tensor) -> None:
        """`data` is uint8, on any device."""
        pieces = self._slabs[key] = []
        while len(data):
            chunk = self._unused.popleft()
            pieces.append(chunk[: len(data)].copy_(data[: len(chunk)]))
            if len(chunk) > len(data):
                self._unused.appendleft(chunk[len(data) :])
            data = data[len(chunk) :]

    def get(self, key: Key) -> list[Tensor]:
        return self._slabs[key]
