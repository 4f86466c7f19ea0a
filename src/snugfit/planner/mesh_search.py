"""Chooses the tensor, pipeline and data parallel degrees, and plans each stage as a small model on one device."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, product

from snugfit.planner import bit_allocation
from snugfit.planner.cluster import combined, rank_hardware, ranks_per_host
from snugfit.planner.request import Choice, Request, TraceTraining, choices
from snugfit.planner.search import search
from snugfit.planner.shares import footprint_of, region_bounds, share_of, stage_blocks
from snugfit.planner.training_state import State
from snugfit.spec.errors import InputError
from snugfit.spec.mesh import MAX_RANKS, Degrees, Mesh, Place
from snugfit.spec.plan import Plan
from snugfit.spec.sizes import ceil_div
from snugfit.spec.training import StageIO
from snugfit.spec.tuning import Tuning

GAIN = 1.05  # the speedup that justifies more tensor or pipeline parallelism
PARTS_GAIN, PARTS_BITS_SLACK = 1.3, 0.5  # that justifies starting ranks unasked, and the bits that it may cost
STAGE_TRACE_TOKENS = 8


def search_meshes(request: Request) -> Plan:
    """As `search`, on one process or on the best mesh that the degrees allow."""
    meshes = candidates(request)
    if meshes == [Mesh()]:
        alone = search(request)
        return (request.starts_ranks and _faster_in_parts(request, alone)) or alone
    for choice in _choices(request):
        tried = [
            _plan(request, choice, mesh, rough=len(meshes) > 1) for mesh in meshes if _may_hold(request, choice, mesh)
        ]
        if resident := [plan for plan in tried if plan.fits and not plan.offloaded]:
            break
    else:
        tried = [_plan(request, choice, mesh, rough=len(meshes) > 1) for mesh in meshes]
    ranked = _ranked(resident or [plan for plan in tried if plan.fits]) or sorted(tried, key=_overrun)[:1]
    for rough in ranked:
        if (plan := _plan(request, choice, rough.mesh, rough=False) if len(meshes) > 1 else rough).fits:
            break
    return replace(plan, reason=" ".join(_reasons(plan, ranked, len(meshes))))


def _faster_in_parts(request: Request, alone: Plan) -> Plan | None:
    """A tensor-parallel plan that is much faster than the one `alone`, whose devices take turns, and as precise."""
    if request.degrees.named or request.workload.tuning or request.hardware.ranks or not alone.fits:
        return None
    if not any(region.attention for region in request.anatomy.regions):  # every rank would do all of it
        return None
    count, found = len(request.hardware.accelerators), []
    for tp in (n for n in range(2, count + 1) if not count % n and not _why_unusable(request, Mesh(n))):
        hardware = replace(request.hardware, accelerators=request.hardware.accelerators[:tp])
        plan = search_meshes(replace(request, hardware=hardware, degrees=Degrees(tp, 1, 1)))
        precise = (plan.bits or 16) >= (alone.bits or 16) - PARTS_BITS_SLACK
        found += [plan] * (plan.fits and precise and plan.tokens_per_second >= PARTS_GAIN * alone.tokens_per_second)
    if not found:
        return None
    best = _ranked(found)[0]
    gain = best.tokens_per_second / alone.tokens_per_second
    return replace(best, reason=f"It is forecast to be {gain:.1f} times as fast as devices that take turns.")


def _ranked(plans: list[Plan]) -> list[Plan]:
    """The best first. `plans` are in order of simplicity."""
    best = next(iter(plans), None)
    for plan in plans:
        best = plan if best is None or plan.tokens_per_second > GAIN * best.tokens_per_second else best
    return sorted(plans, key=lambda plan: (plan is not best, -plan.tokens_per_second))


def _overrun(plan: Plan) -> float:
    return max(device.peak_bytes / max(device.limit_bytes, 1) for device in plan.devices)


def candidates(request: Request) -> list[Mesh]:
    """Simplest first. Raises, with meshes that would work, if there is none."""
    degrees, hardware, training = request.degrees, request.hardware, bool(request.workload.tuning)
    room = hardware.hosts * (hardware.ranks or len(hardware.accelerators))
    exact = hardware.ranks is not None or hardware.hosts > 1
    if (degrees.tp, degrees.pp, degrees.dp, exact) == (1, 1, 1, False) or not (
        degrees.named or exact or (training and room > 1)
    ):
        return [Mesh()]
    least = (degrees.tp or 1) * (degrees.pp or 1) * (degrees.dp or (2 if degrees.shard else 1))
    if least > MAX_RANKS:
        raise InputError(f"That mesh has {least:,} ranks. snugfit plans for up to {MAX_RANKS:,}.")
    sizes = [room or max(least, hardware.hosts)] if exact or not room else range(room, 0, -1)
    faults = []
    for size in sizes:
        asked = [mesh for mesh in _factorings(size, training) if _matches(mesh, request)]
        faults += [_why_unusable(request, mesh) for mesh in asked]
        if found := [mesh for mesh in asked if not _why_unusable(request, mesh)]:
            return found if degrees.named or exact or size == 1 else [Mesh(), *found]
    units = "ranks" if hardware.ranks or not hardware.accelerators else "devices"
    cause = (
        next(iter(faults), None)
        or f"These degrees do not multiply to {'' if exact else 'at most '}the {room} {units} that there are."
    )
    working = [
        mesh.options() for mesh in _factorings(sizes[0], training) if not (mesh.sharded or _why_unusable(request, mesh))
    ]
    raise InputError(
        f"{cause} {'These would work: ' + '; '.join(working[:6]) + '.' if working else 'Use fewer ranks.'}"
    )


def _factorings(size: int, training: bool) -> list[Mesh]:
    divisors = [n for n in range(1, size + 1) if not size % n]
    triples = [(tp, pp, size // (tp * pp)) for tp, pp in product(divisors, divisors) if not size % (tp * pp)]
    meshes = [
        Mesh(*triple, sharded) for triple in triples for sharded in (False, True)[: 1 + (training and triple[2] > 1)]
    ]
    return sorted(meshes, key=lambda mesh: (mesh.tp * mesh.pp, mesh.sharded, mesh.tp))


def _matches(mesh: Mesh, request: Request) -> bool:
    degrees, hardware = request.degrees, request.hardware
    pairs = (degrees.tp, mesh.tp), (degrees.pp, mesh.pp), (degrees.dp, mesh.dp), (degrees.shard, mesh.sharded)
    # By default, tensor parallelism stays within a host, and data parallelism is only for training.
    sensible = degrees.tp or hardware.hosts == 1 or not ranks_per_host(hardware, mesh) % mesh.tp
    useful = request.workload.tuning or degrees.dp or mesh.dp == 1 or (degrees.tp and degrees.pp and hardware.ranks)
    return all(asked in (None, found) for asked, found in pairs) and bool(sensible and useful)


def _why_unusable(request: Request, mesh: Mesh) -> str | None:
    anatomy, workload, kind = request.anatomy, request.workload, request.anatomy.model_type
    if mesh.size > 1 and workload.draft_tokens:
        return "--draft and --lookup work in one process."
    if mesh.tp > 1 and not any(
        p.cut for p in share_of(anatomy, mesh, Place(), anatomy.blocks).params if p.role == "linear"
    ):
        return f"This model's matrices are too small to cut into {mesh.tp} parts."
    if mesh.pp > len(anatomy.blocks):
        return f"This model has {len(anatomy.blocks)} blocks, too few for {mesh.pp} stages."
    if mesh.pp > 1 and (anatomy.joined or anatomy.borrowed or stage_io_form(request.trace_training) is None):
        return f"The blocks of a {kind} model share more than their hidden states, so they cannot form a pipeline."
    if mesh.pp > 1 and not workload.tuning and not anatomy.rewinds:
        return f"The cache of a {kind} model cannot be shared among the stages of a pipeline."
    if mesh.sharded and (anatomy.joined or anatomy.borrowed):
        return f"The blocks of a {kind} model share weights, so they cannot be sharded."
    if workload.tuning and mesh.dp > workload.batch:
        return f"A step of {workload.batch} examples cannot be shared among {mesh.dp} replicas: raise --batch."
    return None


def stage_io_form(trace_training: TraceTraining | None, dtype: str = "float32") -> StageIO | None:
    assert trace_training is not None
    try:
        return trace_training(Tuning("full", dtype=dtype), STAGE_TRACE_TOKENS, "any").stage_model
    except InputError:
        return None


def _choices(request: Request) -> Iterator[Choice]:
    """Mixed precision's widths are not known before quantizing, so a mesh gets only uniform ones."""
    tuning = request.workload.tuning
    if tuning and tuning.task == "full":
        request = replace(request, bits="none")
    if request.imported:
        yield from (choice for choice in choices(request) if not choice.mixed or request.bits != "auto")
        return
    yield (first := next(choices(request)))
    if request.bits == "auto" and first.bits is None and request.anatomy.matrices and not (tuning and tuning.earlier):
        yield from (
            next(choices(replace(request, bits=bits)))
            for bits in sorted(bit_allocation.auto_widths(request.recipe), reverse=True)
        )


