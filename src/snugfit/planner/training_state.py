"""Sizes and tiers of weights, gradients and optimizer state: on the device while they fit, then host, then disk."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from snugfit.planner.eviction import choose_evicted
from snugfit.spec.anatomy import OUTER, Anatomy, Param
from snugfit.spec.hardware import Hardware
from snugfit.spec.plan import Memory, Plan
from snugfit.spec.scheme import DEVICE_ALIGNMENT, ITEM_BYTES, TILE_ROWS
from snugfit.spec.sizes import MAX_BYTES, ceil_div, round_up
from snugfit.spec.training import STATE_BYTES, StateTiers, Tier, Training
from snugfit.spec.tuning import Tuning

PIECE_SHARE = 512  # weights in one optimizer piece = an accelerator's limit in bytes / this
KINDS = ("weights", "gradient", "moments")  # by use: 3 times a micro-batch, twice a micro-batch, twice a step


class State:
    """Bytes of what training keeps for each tensor. With LoRA that is the state of the tensor's adapter."""

    def __init__(self, anatomy: Anatomy, tuning: Tuning, shards: int = 1) -> None:
        """With FSDP, a rank keeps one of `shards` parts of each matrix and of its state."""
        self.shards, self._piece_weights, self._dora = shards, tuning.piece_weights, tuning.dora
        self.params, self._item = anatomy.params, ITEM_BYTES[tuning.dtype]
        self.full, trained = tuning.task == "full", tuning.trained(anatomy)
        layers, self._tensors = tuning.layers(anatomy), 1 if self.full else 2 + tuning.dora  # trained, for each
        self.counts = {p.name: p.count if self.full else layers[p.name].count(p) for p in trained}

    def movable(self, param: Param) -> bool:
        """Whether its weights and gradient can leave the device. Every tensor's moments can."""
        return self.full and param.is_matrix

    def size(self, kind: str, param: Param) -> int:
        """Bytes of one of KINDS, or of the `copy` of the weights that a device computes with."""
        count = self.counts.get(param.name, param.count * (self.movable(param) and kind in ("weights", "copy")))
        if self.shards > 1 and self.movable(param) and count:
            count = ceil_div(count // param.cols, self.shards) * param.cols
        nbytes = count * {"copy": self._item, "moments": 2 * STATE_BYTES}.get(kind, STATE_BYTES)
        allocations = self._tensors * (2 if kind == "moments" else 1)
        return round_up(nbytes, DEVICE_ALIGNMENT) + (allocations - 1) * DEVICE_ALIGNMENT if nbytes else 0

    def piece_weights(self, hardware: Hardware) -> int:
        """How many weights to move and update at a time: at least a row, and at most the largest trained tensor."""
        counts = [p.count // (p.experts or 1) if self.movable(p) else self.counts.get(p.name, 0) for p in self.params]
        limits = [device.limit_bytes for device in hardware.accelerators]
        most = min(max(1 << (min(limits) // PIECE_SHARE).bit_length() >> 1, 2**16), 2**24) if limits else 2**21
        return self._piece_weights or max(min(most, max(counts)), *(p.cols for p in self.params if p.is_matrix), 1)

    def stored_bytes(self, param: Param, accelerated: bool) -> int:
        """The tensor's stored size, if this class counts it instead because it is trained or sharded. Else 0."""
        replaced = self.movable(param) or (self.shards > 1 and param.is_matrix)
        return (param.device_bytes() if accelerated else param.nbytes) * replaced

    def gathering_bytes(self) -> int:
        """FSDP2's transient memory: the all-gathered units, its buffers for them, and the gradient's shards."""
        units: Counter[str] = Counter()
        for param in self.params if self.shards > 1 else ():
            if param.is_matrix:
                units[param.unit] += self.shards * (self.size("copy", param) if self.full else self._shard_bytes(param))
        outer, block = units.pop(OUTER, 0), max(units.values(), default=0)
        gathered = outer + block + 2 * max(block, outer)
        if not self.full:
            return gathered
        scattered = outer + block + 3 * max(block, outer) * STATE_BYTES // self._item
        return gathered + scattered + (outer + units.total()) // self.shards

    def _shard_bytes(self, param: Param) -> int:
        """One shard of a frozen matrix, which is split by tiles. Every shard has the channel scales."""
        tiles = ceil_div((param.experts or 1) * ceil_div(param.rows, TILE_ROWS), self.shards)
        scales = 4 * param.cols if param.scheme and param.scheme.column_part else 0
        return tiles * (param.slab_bytes(TILE_ROWS) - scales) + scales * (param.experts or 1) + 4 * DEVICE_ALIGNMENT

    def state_tiers(self, moments: Tier) -> dict[str, StateTiers]:
        frozen = {param.name: StateTiers("device", None, None) for param in self.params if self.movable(param)}
        tiers = frozen | dict.fromkeys(self.counts, StateTiers(moments=moments))
        # FSDP2 gathers from a copy of its own.
        return tiers | {name: replace(tiers[name], copied=True) for name in frozen if self.shards > 1}

    def on_device(self, param: Param, tiers: StateTiers | None) -> Memory:
        """The tensor's device memory beyond its stored size, which a movable one does not take."""
        widened = 0 if param.is_matrix else param.count * max(self._item - ITEM_BYTES[param.dtype], 0)
        shard = self._shard_bytes(param) if self.shards > 1 and param.is_matrix and not self.full else 0
        memory = Memory(weights=widened + shard)
        if tiers is None:
            return memory
        weights, gradient, moments = (self.size(k, param) * (getattr(tiers, k) == "device") for k in KINDS)
        memory = replace(memory, gradients=gradient, optimizer=moments)
        if self.movable(param):
            return replace(memory, weights=weights + tiers.copied * self.size("copy", param))
        if not self.full:
            return replace(
                memory, adapter=weights + self._dora * 2 * round_up(STATE_BYTES * param.rows, DEVICE_ALIGNMENT)
            )
        return replace(memory, optimizer=moments + weights)

    def device_total(self, params: Sequence[Param], tiers: Mapping[str, StateTiers]) -> Memory:
        return sum((self.on_device(param, tiers.get(param.name)) for param in params), Memory())

    def region_bytes(self, params: Sequence[Param], tiers: Mapping[str, StateTiers], tier: Tier) -> int:
        """Bytes of all the state of `params` in that tier, with the compute copies of matrices."""
        placed = [(param, tiers[param.name]) for param in params if param.name in tiers]
        copies = sum(
            self.size("copy", param) for param, each in placed if each.copied and tier == "device" and self.shards == 1
        )
        return copies + sum(self.size(k, param) for param, each in placed for k in KINDS if getattr(each, k) == tier)

    def in_tier(self, tier: Tier, tiers: Mapping[str, StateTiers]) -> Memory:
        placed = [(param, tiers[param.name]) for param in self.params if param.name in tiers]
        weights, gradients, moments = (sum(self.size(k, p) for p, h in placed if getattr(h, k) == tier) for k in KINDS)
        return Memory(gradients=gradients, optimizer=weights + moments)


def fill(plan: Plan, state: State, offload: str) -> dict[str, StateTiers]:
    """Assigns tiers for full fine-tuning with offloading. `plan` counts only what cannot be offloaded."""
    tiers = state.state_tiers("cpu" if plan.accelerators else "disk")
    if not plan.accelerators:
        _spill_to_disk(state, tiers, state.params, plan.limit_bytes - plan.memory.total, offload, "device")
        return tiers
    for accelerator in plan.accelerators:
        matrices = [param for param in state.params if param.name in accelerator.params and param.is_matrix]
        _on_accelerator(state, tiers, matrices, accelerator.limit_bytes - accelerator.memory.total, offload)
    room = MAX_BYTES if offload == "cpu" else plan.hardware.limit_bytes - plan.memory.total
    _spill_to_disk(state, tiers, state.params, room, offload, "cpu")
    return tiers


def _fitting(params: Sequence[Param], room: int, size: Callable[[Param], int]) -> tuple[set[str], int]:
    """The names of those that fit in `room`, and the room that is left."""
    kept = {param.name for param in params} - {param.name for param in choose_evicted(params, max(room, 0), size)}
    return kept, room - sum(size(param) for param in params if param.name in kept)


def _on_accelerator(state: State, tiers: dict[str, StateTiers], matrices: list[Param], room: int, offload: str) -> None:
    """With `auto`, fills the device's room. With any other `offload`, keeps only the weights to compute with."""

    def rest(param: Param) -> int:
        return max(
            state.size("weights", param) + state.size("moments", param) - state.size("copy", param) * (not sharded), 1
        )

    trained, sharded = [param for param in matrices if param.name in state.counts], state.shards > 1
    copied, room = _fitting(matrices, room, lambda param: 0 if sharded else state.size("copy", param))
    summed, room = _fitting(trained, room * (offload == "auto"), lambda param: state.size("gradient", param))
    whole, _ = _fitting([p for p in trained if p.name in copied and p.name in summed], room, rest)
    for param in matrices:
        name, away = param.name, StateTiers("cpu", None, None, param.name in copied)
        if name in state.counts:
            away = replace(away, gradient="device" if name in summed else "cpu", moments="cpu")
        tiers[name] = StateTiers(copied=sharded) if name in whole else away


def _spill_to_disk(
    state: State, tiers: dict[str, StateTiers], params: Sequence[Param], room: int, offload: str, tier: Tier
) -> None:
    """Of the state that is bound for the host, what fits is in `tier`, and the rest on disk."""
    for kind in KINDS:
        bound = [p for p in params if p.name in tiers and (state.movable(p) or kind == "moments")]
        bound = [p for p in bound if getattr(tiers[p.name], kind) in (tier, "disk")]
        free = [p for p in bound if offload != "disk" or not _used_once_a_step(kind, tiers[p.name])]
        kept, room = _fitting(free, room, partial(state.size, kind))
        for param in bound:
            tiers[param.name] = replace(tiers[param.name], **{kind: tier if param.name in kept else "disk"})  # type: ignore[arg-type]


def _used_once_a_step(kind: str, tiers: StateTiers) -> bool:
    return kind == "moments" or (kind == "weights" and tiers.copied)


def moved_bytes(state: State, training: Training, tier: Tier) -> tuple[int, int]:
    """Bytes moved between that tier and the compute device: for each micro-batch, and once a step."""
    each_micro_batch = each_step = 0
    for param in state.params:
        if tiers := training.state_tiers.get(param.name):
            weights, gradient, moments = (state.size(k, param) * (getattr(tiers, k) == tier) for k in KINDS)
            each_micro_batch += 3 * weights * (not tiers.copied) + 2 * gradient
            each_step += 2 * (weights + moments) + gradient
    return each_micro_batch, each_step
