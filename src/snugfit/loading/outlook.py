"""What the first run will take, and how the plan would be at each width."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from snugfit.loading.planning import Planned, cache_job, request_for
from snugfit.planner.imports import forms_for, usual_width
from snugfit.planner.mesh_search import search_meshes
from snugfit.planner.request import Request
from snugfit.quantizing.host_products import uses_int16
from snugfit.spec.outlook import TYPICAL_KL, Alternative, FirstRun
from snugfit.spec.plan import Plan
from snugfit.spec.scheme import WIDTHS
from snugfit.spec.settings import Bits

MOST_CONTEXT = 2**20


def first_run(planned: Planned, here: bool) -> FirstRun:
    """With its draft's. Another machine is taken to have nothing yet."""
    source, plan, stored, seconds = planned.source, planned.plan, 0, 0.0
    download = source.origin.weight_bytes(missing=here)
    if plan.bits is not None and not source.stored:
        recipe = planned.fit.recipe.on(plan.hardware.abilities)
        job, folder = cache_job(source, recipe, plan.bits, plan.mixed, plan.kept)
        if here and folder.exists():
            download = 0
        else:
            stored, seconds = job.weight_bytes(), job.seconds(plan.hardware.threads, uses_int16())
    draft = first_run(planned.draft, here) if planned.draft else FirstRun()
    disk = download + stored + draft.disk_bytes
    return FirstRun(download + draft.download_bytes, disk, round(seconds + draft.seconds))


def alternatives(planned: Planned, here: bool) -> tuple[Alternative, ...]:
    """The most precise first."""
    request = request_for(planned.source, planned.fit, planned.plan.hardware, use_cache=here)
    return tuple(_alternative(replace(request, bits=bits, draft=planned.plan.draft)) for bits in _options(request))


def _options(request: Request) -> Iterator[Bits]:
    if request.anatomy.bits is not None:
        yield "auto"  # a stored model has one precision
    elif request.imported:
        yield from forms_for(request.imported, "auto") if request.keeps else ()
        yield from (bits for bits in reversed(WIDTHS) if bits <= usual_width(request.imported) - request.keeps)
    else:
        yield "none"
        yield from () if request.workload.tuning and request.workload.tuning.task == "full" else reversed(WIDTHS)


def _alternative(request: Request) -> Alternative:
    plan, bits = search_meshes(request), request.bits
    speed, context = (round(plan.tokens_per_second, 3), _longest_context(request, plan)) if plan.fits else (None, None)
    error = TYPICAL_KL[bits] if isinstance(bits, int) else None if bits == "auto" else 0.0
    sizes = plan.anatomy.weight_bytes, plan.pinned_bytes, plan.disk_bytes
    return Alternative(str(bits), plan.bits, plan.fits, *sizes, speed, context, error)


def _longest_context(request: Request, plan: Plan) -> int:
    """To a power of two, or the model's own limit."""
    least, most = plan.workload.context, min(plan.anatomy.max_context or MOST_CONTEXT, MOST_CONTEXT)
    contexts = sorted({*(2**power for power in range(least.bit_length(), most.bit_length())), max(least, most)})

    @cache
    def costs_more(context: int) -> bool:
        longer = search_meshes(replace(request, workload=replace(request.workload, context=context)))
        return not longer.fits or longer.disk_bytes > plan.disk_bytes or longer.pinned_bytes > plan.pinned_bytes

    count = bisect_left(contexts, True, key=costs_more)
    return contexts[count - 1] if count else least
