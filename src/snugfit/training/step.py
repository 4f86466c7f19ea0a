"""One rank's part of an optimizer step or an evaluation: gradient accumulation, loss scaling and clipping."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from snugfit.distributed.pipeline import run_pipeline
from snugfit.spec.errors import SnugfitError
from snugfit.spec.progress import Advance
from snugfit.spec.sizes import ceil_div
from snugfit.spec.training import ROUND_MICRO_BATCHES
from snugfit.spec.tuning import Schedule
from snugfit.training.micro_batches import MicroBatch
from snugfit.training.state_placement import derived_seed
from snugfit.training.trainer import Trainer

FIRST_SCALE, GROWTH_STEPS = 2.0**16, 1000  # of float16's loss


class NotFiniteError(SnugfitError):
    pass


@dataclass(frozen=True)
class Scale:
    """The dynamic loss scale, which keeps float16 gradients from underflowing."""

    value: float = FIRST_SCALE
    good_steps: int = 0


@dataclass(frozen=True)
class Step:
    micro_batches: list[list[MicroBatch]]  # for each replica
    label_count: int
    schedule: Schedule
    rate: float
    seed: int
    scale: Scale


def take_step(trainer: Trainer, step: Step, advance: Advance = lambda amount: None) -> tuple[float, float, Scale]:
    """Returns the mean loss of the tokens, the gradient's norm before clipping, and the next step's scale."""
    optimizer, place = trainer.optimizer, trainer.groups.place
    scale, scaled = step.scale, trainer.training.dtype == "float16"
    while True:
        torch.manual_seed(derived_seed(step.seed, place.stage, place.replica))
        factor = scale.value if scaled else 1.0
        loss = summed_loss(trainer, step.micro_batches, factor / step.label_count, advance) / step.label_count
        if not math.isfinite(loss):
            raise NotFiniteError(f"The loss is {loss}")
        if math.isfinite(norm := optimizer.reduce_gradients() / factor):
            break
        if factor <= 1:
            raise NotFiniteError("The gradient is not finite")
        optimizer.discard()  # and the same examples are tried again, so that none is skipped
        scale, advance = Scale(scale.value / 2), lambda amount: None
    clipping = min(step.schedule.clip / (norm + 1e-6), 1.0) if step.schedule.clip else 1.0
    optimizer.step(step.rate, step.schedule.weight_decay, clipping / factor)
    grows = scaled and scale.good_steps + 1 == GROWTH_STEPS
    return loss, norm, Scale(2 * scale.value) if grows else replace(scale, good_steps=scale.good_steps + scaled)


def summed_loss(
    trainer: Trainer, by_replica: list[list[MicroBatch]], weight: float | None, advance: Advance = lambda amount: None
) -> float:
    """The loss summed over all replicas. With a `weight`, the gradient of `weight * loss` is accumulated."""
    groups, losses = trainer.groups, list[Tensor]()
    micro_batches, stages = by_replica[groups.place.replica], groups.mesh.pp
    rounds = ceil_div(len(micro_batches), ROUND_MICRO_BATCHES * stages if stages > 1 else 1)
    trainer.model.train(weight is not None)
    # One thread, since trained tensors on several devices share buffers.
    with torch.autograd.set_multithreading_enabled(False), torch.set_grad_enabled(weight is not None):
        for index in range(rounds):
            this_round = micro_batches[
                index * len(micro_batches) // rounds : (index + 1) * len(micro_batches) // rounds
            ]
            trainer.inputs.clear()
            (_run_pipelined if stages > 1 else _run_micro_batches)(trainer, this_round, weight, losses.append)
            _collect_fsdp_gradients(trainer)
            advance(sum(each.examples for each in this_round))
    trainer.optimizer.apply_deferred()  # the deferred updates of matrices that no micro-batch used
    if others := sum(each.examples for assigned in by_replica if assigned is not micro_batches for each in assigned):
        advance(others)
    if trainer.shards:
        trainer.shards.reshard()
    own = math.fsum(torch.stack(losses).nan_to_num(math.nan, math.nan, math.nan).tolist()) if losses else 0.0
    return groups.totals([0.0 if groups.place.part else own])[0]


def _forward(trainer: Trainer, work: Callable[[], Tensor]) -> Tensor:
    return trainer.shards.forward(work) if trainer.shards else work()


def _collect_fsdp_gradients(trainer: Trainer) -> None:
    for name, gradient in trainer.shards.gradients() if trainer.shards else ():
        trainer.optimizer.by_name[name].add_all(gradient)


def _run_micro_batches(
    trainer: Trainer, micro_batches: Sequence[MicroBatch], weight: float | None, record_loss: Callable[[Tensor], None]
) -> None:
    for ids, labels, _ in micro_batches:
        hidden = _forward(trainer, partial(trainer.objective.hidden, ids))
        loss, gradient = trainer.objective.loss(hidden, labels, trainer.training.loss_tokens, weight)
        record_loss(loss)
        if gradient is not None and hidden.requires_grad:
            hidden.backward(gradient)


def _run_pipelined(
    trainer: Trainer, micro_batches: Sequence[MicroBatch], weight: float | None, record_loss: Callable[[Tensor], None]
) -> None:
    stage_model, groups, objective = trainer.stage_model, trainer.groups, trainer.objective
    assert stage_model is not None
    last = groups.place.stage == groups.mesh.pp - 1

    def through_blocks(ids: Tensor, incoming: Tensor | None) -> Tensor:
        results: list[Tensor] = []
        stage_model.receive, stage_model.send = lambda like: like if incoming is None else incoming, results.append
        results.append(objective.hidden(ids))
        del stage_model.receive, stage_model.send
        return results[0]

    def forward(number: int, incoming: Tensor | None) -> Tensor:
        ids, labels, _ = micro_batches[number]
        _collect_fsdp_gradients(trainer)
        hidden = _forward(trainer, partial(through_blocks, ids, incoming))
        if not last:
            return hidden
        loss, gradient = objective.loss(hidden, labels, trainer.training.loss_tokens, weight)
        record_loss(loss)
        # The head's backward pass has run already. This surrogate loss gives `hidden` the gradient that it found.
        return loss if gradient is None else (hidden * gradient).sum(dtype=torch.float32)

    shapes = [torch.Size((*each.ids.shape, stage_model.form.width)) for each in micro_batches]
    run_pipeline(forward, shapes, getattr(torch, stage_model.form.dtype), groups)
