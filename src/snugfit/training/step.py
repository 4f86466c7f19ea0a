"""One rank's part of an optimizer step or an evaluation: gradient accumulation, loss scaling and clipping."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from snugfit.distributed.pipeline import run_pipeline
from snugfit.modeling.chunked_loss import IGNORED
from snugfit.spec.errors import SnugfitError
from snugfit.spec.progress import Advance
from snugfit.spec.sizes import ceil_div
from snugfit.spec.training import ROUND_MICRO_BATCHES
from snugfit.spec.tuning import Schedule
from snugfit.training.micro_batches import Batch, MicroBatch
from snugfit.training.preferences import Preferences
from snugfit.training.state_placement import derived_seed
from snugfit.training.trainer import Trainer

FIRST_SCALE, GROWTH_STEPS = 2.0**16, 1000  # of float16's loss

Head = Callable[[MicroBatch, Tensor], Tensor | None]  # takes the final hidden states, and may give their gradient
Round = Sequence[tuple[MicroBatch, Callable[[], Tensor]]]  # each with the forward pass that gives those


class NotFiniteError(SnugfitError):
    pass


@dataclass(frozen=True)
class Scale:
    """The dynamic loss scale, which keeps float16 gradients from underflowing."""

    value: float = FIRST_SCALE
    good_steps: int = 0


@dataclass(frozen=True)
class Step:
    batch: Batch
    count: int  # that the loss is a mean over: tokens, or for `preferences` examples
    preferences: Preferences | None
    schedule: Schedule
    rate: float
    seed: int
    scale: Scale


class Taken(NamedTuple):
    scores: Tensor  # each sequence's log-probability
    norm: float  # of the gradient, before clipping
    scale: Scale  # for the next step
    router_loss: float | None


def take_step(trainer: Trainer, step: Step, advance: Advance = lambda amount: None) -> Taken:
    optimizer, place = trainer.optimizer, trainer.groups.place
    scale, scaled = step.scale, trainer.training.dtype == "float16"
    while True:
        torch.manual_seed(derived_seed(step.seed, place.stage, place.replica))
        factor = scale.value if scaled else 1.0
        scores = log_probabilities(trainer, step.batch, advance, step, factor)
        router_loss = _router_loss(trainer, step.batch)
        if not math.isfinite(total := float(scores.sum())):
            raise NotFiniteError(f"The loss is {total}")
        if math.isfinite(norm := optimizer.reduce_gradients() / factor):
            break
        if factor <= 1:
            raise NotFiniteError("The gradient is not finite")
        optimizer.discard()  # and the same examples are tried again, so that none is skipped
        scale, advance = Scale(scale.value / 2), lambda amount: None
    clipping = min(step.schedule.clip / (norm + 1e-6), 1.0) if step.schedule.clip else 1.0
    optimizer.step(step.rate, step.schedule.weight_decay, clipping / factor)
    trainer.forget_norms()
    grows = scaled and scale.good_steps + 1 == GROWTH_STEPS
    scale = Scale(2 * scale.value) if grows else replace(scale, good_steps=scale.good_steps + scaled)
    return Taken(scores, norm, scale, router_loss)


def _router_loss(trainer: Trainer, batch: Batch) -> float | None:
    if trainer.balancing is None:
        return None
    return float(_from_all_ranks(trainer, torch.tensor([trainer.balancing.take_sum()]))) / batch.tokens


def log_probabilities(
    trainer: Trainer,
    batch: Batch,
    advance: Advance,
    step: Step | None = None,
    factor: float = 1.0,
) -> Tensor:
    """Of each sequence's learned tokens. With a `step`, the gradient of its loss times `factor` is accumulated."""
    weight, preferences = (factor / step.count, step.preferences) if step else (None, None)
    objective, size, found = trainer.objective, trainer.training.loss_tokens, list[tuple[Tensor, Tensor]]()

    def head(micro_batch: MicroBatch, hidden: Tensor) -> Tensor | None:
        weights = None if weight is None else torch.full(micro_batch.labels.shape, weight)
        if weights is not None and preferences:  # a sequence's weight depends on its example's whole scores
            with torch.no_grad():
                losses, _ = objective.losses(hidden, micro_batch.labels, size, None)
            slopes = preferences.slopes(_scores([(losses, micro_batch.owners)], batch.sequences))
            weights *= pad(slopes, (0, 1))[micro_batch.owners]
        losses, gradient = objective.losses(hidden, micro_batch.labels, size, weights)
        found.append((losses, micro_batch.owners))
        return gradient

    trainer.model.train(weight is not None and not preferences)  # dropout would make the reference differ
    with torch.set_grad_enabled(weight is not None):
        _run(trainer, batch, head, advance, factor)
    return _from_all_ranks(trainer, _scores(found, batch.sequences))


