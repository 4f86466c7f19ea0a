"""Carries a training plan out: the model, its trained tensors in their homes, and their optimizer."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
import xxhash
from torch import Tensor

from snugfit.backends.registry import CPU
from snugfit.devices import cpu
from snugfit.files.spill import Spill
from snugfit.hf.checkpoint import Checkpoint
from snugfit.hf.objective import Objective
from snugfit.hf.skeleton import Model, compute_buffers
from snugfit.hf.source import Source
from snugfit.layers.install import aliases, as_stand_in, attach, install
from snugfit.layers.lora import LowRank
from snugfit.offload.conveyor import Conveyor
from snugfit.offload.values import InMemory, OnDisk, Values
from snugfit.planner.state import State
from snugfit.runtime.accelerated import connect, reachable
from snugfit.runtime.build import placed
from snugfit.runtime.host import Weights
from snugfit.spec.anatomy import Param
from snugfit.spec.errors import InputError
from snugfit.spec.plan import Plan
from snugfit.spec.progress import Progress
from snugfit.spec.scheme import DEVICE_ALIGNMENT
from snugfit.spec.sizes import round_up
from snugfit.spec.training import STATE_BYTES, Tier, Training
from snugfit.spec.tuning import Tuning
from snugfit.training.optimizer import Optimizer
from snugfit.training.recompute import recompute
from snugfit.training.tuned import Buffers, Tuned, TunedMatrix, matrix_pieces


@dataclass(frozen=True)
class Learner:
    model: Model
    plan: Plan
    training: Training
    objective: Objective
    optimizer: Optimizer
    tuned: dict[str, Tuned]  # with the frozen matrices of full tuning
    adapters: dict[Param, LowRank]
    inputs: Spill  # of blocks, while they wait on disk


def derived_seed(*parts: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 1


def assemble_learner(
    source: Source, weights: Weights, plan: Plan, seed: int, spills: tuple[Spill, Spill], progress: Progress
) -> Learner:
    """The `spills` are for state and for blocks' inputs."""
    training, tuning = plan.training, plan.workload.tuning
    assert training is not None
    assert tuning is not None
    model, homes = source.skeleton(training.dtype), _Homes(plan, training, tuning, spills[0])
    compute_buffers(model)
    names, dtypes = aliases(model), {name: tensor.dtype for name, tensor in model.state_dict().items()}
    adapters = {}
    if tuning.task == "full":
        assert isinstance(weights, Checkpoint)
        tensors = homes.load(weights, dtypes, progress)
    else:
        tensors = placed(weights, plan, progress)
    for param, tensor in tensors:
        tensor = (as_stand_in(tensor, param) if param.is_matrix else tensor).to(dtypes[param.name])
        install(model, names[param.name], tensor)
        if param.name in training.homes and tuning.task == "lora":
            adapters[param] = attach(as_stand_in(tensor, param), partial(homes.adapter, param, seed))
        elif param.name in training.homes and not param.is_matrix:
            homes.follow(model.get_parameter(param.name), param.name)
    if plan.stages:
        connect(model, plan)
    recompute(model, training, spills[1])
    cpu.release_memory(collect=True)
    matrices = [homes.tuned[param.name] for param in plan.anatomy.matrices if param.name in homes.tuned]
    others = [tuned for tuned in homes.tuned.values() if tuned not in matrices]
    optimizer = Optimizer(matrices, others, [*homes.conveyors.values()])
    return Learner(model, plan, training, Objective(model), optimizer, homes.tuned, adapters, spills[1])


