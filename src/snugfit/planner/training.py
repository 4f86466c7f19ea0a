"""Plans training: bits first, then micro-batch size, offloading and activation checkpointing for the most speed."""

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
from snugfit.spec.training import LEAST_LOSS_TOKENS, ROUND_MICRO_BATCHES, StateTiers, Tier, Training
from snugfit.spec.tuning import Tuning

HOST_SLOTS, ACCELERATOR_SLOTS = (0, 4, 2), (0, 5, 2)
LOSS_TOKENS = (LEAST_LOSS_TOKENS, 128, 512, 2048)
GAIN, OFFLOADING_GAIN = 1.01, 1.15  # the speedups that justify more memory, and more offloading


@dataclass(frozen=True)
class _Layout:
    micro_batch: int = 1
    loss_tokens: int = LEAST_LOSS_TOKENS
    kept_blocks: int = 0  # the last blocks, which are not checkpointed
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
    choice, _ = most_precise(request, lambda choice: _lay_out(request, choice, next(_offload_choices(request, least))))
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
    """Choices use typical speeds, not measured ones, so that a command trains the same way each time."""
    return trained_per_second(plan, State(plan.anatomy, _tuning(plan), plan.mesh.shards), speeds or Speeds())


def _tuning(holder: Request | Plan) -> Tuning:
    assert holder.workload.tuning is not None
    return holder.workload.tuning


def _offload_choices(request: Request, layout: _Layout) -> Iterator[_Layout]:
    """The layout with each choice of offloading, least offloaded first."""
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
    """The least offloaded variant that fits, or else the most offloaded."""
    tried = []
    for variant in _offload_choices(request, layout):
        tried.append((variant, _lay_out(request, choice, variant)))
        if tried[-1][1].fits:
            return tried[-1]
    return tried[-1]