def likeliest_tokens(trainer: Trainer, batch: Batch) -> Tensor:
    """What the model would put in the place of each learned token of the batch's one sequence."""
    count = sum(int((each.labels != IGNORED).sum()) for assigned in batch.by_replica for each in assigned)
    tokens = torch.zeros(count, dtype=torch.int64)

    def head(micro_batch: MicroBatch, hidden: Tensor) -> None:
        own = trainer.objective.likeliest(hidden, micro_batch.labels, trainer.training.loss_tokens)
        tokens[: len(own)] = own

    trainer.model.eval()
    with torch.no_grad():
        _run(trainer, batch, head, lambda amount: None)
    return _from_all_ranks(trainer, tokens).long()


def _scores(found: Sequence[tuple[Tensor, Tensor]], sequences: int) -> Tensor:
    """From micro-batches' losses and their owners."""
    total = torch.zeros(sequences + 1, dtype=torch.float64)
    for losses, owners in found:
        total.index_add_(0, owners.flatten(), losses.cpu().double(), alpha=-1)
    return total[:-1].nan_to_num(math.nan, math.nan, math.nan)


def _from_all_ranks(trainer: Trainer, own: Tensor) -> Tensor:
    """Tensor-parallel ranks have the same values, and any others have zeros where one has values."""
    values = [0.0] * len(own) if trainer.groups.place.part else own.tolist()
    return torch.tensor(trainer.groups.totals(values), dtype=torch.float64)


def _run(trainer: Trainer, batch: Batch, head: Head, advance: Advance, factor: float = 1.0) -> None:
    """`factor` is that of the loss, if gradients are enabled."""
    micro_batches, stages = batch.by_replica[trainer.groups.place.replica], trainer.groups.mesh.pp
    count = len(micro_batches)
    rounds = ceil_div(count, ROUND_MICRO_BATCHES * stages if stages > 1 else 1)
    learns, tuning = torch.is_grad_enabled(), trainer.plan.workload.tuning
    assert tuning is not None

    def body(each: MicroBatch, last: bool) -> Tensor:
        with ExitStack() as stack:
            if learns and trainer.balancing:
                weight = factor * tuning.router_loss / batch.tokens
                stack.enter_context(trainer.balancing.including(each.owners, batch.sequences, weight))
            if learns and trainer.reduction and last:
                stack.enter_context(trainer.reduction.last_pass())
            return trainer.objective.hidden(each.ids, each.lengths)

    # One thread, since trained tensors on several devices share buffers.
    with torch.autograd.set_multithreading_enabled(False):
        for index in range(rounds):
            numbers = range(index * count // rounds, (index + 1) * count // rounds)
            this_round = [(micro_batches[n], partial(body, micro_batches[n], n == count - 1)) for n in numbers]
            trainer.inputs.clear()
            (_run_pipelined if stages > 1 else _run_micro_batches)(trainer, this_round, head)
            _collect_fsdp_gradients(trainer)
            advance(sum(each.examples for each, _ in this_round))
    if learns and trainer.reduction:
        trainer.reduction.finish()
    trainer.optimizer.apply_deferred()  # the deferred updates of matrices that no micro-batch used
    if others := sum(each.examples for own in batch.by_replica if own is not micro_batches for each in own):
        advance(others)
    if trainer.shards:
        trainer.shards.reshard()


def _forward(trainer: Trainer, work: Callable[[], Tensor]) -> Tensor:
    return trainer.shards.forward(work) if trainer.shards else work()


def _collect_fsdp_gradients(trainer: Trainer) -> None:
    for name, gradient in trainer.shards.gradients() if trainer.shards else ():
        trainer.optimizer.by_name[name].add_all(gradient)


def _run_micro_batches(trainer: Trainer, passes: Round, head: Head) -> None:
    for each, body in passes:
        hidden = _forward(trainer, body)
        if (gradient := head(each, hidden)) is not None and hidden.requires_grad:
            hidden.backward(gradient)


def _run_pipelined(trainer: Trainer, passes: Round, head: Head) -> None:
    stage_model, groups = trainer.stage_model, trainer.groups
    assert stage_model is not None
    last = groups.place.stage == groups.mesh.pp - 1

    def through_blocks(body: Callable[[], Tensor], incoming: Tensor | None) -> Tensor:
        results: list[Tensor] = []
        stage_model.receive, stage_model.send = lambda like: like if incoming is None else incoming, results.append
        results.append(body())
        del stage_model.receive, stage_model.send
        return results[0]

    def forward(number: int, incoming: Tensor | None) -> Tensor:
        _collect_fsdp_gradients(trainer)
        micro_batch, body = passes[number]
        hidden = _forward(trainer, partial(through_blocks, body, incoming))
        if not last:
            return hidden
        if (gradient := head(micro_batch, hidden)) is None:
            return hidden.new_zeros((), dtype=torch.float32)
        # The head's backward pass has run already. This surrogate loss gives `hidden` the gradient that it found.
        return (hidden * gradient).sum(dtype=torch.float32)

    shapes = [torch.Size((*each.ids.shape, stage_model.form.width)) for each, _ in passes]
    run_pipeline(forward, shapes, getattr(torch, stage_model.form.dtype), groups)
