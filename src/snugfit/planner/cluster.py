"""Multi-rank planning: one rank's share of the hardware, and pipeline stages' plans combined for whole hosts."""

from collections.abc import Sequence
from dataclasses import replace

from snugfit.planner.memory import QUANTIZER_RESIDUE_BYTES, solver_bytes
from snugfit.planner.placement import choice_peak, problem
from snugfit.planner.request import Choice, Request
from snugfit.planner.training_state import State
from snugfit.spec.anatomy import OUTER
from snugfit.spec.hardware import Hardware
from snugfit.spec.mesh import Mesh
from snugfit.spec.plan import AcceleratorPlan, Memory, Plan
from snugfit.spec.scheme import ITEM_BYTES
from snugfit.spec.sizes import MIB, ceil_div

RANK_BYTES = 40 * MIB  # of torch.distributed's code, threads and buffers
# Typical (bytes per second, latency in seconds) of collectives.
BETWEEN_DEVICES, BETWEEN_PROCESSES, BETWEEN_HOSTS = (100e9, 30e-6), (2e9, 200e-6), (12e9, 60e-6)


def ranks_per_host(hardware: Hardware, mesh: Mesh) -> int:
    return hardware.ranks or ceil_div(mesh.size, hardware.hosts)


def collective_bytes(hardware: Hardware, mesh: Mesh) -> int:
    """Of buffers on each accelerator, outside its allocator. In training, a pipeline's two ends are a group too."""
    groups = (mesh.tp > 1) + (mesh.dp > 1) + 2 * (mesh.pp > 1)
    return groups * hardware.abilities.collective_bytes if hardware.abilities else 0