def _fastest(request: Request, choice: Choice, least: _Layout) -> tuple[_Layout, Plan]:
    best, workload = _first_fit(request, choice, least), request.workload
    most = (
        workload.batch if workload.mesh.pp == 1 else max(workload.batch // (ROUND_MICRO_BATCHES * workload.mesh.pp), 1)
    )
    sizes = sorted({min(1 << power, most) for power in range(workload.batch.bit_length() + 1)})
    best_speed = None  # once its spare memory has gone to less recomputation
    for field, values in (
        ("loss_tokens", LOSS_TOKENS[1:]),
        ("micro_batch", () if _tuning(request).micro_batch else sizes[1:]),
    ):
        for value in values if best[1].fits else ():
            other = _first_fit(request, choice, replace(best[0], **{field: value}))  # type: ignore[arg-type]
            # Larger micro-batches move offloaded state less often. But a plan that offloads nothing stays so.
            needed = GAIN
            if _offloads_more(other[1], best[1]):
                needed = OFFLOADING_GAIN if best[1].offloaded_state else inf
            if not other[1].fits or _speed(other[1]) < needed * _speed(best[1]):
                break
            # The same memory could go to less activation checkpointing, which may be worth more.
            best_speed = best_speed or _speed(_recompute_less(request, choice, *best))
            if (speed := _speed(_recompute_less(request, choice, *other))) < best_speed:
                break
            best, best_speed = other, speed
    return best


def _offloads_more(plan: Plan, other: Plan) -> bool:
    return plan.disk_bytes > other.disk_bytes or plan.host_bytes > other.host_bytes


def _recompute_less(request: Request, choice: Choice, layout: _Layout, plan: Plan) -> Plan:
    """Checkpoints as few blocks as it can without offloading anything more."""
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
    footprint, burst_bytes, input_bytes = _footprint(request, training)
    training = replace(training, burst_bytes=burst_bytes)
    running = accounts.training_memory(anatomy, footprint, hardware, choice.quantizing, training, state.full)
    running = replace(running, scratch=running.scratch + state.gathering_bytes())
    filling = state.full and layout.moments != "device"
    tiers = {name: StateTiers("cpu", None, None, state.shards > 1) for name in _movable(state)} if filling else {}
    tiers = state.state_tiers(layout.moments) | tiers
    stored = {param.name: state.stored_bytes(param, bool(hardware.accelerators)) for param in state.params}
    beside = {p.name: state.on_device(p, tiers.get(p.name)).total - stored[p.name] for p in state.params}

    # The host's own share is set aside first, so that pinned weights get only what is left.
    inputs_on_host = Memory(cache=input_bytes * (layout.inputs == "cpu"))
    hosted = inputs_on_host + accounts.staging_memory(training, state.full) if hardware.accelerators else Memory()
    reserved = hosted.total + (0 if filling else state.in_tier("cpu", tiers).total)
    one = replace(request, workload=replace(workload, batch=1))
    one = replace(one, hardware=replace(hardware, limit_bytes=hardware.limit_bytes - reserved))
    plan = place(one, replace(unplaced(one, choice, footprint, running, layout.slots), training=training), beside)
    plan = _without_state(replace(plan, workload=workload, hardware=hardware), stored, hosted)
    if filling:
        tiers = fill(_with_state(plan, state, tiers, fixed=True), state, _tuning(request).offload)
    plan = _with_state(plan, state, tiers)
    training = replace(
        training,
        state_tiers=tiers,
        host_bytes=state.in_tier("cpu", tiers).total + inputs_on_host.total,
        disk_bytes=state.in_tier("disk", tiers).total + input_bytes * (layout.inputs == "disk"),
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
    """The footprint, in which activations saved for the backward pass take the KV cache's place.

    Also returns the most bytes allocated between two matmuls, and the bytes of offloaded block inputs.
    """
    workload, rows = request.workload, training.micro_batch * _tuning(request).sequences
    assert request.trace_training is not None
    trace = request.trace_training(_tuning(request), workload.context, request.fusion)
    stays, tokens, stages = training.inputs == "device", rows * workload.context, workload.mesh.pp
    # In 1F1B, a stage has a micro-batch in flight for each stage from it on, and buffers for a whole round.
    in_flight, micro_batches = (
        stages - (workload.place or Place()).stage,
        min(max(workload.batch, stages), ROUND_MICRO_BATCHES * stages),
    )
    pipeline_buffers = (2 * micro_batches + 2 * stages + 2) * max(trace.inputs.values()) * (stages > 1)
    kept = {
        name: in_flight * rows * (trace.inputs[name] * stays if name in training.recomputed else trace.saved[name])
        for name in request.anatomy.blocks
    }
    loss = min(training.loss_tokens, tokens) * trace.loss_bytes * (in_flight == 1)
    footprint = Footprint(
        chunk=tokens,
        cache_bytes=sum(kept.values()),
        full_attention_bytes=0,
        activation_bytes=rows * (in_flight * trace.carry_bytes + pipeline_buffers)
        + max(rows * trace.working_bytes, rows * trace.outer_bytes + loss),
        logit_bytes=loss,
        carry_bytes=rows * trace.carry_bytes,
        block_caches={name: (nbytes, 0) for name, nbytes in kept.items()},
    )
    offloaded_batches = micro_batches if stages > 1 and training.inputs == "disk" else in_flight
    offloaded_bytes = 0 if stays else offloaded_batches * rows * sum(trace.inputs[name] for name in training.recomputed)
    return footprint, max(rows * trace.burst_bytes, loss), offloaded_bytes


def _without_state(plan: Plan, stored: dict[str, int], hosted: Memory) -> Plan:
    """Removes the totals that `place` split the model by, so that `_with_state` can itemize them."""

    def cleared(memory: Memory, names: Container[str]) -> Memory:
        gone = sum(nbytes for name, nbytes in stored.items() if name in names)
        return replace(memory, weights=memory.weights - gone, adapter=0)

    accelerators = tuple(replace(a, memory=cleared(a.memory, a.params)) for a in plan.accelerators)
    host = plan.memory + hosted if accelerators else cleared(plan.memory, stored)
    return replace(plan, accelerators=accelerators, memory=host)


def _with_state(plan: Plan, state: State, tiers: dict[str, StateTiers], fixed: bool = False) -> Plan:
    """With `fixed`, only the state that cannot move is counted."""
    if not plan.accelerators:
        return replace(plan, memory=plan.memory + state.device_total(state.params, tiers))
    shares = [state.device_total([p for p in state.params if p.name in a.params], tiers) for a in plan.accelerators]
    accelerators = tuple(replace(a, memory=a.memory + own) for a, own in zip(plan.accelerators, shares, strict=True))
    return replace(
        plan, accelerators=accelerators, memory=plan.memory if fixed else plan.memory + state.in_tier("cpu", tiers)
    )
