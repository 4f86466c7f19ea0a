"""Splits a step's examples into micro-batches: divided among data-parallel replicas, and packed or padded."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from snugfit.modeling.chunked_loss import IGNORED
from snugfit.spec.plan import Plan
from snugfit.spec.sizes import ceil_div
from snugfit.spec.training import ROUND_MICRO_BATCHES
from snugfit.training.tokens import Tokens

PADDING_TOKENS = {False: 32, True: 512}  # padding that costs less than another micro-batch, on CPU and accelerator

_Example = list[tuple[int, Tokens]]  # its sequences, each with its number in the batch


class MicroBatch(NamedTuple):
    ids: Tensor  # [rows, tokens]. Padding comes last, where a causal model never looks.
    labels: Tensor  # the token that should follow each
    owners: Tensor  # the number of each one's sequence
    lengths: list[int]  # if it is packed: of the sequences in its one row
    examples: int


class Batch(NamedTuple):
    by_replica: list[list[MicroBatch]]
    sequences: int

    @property
    def tokens(self) -> int:
        """Positions that belong to a sequence."""
        return sum(each.ids.numel() for assigned in self.by_replica for each in assigned) - self.padding

    @property
    def padding(self) -> int:
        """Positions that are computed for nothing."""
        return sum(int((each.owners == self.sequences).sum()) for assigned in self.by_replica for each in assigned)


def split_batch(examples: Sequence[Sequence[Tokens]], plan: Plan) -> Batch:
    """An example's sequences stay together. FSDP and pipelines get empty micro-batches, to keep their ranks in step."""
    assert plan.workload.tuning is not None
    numbered = [[*enumerate(each, index * len(each))] for index, each in enumerate(examples)]
    mesh, by_replica = plan.mesh, [list[_Example]() for _ in range(plan.mesh.dp)]
    for example in sorted(numbered, key=_width, reverse=True):
        min(by_replica, key=lambda assigned: sum(map(_size, assigned))).append(example)
    packs, count = plan.workload.tuning.packs(plan.anatomy), sum(map(len, examples))
    grouped = [[_joined(each, packs, count) for each in _grouped(own, plan, packs)] for own in by_replica]
    least = max(*(len(micro_batches) * mesh.sharded for micro_batches in grouped), mesh.pp if mesh.pp > 1 else 0)
    ids, labels, owners = (torch.full((1, 1), value) for value in (0, IGNORED, count))
    empty = MicroBatch(ids, labels, owners, [1] * packs, 0)
    return Batch([micro_batches + [empty] * (least - len(micro_batches)) for micro_batches in grouped], count)


def _grouped(ordered: list[_Example], plan: Plan, packs: bool) -> Iterator[list[_Example]]:
    """`ordered` has the widest first."""
    assert plan.training is not None
    assert plan.workload.tuning is not None
    most, stages = plan.training.micro_batch * plan.workload.tuning.sequences, plan.mesh.pp
    enough = ceil_div(len(ordered), ROUND_MICRO_BATCHES * stages if stages > 1 else 1)  # to keep a pipeline full
    while ordered:
        width, room, taken, left = _width(ordered[0]), most * plan.workload.context, list[_Example](), list[_Example]()
        for example in ordered:
            # Recurrent layers take memory for each row, however short.
            padded = len(example) * (width if plan.anatomy.rewinds else plan.workload.context)
            cost, near = _size(example) if packs else padded, PADDING_TOKENS[bool(plan.accelerators)]
            fits = cost <= room and len(taken) < enough and (packs or width - _width(example) <= near)
            (taken if fits or not taken else left).append(example)
            room -= cost * fits
        ordered = left
        yield taken


def _joined(examples: list[_Example], packs: bool, count: int) -> MicroBatch:
    """Padding belongs to the sequence number `count`, which does not exist."""
    numbered = [each for example in examples for each in example]
    ids = [tokens.ids[:-1] for _, tokens in numbered]
    labels = [tokens.ids.where(tokens.learned, IGNORED)[1:] for _, tokens in numbered]
    owners = [torch.full_like(own, number) for own, (number, _) in zip(ids, numbered, strict=True)]
    first, second, third = (
        torch.cat(rows)[None] if packs else pad_sequence(rows, batch_first=True, padding_value=value)
        for rows, value in ((ids, 0), (labels, IGNORED), (owners, count))
    )
    return MicroBatch(first, second, third, [*map(len, ids)] * packs, len(examples))


def _width(example: _Example) -> int:
    return max(len(tokens.ids) - 1 for _, tokens in example)


def _size(example: _Example) -> int:
    return sum(len(tokens.ids) - 1 for _, tokens in example)
