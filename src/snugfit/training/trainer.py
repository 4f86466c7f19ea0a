"""Builds one rank's trainer from its plan: the model, its trained tensors in their tiers, and the optimizer."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from snugfit.backends.survey import cap_allocators
from snugfit.distributed.fsdp import Shards
from snugfit.distributed.groups import ALONE, Groups
from snugfit.distributed.parallelize import parallelize, stage_model_for
from snugfit.formats.huggingface.reader import Checkpoint
from snugfit.io.spill import Spill
from snugfit.loading.assembly import placed
from snugfit.loading.onto_accelerators import connect
from snugfit.loading.onto_host import Weights
from snugfit.modeling.balancing_loss import BalancingLoss
from snugfit.modeling.chunked_loss import Objective
from snugfit.modeling.grouped_experts import group_experts
from snugfit.modeling.pipeline_stage import StageModel
from snugfit.modeling.skeleton import Model, compute_buffers
from snugfit.modeling.source import Source
from snugfit.modeling.training_attention import attend_natively
from snugfit.spec.anatomy import Param
from snugfit.spec.plan import Plan
from snugfit.spec.progress import Progress
from snugfit.spec.training import Training
from snugfit.system import host
from snugfit.training.activation_checkpointing import recompute
from snugfit.training.first_adapter import FirstAdapter
from snugfit.training.optimizer import Optimizer
from snugfit.training.overlapped_reduction import OverlappedReduction
from snugfit.training.state_placement import StateAllocator
from snugfit.weights.install import aliases, as_weight_tensor, attach, install, matrices_of, weight_tensor
from snugfit.weights.lora import LoraBranch


@dataclass(frozen=True)
class Trainer:
    model: Model
    plan: Plan
    training: Training
    objective: Objective
    optimizer: Optimizer
    inputs: Spill  # checkpointed blocks' inputs that are offloaded to disk
    groups: Groups
    shards: Shards | None
    stage_model: StageModel | None
    balancing: BalancingLoss | None
    reduction: OverlappedReduction | None

    def forget_norms(self) -> None:
        """DoRA's, once the adapter has changed."""
        for matrix in matrices_of(self.model):
            if matrix.adapter and matrix.adapter.dora:
                matrix.adapter.dora.norms = None


def build_trainer(
    source: Source,
    weights: Weights,
    plan: Plan,
    seed: int,
    spills: tuple[Spill, Spill],
    progress: Progress,
    groups: Groups = ALONE,
) -> Trainer:
    """The `spills` are for state and for blocks' inputs."""
    training, tuning = plan.training, plan.workload.tuning
    assert training is not None
    assert tuning is not None
    model, allocator = (
        source.skeleton(training.dtype),
        StateAllocator(source.anatomy, plan, training, tuning, spills[0]),
    )
    compute_buffers(model)
    cap_allocators(plan, model)
    names, dtypes = aliases(model), {name: tensor.dtype for name, tensor in model.state_dict().items()}
    full, trained_names = tuning.task == "full", {name for name, each in training.state_tiers.items() if each.gradient}
    kind = getattr(torch, training.dtype) if full else None
    shards = Shards(plan, groups, kind, trained_names if full else set()) if plan.mesh.sharded else None
    if full:
        assert isinstance(weights, Checkpoint)
        tensors = allocator.load(weights, dtypes, shards, progress)
    else:
        tensors = _sharded(weights, plan, shards, groups, progress) if shards else placed(weights, plan, progress)
    layers, first = tuning.layers(plan.anatomy), FirstAdapter(weights, plan.workload.adapter, seed, groups)

    def adapter(param: Param, device: torch.device) -> LoraBranch:
        return allocator.adapter(param, layer := layers[param.name], first.of(param, layer, device), device)

    for param, tensor in parallelize(tensors, source.anatomy, plan, groups):
        tensor = (as_weight_tensor(tensor, param) if param.is_matrix else tensor).to(dtypes[param.name])
        install(model, names[param.name], tensor)
        if param.name in trained_names and not full:
            attach(as_weight_tensor(tensor, param), partial(adapter, param))
        elif param.name in trained_names and not param.is_matrix:
            allocator.collect_gradients_of(model.get_parameter(param.name), param.name)
    if plan.accelerators:
        connect(model, plan)
    else:
        attend_natively(model)
    if not full:
        group_experts(model)
    balancing = BalancingLoss(model, source.anatomy.active_experts) if tuning.router_loss else None
    recompute(model, training, spills[1])
    if shards:
        shards.wrap(model)
    stage_model = stage_model_for(model, source, plan) if plan.mesh.pp > 1 else None
    host.release_memory(collect=True)
    # FSDP2 prefetches its all-gathers on a stream of its own, so its matrices' updates cannot be deferred.
    deferred = {
        p.name: allocator.trained[p.name] for p in plan.anatomy.matrices if p.name in allocator.trained and not shards
    }
    others = [trained for name, trained in allocator.trained.items() if name not in deferred]
    # FSDP2 overlaps its own reductions. Blocks that share a tensor are not complete one by one.
    overlaps = plan.mesh.dp > 1 and not shards and not source.anatomy.joined
    reduction = OverlappedReduction(model, plan.anatomy, allocator.owners, groups) if overlaps else None
    staging_buffers = [*allocator.staging_buffers.values()]
    optimizer = Optimizer([*deferred.values()], others, staging_buffers, groups, reduction.tensors if reduction else ())
    objective = Objective(model, tuning.packs(plan.anatomy))
    parts = shards, stage_model, balancing, reduction
    return Trainer(model, plan, training, objective, optimizer, spills[1], groups, *parts)


def _sharded(
    weights: Weights, plan: Plan, shards: Shards, groups: Groups, progress: Progress
) -> Iterator[tuple[Param, Tensor]]:
    with progress.task("Loading", plan.anatomy.weight_bytes) as advance:
        for param in plan.anatomy.params:
            if param.is_matrix:
                shards.load(param, weights)
            yield (
                param,
                weight_tensor(shards.matrices[param.name], groups.device)
                if param.is_matrix
                else weights.read(param).to(groups.device),
            )
            advance(param.nbytes)
