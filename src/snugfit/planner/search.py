"""Chooses bits and placement together."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from snugfit.planner import widths
from snugfit.planner.memory import draft_bytes, quantize_peak, run_memory, slot_bytes, solver_bytes, startup_peak
from snugfit.planner.placement import evict_codes, pool_experts
from snugfit.planner.speed import tokens_per_second
from snugfit.planner.stages import spread
from snugfit.spec.anatomy import Anatomy, Footprint, Fusion
from snugfit.spec.errors import InputError
from snugfit.spec.hardware import Hardware
from snugfit.spec.plan import Plan
from snugfit.spec.scheme import WIDTHS
from snugfit.spec.settings import Bits, Recipe, Workload
from snugfit.spec.sizes import MIB, format_size

CHUNK, TIGHT_CHUNK, ROOMY_CHUNK = 256, 64, 1024  # prompt tokens in one pass; the last is for accelerators
# (chunk, slots) to offload with, roomiest first. One slot is for unforeseen reads, one is in use, and the rest fill.
HOST_OFFLOADS = ((CHUNK, 8), (TIGHT_CHUNK, 2))
ACCELERATOR_OFFLOADS = ((CHUNK, 5), (TIGHT_CHUNK, 3), (16, 2))
CACHED_BITS_SLACK = 0.5  # a model already in the cache beats quantizing again for this much more
LEAST_CHUNK = 16  # on the host, a batch's sequences share the chunk down to this
NARROW_GAIN, NARROW_LEAST_BYTES = 1 / 3, 64 * MIB  # an 8-bit cache must save both, of what each token streams

Measure = Callable[[int, int, int, Fusion], Footprint]  # of (context, batch, chunk, fusion)


@dataclass(frozen=True)
class Request:
    """Everything a plan depends on."""

    anatomy: Anatomy  # if it has schemes already, they stand
    measure: Measure
    hardware: Hardware
    workload: Workload
    bits: Bits = "auto"
    recipe: Recipe = field(default_factory=Recipe)
    cached: Mapping[tuple[float, bool], Anatomy] = field(default_factory=dict)  # by (bits, mixed)
    cache_bits: Bits = "auto"
    page_cache: bool | None = None
    draft: Plan | None = None


@dataclass(frozen=True)
class _Choice:
    """One precision that the weights could have."""

    anatomy: Anatomy
    bits: float | None
    weight_bytes: int
    mixed: bool = False
    quantizing: bool = False


def search(request: Request) -> Plan:
    """The most bits that stay resident, or else the fewest allowed, offloaded. Check the result's `fits`."""
    plan = _search(request)
    narrowable = request.cache_bits == "auto" and plan.fused and plan.footprint.full_attention_bytes
    if not narrowable or (plan.fits and not plan.streamed):
        return plan
    narrow = _search(replace(request, cache_bits=8, bits=4 if request.bits == "auto" else request.bits))
    saved = plan.streamed_bytes_per_token - narrow.streamed_bytes_per_token
    worthwhile = saved >= max(NARROW_GAIN * plan.streamed_bytes_per_token, NARROW_LEAST_BYTES)
    return narrow if narrow.fits and (worthwhile or not plan.fits) else plan


def _search(request: Request) -> Plan:
    accelerated, fused = bool(request.hardware.accelerators), _fusion(request.hardware) == "boolean"
    for choice in _choices(request):
        if (plan := _place(request, choice, CHUNK)).fits:
            choice, plan = _prefer_cached(request, choice) or (choice, plan)
            roomy = _place(request, choice, ROOMY_CHUNK) if fused else None
            return roomy if roomy and roomy.fits else plan
    for chunk, slots in ((TIGHT_CHUNK, 0), *(ACCELERATOR_OFFLOADS if accelerated else HOST_OFFLOADS)):
        plan = _place(request, choice, chunk, slots)
        if plan.fits:
            break
    return plan


def resident_plan(request: Request) -> Plan:
    """At the most bits asked for, with nothing offloaded, whether it fits or not."""
    return _place(request, next(_choices(request)), CHUNK)


def _choices(request: Request) -> Iterator[_Choice]:
    """Most precise first."""
    anatomy, bits = request.anatomy, request.bits
    final = bits == "none" or not anatomy.matrices or any(param.scheme for param in anatomy.params)
    if final or bits == "auto":
        yield _Choice(anatomy, anatomy.bits, anatomy.weight_bytes)
    if final:
        return
    if isinstance(bits, int):
        yield _quantized(request, bits, mixed=False)
        return
    for step in widths.AUTO_STEPS:
        if request.recipe.calibrated or step in widths.AUTO_WIDTHS:
            yield _quantized(request, step, request.recipe.calibrated and widths.AUTO_FLOOR < step < 8)


def _quantized(request: Request, bits: float, mixed: bool) -> _Choice:
    if ready := request.cached.get((bits, mixed)):
        return _Choice(ready, bits, ready.weight_bytes, mixed)
    # Until sensitivity is measured, the width just below stands in for a mixture.
    width = max(width for width in WIDTHS if width <= bits)
    size = widths.size_at(request.anatomy, bits, request.recipe)
    return _Choice(widths.uniform(request.anatomy, width, request.recipe), bits, size, mixed, quantizing=True)


