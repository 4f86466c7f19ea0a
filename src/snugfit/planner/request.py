"""What a plan depends on, and the precisions that its weights could have."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from snugfit.planner import bit_allocation
from snugfit.planner.imports import forms_for, kept_bits, stored_form, usual_width
from snugfit.planner.overrides import with_base_schemes
from snugfit.spec.anatomy import Anatomy, Footprint, Fusion
from snugfit.spec.hardware import Hardware
from snugfit.spec.mesh import Degrees
from snugfit.spec.plan import Plan
from snugfit.spec.scheme import WIDTHS
from snugfit.spec.settings import Bits, Mixed, Recipe, Workload
from snugfit.spec.training import TrainingTrace
from snugfit.spec.tuning import Tuning

CACHED_BITS_SLACK = 0.5  # bits per weight given up to use the model cache instead of quantizing again

Measure = Callable[[int, int, int, Fusion], Footprint]  # of (context, batch, chunk, fusion)
TraceTraining = Callable[[Tuning, int, Fusion], TrainingTrace]  # of (tuning, context, fusion)


@dataclass(frozen=True)
class Request:
    """Everything a plan depends on."""

    anatomy: Anatomy  # if it is quantized already, that is kept
    measure: Measure
    hardware: Hardware
    workload: Workload
    bits: Bits = "auto"
    recipe: Recipe = field(default_factory=Recipe)
    cached: Mapping[tuple[float, bool], Anatomy] = field(default_factory=dict)  # by (bits, mixed)
    cache_bits: Bits = "auto"
    page_cache: bool | None = None
    draft: Plan | None = None
    trace_training: TraceTraining | None = None  # needed to train, or for a pipeline
    degrees: Degrees = field(default_factory=Degrees)
    starts_ranks: bool = False  # it may choose tensor parallelism, though no degree was asked for
    imported: Anatomy | None = None  # with the checkpoint's own schemes, if it is quantized
    keeps: bool = True  # its codes may be kept. They are not if a method or layout was asked for.
    converted: frozenset[str] = frozenset()  # its forms that are in the model cache

    @property
    def fusion(self) -> Fusion:
        if not self.hardware.accelerators:
            return "any"
        return "boolean" if all(device.fused_attention for device in self.hardware.accelerators) else "none"


@dataclass(frozen=True)
class Choice:
    """One precision that the weights could have."""

    anatomy: Anatomy
    bits: float | None
    weight_bytes: int
    mixed: bool = False
    quantizing: bool = False
    kept: str = ""


def choices(request: Request) -> Iterator[Choice]:
    """Most precise first."""
    anatomy, bits, tuning = request.anatomy, request.bits, request.workload.tuning
    if tuning and tuning.earlier and anatomy.bits is None and request.workload.place is None:
        earlier = tuning.earlier
        dense = Choice(anatomy, None, anatomy.weight_bytes)
        if earlier.kept:
            yield _kept(request, earlier.kept)
        else:
            yield dense if earlier.bits is None else _quantized(request, earlier.bits, earlier.mixed)
        return
    final = bits == "none" or not anatomy.matrices or any(param.scheme for param in anatomy.params)
    if final or (bits == "auto" and not request.imported):
        yield Choice(anatomy, anatomy.bits, anatomy.weight_bytes)
    if final:
        return
    forms = forms_for(request.imported, bits) if request.imported and request.keeps else ()
    yield from (_kept(request, form) for form in forms)
    if forms and bits != "auto":
        return
    if isinstance(bits, Mixed):
        yield _quantized(request, bits.mean, mixed=True)
        return
    if isinstance(bits, int):
        yield _quantized(request, bits, mixed=False)
        return
    for step in _auto_steps(request):
        if request.recipe.calibrated or step in bit_allocation.auto_widths(request.recipe):
            yield _quantized(request, step, request.recipe.calibrated and bit_allocation.AUTO_FLOOR < step < 8)


def _auto_steps(request: Request) -> list[float]:
    """Never more bits than a quantized checkpoint has, and a whole bit fewer to be worth a second rounding."""
    if request.imported is None:
        return [*bit_allocation.AUTO_STEPS]
    width = usual_width(request.imported)
    most = width - 1 if request.keeps else max(width, bit_allocation.AUTO_FLOOR)
    return [step for step in bit_allocation.AUTO_STEPS if step <= most]


def _kept(request: Request, form: str) -> Choice:
    assert request.imported is not None
    anatomy = stored_form(request.imported, form)
    return Choice(
        anatomy, kept_bits(request.imported), anatomy.weight_bytes, False, form not in request.converted, form
    )


def _quantized(request: Request, bits: float, mixed: bool) -> Choice:
    if ready := request.cached.get((bits, mixed)):
        return Choice(ready, bits, ready.weight_bytes, mixed)
    # Until sensitivity is measured, the width just below stands in for a mixture.
    width = max(width for width in (mixed and request.recipe.widths) or WIDTHS if width <= bits)
    size = bit_allocation.size_at(request.anatomy, bits, request.recipe)
    anatomy = bit_allocation.uniform(request.anatomy, width, request.recipe)
    if (adapter := request.workload.adapter) and adapter.overrides:
        # In a mixture, the base's own matrices may turn out to have the fewest bits, and the rest more.
        least = anatomy.with_schemes({p.name: request.recipe.scheme(WIDTHS[0]) for p in anatomy.matrices})
        size -= sum(p.nbytes for p in (least if mixed else anatomy).params if p.name in adapter.overrides)
        anatomy = with_base_schemes(request.anatomy, anatomy, adapter)
        size += sum(p.nbytes for p in anatomy.params if p.name in adapter.overrides)
    return Choice(anatomy, bits, size, mixed, quantizing=True)


def most_precise(request: Request, place: Callable[[Choice], Plan]) -> tuple[Choice, Plan]:
    """The first choice that fits when it is placed so, or a cached one that is nearly as good. Else the last."""
    for choice in choices(request):
        if (plan := place(choice)).fits:
            return _prefer_cached(request, choice, place) or (choice, plan)
    return choice, plan


def _prefer_cached(request: Request, choice: Choice, place: Callable[[Choice], Plan]) -> tuple[Choice, Plan] | None:
    resumed = request.workload.tuning and request.workload.tuning.earlier
    if request.bits != "auto" or not choice.quantizing or choice.bits is None or choice.kept or resumed:
        return None
    for bits, mixed in sorted(request.cached, reverse=True):
        if max(choice.bits - CACHED_BITS_SLACK, bit_allocation.AUTO_FLOOR) <= bits <= choice.bits:
            cached = _quantized(request, bits, mixed)
            if (plan := place(cached)).fits:
                return cached, plan
    return None
