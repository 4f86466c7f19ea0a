"""The accounts of training state, and its homes: on the device while there is room, then the host, then disk."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from snugfit.planner.placement import choose_evicted
from snugfit.spec.anatomy import Anatomy, Param
from snugfit.spec.plan import Memory, Plan
from snugfit.spec.scheme import DEVICE_ALIGNMENT, ITEM_BYTES
from snugfit.spec.sizes import MAX_BYTES, round_up
from snugfit.spec.training import STATE_BYTES, Homes, Tier, Training
from snugfit.spec.tuning import Tuning, lora_count

KINDS = ("weights", "gradient", "moments")  # most used first: thrice a pass, twice a pass, and twice a step


class State:
    """Bytes of what training keeps for each tensor. With LoRA that is the state of the tensor's adapter."""

    def __init__(self, anatomy: Anatomy, tuning: Tuning) -> None:
        self.params, self._item = anatomy.params, ITEM_BYTES[tuning.dtype]
        self.full, trained = tuning.task == "full", tuning.trained(anatomy)
        self.counts = {p.name: p.count if self.full else lora_count(p, tuning.rank) for p in trained}

    def movable(self, param: Param) -> bool:
        """Whether its weights and gradient can leave the device. Every tensor's moments can."""
        return self.full and param.is_matrix

    def size(self, kind: str, param: Param) -> int:
        """Of one of KINDS, or of the `copy` that a device computes with."""
        count = self.counts.get(param.name, param.count * (self.movable(param) and kind in ("weights", "copy")))
        nbytes = count * {"copy": self._item, "moments": 2 * STATE_BYTES}.get(kind, STATE_BYTES)
        allocations = (1 if self.full else 2) * (2 if kind == "moments" else 1)
        return round_up(nbytes, DEVICE_ALIGNMENT) + (allocations - 1) * DEVICE_ALIGNMENT if nbytes else 0

    def largest(self) -> int:
        """The count of the largest matrix, or other tensor with state."""
        counts = (p.count // (p.experts or 1) if self.movable(p) else self.counts.get(p.name, 0) for p in self.params)
        return max(counts)

    def homes(self, moments: Tier) -> dict[str, Homes]:
        frozen = {param.name: Homes("device", None, None) for param in self.params if self.movable(param)}
        return frozen | dict.fromkeys(self.counts, Homes(moments=moments))

    def on_device(self, param: Param, homes: Homes | None) -> Memory:
        """Beyond the tensor's bytes as it is stored, which a movable one does not take."""
        widened = 0 if param.is_matrix else param.count * max(self._item - ITEM_BYTES[param.dtype], 0)
        memory = Memory(0, widened, 0, 0, 0, 0, 0)
        if homes is None:
            return memory
        weights, gradient, moments = (self.size(k, param) * (getattr(homes, k) == "device") for k in KINDS)
        memory = replace(memory, gradients=gradient, optimizer=moments)
        if self.movable(param):
            return replace(memory, weights=weights + homes.copied * self.size("copy", param))
        if not self.full:
            return replace(memory, adapter=weights)
        return replace(memory, optimizer=moments + weights)

    def device_total(self, params: Sequence[Param], homes: Mapping[str, Homes]) -> Memory:
        return total([self.on_device(param, homes.get(param.name)) for param in params])

    def region_bytes(self, params: Sequence[Param], homes: Mapping[str, Homes], tier: Tier) -> int:
        """Of all the state of `params` in that tier, with the copies of matrices."""
        placed = [(param, homes[param.name]) for param in params if param.name in homes]
        copies = sum(self.size("copy", param) for param, each in placed if each.copied and tier == "device")
        return copies + sum(self.size(k, param) for param, each in placed for k in KINDS if getattr(each, k) == tier)

    def in_tier(self, tier: Tier, homes: Mapping[str, Homes]) -> Memory:
        placed = [(param, homes[param.name]) for param in self.params if param.name in homes]
        weights, gradients, moments = (sum(self.size(k, p) for p, h in placed if getattr(h, k) == tier) for k in KINDS)
        return Memory(0, 0, 0, 0, 0, 0, 0, gradients=gradients, optimizer=weights + moments)


def total(accounts: Sequence[Memory]) -> Memory:
    return Memory(*map(sum, zip((0,) * 11, *(vars(each).values() for each in accounts), strict=True)))


def fill(plan: Plan, state: State, offload: str) -> dict[str, Homes]:
    """For full tuning that does not all stay on the devices. `plan` counts only what cannot move."""
    homes = state.homes("cpu" if plan.stages else "disk")
    if not plan.stages:
        _keep(state, homes, state.params, plan.limit_bytes - plan.memory.total, offload, "device")
        return homes
    for stage in plan.stages:
        matrices = [param for param in state.params if param.name in stage.params and param.is_matrix]
        _on_accelerator(state, homes, matrices, stage.limit_bytes - stage.memory.total, offload)
    room = MAX_BYTES if offload == "cpu" else plan.hardware.limit_bytes - plan.memory.total
    _keep(state, homes, state.params, room, offload, "cpu")
    return homes


def _fitting(params: Sequence[Param], room: int, size: Callable[[Param], int]) -> tuple[set[str], int]:
    """Those that stay, and the room that they leave."""
    kept = {param.name for param in params} - {param.name for param in choose_evicted(params, max(room, 0), size)}
    return kept, room - sum(size(param) for param in params if param.name in kept)


def _on_accelerator(state: State, homes: dict[str, Homes], matrices: list[Param], room: int, offload: str) -> None:
    """Asked to offload, it keeps only the weights to compute with. Left to itself, it fills the room."""

    def rest(param: Param) -> int:
        return max(state.size("weights", param) + state.size("moments", param) - state.size("copy", param), 1)

    trained = [param for param in matrices if param.name in state.counts]
    copied, room = _fitting(matrices, room, lambda param: state.size("copy", param))
    summed, room = _fitting(trained, room * (offload == "auto"), lambda param: state.size("gradient", param))
    whole, _ = _fitting([param for param in trained if param.name in copied & summed], room, rest)
    for param in matrices:
        name, away = param.name, Homes("cpu", None, None, param.name in copied)
        if name in state.counts:
            away = replace(away, gradient="device" if name in summed else "cpu", moments="cpu")
        homes[name] = Homes() if name in whole else away


def _keep(state: State, homes: dict[str, Homes], params: Sequence[Param], room: int, offload: str, tier: Tier) -> None:
    """Of the state that is bound for the host, what fits is in `tier`, and the rest on disk."""
    for kind in KINDS:
        bound = [p for p in params if p.name in homes and (state.movable(p) or kind == "moments")]
        bound = [p for p in bound if getattr(homes[p.name], kind) in (tier, "disk")]
        sent = [
            p
            for p in bound
            if offload == "disk" and (kind == "moments" or (kind == "weights" and homes[p.name].copied))
        ]
        kept, room = _fitting([p for p in bound if p not in sent], room, lambda p: state.size(kind, p))  # noqa: B023
        for param in bound:
            homes[param.name] = replace(homes[param.name], **{kind: tier if param.name in kept else "disk"})  # type: ignore[arg-type]


def moved_bytes(state: State, training: Training, tier: Tier) -> tuple[int, int]:
    """Between that tier and where they are used: in each pass, and once a step."""
    each_pass = each_step = 0
    for param in state.params:
        if homes := training.homes.get(param.name):
            weights, gradient, moments = (state.size(k, param) * (getattr(homes, k) == tier) for k in KINDS)
            each_pass += 3 * weights * (not homes.copied) + 2 * gradient
            each_step += 2 * (weights + moments) + gradient
    return each_pass, each_step
