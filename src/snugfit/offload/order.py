"""The order in which slabs of weights will be used, so that they can be prefetched."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence, Set
from itertools import groupby

from snugfit.spec.anatomy import Param

Key = tuple[str, int, int]  # a matrix's name, and the slab's first row and stop


class PrefetchOrder:
    """A cycle, repeated for each forward pass. Experts and embedding rows depend on the token, and are left out.

    With `recomputed`, a backward pass follows, in which those checkpointed blocks run forward again.
    """

    def __init__(self, params: Sequence[Param], recomputed: Set[str] | None = None) -> None:
        used = [param for param in params if param.cycled]
        if recomputed is not None:
            units = [list(group) for _, group in groupby(used, lambda param: param.unit)]
            used += [p for unit in reversed(units) for p in (*unit * (unit[0].unit in recomputed), *reversed(unit))]
        self._slabs = [(param, *rows) for param in used for rows in param.slabs()]
        self._positions: dict[Key, list[int]] = defaultdict(list)
        for position, (param, start, stop) in enumerate(self._slabs):
            self._positions[param.name, start, stop].append(position)
        self._wanted = self._next = 0

    def __contains__(self, key: Key) -> bool:
        return key in self._positions

    def seek(self, key: Key) -> int:
        """The slab's next position in the cycle, after the last one that was asked for."""
        positions = self._positions[key]
        position = positions[bisect_left(positions, self._wanted) % len(positions)]
        self._wanted = position + 1
        return position

    def restart(self, position: int) -> None:
        self._next = position

    def take(self) -> tuple[int, Param, int, int]:
        """The next slab to prefetch: its position, matrix and rows."""
        position, self._next = self._next, (self._next + 1) % len(self._slabs)
        return position, *self._slabs[position]
