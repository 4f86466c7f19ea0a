"""The order in which slabs will be wanted, so that they can be fetched ahead."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence, Set
from itertools import groupby

from snugfit.spec.anatomy import Param

Key = tuple[str, int, int]  # a matrix's name, and the slab's first row and stop


class Order:
    """Goes round and round. Experts and embedding rows depend on the token, and are not in it.

    With `recomputed`, a backward pass follows the forward one, and those blocks run forward again on the way.
    """

    def __init__(self, params: Sequence[Param], recomputed: Set[str] | None = None) -> None:
        used = [param for param in params if param.cycled]
        if recomputed is not None:
            units = [list(group) for _, group in groupby(used, lambda param: param.unit)]
            used += [p for unit in reversed(units) for p in (*unit * (unit[0].unit in recomputed), *reversed(unit))]
        self._slabs = [(param, *rows) for param in used for rows in param.slabs()]
        self._places: dict[Key, list[int]] = defaultdict(list)
        for place, (param, start, stop) in enumerate(self._slabs):
            self._places[param.name, start, stop].append(place)
        self._wanted = self._next = 0

    def __contains__(self, key: Key) -> bool:
        return key in self._places

    def want(self, key: Key) -> int:
        """The place of that slab which comes first after the last one wanted."""
        places = self._places[key]
        place = places[bisect_left(places, self._wanted) % len(places)]
        self._wanted = place + 1
        return place

    def restart(self, place: int) -> None:
        self._next = place

    def take(self) -> tuple[int, Param, int, int]:
        """The next one to fetch: its place, matrix and rows."""
        place, self._next = self._next, (self._next + 1) % len(self._slabs)
        return place, *self._slabs[place]
