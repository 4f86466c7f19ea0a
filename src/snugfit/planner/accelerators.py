"""The device map: splits a model across accelerators, and offloads the rest to pinned memory and to disk.

The code around the blocks runs on the first device in use, so inputs and logits are there too. The head's matrix
is on the last device. If it is tied to the embedding, it is on whichever of the two gives the better split.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from snugfit.planner import memory
from snugfit.planner.eviction import choose_evicted
from snugfit.planner.forecast import pass_seconds
from snugfit.planner.partition import Bin, partition
from snugfit.spec.anatomy import OUTER, Param
from snugfit.spec.hardware import Accelerator
from snugfit.spec.plan import AcceleratorPlan, Memory, Plan


@dataclass
class _Piece:
    """What must stay together on one device."""

    params: list[Param] = field(default_factory=list)
    blocks: list[str] = field(default_factory=list)
    cache_bytes: int = 0
    logit_bytes: int = 0
    graph_bytes: int = 0
    state_bytes: int = 0  # of adapters and training state
    mixed_bytes: int = 0  # that mixed precision will add to the narrower width that is planned

    @property
    def weight_bytes(self) -> int:
        return sum(param.device_bytes() for param in self.params) + self.mixed_bytes

    @property
    def nbytes(self) -> int:
        return self.weight_bytes + self.cache_bytes + self.logit_bytes + self.graph_bytes + self.state_bytes

    @property
    def unmovable_bytes(self) -> int:
        return self.nbytes - sum(param.device_bytes() for param in self.params if param.is_matrix)


def spread(plan: Plan, beside: Mapping[str, int]) -> Plan:
    """`plan` has every weight on the host. The result has them on accelerators, and offloads if it has slots."""
    arrangements = _arrangements(plan)
    for piece in chain.from_iterable(arrangements):
        piece.state_bytes = sum(beside.get(param.name, 0) for param in piece.params)
    accelerators = min((_split(plan, pieces, "nbytes") for pieces in arrangements), key=_fullest)
    # Where the host computes experts, its workspace takes the place of what staged the weights.
    workspace = 4 * plan.step_tokens * plan.anatomy.workspace_floats * bool(plan.slots and plan.anatomy.expert_pairs)
    scratch = max(memory.staging_bytes(plan.anatomy), workspace * (not plan.training))
    host = Memory(plan.memory.runtime, scratch=scratch, vision=plan.memory.vision)
    if not plan.slots:
        return replace(plan, accelerators=accelerators, memory=host)
    offloaded = _offload(plan, accelerators, host)
    if _fullest(offloaded.accelerators) > 1:  # a small device may have no room for its share of the KV cache
        offloaded = _offload(plan, _split(plan, arrangements[0], "unmovable_bytes"), host)
    if plan.training or not (plan.hardware.native_kernel and offloaded.pinned):
        return offloaded
    return min(
        offloaded, replace(offloaded, host_computes=True), key=lambda each: pass_seconds(each, plan.workload.batch)
    )


def all_in_tier(plan: Plan, tier: str, slots: int) -> Plan:
    """Makes every matrix `pinned`, `hosted` or `streamed`, to test that path. The peaks stay as they were."""
    matrices = plan.anatomy.matrices
    names = frozenset(param.name for param in matrices)
    if tier == "streamed":
        return replace(plan, slots=slots, streamed=names)
    host = replace(plan.memory, weights=_pinned_region(matrices))
    return replace(plan, slots=slots, pinned=names, host_computes=tier == "hosted", memory=host)


def _pinned_region(params: Sequence[Param]) -> int:
    return sum(memory.pinned_chunks(sum(map(memory.pinned_bytes, params))))


def _fullest(accelerators: Sequence[AcceleratorPlan]) -> float:
    return max(each.memory.total / max(each.limit_bytes, 1) for each in accelerators)


def _arrangements(plan: Plan) -> list[list[_Piece]]:
    anatomy, units = plan.anatomy, defaultdict(list)
    for param in anatomy.params:
        units[param.unit].append(param)
    mixed = plan.memory.weights - anatomy.buffer_bytes - anatomy.weight_bytes
    count = max(sum(param.count for param in anatomy.matrices if param.unit != OUTER), 1)
    blocks: list[_Piece] = []
    for name in anatomy.blocks:
        if name not in anatomy.joined:
            blocks.append(_Piece())
        blocks[-1].params += units[name]
        blocks[-1].blocks.append(name)
        blocks[-1].cache_bytes += plan.footprint.block_caches[name][0]
        blocks[-1].mixed_bytes += mixed * sum(param.count for param in units[name] if param.is_matrix) // count
    head = [param for param in units[OUTER] if param.role == "head"]
    first = _Piece([param for param in units[OUTER] if param.role != "head"], logit_bytes=plan.memory.logits)
    first.graph_bytes = memory.sampler_graph_bytes(plan)
    together = [replace(first, params=units[OUTER]), *blocks]
    if not head or len(plan.hardware.accelerators) == 1:
        return [together]
    apart = [first, *blocks, _Piece(head, logit_bytes=memory.logit_bytes(plan.footprint, plan.workload))]
    return [apart, together] if anatomy.tied_head else [apart]


def _split(plan: Plan, pieces: list[_Piece], cost: str) -> tuple[AcceleratorPlan, ...]:
    devices = plan.hardware.accelerators
    # Mixed precision has not chosen which blocks to widen yet, so each device keeps room for one more block.
    leeway = max(piece.nbytes for piece in pieces if piece.blocks) if _widths_unknown(pieces, devices) else 0
    bases = [_overhead(plan, device, leeway) for device in devices]
    bins = [Bin(device.limit_bytes, base.total) for device, base in zip(devices, bases, strict=True)]
    runs = partition([getattr(piece, cost) for piece in pieces], bins)
    accelerators = [
        _accelerator_plan(plan, device, base, pieces[run.start : run.stop])
        for device, base, run in zip(devices, bases, runs, strict=True)
    ]
    return tuple(sorted(accelerators, key=lambda accelerator: not accelerator.params))


def _widths_unknown(pieces: list[_Piece], devices: Sequence[Accelerator]) -> bool:
    return len(devices) > 1 and any(piece.mixed_bytes for piece in pieces)


def _overhead(plan: Plan, device: Accelerator, leeway_bytes: int) -> Memory:
    scratch = memory.device_scratch_bytes(plan, memory.tile_weights(device)) + leeway_bytes
    scratch += plan.memory.scratch if plan.training else 0
    activations = int(memory.DEVICE_SLACK * plan.footprint.activation_bytes)
    first, graphs = device is plan.hardware.accelerators[0], memory.graph_bytes(plan, memory.tile_weights(device))
    base = Memory(device.held_bytes, plan.anatomy.buffer_bytes, activations=activations, scratch=scratch, graphs=graphs)
    return replace(base, draft=plan.memory.draft * first)


def _accelerator_plan(plan: Plan, device: Accelerator, base: Memory, pieces: list[_Piece]) -> AcceleratorPlan:
    used = replace(
        base,
        weights=base.weights + sum(piece.weight_bytes for piece in pieces),
        cache=sum(piece.cache_bytes for piece in pieces),
        logits=sum(piece.logit_bytes for piece in pieces),
        graphs=base.graphs + sum(piece.graph_bytes for piece in pieces),
        adapter=sum(piece.state_bytes for piece in pieces),
    )
    return AcceleratorPlan(
        name=device.name,
        limit_bytes=device.limit_bytes,
        memory=used if pieces else Memory(min(device.held_bytes, device.limit_bytes), draft=base.draft),
        blocks=tuple(chain.from_iterable(piece.blocks for piece in pieces)),
        params=frozenset(param.name for piece in pieces for param in piece.params),
        tile_weights=memory.tile_weights(device),
        capped=device.capped,
    )


def _offload(plan: Plan, accelerators: Sequence[AcceleratorPlan], host: Memory) -> Plan:
    reduced, evicted = zip(*(_evict(plan, accelerator) for accelerator in accelerators), strict=True)
    away = list(chain.from_iterable(evicted))
    streamed: list[Param] = []
    room, step = plan.hardware.limit_bytes - host.total, memory.PINNED_STEP_BYTES
    if _pinned_region(away) > room:
        disk_buffers = sum(memory.pinned_buffer_bytes(params, plan.slots) for params in evicted if params)
        host = replace(host, prefetch=disk_buffers)
        streamed = choose_evicted(
            away, (room - disk_buffers) // step * step, memory.pinned_bytes, plan.anatomy.expert_pairs
        )
    on_disk = frozenset(param.name for param in streamed)
    pinned = [param for param in away if param.name not in on_disk]
    host = replace(host, weights=_pinned_region(pinned))
    return replace(plan, accelerators=reduced, memory=host, streamed=on_disk, pinned=frozenset(p.name for p in pinned))


def _evict(plan: Plan, accelerator: AcceleratorPlan) -> tuple[AcceleratorPlan, list[Param]]:
    """Evicts matrices until the accelerator fits, if it can. Returns its plan and those matrices."""
    matrices = [param for param in plan.anatomy.matrices if param.name in accelerator.params]
    if accelerator.memory.total <= accelerator.limit_bytes:
        return accelerator, []
    # One more slot, to repack a slab from disk into its kernel's layout.
    prefetch = (plan.slots + (plan.bits is not None)) * memory.device_slot_bytes(matrices)
    movable = sum(param.device_bytes() for param in matrices)
    room = accelerator.limit_bytes - (accelerator.memory.total - movable + prefetch)
    evicted = choose_evicted(matrices, room, Param.device_bytes, plan.anatomy.expert_pairs)
    weights = accelerator.memory.weights - sum(param.device_bytes() for param in evicted)
    return replace(accelerator, memory=replace(accelerator.memory, weights=weights, prefetch=prefetch)), evicted
