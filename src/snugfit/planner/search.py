"""Chooses bits and placement together."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from snugfit.planner import widths
from snugfit.planner.memory import quantize_peak, run_memory, slot_bytes, startup_peak
from snugfit.planner.placement import choose_streamed
from snugfit.planner.speed import tokens_per_second
from snugfit.spec.anatomy import Anatomy, Footprint
from snugfit.spec.hardware import Hardware
from snugfit.spec.plan import Plan
from snugfit.spec.scheme import WIDTHS
from snugfit.spec.settings import Bits, Recipe, Workload
from snugfit.spec.sizes import format_size

CHUNKS = (256, 64)  # prompt tokens in one pass; the smaller is for tight limits
SLOTS = (8, 2)  # one for unforeseen reads, one in use, and the rest filling
CACHED_BITS_SLACK = 0.5  # a model already in the cache beats quantizing again for this much more

Measure = Callable[[int, int, int], Footprint]  # of (context, batch, chunk)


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


@dataclass(frozen=True)
class _Choice:
    """One precision that the weights could have."""

    anatomy: Anatomy
    bits: float | None
    weight_bytes: int
    mixed: bool = False
    quantizing: bool = False


def search(request: Request) -> Plan:
    """The most bits that stay resident, or else the fewest allowed, streamed. Check the result's `fits`."""
    for choice in _choices(request):
        plan = _resident(request, choice, CHUNKS[0])
        if plan.fits:
            return _prefer_cached(request, plan)
    plan = _resident(request, choice, CHUNKS[-1])
    if plan.fits:
        return plan
    for chunk, slots in zip(CHUNKS, SLOTS, strict=True):
        plan = _streamed(request, _resident(request, choice, chunk), slots)
        if plan.fits:
            break
    return plan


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


def _prefer_cached(request: Request, plan: Plan) -> Plan:
    if request.bits != "auto" or not plan.quantize_peak_bytes or plan.bits is None:
        return plan
    for bits, mixed in sorted(request.cached, reverse=True):
        if max(plan.bits - CACHED_BITS_SLACK, widths.AUTO_FLOOR) <= bits <= plan.bits:
            return _resident(request, _quantized(request, bits, mixed), plan.footprint.chunk)
    return plan


def _resident(request: Request, choice: _Choice, chunk: int) -> Plan:
    anatomy, workload, hardware = choice.anatomy, request.workload, request.hardware
    footprint = request.measure(workload.context, workload.batch, workload.chunk or chunk)
    memory = run_memory(anatomy, footprint, workload, hardware, choice.quantizing)
    plan = Plan(
        anatomy=anatomy,
        workload=workload,
        footprint=footprint,
        bits=choice.bits,
        mixed=choice.mixed,
        streamed=frozenset(),
        slots=0,
        limit_bytes=hardware.limit_bytes,
        memory=replace(memory, weights=choice.weight_bytes + anatomy.buffer_bytes),
        quantize_peak_bytes=plan_quantize(request, choice.mixed) if choice.quantizing else 0,
        startup_peak_bytes=startup_peak(anatomy, hardware),
        tokens_per_second=tokens_per_second(anatomy, frozenset(), hardware),
    )
    return _judged(plan, hardware)


def plan_quantize(request: Request, mixed: bool) -> int:
    """The peak while the checkpoint is quantized."""
    length = request.recipe.window_tokens(request.anatomy.max_context)
    window = request.measure(length, 1, length)
    return quantize_peak(request.anatomy, window, request.recipe, request.hardware, mixed)


def _streamed(request: Request, resident: Plan, slots: int) -> Plan:
    anatomy, memory = resident.anatomy, resident.memory
    prefetch = slots * slot_bytes(anatomy.matrices)
    unmovable = memory.total - sum(param.nbytes for param in anatomy.matrices) + prefetch
    streamed = choose_streamed(anatomy, resident.limit_bytes - unmovable)
    plan = replace(resident, streamed=streamed, slots=slots)
    plan = replace(
        plan,
        memory=replace(memory, weights=memory.weights - plan.disk_bytes, prefetch=prefetch),
        tokens_per_second=tokens_per_second(anatomy, streamed, request.hardware),
    )
    return _judged(plan, request.hardware)


def _judged(plan: Plan, hardware: Hardware) -> Plan:
    problem = ""
    if plan.peak_bytes > plan.limit_bytes:
        phases = {
            plan.quantize_peak_bytes: "Quantizing",
            plan.startup_peak_bytes: "Loading libraries and the tokenizer",
        }
        work = phases.get(plan.peak_bytes, "With every matrix on disk, it")
        problem = (
            f"{work} needs {format_size(plan.peak_bytes)}, which is "
            f"{format_size(plan.peak_bytes - plan.limit_bytes)} over the limit of {format_size(plan.limit_bytes)}."
        )
    elif hardware.disk_bytes is not None and plan.disk_bytes > hardware.disk_bytes:
        problem = (
            f"{format_size(plan.disk_bytes)} of weights would have to stay on disk, which is "
            f"{format_size(plan.disk_bytes - hardware.disk_bytes)} over the disk limit."
        )
    return replace(plan, problem=problem)
