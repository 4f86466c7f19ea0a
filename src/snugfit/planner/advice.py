"""Advice on options that would make a plan fit or run faster. Each suggestion is planned before it is made."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from snugfit.planner.cluster import ranks_per_host
from snugfit.planner.memory import has_kernel
from snugfit.planner.mesh_search import search_meshes as search
from snugfit.planner.request import Request
from snugfit.spec.hardware import DISK, HOST
from snugfit.spec.plan import Plan
from snugfit.spec.settings import Recipe
from snugfit.spec.sizes import MIB, format_size, round_up
from snugfit.spec.tuning import Tuning

# The process's own size varies a little from one start to the next.
LIMIT_STEP_BYTES = 16 * MIB
SHORTEST_CONTEXT = 64


def memory_option(needed_bytes: int, named: bool = False) -> str:
    return f"--memory {'cpu=' if named else ''}{_with_margin(needed_bytes) // MIB}MiB"


def limits_option(limits: Mapping[str, int]) -> str:
    return "--memory " + ",".join(f"{name}={size // MIB}MiB" for name, size in limits.items())


def _with_margin(needed_bytes: int) -> int:
    return round_up(needed_bytes + LIMIT_STEP_BYTES, LIMIT_STEP_BYTES)


def _raised_limits(request: Request, plan: Plan) -> Iterator[str]:
    """Each device's limit as it is, or raised to what the plan needs there."""
    hardware = request.hardware
    needs = {device.name: (device.peak_bytes, device.limit_bytes) for device in plan.devices}
    if plan.shares:  # every rank is planned for the smallest device, and for an even share of the host
        peak = max(each.peak_bytes for each in plan.accelerators)
        hosted = ranks_per_host(hardware, plan.mesh) * (
            max(share.peak_bytes for share in plan.shares) + LIMIT_STEP_BYTES
        )
        needs = {device.name: (peak, device.limit_bytes) for device in hardware.accelerators}
        needs |= {HOST: (max(hosted, plan.peak_bytes), plan.limit_bytes)} if hardware.host_known else {}
    if hardware.disk_bytes is not None and plan.disk_bytes > hardware.disk_bytes:
        needs[HOST] = plan.peak_bytes + plan.disk_bytes * 17 // 16, plan.limit_bytes  # kernels' layouts are larger
    limits = {
        name: limit // MIB * MIB if peak <= limit else _with_margin(peak) for name, (peak, limit) in needs.items()
    }
    devices = tuple(replace(device, limit_bytes=limits[device.name]) for device in hardware.accelerators)
    raised = replace(hardware, limit_bytes=limits.get(HOST, hardware.limit_bytes), accelerators=devices)
    if search(replace(request, hardware=raised)).fits:
        disk = {} if hardware.disk_bytes is None else {DISK: hardware.disk_bytes}
        yield f"{limits_option(limits | disk)} would fit."


def _remedies(request: Request, plan: Plan) -> Iterator[str]:
    hardware, workload = request.hardware, request.workload
    if plan.shares and not plan.accelerators:
        needed = ranks_per_host(hardware, plan.mesh) * max(share.peak_bytes for share in plan.shares)
        yield f"{memory_option(max(needed, plan.peak_bytes) + plan.mesh.size * LIMIT_STEP_BYTES)} would fit."
    elif plan.accelerators:
        yield from _raised_limits(request, plan)
    elif hardware.disk_bytes is None:
        yield f"{memory_option(plan.peak_bytes)} would fit."
    else:
        yield f"{memory_option(_resident_bytes(plan))} would fit without the disk."
    if hardware.disk_bytes is not None:
        unbounded = search(replace(request, hardware=replace(hardware, disk_bytes=None)))
        if unbounded.fits:
            yield f"A disk limit of {format_size(unbounded.disk_bytes + LIMIT_STEP_BYTES)} would fit."
    if plan.memory.runtime <= plan.limit_bytes:
        context = workload.context // 2
        while context >= max(SHORTEST_CONTEXT, workload.chunk or 0):
            if search(replace(request, workload=replace(workload, context=context))).fits:
                yield f"--context {context} would fit."
                break
            context //= 2
    if (tuning := workload.tuning) is not None:
        for option, instead in (
            ("--offload auto", replace(tuning, offload="auto")),
            ("--task lora", Tuning(objective=tuning.objective, dtype=tuning.dtype)),
        ):
            changed = option.split()[1] not in (tuning.offload, tuning.task)
            if changed and search(replace(request, workload=replace(workload, tuning=instead))).fits:
                yield f"{option} would fit."
    elif workload.batch > 1 and search(replace(request, workload=replace(workload, batch=1))).fits:
        yield "--batch 1 would fit."
    if _with_8bit_kv_cache(request, plan):
        yield "--cache-bits 8 would fit."
    if request.draft and search(replace(request, draft=None)).fits:
        yield "It would fit without --draft."
    if plan.quantize_peak_bytes and not plan.kept and search(replace(request, recipe=Recipe("rtn"))).fits:
        yield "--method rtn would fit, at a cost in quality."
    for other in _with_fewer_bits(request, plan):
        yield f"--bits {other.bits} would fit."
        break


