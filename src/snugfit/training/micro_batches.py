"""A step's examples as passes: shared among the replicas, and grouped by length."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from snugfit.modeling.chunked_loss import IGNORED
from snugfit.spec.plan import Plan
from snugfit.spec.sizes import ceil_div
from snugfit.spec.training import ROUND_PASSES
from snugfit.training.tokens import Tokens

PADDING_TOKENS = {False: 32, True: 512}  # that cost less than another pass, by whether on an accelerator


class Pass(NamedTuple):
    ids: Tensor  # [rows, tokens]. Padding comes last, where a causal model never looks.
    labels: Tensor  # what should follow each
    examples: int


def deal(examples: Sequence[Tokens], plan: Plan) -> list[list[Pass]]:
    """For each replica. Those that must keep in step get empty passes to fill up."""
    mesh, hands = plan.mesh, [list[Tokens]() for _ in range(plan.mesh.dp)]
    for example in sorted(examples, key=lambda example: -len(example.ids)):
        min(hands, key=lambda hand: sum(len(each.ids) for each in hand)).append(example)
    dealt = [[*_grouped(hand, plan)] for hand in hands]
    least = max(*(len(passes) * mesh.sharded for passes in dealt), mesh.pp if mesh.pp > 1 else 0)
    empty = Pass(torch.zeros(1, 1, dtype=torch.int64), torch.full((1, 1), IGNORED), 0)
    return [passes + [empty] * (least - len(passes)) for passes in dealt]


def _grouped(ordered: list[Tokens], plan: Plan) -> Iterator[Pass]:
    assert plan.training is not None
    most, stages = plan.training.micro_batch, plan.mesh.pp
    enough = ceil_div(len(ordered), ROUND_PASSES * stages if stages > 1 else 1)  # rows, to keep a pipeline full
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
        yield Pass(ids, labels, rows)