def _may_hold(request: Request, choice: Choice, mesh: Mesh) -> bool:
    """A quick necessary test, which saves planning meshes that cannot fit."""
    if mesh.size == 1:
        return True
    hardware = rank_hardware(request.hardware, mesh)
    limit = hardware.accelerators[0].limit_bytes if hardware.accelerators else hardware.limit_bytes
    tuning = request.workload.tuning
    return bool(tuning and tuning.task == "full") or choice.weight_bytes < limit * mesh.tp * mesh.pp * mesh.shards


def _plan(request: Request, choice: Choice, mesh: Mesh, rough: bool) -> Plan:
    """A `rough` plan only compares meshes: middle stages copy the longest, and every block is checkpointed."""
    tuning, anatomy = request.workload.tuning, choice.anatomy
    if tuning and rough:
        tuning = replace(tuning, micro_batch=tuning.micro_batch or 1, recompute=tuning.recompute is not False)
    if mesh.size == 1:
        bits = request.bits
        if rough and not choice.bits:
            bits = "none"
        elif rough and choice.bits and choice.quantizing:
            bits = int(choice.bits)
        return search(replace(request, bits=bits, workload=replace(request.workload, tuning=tuning)))
    costs = {param.name: param.nbytes for param in anatomy.params}
    if tuning:
        state = State(anatomy, tuning)
        tiers = state.state_tiers("device")
        costs = {
            p.name: state.on_device(p, tiers.get(p.name)).total + p.nbytes * (not state.movable(p))
            for p in anatomy.params
        }
        tuning = replace(
            tuning,
            names=frozenset(state.counts),
            piece_weights=state.piece_weights(rank_hardware(request.hardware, mesh)),
        )
    caches = {}
    if not tuning:
        footprint = request.measure(request.workload.context, request.workload.batch, 16, request.fusion)
        caches = {name: sizes[0] for name, sizes in footprint.block_caches.items()}
    runs = stage_blocks(anatomy, mesh.pp, costs, caches)
    whole = replace(request, anatomy=anatomy, workload=replace(request.workload, tuning=tuning, mesh=mesh))
    longest = max(range(mesh.pp), key=lambda stage: len(runs[stage]))
    stages = sorted({0, longest, mesh.pp - 1}) if rough else range(mesh.pp)
    plans = _plan_stages({stage: _stage_request(whole, choice, stage, runs[stage]) for stage in stages})
    return combined(request, choice, [plans.get(stage, plans[longest]) for stage in range(mesh.pp)])