def rank_hardware(hardware: Hardware, mesh: Mesh, quantizing: bool = False) -> Hardware:
    """Ranks on one host share its memory, disk and cores evenly. Each is taken to have the smallest device."""
    count = ranks_per_host(hardware, mesh)
    outside = collective_bytes(hardware, mesh)
    devices = [replace(each, held_bytes=each.held_bytes + outside) for each in hardware.accelerators[:count]]
    return replace(
        hardware,
        limit_bytes=hardware.limit_bytes // count,
        process_bytes=hardware.process_bytes + RANK_BYTES + quantizing * QUANTIZER_RESIDUE_BYTES,
        threads=max(hardware.threads // count, 1),
        disk_bytes=None if hardware.disk_bytes is None else hardware.disk_bytes // count,
        spare_bytes=hardware.spare_bytes // count,
        accelerators=tuple(sorted(devices, key=lambda device: device.limit_bytes - device.held_bytes)[:1]),
    )


def device_name(hardware: Hardware, mesh: Mesh, rank: int) -> str:
    """Devices on hosts other than the first are prefixed with the host's number."""
    host, local = divmod(rank, ranks_per_host(hardware, mesh))
    return f"{f'{host}/' if host else ''}{hardware.accelerators[local].name}"


def combined(request: Request, choice: Choice, shares: Sequence[Plan]) -> Plan:
    """One plan from each stage's. Its host figures are those of the fullest host."""
    first, hardware = shares[0], request.hardware
    mesh = first.mesh
    count, ranks = ranks_per_host(hardware, mesh), [shares[mesh.place(rank).stage] for rank in range(mesh.size)]
    hosts = [ranks[start : start + count] for start in range(0, mesh.size, count)]
    quantizing = choice_peak(replace(request, hardware=rank_hardware(hardware, mesh)), choice)
    training = first.training and replace(
        first.training,
        recomputed=frozenset(block for share in shares for block in share.recomputed or ()),
        inputs=next((s.training.inputs for s in shares if s.training and s.training.inputs != "device"), "device"),
        state_tiers={
            name: state_tiers
            for share in shares
            if share.training
            for name, state_tiers in share.training.state_tiers.items()
        },
        trained_count=_trained_count(request, choice),
        host_bytes=max(sum(share.training.host_bytes for share in host if share.training) for host in hosts),
        disk_bytes=sum(share.training.disk_bytes for share in ranks if share.training),
    )
    plan = replace(
        first,
        anatomy=choice.anatomy,
        workload=replace(request.workload, mesh=mesh),
        bits=choice.bits,
        mixed=choice.mixed,
        kept=choice.kept,
        hardware=hardware,
        memory=max(
            (sum((share.memory for share in host), Memory()) for host in hosts), key=lambda memory: memory.total
        ),
        quantize_peak_bytes=count * quantizing,
        startup_peak_bytes=count * first.startup_peak_bytes,
        accelerators=tuple(
            _device(request, choice, share, rank) for rank, share in enumerate(ranks) if share.accelerators
        ),
        streamed=frozenset(name for share in shares for name in share.streamed),
        pinned=frozenset(name for share in shares for name in share.pinned),
        host_computes=any(share.host_computes for share in shares),
        training=training,
        shares=tuple(shares),
    )
    # Each rank has an even share of its host, so one may not fit though their sum does.
    faults = (f"On each rank of stage {stage}: {share.problem}" for stage, share in enumerate(shares) if share.problem)
    whole = problem(replace(plan, hardware=replace(hardware, disk_bytes=None)))
    return replace(plan, tokens_per_second=_speed(plan), problem=whole or next(faults, ""))


def _trained_count(request: Request, choice: Choice) -> int:
    assert request.workload.tuning is not None
    return sum(State(choice.anatomy, request.workload.tuning).counts.values())


def _device(request: Request, choice: Choice, share: Plan, rank: int) -> AcceleratorPlan:
    hardware, (accelerator,) = request.hardware, share.accelerators
    limit = hardware.accelerators[rank % ranks_per_host(hardware, share.mesh)].limit_bytes
    solving = (accelerator.memory.runtime + solver_bytes(request.anatomy, request.recipe)) * (
        choice.quantizing and not choice.kept
    )
    name = device_name(hardware, share.mesh, rank)
    return replace(
        accelerator, name=name, limit_bytes=limit, quantize_peak_bytes=solving * (solving <= accelerator.limit_bytes)
    )


def _speed(plan: Plan) -> float:
    """Tokens per second. A stage's own forecast leaves out communication, and that CPU ranks share the cores."""
    mesh, workload, count = plan.mesh, plan.workload, ranks_per_host(plan.hardware, plan.mesh)
    contention = 1 if plan.accelerators else count if plan.training else min(mesh.tp * mesh.dp, count)
    width = max((param.cols for param in plan.anatomy.matrices if param.unit == OUTER), default=0)
    item = ITEM_BYTES[(plan.training or plan.anatomy).dtype]

    def all_reduce_seconds(nbytes: float, calls: float, ranks: int, span: int) -> float:
        """The time for all-reduces among `ranks` whose numbers are up to `span` apart."""
        rate, delay = BETWEEN_HOSTS if span > count else BETWEEN_DEVICES if plan.accelerators else BETWEEN_PROCESSES
        return 2 * nbytes * (ranks - 1) / ranks / rate + calls * delay * (ranks > 1)

    if not plan.training:
        cuts = (param.cut for share in plan.shares for param in share.anatomy.matrices)
        calls = sum(bool(cut and (cut.columns or cut.gathered)) for cut in cuts)
        between = all_reduce_seconds(
            calls * workload.batch * width * item, calls, mesh.tp, mesh.tp
        ) + all_reduce_seconds(0, mesh.pp, mesh.pp, mesh.size)
        return 1 / (contention * sum(1 / share.tokens_per_second for share in plan.shares) + between)
    slowest, tokens = 0.0, plan.shares[0].workload.batch * workload.context
    micro_batches = ceil_div(plan.shares[0].workload.batch, plan.training.micro_batch)
    for share in plan.shares:
        assert share.training is not None
        calls = 4 * len(share.anatomy.blocks) + 2 * len(share.training.recomputed)
        seconds = contention * tokens / share.tokens_per_second + all_reduce_seconds(
            calls * tokens * width * item, calls * micro_batches, mesh.tp, mesh.tp
        )
        trained, whole = share.training.trained_count, bool(workload.tuning and workload.tuning.task == "full")
        # FSDP all-gathers the weights twice for each micro-batch, and reduce-scatters their gradient once.
        moved = micro_batches * (share.anatomy.weight_bytes + 2 * trained * whole) if mesh.sharded else 4 * trained
        slowest = max(
            slowest, seconds + all_reduce_seconds(moved, len(share.anatomy.params), mesh.dp, mesh.tp * mesh.dp)
        )
    return workload.batch * workload.context / (slowest * (micro_batches + mesh.pp - 1) / micro_batches)
