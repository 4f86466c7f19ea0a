"""Linear partitioning: cuts a list of costs into consecutive runs, one per device, minimizing the fullest."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import inf, nextafter


@dataclass(frozen=True)
class Bin:
    limit_bytes: int
    overhead_bytes: int  # paid only if it takes anything

    def share(self, load_bytes: int) -> float:
        return (self.overhead_bytes + load_bytes) / max(self.limit_bytes, 1)


def partition(costs: Sequence[int], bins: Sequence[Bin]) -> list[range]:
    """Each bin's run of indices, which may be empty. The largest share of a limit is the least possible.

    Of the cuts that reach it, these leave the others most even, so no device idles that could take some load.
    """
    sums = [0, *accumulate(costs)]
    ceiling = _least_ceiling(sums, bins)
    # By the number of costs placed so far: the least unevenness, and the runs that give it.
    best: dict[int, tuple[float, list[range]]] = {0: (0.0, [])}
    for target in bins:
        reached: dict[int, tuple[float, list[range]]] = {}
        for start, (score, runs) in best.items():
            for stop in range(start, _reach(sums, target, start, ceiling) + 1):
                # Loads in proportion to the limits minimize this sum.
                total = score + (sums[stop] - sums[start]) ** 2 / max(target.limit_bytes, 1)
                if total <= reached.get(stop, (inf,))[0]:
                    reached[stop] = total, [*runs, range(start, stop)]
        best = reached
    return best[len(costs)][1]


def _least_ceiling(sums: list[int], bins: Sequence[Bin]) -> float:
    """Filling each bin in turn succeeds if any cuts do, so bisection finds the optimum to the last bit."""
    low, high = 0.0, bins[0].share(sums[-1])
    while nextafter(low, inf) < high:
        middle, placed = (low + high) / 2, 0
        for target in bins:
            placed = _reach(sums, target, placed, middle)
        low, high = (low, middle) if placed == len(sums) - 1 else (middle, high)
    return high


def _reach(sums: list[int], target: Bin, start: int, ceiling: float) -> int:
    """Where the longest run from `start` that stays under the ceiling ends."""
    return bisect_right(sums, ceiling, lo=start + 1, key=lambda total: target.share(total - sums[start])) - 1