def _faster(request: Request, plan: Plan) -> Iterator[str]:
    if plan.bits is not None and not plan.accelerators and not request.hardware.native_kernel:
        yield "snugfit's CPU kernel is not available here, so a quantized model runs far slower than it could."
    if plan.streamed and not plan.accelerators:
        yield f"{memory_option(_resident_bytes(plan))} would keep every weight in memory."
    if plan.streamed and plan.page_cache and request.page_cache is False:
        yield "Only quantized weights that the host computes with can bypass the page cache."
    narrow = _with_8bit_kv_cache(request, plan) if plan.offloaded else None
    if narrow and (gain := narrow.tokens_per_second / plan.tokens_per_second) >= 1.1:
        yield f"--cache-bits 8 would decode about {gain:.1f} times as fast, with a little more error."
    for other in _with_fewer_bits(request, plan):
        gain = other.tokens_per_second / plan.tokens_per_second
        if gain >= 1.1:
            yield f"--bits {other.bits} would decode about {gain:.1f} times as fast, with more error."
            break


def _train_faster(request: Request, plan: Plan) -> Iterator[str]:
    for other in _with_fewer_bits(request, plan):
        if (gain := other.tokens_per_second / plan.tokens_per_second) >= 1.1:
            yield f"--bits {other.bits} would train about {gain:.1f} times as fast, on a base with more error."
        break


def _with_8bit_kv_cache(request: Request, plan: Plan) -> Plan | None:
    if plan.footprint.narrow or not plan.footprint.full_attention_bytes:
        return None
    other = search(replace(request, cache_bits=8))
    return other if other.fits else None


def _with_fewer_bits(request: Request, plan: Plan) -> Iterator[Plan]:
    """Plans that fit with fewer bits, unless the model is stored at its bits already."""
    tuning = request.workload.tuning
    if request.anatomy.bits is None and not (tuning and tuning.task == "full"):
        for bits in (4, 3):
            if bits < (plan.bits or 16) and (other := search(replace(request, bits=bits))).fits and not other.kept:
                yield other


def _resident_bytes(plan: Plan) -> int:
    return max(
        plan.memory.total - plan.memory.prefetch + plan.disk_bytes, plan.quantize_peak_bytes, plan.startup_peak_bytes
    )


def advise(request: Request, plan: Plan) -> tuple[str, ...]:
    """How to make the plan fit, or else how to make it faster."""
    request = replace(request, starts_ranks=False)
    if not plan.fits:
        return tuple(_remedies(request, plan))
    faster = () if plan.shares else (_train_faster if plan.training else _faster)(request, plan)
    return (*_changed_values(request, plan), *_without_kernel(plan), *faster)


def _changed_values(request: Request, plan: Plan) -> Iterator[str]:
    if request.imported and plan.bits and not plan.kept:
        yield "The checkpoint is quantized already, so this rounds it a second time. --bits keep runs its own values."
    again = [param for param in plan.anatomy.matrices if plan.kept and param.scheme and param.reason]
    for kind, count in Counter(param.reason for param in again).items():
        bits = max(param.scheme.bits for param in again if param.scheme and param.reason == kind)
        yield f"{count:,} matrices are quantized from {kind} to {bits} bits. The others keep the checkpoint's values."


def _without_kernel(plan: Plan) -> Iterator[str]:
    abilities = plan.hardware.abilities
    slow = [p.scheme for p in plan.anatomy.matrices if abilities and p.scheme and not has_kernel(abilities, p)]
    if abilities and abilities.widths and slow:
        if all(scheme.affine for scheme in slow):
            widths = " and ".join(map(str, abilities.widths))
            yield f"This device has kernels only at {widths} bits, which run far faster."
        else:
            yield "This device has no kernel for this layout. Quantized with --layout affine, it runs far faster."
