"""Allocates each trained tensor's weights, gradient and optimizer state in their planned tiers, and fills them."""

from collections.abc import Iterator
from dataclasses import replace

import torch
import xxhash
from torch import Tensor

from snugfit.backends.registry import CPU
from snugfit.distributed.fsdp import Shards
from snugfit.formats.huggingface.reader import Checkpoint
from snugfit.formats.peft.tensors import trained_names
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
from snugfit.spec.tuning import Lora, Tuning
from snugfit.system import host
from snugfit.training.shard_map import ShardMap
from snugfit.training.trained_tensor import Buffers, Shard, TrainedMatrix, TrainedTensor
from snugfit.weights.lora import LoraBranch
from snugfit.weights.matrix import Matrix


def derived_seed(*parts: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 1


class StateAllocator:
    def __init__(self, whole: Anatomy, plan: Plan, training: Training, tuning: Tuning, spill: Spill) -> None:
        self.trained: dict[str, TrainedTensor] = {}
        self.owners: dict[TrainedTensor, str] = {}  # for each that learns, the model's tensor that it belongs to
        self.staging_buffers: dict[torch.device, StagingBuffers] = {}
        self._plan, self._training, self._tuning, self._spill = plan, training, tuning, spill
        self._buffers, self._shard_map = Buffers(training.piece_weights), ShardMap(whole, plan, training)
        self._devices = {
            name: torch.device(accelerator.name) for accelerator in plan.accelerators for name in accelerator.params
        }
        # One region on the host, and one on each device, so that no allocator rounds each tensor up.
        state, self._regions = State(plan.anatomy, tuning, plan.mesh.shards), {}
        for accelerator in plan.accelerators:
            params = [param for param in plan.anatomy.params if param.name in accelerator.params]
            nbytes = state.region_bytes(params, training.state_tiers, "device")
            self._regions[torch.device(accelerator.name)] = torch.zeros(
                nbytes, dtype=torch.uint8, device=accelerator.name
            )
        tier: Tier = "cpu" if plan.accelerators else "device"
        self._regions[CPU] = host.allocate(state.region_bytes(plan.anatomy.params, training.state_tiers, tier))

    def load(
        self, checkpoint: Checkpoint, dtypes: dict[str, torch.dtype], shards: Shards | None, progress: Progress
    ) -> Iterator[tuple[Param, Tensor]]:
        """Loads the weights for full fine-tuning. Master weights get all the precision that the checkpoint has."""
        params = self._plan.anatomy.params
        with progress.task("Loading", sum(param.count for param in params)) as advance:
            for param in params:
                device, wide = self._devices.get(param.name, CPU), replace(param, dtype="float32")
                if param.is_matrix:
                    yield (
                        param,
                        reachable(self._matrix(checkpoint, wide, dtypes[param.name], shards), device, self._plan),
                    )
                elif param.name in self._training.state_tiers:
                    values, shard = _finite(checkpoint.read(wide).contiguous(), param), self._shard_map.dense(param)
                    yield param, self._plain_tensor(param.name, param.name, shard, values, dtypes[param.name], device)
                else:
                    yield param, checkpoint.read(param).to(device)
                advance(param.count)

    def adapter(self, param: Param, layer: Lora, start: LoraBranch, device: torch.device) -> LoraBranch:
        """A trainable copy of `start`."""
        given = start.down, start.up, *([start.dora.magnitudes] if start.dora else ())
        names, shards = trained_names(param), self._shard_map.adapter(param, layer.rank)
        down, up, *magnitudes = (
            self.collect_gradients_of(self._plain_tensor(name, param.name, shard, values, torch.float32, device), name)
            for name, shard, values in zip(names, shards, given, strict=False)
        )
        dora = start.dora and replace(start.dora, magnitudes=magnitudes[0])
        return LoraBranch(down, up, layer.scale, self._tuning.dropout, dora)

    def collect_gradients_of(self, leaf: Tensor, name: str) -> Tensor:
        leaf.requires_grad_().register_post_accumulate_grad_hook(self.trained[name].collect)
        return leaf

    def _plain_tensor(
        self, name: str, owner: str, shard: Shard, values: Tensor, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """An ordinary tensor to compute with, which the optimizer keeps up to date."""
        trained = self._add(name, owner, shard, device, decays=values.dim() > 1)
        trained.copy = None if dtype == torch.float32 else torch.empty(values.numel(), dtype=dtype, device=device)
        trained.set_weights(slice(0, values.numel()), values.flatten())
        held = trained.weights.tensor if trained.copy is None else trained.copy
        assert held is not None
        return held.view(values.shape).data  # with its own version counter, not its region's

    def _matrix(self, checkpoint: Checkpoint, param: Param, dtype: torch.dtype, shards: Shards | None) -> Matrix:
        device, tiers, whole = self._devices.get(param.name, CPU), self._training.state_tiers[param.name], param.whole()
        span, local = shards.local_shard(param) if shards else (None, {})
        trained = self._add(param.name, param.name, self._shard_map.matrix(param, span), device, decays=True)
        if tiers.copied:
            trained.copy = (
                local["values"].view(-1)
                if shards
                else self._take(device, param.count, getattr(torch, self._training.dtype))
            )
        top = param.cut.start if param.cut and not param.cut.columns else 0
        for piece, box in zip(trained.pieces, trained.shard.boxes, strict=True):
            (expert, start), buffer = divmod(box.top - top, whole.rows), self._buffers.weights.view(torch.uint8)
            values = checkpoint.read_slab(param, expert if param.experts else None, start, start + box.rows, buffer)
            trained.set_weights(piece, _finite(values, param).flatten())
        if shards:
            return shards.matrices[param.name]
        if device != CPU and device not in self.staging_buffers and tiers.weights != "device":
            self.staging_buffers[device] = StagingBuffers(device, STATE_BYTES * self._training.piece_weights)
        trained.staging = self.staging_buffers.get(device)
        return TrainedMatrix(param, trained, dtype)

    def _add(self, name: str, owner: str, shard: Shard, device: torch.device, decays: bool) -> TrainedTensor:
        tiers, count = self._training.state_tiers[owner], sum(box.rows * box.cols for box in shard.boxes)

        def values(tier: Tier, from_end: bool = False) -> Values:
            if tier == "disk":
                return OnDisk(self._spill, count)
            return InMemory(self._take(device if tier == "device" else CPU, count, torch.float32, from_end))

        # Gradients lie side by side, so that one collective can take a whole block's.
        gradient = values(tiers.gradient, from_end=True) if tiers.gradient else None
        moments = (values(tiers.moments), values(tiers.moments)) if tiers.moments else ()
        self.trained[name] = TrainedTensor(
            name, shard, self._buffers, values(tiers.weights), gradient, moments, decays=decays
        )
        if gradient:
            self.owners[self.trained[name]] = owner
        return self.trained[name]

    def _take(self, device: torch.device, count: int, dtype: torch.dtype, from_end: bool = False) -> Tensor:
        region, nbytes = self._regions[device], count * dtype.itemsize
        room = round_up(nbytes, DEVICE_ALIGNMENT)
        first, second = region.tensor_split([len(region) - room if from_end else room])
        taken, self._regions[device] = (second, first) if from_end else (first, second)
        return taken[:nbytes].view(dtype)


def _finite(values: Tensor, param: Param) -> Tensor:
    if not values.isfinite().all():
        raise InputError(f"{param.name} is not finite in the checkpoint.")
    return values
