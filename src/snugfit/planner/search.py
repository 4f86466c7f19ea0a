"""Chooses bits and placement together."""

from dataclasses import replace

from snugfit.planner.forecast import tokens_per_second
from snugfit.planner.memory import (
    adapter_bytes,
    draft_bytes,
    fused_footprint,
    graph_footprint,
    native_footprint,
    run_memory,
)
from snugfit.planner.placement import place, problem, unplaced
from snugfit.planner.request import Choice, Request, choices, most_precise
from snugfit.planner.training import search_training
from snugfit.spec.anatomy import Footprint
from snugfit.spec.errors import InputError
from snugfit.spec.plan import Plan, captures, compiles, native_obstacle
from snugfit.spec.sizes import MIB

CHUNK, TIGHT_CHUNK = 256, 64  # tokens in one prefill chunk
ROOMY_CHUNKS = (2048, 1024)  # on accelerators with room to spare, where each chunk unpacks or streams every weight
# (chunk, slots) to offload with, roomiest first. One slot is for unforeseen reads, one is in use, and the rest fill.
HOST_OFFLOADS = ((CHUNK, 8), (TIGHT_CHUNK, 2))
ACCELERATOR_OFFLOADS = ((CHUNK, 5), (TIGHT_CHUNK, 3), (16, 2))
LEAST_CHUNK = 16  # on the host, a batch's sequences share the chunk down to this
ROOMY_SPEED = 0.93
NARROW_SPEEDUP = 1.5  # on accelerators, that an 8-bit KV cache must bring
NARROW_GAIN, NARROW_LEAST_BYTES = 1 / 3, 64 * MIB  # an 8-bit KV cache must cut streaming per token by both


def search(request: Request) -> Plan:
    """The most bits that stay resident, or else the fewest allowed, offloaded. Check the result's `fits`."""
    if request.workload.tuning:
        return search_training(request)
    plan = _search(request)
    narrowable = request.cache_bits == "auto" and plan.footprint.full_attention_bytes
    if narrowable and plan.captured and (plan.offloaded or not plan.fits):
        narrow = _search(replace(request, cache_bits=8))
        worthwhile = narrow.tokens_per_second >= NARROW_SPEEDUP * plan.tokens_per_second
        return narrow if narrow.fits and (worthwhile or not plan.fits) else plan
    if not (narrowable and plan.fused) or (plan.fits and not plan.streamed):
        return plan
    narrow = _search(replace(request, cache_bits=8, bits=4 if request.bits == "auto" else request.bits))
    saved = plan.streamed_bytes_per_token - narrow.streamed_bytes_per_token
    worthwhile = saved >= max(NARROW_GAIN * plan.streamed_bytes_per_token, NARROW_LEAST_BYTES)
    return narrow if narrow.fits and (worthwhile or not plan.fits) else plan


def _search(request: Request) -> Plan:
    choice, plan = most_precise(request, lambda choice: _place(request, choice, CHUNK))
    if plan.fits:
        chunks = ROOMY_CHUNKS if request.fusion == "boolean" else ()
        return next((roomy for chunk in chunks if (roomy := _place(request, choice, chunk)).fits), plan)
    for chunk, slots in ((TIGHT_CHUNK, 0), *(ACCELERATOR_OFFLOADS if request.hardware.accelerators else HOST_OFFLOADS)):
        plan = _place(request, choice, chunk, slots)
        if plan.fits:
            break
    if plan.fits and plan.host_computes and request.fusion == "boolean":
        # Every chunk of a prompt streams the weights again, so long ones are worth a little of the decoding speed.
        for chunk in ROOMY_CHUNKS:
            roomy = _place(request, choice, chunk, plan.slots)
            if roomy.fits and roomy.tokens_per_second >= ROOMY_SPEED * plan.tokens_per_second:
                return roomy
    return plan


def resident_plan(request: Request) -> Plan:
    """At the most bits asked for, with nothing offloaded, whether it fits or not."""
    return _place(request, next(choices(request)), CHUNK)


def _place(request: Request, choice: Choice, chunk: int, slots: int = 0) -> Plan:
    footprint, draft = _footprint(request, choice, chunk, bool(slots)), request.draft
    quantizing = choice.quantizing or bool(draft and draft.quantize_peak_bytes)
    memory = run_memory(choice.anatomy, footprint, request.workload, request.hardware, quantizing)
    plan = unplaced(request, choice, footprint, replace(memory, draft=draft_bytes(draft)), slots)
    plan = place(request, plan, adapter_bytes(choice.anatomy, request.workload.adapter))
    return replace(plan, tokens_per_second=tokens_per_second(plan), problem=problem(plan))


def _footprint(request: Request, choice: Choice, chunk: int, offloading: bool) -> Footprint:
    """The measured KV cache and activations, adjusted for the runner that the engine will use and for 8 bits."""
    workload, hardware, anatomy = request.workload, request.hardware, choice.anatomy
    if not hardware.accelerators:
        chunk = max(chunk // workload.batch, LEAST_CHUNK)
    footprint = request.measure(workload.context, workload.batch, workload.chunk or chunk, request.fusion)
    compiled, native = compiles(choice.bits, hardware, workload), not native_obstacle(anatomy, hardware, workload)
    if fused := compiled and anatomy.fusable:
        footprint = fused_footprint(footprint, anatomy, workload, offloading or bool(workload.adapter))
    if compiled or native:
        footprint = native_footprint(footprint, anatomy, workload, native)
    if workload.batch > 1 and not native:
        # transformers sees a batch as one padded copy of each layer's keys and values in turn.
        footprint = replace(footprint, activation_bytes=footprint.activation_bytes + footprint.largest_layer_bytes)
    if request.cache_bits == 8:
        if not footprint.full_attention_bytes:
            raise InputError(f"A {request.anatomy.model_type} model has no plain keys and values to keep at 8 bits.")
        footprint = footprint.narrowed(in_place=fused)
    if not (hardware.abilities and captures(anatomy, hardware, workload)):
        return footprint
    if anatomy.graph_form == "spec":
        decoding = 0 if hardware.abilities.attends_in_place else footprint.largest_layer_bytes
    else:
        decoding = request.measure(workload.context, workload.batch, 1, request.fusion).activation_bytes
    return graph_footprint(footprint, decoding, anatomy, workload)
