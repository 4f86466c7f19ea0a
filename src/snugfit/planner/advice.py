"""What else the user could ask for. Each suggestion is planned before it is made."""

from collections.abc import Iterator
from dataclasses import replace

from snugfit.planner.search import Request, search
from snugfit.spec.plan import Plan
from snugfit.spec.settings import Recipe
from snugfit.spec.sizes import MIB, format_size, round_up

# The process's own size varies a little from one start to the next.
LIMIT_STEP_BYTES = 16 * MIB
SHORTEST_CONTEXT = 64


def make_plan(request: Request) -> Plan:
    plan = search(request)
    return replace(plan, advice=tuple(_faster(request, plan) if plan.fits else _remedies(request, plan)))


def memory_option(needed_bytes: int, named: bool = False) -> str:
    size = round_up(needed_bytes + LIMIT_STEP_BYTES, LIMIT_STEP_BYTES) // MIB
    return f"--memory {'cpu=' if named else ''}{size}MiB"


def _remedies(request: Request, plan: Plan) -> Iterator[str]:
    hardware, workload = request.hardware, request.workload
    if hardware.disk_bytes is None:
        yield f"{memory_option(plan.peak_bytes)} would fit."
    else:
        yield f"{memory_option(_resident_bytes(plan))} would fit without the disk."
        if search(replace(request, hardware=replace(hardware, disk_bytes=None))).fits:
            yield f"A disk limit of {format_size(plan.disk_bytes + LIMIT_STEP_BYTES)} would fit."
    if plan.memory.runtime < plan.limit_bytes:
        context = workload.context // 2
        while context >= max(SHORTEST_CONTEXT, workload.chunk or 0):
            if search(replace(request, workload=replace(workload, context=context))).fits:
                yield f"--context {context} would fit."
                break
            context //= 2
    if workload.batch > 1 and search(replace(request, workload=replace(workload, batch=1))).fits:
        yield "--batch 1 would fit."
    if plan.quantize_peak_bytes and search(replace(request, recipe=Recipe("rtn"))).fits:
        yield "--method rtn would fit, at a cost in quality."
    for other in _narrower(request, plan):
        yield f"--bits {other.bits} would fit."
        break


def _faster(request: Request, plan: Plan) -> Iterator[str]:
    if plan.streamed:
        yield f"{memory_option(_resident_bytes(plan))} would keep every weight in memory."
    for other in _narrower(request, plan):
        gain = other.tokens_per_second / plan.tokens_per_second
        if gain >= 1.1:
            yield f"--bits {other.bits} would decode about {gain:.1f} times as fast, with more error."
            break


def _narrower(request: Request, plan: Plan) -> Iterator[Plan]:
    """Plans that fit with fewer bits, unless the model is stored at its bits already."""
    if request.anatomy.bits is None:
        for bits in (4, 3):
            if bits < (plan.bits or 16) and (other := search(replace(request, bits=bits))).fits:
                yield other


def _resident_bytes(plan: Plan) -> int:
    return max(
        plan.memory.total - plan.memory.prefetch + plan.disk_bytes, plan.quantize_peak_bytes, plan.startup_peak_bytes
    )
