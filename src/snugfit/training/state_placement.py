"""Gives each trained tensor the room that the plan has for it, and its first values."""

from collections.abc import Iterator
from dataclasses import replace

import torch
import xxhash
from torch import Tensor

from snugfit.backends.registry import CPU
from snugfit.distributed.fsdp import Shards
from snugfit.formats.huggingface.reader import Checkpoint
from snugfit.formats.peft.adapter import cut_halves, half_names
from snugfit.io.spill import Spill
from snugfit.loading.onto_accelerators import reachable
from snugfit.offload.staging import StagingBuffers
from snugfit.offload.values import InMemory, OnDisk, Values
from snugfit.planner.training_state import State
from snugfit.spec.anatomy import Anatomy, Param
from snugfit.spec.errors import InputError
from snugfit.spec.plan import Plan
from snugfit.spec.progress import Progress
from snugfit.spec.scheme import DEVICE_ALIGNMENT
from snugfit.spec.sizes import round_up
from snugfit.spec.training import STATE_BYTES, Tier, Training
from snugfit.spec.tuning import Tuning
from snugfit.system import host
from snugfit.training.shard_map import ShardMap
from snugfit.training.trained_tensor import Buffers, Shard, TrainedMatrix, TrainedTensor
from snugfit.weights.lora import LoraBranch
from snugfit.weights.matrix import Matrix


