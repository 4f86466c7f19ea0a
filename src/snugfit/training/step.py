"""One optimizer step, and the loss on held-out examples."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from snugfit.hf.objective import IGNORED
from snugfit.spec.errors import SnugfitError
from snugfit.spec.progress import Advance
from snugfit.spec.tuning import Course
from snugfit.training.learner import Learner
from snugfit.training.tokens import Tokens

FIRST_SCALE, GROWTH_STEPS = 2.0**16, 1000  # of float16's loss
PADDING_TOKENS = {False: 32, True: 512}  # that cost less than another pass, by whether on an accelerator


class NotFiniteError(SnugfitError):
    pass


@dataclass
class Scale:
    """What the loss is multiplied by, so that float16 gradients do not vanish."""

    value: float = FIRST_SCALE
    good_steps: int = 0


def passes(examples: Sequence[Tokens], learner: Learner) -> Iterator[tuple[Tensor, Tensor]]:
    """Inputs and labels of [rows, tokens], grouped by length. Padding comes last, where a causal model never looks."""
    plan, most = learner.plan, learner.training.micro_batch
    ordered = sorted(examples, key=lambda example: -len(example.ids))
    while ordered:
        width = len(ordered[0].ids) - 1
        # Recurrent layers take memory for each row, however short.
        rows = max(most * plan.workload.context // width, 1) if plan.anatomy.rewinds else most
        rows = sum(width + 1 - len(each.ids) <= PADDING_TOKENS[bool(plan.stages)] for each in ordered[:rows])
        ids = torch.zeros(rows, width, dtype=torch.int64)
        labels = torch.full_like(ids, IGNORED)
        for row, example in enumerate(ordered[:rows]):
            ids[row, : len(example.ids) - 1] = example.ids[:-1]
            labels[row, : len(example.ids) - 1] = example.ids.where(example.learned, IGNORED)[1:]
        ordered = ordered[rows:]
        yield ids, labels


def summed_loss(learner: Learner, examples: Sequence[Tokens], weight: float | None, advance: Advance) -> float:
    """With a `weight`, the gradient of that sum times it is added to the trained tensors'."""
    total = 0.0
    learner.model.train(weight is not None)
    # One thread, since trained tensors on several devices share buffers.
    with torch.autograd.set_multithreading_enabled(False):
        for ids, labels in passes(examples, learner):
            if (labels != IGNORED).any():
                learner.inputs.clear()
                total += learner.objective(ids, labels, learner.training.loss_tokens, weight)
                learner.optimizer.settle()  # those that the pass did not use
            advance(len(ids))
    return total


def take_step(
    learner: Learner,
    examples: Sequence[Tokens],
    course: Course,
    rate: float,
    scale: Scale | None,
    rewind: Callable[[], Advance],
) -> tuple[float, float]:
    """Returns the mean loss of the tokens, and the gradient's norm before clipping. `rewind` begins each attempt."""
    count, optimizer = max(sum(example.label_count for example in examples), 1), learner.optimizer
    while True:
        factor = scale.value if scale else 1.0
        loss = summed_loss(learner, examples, factor / count, rewind()) / count
        if not math.isfinite(loss):
            raise NotFiniteError(f"The loss is {loss}")
        if math.isfinite(norm := optimizer.gradient_norm() / factor):
            break
        if scale is None or scale.value <= 1:
            raise NotFiniteError("The gradient is not finite")
        optimizer.discard()  # and the same examples are tried again, so that none is skipped
        scale.value, scale.good_steps = scale.value / 2, 0
    if scale:
        scale.good_steps = (scale.good_steps + 1) % GROWTH_STEPS
        scale.value *= 1 if scale.good_steps else 2
    clipping = min(course.clip / (norm + 1e-6), 1.0) if course.clip else 1.0
    optimizer.step(rate, course.weight_decay, clipping / factor)
    return loss, norm
