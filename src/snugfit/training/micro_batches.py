"""Splits a step's examples into micro-batches: divided among data-parallel replicas, and grouped by length."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from snugfit.modeling.chunked_loss import IGNORED
from snugfit.spec.plan import Plan
from snugfit.spec.sizes import ceil_div
from snugfit.spec.training import ROUND_MICRO_BATCHES
from snugfit.training.tokens import Tokens

PADDING_TOKENS = {False: 32, True: 512}  # padding that costs less than another micro-batch, on CPU and accelerator


class MicroBatch(NamedTuple):
    ids: Tensor  # [rows, tokens]. Padding comes last, where a causal model never looks.
    labels: Tensor  # the token that should follow each
    examples: int


def split_batch(examples: Sequence[Tokens], plan: Plan) -> list[list[MicroBatch]]:
    """Each replica's micro-batches. FSDP and pipelines are padded with empty ones, to keep their ranks in step."""
    mesh, by_replica = plan.mesh, [list[Tokens]() for _ in range(plan.mesh.dp)]
    for example in sorted(examples, key=lambda example: -len(example.ids)):
        min(by_replica, key=lambda assigned: sum(len(each.ids) for each in assigned)).append(example)
    grouped = [[*_grouped(assigned, plan)] for assigned in by_replica]
    least = max(*(len(micro_batches) * mesh.sharded for micro_batches in grouped), mesh.pp if mesh.pp > 1 else 0)
    empty = MicroBatch(torch.zeros(1, 1, dtype=torch.int64), torch.full((1, 1), IGNORED), 0)
    return [micro_batches + [empty] * (least - len(micro_batches)) for micro_batches in grouped]


def _grouped(ordered: list[Tokens], plan: Plan) -> Iterator[MicroBatch]:
    assert plan.training is not None
    most, stages = plan.training.micro_batch, plan.mesh.pp
    enough = ceil_div(len(ordered), ROUND_MICRO_BATCHES * stages if stages > 1 else 1)  # rows, to keep a pipeline full
    while ordered:
        width = len(ordered[0].ids) - 1
        # Recurrent layers take memory for each row, however short.
        rows = min(max(most * plan.workload.context // width, 1) if plan.anatomy.rewinds else most, enough)
        rows = sum(width + 1 - len(each.ids) <= PADDING_TOKENS[bool(plan.accelerators)] for each in ordered[:rows])
        ids = torch.zeros(rows, width, dtype=torch.int64)
        labels = torch.full_like(ids, IGNORED)
        for row, example in enumerate(ordered[:rows]):
            ids[row, : len(example.ids) - 1] = example.ids[:-1]
            labels[row, : len(example.ids) - 1] = example.ids.where(example.learned, IGNORED)[1:]
        ordered = ordered[rows:]
        yield MicroBatch(ids, labels, rows)
