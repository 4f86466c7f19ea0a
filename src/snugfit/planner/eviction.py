"""The offloading policy: which matrices are evicted from a device's memory when the weights do not all fit."""

from collections import Counter
from collections.abc import Callable, Sequence

from snugfit.spec.anatomy import Param
from snugfit.spec.plan import expert_slot_bytes


def choose_evicted(
    matrices: Sequence[Param], room_bytes: int, size: Callable[[Param], int], pairs: Sequence[tuple[str, str]] = ()
) -> list[Param]:
    """The matrices to evict so that the rest fit in `room_bytes` and little is read per token, in order of use.

    What a token reads least of leaves first: an untied embedding, then experts, then the rest. `pairs` stay
    together.
    """
    leaders, sizes = {second: first for first, second in pairs}, Counter[str]()
    for param in matrices:
        sizes[leaders.get(param.name, param.name)] += size(param)
    tiers: list[dict[str, int]] = [{}, {}, {}]
    for param in matrices:
        name = leaders.get(param.name, param.name)
        tiers[2 if param.role == "embedding" else 1 if param.experts else 0][name] = sizes[name]
    for tier in tiers:
        for name in _keep_evenly(tier, room_bytes):
            room_bytes -= sizes.pop(name)
    return [param for param in matrices if leaders.get(param.name, param.name) in sizes]


def pool_experts(
    matrices: Sequence[Param], room_bytes: int, pairs: Sequence[tuple[Param, Param]] = ()
) -> tuple[list[Param], dict[str, int]]:
    """As choose_evicted, but every stack keeps a share of its experts, so that the busiest can be the ones kept.

    The stacks of `pairs` keep the same experts, in the slots of the kernel's expert cache.
    """
    evicted = choose_evicted(matrices, room_bytes, lambda param: param.nbytes)
    if not any(param.experts for param in evicted):
        return evicted, {}
    names = {param.name for param in evicted} | {param.name for param in matrices if param.role == "embedding"}
    room_bytes -= sum(param.nbytes for param in matrices if not param.experts and param.name not in names)
    leader = {p.name: p.name for p in matrices if p.experts} | {second.name: first.name for first, second in pairs}
    counts = {p.name: p.experts for p in matrices if leader.get(p.name) == p.name}
    sizes = {p.name: p.nbytes // p.experts for p in matrices if p.name in counts}
    sizes |= {pair[0].name: expert_slot_bytes(pair) for pair in pairs}
    share = max(room_bytes, 0) / sum(sizes[name] * count for name, count in counts.items())
    kept = {name: min(int(share * count), count) for name, count in counts.items()}
    room_bytes -= sum(sizes[name] * count for name, count in kept.items())
    for name in _keep_evenly({name: size for name, size in sizes.items() if kept[name] < counts[name]}, room_bytes):
        kept[name] += 1
    kept = {name: kept[first] for name, first in leader.items()}
    away = [p for p in matrices if (kept[p.name] < p.experts if p.experts else p.name in names)]
    return away, {param.name: kept[param.name] for param in away if kept.get(param.name)}


def evict_codes(matrices: Sequence[Param], room_bytes: int) -> list[Param] | None:
    """As choose_evicted, but scales and zero-points stay, if there is room for them.

    A slab is then one request to the disk and not four, and many disks limit requests before they limit bytes.
    """
    room_bytes -= sum(param.grid_bytes for param in matrices if param.cycled)
    if room_bytes < 0:
        return None
    return choose_evicted(matrices, room_bytes, lambda param: param.nbytes - param.grid_bytes * param.cycled)


def _keep_evenly(sizes: dict[str, int], room_bytes: int) -> list[str]:
    """Keeps as many as fit, spaced evenly in order of use, so that their computation hides the others' prefetch."""
    total = max(sum(sizes.values()), 1)
    kept, passed = [], []
    seen = used = 0
    for name, size in sizes.items():
        seen += size
        if (used + size) * total <= room_bytes * seen:
            kept.append(name)
            used += size
        else:
            passed.append(name)
    for name in sorted(passed, key=lambda name: -sizes[name]):
        if used + sizes[name] <= room_bytes:
            kept.append(name)
            used += sizes[name]
    return kept