def _prefer_cached(request: Request, choice: _Choice) -> tuple[_Choice, Plan] | None:
    if request.bits != "auto" or not choice.quantizing or choice.bits is None:
        return None
    for bits, mixed in sorted(request.cached, reverse=True):
        if max(choice.bits - CACHED_BITS_SLACK, widths.AUTO_FLOOR) <= bits <= choice.bits:
            cached = _quantized(request, bits, mixed)
            if (plan := _place(request, cached, CHUNK)).fits:
                return cached, plan
    return None


def _place(request: Request, choice: _Choice, chunk: int, slots: int = 0) -> Plan:
    """With no slots, every weight stays on the device that computes with it."""
    anatomy, workload, hardware = choice.anatomy, request.workload, request.hardware
    footprint, draft = _footprint(request, choice, chunk), request.draft
    drafting = draft.quantize_peak_bytes if draft else 0
    memory = run_memory(anatomy, footprint, workload, hardware, choice.quantizing or bool(drafting))
    plan = Plan(
        anatomy=anatomy,
        workload=workload,
        footprint=footprint,
        bits=choice.bits,
        mixed=choice.mixed,
        streamed=frozenset(),
        slots=slots,
        hardware=hardware,
        memory=replace(memory, weights=choice.weight_bytes + anatomy.buffer_bytes, draft=draft_bytes(draft)),
        quantize_peak_bytes=max(plan_quantize(request, choice.mixed) if choice.quantizing else 0, drafting),
        startup_peak_bytes=startup_peak(anatomy, hardware),
        tokens_per_second=0,
        page_cache=request.page_cache is not False or bool(hardware.accelerators),
        draft=draft,
    )
    if hardware.accelerators:
        plan = _lend_for_quantizing(request, spread(plan))
    elif slots:
        plan = _streamed(plan, request.page_cache)
    return replace(plan, tokens_per_second=tokens_per_second(plan), problem=_problem(plan))


def _footprint(request: Request, choice: _Choice, chunk: int) -> Footprint:
    workload, hardware = request.workload, request.hardware
    if not hardware.accelerators:
        chunk = max(chunk // workload.batch, LEAST_CHUNK)
    footprint = request.measure(workload.context, workload.batch, workload.chunk or chunk, _fusion(hardware))
    if request.cache_bits != 8:
        return footprint
    if not footprint.full_attention_bytes:
        raise InputError(f"A {request.anatomy.model_type} model has no plain keys and values to keep at 8 bits.")
    fused = choice.anatomy.fusable and choice.bits is not None and hardware.native_kernel
    return footprint.narrowed(in_place=fused and not hardware.accelerators)


def _fusion(hardware: Hardware) -> Fusion:
    if not hardware.accelerators:
        return "any"
    return "boolean" if all(device.fused_attention for device in hardware.accelerators) else "none"


def plan_quantize(request: Request, mixed: bool) -> int:
    """The host's peak while the checkpoint is quantized."""
    length = request.recipe.window_tokens(request.anatomy.max_context)
    window = request.measure(length, 1, length, "any")
    return quantize_peak(request.anatomy, window, request.recipe, request.hardware, mixed)


def _lend_for_quantizing(request: Request, plan: Plan) -> Plan:
    """The first accelerator does the solving, if it has room. Otherwise the host does."""
    first, *others = plan.stages
    needed = first.memory.runtime + solver_bytes(request.anatomy, request.recipe) if plan.quantize_peak_bytes else 0
    if needed > first.limit_bytes:
        return plan
    return replace(plan, stages=(replace(first, quantize_peak_bytes=needed), *others))


def _streamed(resident: Plan, page_cache: bool | None) -> Plan:
    matrices, memory = resident.anatomy.matrices, resident.memory
    prefetch = resident.slots * slot_bytes(matrices)
    unmovable = memory.total - sum(param.nbytes for param in matrices) + prefetch
    room = resident.limit_bytes - unmovable
    streamed, experts = pool_experts(matrices, room)
    cycled = sum(param.nbytes for param in streamed if param.cycled)
    if page_cache is None:
        # Read round and round, what does not all fit in the page cache is evicted before its next turn.
        page_cache = cycled <= resident.hardware.spare_bytes
    plan = replace(resident, page_cache=page_cache or resident.bits is None, kept_experts=experts)
    if cycled and not plan.page_cache and (codes_only := evict_codes(matrices, room)):
        plan, streamed = replace(plan, kept_experts={}, kept_grids=True), codes_only
    plan = replace(plan, streamed=frozenset(param.name for param in streamed))
    return replace(plan, memory=replace(memory, weights=memory.weights - plan.disk_bytes, prefetch=prefetch))


def _problem(plan: Plan) -> str:
    phases = {plan.quantize_peak_bytes: "Quantizing", plan.startup_peak_bytes: "Loading libraries and the tokenizer"}
    needs = [(f"With every matrix offloaded, {s.name}", s.peak_bytes, s.limit_bytes, "") for s in plan.stages]
    work = phases.get(plan.peak_bytes, "With every matrix on disk, it")
    needs.append((work, plan.peak_bytes, plan.limit_bytes, " of host memory" if plan.stages else ""))
    for work, peak, limit, where in needs:
        if peak > limit:
            excess = f"{format_size(peak - limit)} over the limit of {format_size(limit)}"
            return f"{work} needs {format_size(peak)}{where}, which is {excess}."
    allowed = plan.hardware.disk_bytes
    if allowed is not None and plan.disk_bytes > allowed:
        return (
            f"{format_size(plan.disk_bytes)} of weights would have to stay on disk, which is "
            f"{format_size(plan.disk_bytes - allowed)} over the disk limit."
        )
    return ""