class _Homes:
    """Gives each trained tensor the room that the plan has for it."""

    def __init__(self, plan: Plan, training: Training, tuning: Tuning, spill: Spill) -> None:
        self.tuned: dict[str, Tuned] = {}
        self.conveyors: dict[torch.device, Conveyor] = {}
        self._plan, self._training, self._tuning, self._spill = plan, training, tuning, spill
        self._buffers = Buffers(training.piece_weights)
        self._devices = {name: torch.device(stage.name) for stage in plan.stages for name in stage.params}
        # One region on the host, and one on each device, so that no allocator rounds each tensor up.
        state, self._regions = State(plan.anatomy, tuning), {}
        for stage in plan.stages:
            params = [param for param in plan.anatomy.params if param.name in stage.params]
            nbytes = state.region_bytes(params, training.homes, "device")
            self._regions[torch.device(stage.name)] = torch.zeros(nbytes, dtype=torch.uint8, device=stage.name)
        tier: Tier = "cpu" if plan.stages else "device"
        self._regions[CPU] = cpu.allocate(state.region_bytes(plan.anatomy.params, training.homes, tier))

    def load(
        self, checkpoint: Checkpoint, dtypes: dict[str, torch.dtype], progress: Progress
    ) -> Iterator[tuple[Param, Tensor]]:
        """For full tuning. Master weights get all the precision that the checkpoint has."""
        params = self._plan.anatomy.params
        with progress.task("Loading", sum(param.count for param in params)) as advance:
            for param in params:
                device, wide = self._devices.get(param.name, CPU), replace(param, dtype="float32")
                if param.is_matrix:
                    yield param, reachable(self._matrix(checkpoint, wide, dtypes[param.name]), device, self._plan)
                elif param.name in self._training.homes:
                    values = _finite(checkpoint.read(wide).contiguous(), param)
                    yield param, self._small(param.name, param.name, values, dtypes[param.name], device)
                else:
                    yield param, checkpoint.read(param).to(device)
                advance(param.count)

    def adapter(self, param: Param, seed: int, device: torch.device) -> LowRank:
        """It starts as PEFT's do, and the same wherever it is."""
        tuning, bound = self._tuning, param.cols**-0.5
        generator = torch.Generator().manual_seed(derived_seed(seed, param.name))
        starts = {
            "lora_A": torch.empty(tuning.rank, param.cols, dtype=torch.float32).uniform_(
                -bound, bound, generator=generator
            ),
            "lora_B": torch.zeros(param.rows, tuning.rank, dtype=torch.float32),
        }
        names = {f"{param.name.removesuffix('.weight')}.{half}.weight": values for half, values in starts.items()}
        down, up = (self.follow(self._small(n, param.name, v, torch.float32, device), n) for n, v in names.items())
        return LowRank(down, up, tuning.alpha / tuning.rank, tuning.dropout)

    def follow(self, leaf: Tensor, name: str) -> Tensor:
        leaf.requires_grad_().register_post_accumulate_grad_hook(self.tuned[name].collect)
        return leaf

    def _small(self, name: str, owner: str, values: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
        """An ordinary tensor to compute with, which the optimizer keeps up to date."""
        count, step = values.numel(), self._training.piece_weights
        pieces = [slice(start, min(start + step, count)) for start in range(0, count, step)]
        tuned = self._add(name, owner, tuple(values.shape), pieces, device)
        tuned.copy = None if dtype == torch.float32 else torch.empty(count, dtype=dtype, device=device)
        tuned.set_weights(slice(0, count), values.flatten())
        held = tuned.weights.tensor if tuned.copy is None else tuned.copy
        assert held is not None
        return held.view(values.shape).data  # with a count of versions of its own, and not its region's

    def _matrix(self, checkpoint: Checkpoint, param: Param, dtype: torch.dtype) -> TunedMatrix:
        device, homes = self._devices.get(param.name, CPU), self._training.homes[param.name]
        shape = (*param.shape[:-2], param.rows, param.cols)
        tuned = self._add(
            param.name, param.name, shape, matrix_pieces(param, self._training.piece_rows(param.cols)), device
        )
        if homes.copied:
            tuned.copy = self._take(device, param.count, getattr(torch, self._training.dtype))
        for piece in tuned.pieces:
            expert, start = divmod(piece.start // param.cols, param.rows)
            rows, buffer = (piece.stop - piece.start) // param.cols, self._buffers.weights.view(torch.uint8)
            values = checkpoint.read_slab(param, expert if param.experts else None, start, start + rows, buffer)
            tuned.set_weights(piece, _finite(values, param).flatten())
        if device != CPU and device not in self.conveyors and homes.weights != "device":
            self.conveyors[device] = Conveyor(device, STATE_BYTES * self._training.piece_weights)
        tuned.conveyor = self.conveyors.get(device)
        return TunedMatrix(param, tuned, dtype)

    def _add(self, name: str, owner: str, shape: tuple[int, ...], pieces: list[slice], device: torch.device) -> Tuned:
        homes, count = self._training.homes[owner], torch.Size(shape).numel()

        def values(tier: Tier) -> Values:
            if tier == "disk":
                return OnDisk(self._spill, count)
            return InMemory(self._take(device if tier == "device" else CPU, count, torch.float32))

        gradient = values(homes.gradient) if homes.gradient else None
        moments = (values(homes.moments), values(homes.moments)) if homes.moments else ()
        tuned = Tuned(
            name, shape, pieces, self._buffers, values(homes.weights), gradient, moments, decays=len(shape) > 1
        )
        return self.tuned.setdefault(name, tuned)

    def _take(self, device: torch.device, count: int, dtype: torch.dtype) -> Tensor:
        region, nbytes = self._regions[device], count * dtype.itemsize
        self._regions[device] = region[round_up(nbytes, DEVICE_ALIGNMENT) :]
        return region[:nbytes].view(dtype)


def _finite(values: Tensor, param: Param) -> Tensor:
    if not values.isfinite().all():
        raise InputError(f"{param.name} is not finite in the checkpoint.")
    return values
