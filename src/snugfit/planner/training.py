"""Plans training: bits first, then the fastest way to spend the memory that is left."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import inf

from snugfit.planner import memory as accounts
from snugfit.planner.forecast import trained_per_second
from snugfit.planner.placement import place, problem, unplaced
from snugfit.planner.request import Choice, Request, most_precise
from snugfit.planner.training_state import State, fill
from snugfit.spec.anatomy import Footprint
from snugfit.spec.errors import InputError
from snugfit.spec.hardware import Speeds
from snugfit.spec.mesh import Place
from snugfit.spec.plan import Memory, Plan
from snugfit.spec.training import LEAST_LOSS_TOKENS, ROUND_PASSES, StateTiers, Tier, Training
from snugfit.spec.tuning import Tuning

HOST_SLOTS, ACCELERATOR_SLOTS = (0, 4, 2), (0, 5, 2)
LOSS_TOKENS = (LEAST_LOSS_TOKENS, 128, 512, 2048)
GAIN, OFFLOADING_GAIN = 1.01, 1.15  # in speed, for which it is worth taking more memory, and offloading more


@dataclass(frozen=True)
class _Layout:
    micro_batch: int = 1
    loss_tokens: int = LEAST_LOSS_TOKENS
    kept_blocks: int = 0  # the last ones, which keep their activations
    inputs: Tier = "device"
    slots: int = 0
    moments: Tier = "device"


def search_training(request: Request) -> Plan:
    tuning = _tuning(request)
    if tuning.task == "full":
        if request.anatomy.bits is not None:
            raise InputError("A quantized model cannot be tuned in full. Name the one that it was made from.")
        request = replace(request, bits="none")
    least = _Layout(tuning.micro_batch or 1, kept_blocks=len(request.anatomy.blocks) * (tuning.recompute is False))
    choice, _ = most_precise(request, lambda choice: _lay_out(request, choice, next(_ladder(request, least))))
    best = None
    if earlier := tuning.earlier:
        same = replace(least, micro_batch=tuning.micro_batch or earlier.micro_batch, loss_tokens=earlier.loss_tokens)
        best = _first_fit(request, choice, same)
    if best is None or not best[1].fits:
        best = _fastest(request, choice, least)
    plan = _recompute_less(request, choice, *best) if best[1].fits else best[1]
    if plan.fits and not plan.accelerators:  # with more room, the heap is trimmed less often
        spare = min(plan.limit_bytes - plan.memory.total, plan.footprint.activation_bytes)
        plan = replace(plan, memory=replace(plan.memory, activations=plan.memory.activations + spare))
    return replace(plan, tokens_per_second=_speed(plan, plan.hardware.speeds))


def _speed(plan: Plan, speeds: Speeds | None = None) -> float:
    """Choices rest on typical speeds, so that a command trains the same way each time."""
    return trained_per_second(plan, State(plan.anatomy, _tuning(plan), plan.mesh.shards), speeds or Speeds())


def _tuning(holder: Request | Plan) -> Tuning:
    assert holder.workload.tuning is not None
    return holder.workload.tuning


def _ladder(request: Request, layout: _Layout) -> Iterator[_Layout]:
    """Least offloaded first."""
    tuning, accelerated = _tuning(request), bool(request.hardware.accelerators)
    every: tuple[Tier, ...] = ("device", "cpu", "disk") if accelerated else ("device", "disk")
    named: dict[str, tuple[Tier, ...]] = {"none": ("device",), "cpu": (every[-2],), "disk": ("disk",), "auto": every}
    slots = ACCELERATOR_SLOTS if accelerated else HOST_SLOTS
    inputs = {"none": every[:1], "cpu": every[:-1]}.get(tuning.offload, every)
    for tier, count, moments in product(
        inputs,
        (0,) if tuning.task == "full" or request.workload.mesh.sharded or tuning.offload == "none" else slots,
        named[tuning.offload],
    ):
        yield replace(layout, inputs=tier, slots=count, moments=moments)


def _first_fit(request: Request, choice: Choice, layout: _Layout) -> tuple[_Layout, Plan]:
    """Or else the one that comes closest."""
    tried = []
    for rung in _ladder(request, layout):
        tried.append((rung, _lay_out(request, choice, rung)))
        if tried[-1][1].fits:
            return tried[-1]
    return tried[-1]


def _fastest(request: Request, choice: Choice, least: _Layout) -> tuple[_Layout, Plan]:
    best, workload = _first_fit(request, choice, least), request.workload
    most = workload.batch if workload.mesh.pp == 1 else max(workload.batch // (ROUND_PASSES * workload.mesh.pp), 1)
    sizes = sorted({min(1 << power, most) for power in range(workload.batch.bit_length() + 1)})
    best_speed = None  # once its spare memory has gone to less recomputation
    for field, values in (
        ("loss_tokens", LOSS_TOKENS[1:]),
        ("micro_batch", () if _tuning(request).micro_batch else sizes[1:]),
    ):
        for value in values if best[1].fits else ():
            other = _first_fit(request, choice, replace(best[0], **{field: value}))  # type: ignore[arg-type]
            # Larger passes move what is offloaded less often. But a plan that offloads nothing stays so.
            needed = GAIN
            if _offloads_more(other[1], best[1]):
                needed = OFFLOADING_GAIN if best[1].offloaded_state else inf
            if not other[1].fits or _speed(other[1]) < needed * _speed(best[1]):
                break
            # Memory also buys blocks that need not run twice, which may be worth more.
            best_speed = best_speed or _speed(_recompute_less(request, choice, *best))
            if (speed := _speed(_recompute_less(request, choice, *other))) < best_speed:
                break
            best, best_speed = other, speed
    return best


def _offloads_more(plan: Plan, other: Plan) -> bool:
    return plan.disk_bytes > other.disk_bytes or plan.host_bytes > other.host_bytes


def _recompute_less(request: Request, choice: Choice, layout: _Layout, plan: Plan) -> Plan:
    """As many blocks keep their activations as can without anything more being offloaded."""
    free = layout.inputs == "device" and _tuning(request).recompute is None
    low, high, best = 0, len(plan.anatomy.blocks) * free, plan
    while low < high:
        count = high if best is plan and high == len(plan.anatomy.blocks) else (low + high + 1) // 2
        other = _lay_out(request, choice, replace(layout, kept_blocks=count))
        if other.fits and not _offloads_more(other, plan):
            low, best = count, other
        else:
            high = count - 1
    return best


def _lay_out(request: Request, choice: Choice, layout: _Layout) -> Plan:
    workload, hardware, anatomy = request.workload, request.hardware, choice.anatomy
    state = State(anatomy, _tuning(request), workload.mesh.shards)
    training = _training(request, state, layout)
    footprint, burst_bytes, waiting_bytes = _footprint(request, training)
    training = replace(training, burst_bytes=burst_bytes)
    running = accounts.training_memory(anatomy, footprint, hardware, choice.quantizing, training, state.full)
    running = replace(running, scratch=running.scratch + state.gathering_bytes())
    filling = state.full and layout.moments != "device"
    homes = {name: StateTiers("cpu", None, None, state.shards > 1) for name in _movable(state)} if filling else {}
    homes = state.homes(layout.moments) | homes
    stored = {param.name: state.stored_bytes(param, bool(hardware.accelerators)) for param in state.params}
    beside = {p.name: state.on_device(p, homes.get(p.name)).total - stored[p.name] for p in state.params}

    # The host's own share is set aside first, so that pinned weights get only what is left.
    waiting = Memory(cache=waiting_bytes * (layout.inputs == "cpu"))
    hosted = waiting + accounts.staging_memory(training, state.full) if hardware.accelerators else Memory()
    reserved = hosted.total + (0 if filling else state.in_tier("cpu", homes).total)
    one = replace(request, workload=replace(workload, batch=1))
    one = replace(one, hardware=replace(hardware, limit_bytes=hardware.limit_bytes - reserved))
    plan = place(one, replace(unplaced(one, choice, footprint, running, layout.slots), training=training), beside)
    plan = _without_state(replace(plan, workload=workload, hardware=hardware), stored, hosted)
    if filling:
        homes = fill(_with_state(plan, state, homes, fixed=True), state, _tuning(request).offload)
    plan = _with_state(plan, state, homes)
    training = replace(
        training,
        homes=homes,
        host_bytes=state.in_tier("cpu", homes).total + waiting.total,
        disk_bytes=state.in_tier("disk", homes).total + waiting_bytes * (layout.inputs == "disk"),
    )
    plan = replace(plan, training=training)
    return replace(plan, problem=problem(plan))


def _movable(state: State) -> list[str]:
    return [param.name for param in state.params if state.movable(param)]


def _training(request: Request, state: State, layout: _Layout) -> Training:
    blocks = request.anatomy.blocks
    return Training(
        dtype=_tuning(request).dtype,
        micro_batch=layout.micro_batch,
        recomputed=frozenset(blocks[: len(blocks) - layout.kept_blocks]),
        inputs=layout.inputs,
        loss_tokens=layout.loss_tokens,
        piece_weights=state.piece_weights(request.hardware),
        trained_count=sum(state.counts.values()),
    )


def _footprint(request: Request, training: Training) -> tuple[Footprint, int, int]:
    """What blocks keep for the backward pass takes the place of a cache.

    Also the bytes of a burst, and of the inputs that leave the device.
    """
    workload, rows = request.workload, training.micro_batch
    assert request.trace_training is not None
    seen = request.trace_training(_tuning(request), workload.context, request.fusion)
    stays, tokens, stages = training.inputs == "device", rows * workload.context, workload.mesh.pp
    # In a pipeline, a stage has a pass under way for each one from it on, and buffers for all those of a round.
    flying, passes = stages - (workload.place or Place()).stage, min(max(workload.batch, stages), ROUND_PASSES * stages)
    relayed = (2 * passes + 2 * stages + 2) * max(seen.inputs.values()) * (stages > 1)
    kept = {
        name: flying * rows * (seen.inputs[name] * stays if name in training.recomputed else seen.saved[name])
        for name in request.anatomy.blocks
    }
    loss = min(training.loss_tokens, tokens) * seen.loss_bytes * (flying == 1)
    footprint = Footprint(
        chunk=tokens,
        cache_bytes=sum(kept.values()),
        full_attention_bytes=0,
        activation_bytes=rows * (flying * seen.carry_bytes + relayed)
        + max(rows * seen.working_bytes, rows * seen.outer_bytes + loss),
        logit_bytes=loss,
        carry_bytes=rows * seen.carry_bytes,
        block_caches={name: (nbytes, 0) for name, nbytes in kept.items()},
    )
    passes_parked = passes if stages > 1 and training.inputs == "disk" else flying
    leaving = 0 if stays else passes_parked * rows * sum(seen.inputs[name] for name in training.recomputed)
    return footprint, max(rows * seen.burst_bytes, loss), leaving


def _without_state(plan: Plan, stored: dict[str, int], hosted: Memory) -> Plan:
    """Takes out what stood for the state while the model was split."""

    def cleared(memory: Memory, names: Container[str]) -> Memory:
        gone = sum(nbytes for name, nbytes in stored.items() if name in names)
        return replace(memory, weights=memory.weights - gone, adapter=0)

    stages = tuple(replace(stage, memory=cleared(stage.memory, stage.params)) for stage in plan.accelerators)
    return replace(plan, accelerators=stages, memory=plan.memory + hosted if stages else cleared(plan.memory, stored))


def _with_state(plan: Plan, state: State, homes: dict[str, StateTiers], fixed: bool = False) -> Plan:
    """With `fixed`, only the state that cannot move is counted."""
    if not plan.accelerators:
        return replace(plan, memory=plan.memory + state.device_total(state.params, homes))
    shares = [
        state.device_total([p for p in state.params if p.name in stage.params], homes) for stage in plan.accelerators
    ]
    stages = tuple(replace(s, memory=s.memory + own) for s, own in zip(plan.accelerators, shares, strict=True))
    return replace(
        plan, accelerators=stages, memory=plan.memory if fixed else plan.memory + state.in_tier("cpu", homes)
    )