def derived_seed(*parts: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 1


class StateAllocator:
    def __init__(self, whole: Anatomy, plan: Plan, training: Training, tuning: Tuning, spill: Spill) -> None:
        self.tuned: dict[str, TrainedTensor] = {}
        self.conveyors: dict[torch.device, StagingBuffers] = {}
        self._plan, self._training, self._tuning, self._spill = plan, training, tuning, spill
        self._buffers, self._holdings = Buffers(training.piece_weights), ShardMap(whole, plan, training)
        self._devices = {name: torch.device(stage.name) for stage in plan.accelerators for name in stage.params}
        # One region on the host, and one on each device, so that no allocator rounds each tensor up.
        state, self._regions = State(plan.anatomy, tuning, plan.mesh.shards), {}
        for stage in plan.accelerators:
            params = [param for param in plan.anatomy.params if param.name in stage.params]
            nbytes = state.region_bytes(params, training.homes, "device")
            self._regions[torch.device(stage.name)] = torch.zeros(nbytes, dtype=torch.uint8, device=stage.name)
        tier: Tier = "cpu" if plan.accelerators else "device"
        self._regions[CPU] = host.allocate(state.region_bytes(plan.anatomy.params, training.homes, tier))

    def load(
        self, checkpoint: Checkpoint, dtypes: dict[str, torch.dtype], shards: Shards | None, progress: Progress
    ) -> Iterator[tuple[Param, Tensor]]:
        """For full tuning. Master weights get all the precision that the checkpoint has."""
        params = self._plan.anatomy.params
        with progress.task("Loading", sum(param.count for param in params)) as advance:
            for param in params:
                device, wide = self._devices.get(param.name, CPU), replace(param, dtype="float32")
                if param.is_matrix:
                    yield (
                        param,
                        reachable(self._matrix(checkpoint, wide, dtypes[param.name], shards), device, self._plan),
                    )
                elif param.name in self._training.homes:
                    values, holding = _finite(checkpoint.read(wide).contiguous(), param), self._holdings.dense(param)
                    yield param, self._small(param.name, param.name, holding, values, dtypes[param.name], device)
                else:
                    yield param, checkpoint.read(param).to(device)
                advance(param.count)

    def adapter(self, param: Param, seed: int, device: torch.device) -> LoraBranch:
        """It starts as PEFT's do, and the same on any device and mesh."""
        tuning, whole = self._tuning, param.whole()
        generator, bound = torch.Generator().manual_seed(derived_seed(seed, param.name)), whole.cols**-0.5
        first = torch.empty(tuning.rank, whole.cols, dtype=torch.float32).uniform_(-bound, bound, generator=generator)
        starts = cut_halves(param, first, torch.zeros(whole.rows, tuning.rank, dtype=torch.float32))
        down, up = (
            self.follow(self._small(name, param.name, holding, values, torch.float32, device), name)
            for name, holding, values in zip(
                half_names(param), self._holdings.adapter(param, tuning.rank), starts, strict=True
            )
        )
        return LoraBranch(down, up, tuning.alpha / tuning.rank, tuning.dropout)

    def follow(self, leaf: Tensor, name: str) -> Tensor:
        leaf.requires_grad_().register_post_accumulate_grad_hook(self.tuned[name].collect)
        return leaf

    def _small(
        self, name: str, owner: str, holding: Shard, values: Tensor, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """An ordinary tensor to compute with, which the optimizer keeps up to date."""
        tuned = self._add(name, owner, holding, device, decays=values.dim() > 1)
        tuned.copy = None if dtype == torch.float32 else torch.empty(values.numel(), dtype=dtype, device=device)
        tuned.set_weights(slice(0, values.numel()), values.flatten())
        held = tuned.weights.tensor if tuned.copy is None else tuned.copy
        assert held is not None
        return held.view(values.shape).data  # with a count of versions of its own, and not its region's

    def _matrix(self, checkpoint: Checkpoint, param: Param, dtype: torch.dtype, shards: Shards | None) -> Matrix:
        device, homes, whole = self._devices.get(param.name, CPU), self._training.homes[param.name], param.whole()
        span, local = shards.own(param) if shards else (None, {})
        tuned = self._add(param.name, param.name, self._holdings.matrix(param, span), device, decays=True)
        if homes.copied:
            tuned.copy = (
                local["values"].view(-1)
                if shards
                else self._take(device, param.count, getattr(torch, self._training.dtype))
            )
        top = param.cut.start if param.cut and not param.cut.columns else 0
        for piece, box in zip(tuned.pieces, tuned.holding.boxes, strict=True):
            (expert, start), buffer = divmod(box.top - top, whole.rows), self._buffers.weights.view(torch.uint8)
            values = checkpoint.read_slab(param, expert if param.experts else None, start, start + box.rows, buffer)
            tuned.set_weights(piece, _finite(values, param).flatten())
        if shards:
            return shards.matrices[param.name]
        if device != CPU and device not in self.conveyors and homes.weights != "device":
            self.conveyors[device] = StagingBuffers(device, STATE_BYTES * self._training.piece_weights)
        tuned.staging = self.conveyors.get(device)
        return TrainedMatrix(param, tuned, dtype)

    def _add(self, name: str, owner: str, holding: Shard, device: torch.device, decays: bool) -> TrainedTensor:
        homes, count = self._training.homes[owner], sum(box.rows * box.cols for box in holding.boxes)

        def values(tier: Tier) -> Values:
            if tier == "disk":
                return OnDisk(self._spill, count)
            return InMemory(self._take(device if tier == "device" else CPU, count, torch.float32))

        gradient = values(homes.gradient) if homes.gradient else None
        moments = (values(homes.moments), values(homes.moments)) if homes.moments else ()
        self.tuned[name] = TrainedTensor(
            name, holding, self._buffers, values(homes.weights), gradient, moments, decays=decays
        )
        return self.tuned[name]

    def _take(self, device: torch.device, count: int, dtype: torch.dtype) -> Tensor:
        region, nbytes = self._regions[device], count * dtype.itemsize
        self._regions[device] = region[round_up(nbytes, DEVICE_ALIGNMENT) :]
        return region[:nbytes].view(dtype)


def _finite(values: Tensor, param: Param) -> Tensor:
    if not values.isfinite().all():
        raise InputError(f"{param.name} is not finite in the checkpoint.")
    return values
