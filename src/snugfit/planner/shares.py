"""What one rank of a mesh holds: its pipeline stage's blocks, and its tensor-parallel shard of their matrices."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from math import ceil, gcd, lcm

from snugfit.planner.partition import Bin, partition
from snugfit.spec.anatomy import OUTER, Anatomy, Footprint, Param
from snugfit.spec.mesh import Cut, Mesh, Place, Region
from snugfit.spec.plan import Plan
from snugfit.spec.scheme import TILE_ROWS
from snugfit.spec.sizes import ceil_div


def stage_blocks(
    anatomy: Anatomy, stages: int, costs: Mapping[str, int], caches: Mapping[str, int]
) -> list[tuple[str, ...]]:
    """Each stage's blocks, minimizing the fullest stage. `costs` are by tensor, and KV `caches` by block."""
    sizes = {block: caches.get(block, 0) for block in anatomy.blocks}
    for param in anatomy.params:
        owners = [param.unit] if param.unit != OUTER else [anatomy.blocks[-end] for end in _ends(anatomy, param)]
        for block in owners:
            sizes[block] += costs[param.name]
    runs = partition([*sizes.values()], [Bin(1, 0)] * stages)
    return [anatomy.blocks[run.start : run.stop] for run in runs]


def _ends(anatomy: Anatomy, param: Param) -> tuple[int, ...]:
    """Which of the first stage (0) and the last (1) use a tensor that is outside the blocks."""
    if param.role == "head":
        return (0, 1) if anatomy.tied_head else (1,)
    return (0,) if param.role == "embedding" else (0, 1)


def holders(anatomy: Anatomy, param: Param, stages: int) -> Sequence[int]:
    """The stages that hold a tensor which is outside the blocks."""
    if param.role in ("head", "embedding"):
        return sorted({end * (stages - 1) for end in _ends(anatomy, param)})
    return range(stages)


def share_of(anatomy: Anatomy, mesh: Mesh, place: Place, blocks: Sequence[str]) -> Anatomy:
    """The anatomy of one rank's shard. Tensor-parallel rank 0 has the largest shard of every tensor."""
    cuts, units = _cuts(anatomy, mesh.tp, place.part), set(blocks)
    held = [
        p
        for p in anatomy.params
        if p.unit in units or (p.unit == OUTER and place.stage in holders(anatomy, p, mesh.pp))
    ]
    params = [p.resized(cut.stop - cut.start, cut.columns, cut) if (cut := cuts.get(p.name)) else p for p in held]
    if place.stage < mesh.pp - 1:  # where a tied head is only the embedding
        params = [replace(p, role="embedding") if p.role == "head" else p for p in params]
    return replace(anatomy, params=tuple(params), units=(*blocks, OUTER))


def _cuts(anatomy: Anatomy, parts: int, part: int) -> dict[str, Cut]:
    if parts == 1:
        return {}
    params, cuts = {param.name: param for param in anatomy.params}, {}
    for region in anatomy.regions:
        if (bounds := region_bounds(region, params, parts)) is None:
            continue
        for name in (*region.opening, region.closing):
            closing = name == region.closing
            scale = (params[name].cols if closing else params[name].rows) // region.units
            cuts[name] = Cut(tuple(bound * scale for bound in bounds), part, columns=closing)
            if not closing and (bias := name.removesuffix("weight") + "bias") in params:
                cuts[bias] = cuts[name]
    for param in anatomy.matrices:
        if param.name not in cuts and (bounds := _bounds(param.rows, TILE_ROWS, parts)):
            cuts[param.name] = Cut(bounds, part, gathered=True)
    return cuts


def region_bounds(region: Region, params: Mapping[str, Param], parts: int) -> tuple[int, ...] | None:
    """Shard bounds in the region's units, or None if there are too few. Packed cuts fall between tiles or groups."""
    if not all(name in params and params[name].is_matrix for name in (*region.opening, region.closing)):
        return None
    closing = params[region.closing]
    if closing.scheme and closing.scheme.permuted:  # a run of its inputs is spread over all of its groups
        return None
    needs = [(TILE_ROWS, params[name].rows) for name in region.opening if params[name].scheme]
    needs += [(closing.scheme.cut_cols, closing.cols)] if closing.scheme else []
    return _bounds(region.units, lcm(*(step // gcd(step, size // region.units) for step, size in needs)), parts)


def _bounds(size: int, step: int, parts: int) -> tuple[int, ...] | None:
    each, more = divmod(ceil_div(size, step), parts)
    counts = accumulate((each + (index < more) for index in range(parts)), initial=0)
    return tuple(min(count * step, size) for count in counts) if each else None


def footprint_of(whole: Footprint, share: Anatomy) -> Footprint:
    """The footprint with only the shard's own KV cache. Its activations are taken to be the whole model's."""
    params, kept = {param.name: param for param in share.params}, dict.fromkeys(share.blocks, 1.0)
    for region in share.regions:
        if region.attention and (param := params.get(region.closing)) and param.cut and param.cut.columns:
            kept[param.unit] = param.cols / param.whole().cols
    caches = {
        name: (ceil(whole.block_caches[name][0] * part), ceil(whole.block_caches[name][1] * part))
        for name, part in kept.items()
    }
    sizes, full = zip(*caches.values(), strict=True)
    return replace(whole, cache_bytes=sum(sizes), full_attention_bytes=sum(full), block_caches=caches)


def rank_plan(plan: Plan, rank: int, device: str) -> Plan:
    """What that rank of the plan's mesh carries out, on `device`."""
    if not plan.shares:
        return plan
    place = plan.mesh.place(rank)
    fullest = plan.shares[place.stage]
    return replace(
        fullest,
        anatomy=share_of(plan.anatomy, plan.mesh, place, fullest.anatomy.blocks),
        workload=replace(fullest.workload, place=place),
        accelerators=tuple(replace(each, name=device) for each in fullest.accelerators),
    )
