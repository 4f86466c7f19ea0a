"""Places weights of one precision on devices, host and disk, and explains why a plan does not fit."""

from collections.abc import Mapping
from dataclasses import replace

from snugfit.planner.accelerators import spread
from snugfit.planner.eviction import evict_codes, pool_experts
from snugfit.planner.memory import quantize_peak, slot_bytes, solver_bytes, startup_peak
from snugfit.planner.quantize_time import QUICK
from snugfit.planner.request import Choice, Request
from snugfit.spec.anatomy import Footprint
from snugfit.spec.plan import Memory, Plan, expert_pairs, expert_slot_bytes
from snugfit.spec.sizes import format_size

CACHED_EXPERTS = 1 / 4  # of those on disk, that the page cache must have room for to be worth its copying
STAGING_SHARE, MOST_STAGING = 32, 8  # slots for experts in flight take 1 / 32 of the room, and at most this many


def unplaced(request: Request, choice: Choice, footprint: Footprint, memory: Memory, slots: int) -> Plan:
    """The starting plan, with everything on the host."""
    drafting = request.draft.quantize_peak_bytes if request.draft else 0
    return Plan(
        anatomy=choice.anatomy,
        workload=request.workload,
        footprint=footprint,
        bits=choice.bits,
        mixed=choice.mixed,
        kept=choice.kept,
        streamed=frozenset(),
        slots=slots,
        hardware=request.hardware,
        memory=replace(memory, weights=choice.weight_bytes + choice.anatomy.buffer_bytes),
        quantize_peak_bytes=max(choice_peak(request, choice), drafting),
        startup_peak_bytes=startup_peak(choice.anatomy, request.hardware),
        tokens_per_second=0,
        page_cache=request.page_cache is not False or bool(request.hardware.accelerators),
        draft=request.draft,
    )


def place(request: Request, plan: Plan, beside: Mapping[str, int]) -> Plan:
    """With no slots, every weight stays on the device that computes with it.

    `beside` has the bytes that stay on that device for a tensor, wherever the tensor is. They count as `adapter`.
    """
    if plan.hardware.accelerators:
        return _reserve_for_quantizing(request, spread(plan, beside))
    plan = replace(plan, memory=replace(plan.memory, adapter=sum(beside.values())))
    return _streamed(plan, request.page_cache) if plan.slots else plan


def choice_peak(request: Request, choice: Choice) -> int:
    """The host's peak while the weights of that choice are made, or 0 if they exist."""
    request = replace(request, recipe=QUICK) if choice.kept else request
    return plan_quantize(request, choice.mixed) if choice.quantizing else 0


def plan_quantize(request: Request, mixed: bool) -> int:
    """The host's peak while the checkpoint is quantized."""
    length = request.recipe.window_tokens(request.anatomy.max_context)
    window = request.measure(length, 1, length, "any")
    return quantize_peak(request.anatomy, window, request.recipe, request.hardware, mixed)


def _reserve_for_quantizing(request: Request, plan: Plan) -> Plan:
    """The first accelerator does the solving, if it has room. Otherwise the host does."""
    first, *others = plan.accelerators
    needed = first.memory.runtime + solver_bytes(request.anatomy, request.recipe) if plan.quantize_peak_bytes else 0
    if needed > first.limit_bytes or plan.kept:
        return plan
    return replace(plan, accelerators=(replace(first, quantize_peak_bytes=needed), *others))


def _streamed(resident: Plan, page_cache: bool | None) -> Plan:
    if resident.compiled:  # embeddings and experts need no ring of prefetched slabs
        plan = _with_cache(replace(resident, slots=1), page_cache)
        if not any(param.cycled and param.name in plan.streamed for param in plan.anatomy.matrices):
            return plan
    return _with_cache(resident, page_cache)


def _with_cache(resident: Plan, page_cache: bool | None) -> Plan:
    """Chooses whether reads go through the page cache."""
    plan = _evicted(resident, page_cache is not False)
    if page_cache is not None or resident.bits is None:
        return plan
    # Weights are read cyclically, so unless all fit in the page cache, each is evicted before its next use.
    cycled = sum(param.nbytes for param in plan.anatomy.matrices if param.cycled and param.name in plan.streamed)
    experts = sum(plan.away(stack, stack.nbytes) for pair in plan.cached_pairs for stack in pair)
    return plan if cycled + CACHED_EXPERTS * experts <= plan.hardware.spare_bytes else _evicted(resident, False)


def _evicted(resident: Plan, page_cache: bool) -> Plan:
    matrices, memory = resident.anatomy.matrices, resident.memory
    prefetch = resident.slots * slot_bytes(matrices)
    room = resident.limit_bytes - (memory.total - sum(param.nbytes for param in matrices) + prefetch)
    plan = replace(resident, page_cache=page_cache or resident.bits is None)
    pairs = expert_pairs(plan.anatomy) if plan.compiled else []
    largest = max(map(expert_slot_bytes, pairs), default=0)
    if pairs and not plan.page_cache and any(param.experts for param in pool_experts(matrices, room)[0]):
        affordable = min(max(room // largest, 0) // 2, 2)
        plan = replace(plan, expert_slots=min(max(room // largest // STAGING_SHARE, affordable), MOST_STAGING))
        room, pairs = room - plan.expert_slots * largest, pairs if plan.expert_slots else []
    streamed, kept = pool_experts(matrices, room, pairs)
    plan = replace(plan, kept_experts=kept)
    if any(p.cycled for p in streamed) and not plan.page_cache and (codes_only := evict_codes(matrices, room)):
        plan, streamed = replace(plan, kept_experts={}, kept_grids=True), codes_only
    plan = replace(plan, streamed=frozenset(param.name for param in streamed))
    for pair in plan.cached_pairs:  # a slot's padding
        expert = sum(stack.nbytes // stack.experts for stack in pair)
        prefetch += plan.kept_experts.get(pair[0].name, 0) * (expert_slot_bytes(pair) - expert)
    prefetch += plan.expert_slots * largest
    return replace(plan, memory=replace(memory, weights=memory.weights - plan.disk_bytes, prefetch=prefetch))


def problem(plan: Plan) -> str:
    phases = {plan.quantize_peak_bytes: "Quantizing", plan.startup_peak_bytes: "Loading libraries and the tokenizer"}
    away, on_disk = "With every matrix offloaded,", "With every matrix on disk,"
    if plan.training:
        away = on_disk = "With all that may be offloaded gone, training"
    needs = [
        (f"{away}{' on' * bool(plan.training)} {s.name}", s.peak_bytes, s.limit_bytes, "") for s in plan.accelerators
    ]
    work = phases.get(plan.peak_bytes, on_disk if plan.training else f"{on_disk} it")
    needs.append((work, plan.peak_bytes, plan.limit_bytes, " of host memory" if plan.accelerators else ""))
    for work, peak, limit, where in needs:
        if peak > limit:
            excess = f"{format_size(peak - limit)} over the limit of {format_size(limit)}"
            return f"{work} needs {format_size(peak)}{where}, which is {excess}."
    allowed = plan.hardware.disk_bytes
    if allowed is not None and plan.disk_bytes > allowed:
        return (
            f"{format_size(plan.disk_bytes)}{'' if plan.training else ' of weights'} would have to stay on disk, "
            f"which is {format_size(plan.disk_bytes - allowed)} over the disk limit."
        )
    return ""
