"""Cuts a stack's experts into the groups that are multiplied at once, for rows that are sorted by expert.

On an accelerator a launch for each expert would take longer than its arithmetic. There, neighbouring experts are
unpacked together, and their rows are padded to one length for a batched product.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from snugfit.spec.sizes import ceil_div
from snugfit.weights.matrix import Matrix

MOST_EXPERTS = 32  # in a batch
FREE_ROWS = 64  # for each expert: so few take no longer than reading its weights


@dataclass(frozen=True)
class OneExpert:
    """Its values are [rows, width]."""

    stack: Matrix
    experts: int
    rows: slice

    def take(self, values: Tensor) -> Tensor:
        return values[self.rows]

    def put(self, out: Tensor, values: Tensor) -> None:
        out[self.rows] = values

    def multiply(self, x: Tensor) -> Tensor:
        return self.stack.multiply(x, None, self.experts)

    def multiply_reversed(self, x: Tensor) -> Tensor:
        return self.stack.multiply_reversed(x, self.experts)


@dataclass(frozen=True)
class ExpertBatch:
    """Its values are [experts, rows, width], with zeros after each expert's own rows."""

    stack: Matrix
    experts: slice
    rows: slice
    places: Tensor  # of each of those rows, among the padded ones
    length: int  # of each expert's padded rows

    def take(self, values: Tensor) -> Tensor:
        padded = values.new_zeros((self.experts.stop - self.experts.start) * self.length, values.shape[1])
        return padded.index_copy_(0, self.places, values[self.rows]).view(-1, self.length, values.shape[1])

    def put(self, out: Tensor, values: Tensor) -> None:
        out[self.rows] = values.flatten(0, 1).index_select(0, self.places)

    def multiply(self, x: Tensor) -> Tensor:
        return self.stack.multiply(x, None, 0) if x.is_meta else x @ self.stack.dense_experts(self.experts, x.dtype).mT

    def multiply_reversed(self, x: Tensor) -> Tensor:
        return self.stack.multiply_reversed(x, 0) if x.is_meta else x @ self.stack.dense_experts(self.experts, x.dtype)


def expert_groups(stack: Matrix, x: Tensor, counts: Sequence[int], tokens: int) -> Iterator[OneExpert | ExpertBatch]:
    """No group has more rows than there are `tokens`, padding included. On the meta device it is the largest one."""
    if stack.on_use:
        stack.on_use()
    if x.is_meta:
        count = min(stack.param.experts, MOST_EXPERTS)
        yield ExpertBatch(stack, slice(0, count), slice(0, tokens), x.new_empty(tokens).long(), ceil_div(tokens, count))
        return
    most = 1 if x.is_cpu else min(stack.experts_at_once(x.dtype), MOST_EXPERTS)
    runs, ends = [*_runs(counts, most, tokens)], [*accumulate(counts, initial=0)]
    places = _places(runs, counts, ends).to(x.device) if most > 1 else x[:0]
    for run in runs:
        rows = slice(ends[run.start], ends[run.stop])
        if run.stop - run.start == 1:
            yield OneExpert(stack, run.start, rows)
        else:
            yield ExpertBatch(stack, run, rows, places[rows], max(counts[run]))


def _runs(counts: Sequence[int], most: int, tokens: int) -> Iterator[slice]:
    """Of experts. Each starts and ends with one that has rows, and at most half of a long one is padding."""
    run = None
    for expert in (expert for expert, count in enumerate(counts) if count):
        longer = counts[run.start if run else expert : expert + 1]
        padded = len(longer) * max(longer)
        if run and (len(longer) > most or padded > min(tokens, max(2 * sum(longer), FREE_ROWS * len(longer)))):
            yield run
            run = None
        run = slice(run.start if run else expert, expert + 1)
    if run:
        yield run


def _places(runs: Sequence[slice], counts: Sequence[int], ends: Sequence[int]) -> Tensor:
    """For all the runs, since each copy to the device waits for it."""
    shifts = [0] * len(counts)
    for run in runs:
        shifts[run] = [place * max(counts[run]) - start for place, start in enumerate(ends[run])]
    return torch.arange(sum(counts)) + torch.tensor(shifts).repeat_interleave(torch.tensor(counts))