def _stage_request(whole: Request, choice: Choice, stage: int, blocks: Sequence[str]) -> Request:
    workload, place = whole.workload, Place(stage)
    share = share_of(whole.anatomy, workload.mesh, place, blocks)
    batch = ceil_div(workload.batch, workload.mesh.dp) if workload.tuning else workload.batch
    return replace(
        whole,
        anatomy=share,
        measure=lambda *shape: footprint_of(whole.measure(*shape), share),
        hardware=rank_hardware(whole.hardware, workload.mesh, choice.quantizing),
        workload=replace(workload, batch=batch, place=place),
        bits="none",
        cached={},
        cache_bits=8 if whole.cache_bits == 8 else "none",
        page_cache=True,
    )


def _plan_stages(requests: dict[int, Request]) -> dict[int, Plan]:
    """Plans each stage, with one micro-batch or prefill chunk size for all."""
    plans = {stage: search(request) for stage, request in requests.items()}
    chunk = min(plan.footprint.chunk for plan in plans.values())
    for stage, request in requests.items():
        workload = request.workload
        if plans[stage].footprint.chunk != chunk:
            own = workload.tuning
            tuning = own and replace(own, micro_batch=chunk // workload.context // own.sequences)
            agreed = (
                replace(workload, tuning=tuning) if tuning else replace(workload, chunk=min(chunk, workload.context))
            )
            plans[stage] = search(replace(request, workload=agreed))
    return plans


def _reasons(plan: Plan, ranked: Sequence[Plan], count: int) -> Iterator[str]:
    if count > 1 and plan.fits:
        others = [other for other in ranked if other.mesh != plan.mesh]
        own = next(other for other in ranked if other.mesh == plan.mesh)
        yield f"{len(ranked)} of {count} meshes fit as well as this one."
        if others:
            share = others[0].tokens_per_second / own.tokens_per_second
            simpler = ", which is not worth its parts and stages" * (share > 1)
            yield f"The next, {others[0].mesh.options()}, is forecast at {share:.0%} of its speed{simpler}."
    params = {param.name: param for param in plan.anatomy.params}
    for region in [region for region in plan.anatomy.regions if region.attention][: plan.mesh.tp > 1]:
        if (bounds := region_bounds(region, params, plan.mesh.tp)) is None:
            yield f"Its {region.units} key heads cannot be cut {plan.mesh.tp} ways, so each part attends with all."
        elif region.units % plan.mesh.tp:
            counts = " + ".join(str(stop - start) for start, stop in pairwise(bounds))
            yield f"Its {region.units} key heads are split {counts}."
