"""A native program's experts as a step in Python, where the kernel's own operation cannot run them."""

from collections.abc import Callable

import torch
from torch import Tensor

from snugfit.distributed.tensor_parallel import TensorParallelMatrix
from snugfit.kernels.cpu.program import Batch, Program
from snugfit.spec.blocks import Experts
from snugfit.weights.matrix import Matrix

Multiply = Callable[..., Tensor]  # of (x, bias, expert), for float32 x


def with_adapter(stack: Matrix, multiply: Multiply, x: Tensor, bias: Tensor | None, expert: int) -> Tensor:
    y = multiply(x, bias, expert)
    return y.add_(stack.adapter(x, False, expert)) if stack.adapter else y


def run_experts(
    spec: Experts,
    products: list[tuple[Multiply, Tensor | None]],
    gate: Program,
    top_k: int,
    source: int,
    choice: int,
    selected: bool,
    batch: Batch,
) -> None:
    """One expert at a time, with the results that the Experts operation would give."""
    x, ids = (batch.columns(*each, selected).flatten(0, 1) for each in ((source, spec.hidden), (choice, top_k)))
    results = batch.columns(choice + 2 * top_k, top_k * spec.hidden, selected).view(-1, top_k, spec.hidden)
    (first, first_bias), (second, second_bias) = products
    for expert in _routed_to(ids, spec):
        tokens, places = torch.where(ids == expert)
        inner = first(x[tokens], None if first_bias is None else first_bias[expert], expert).contiguous()
        gate.run(Batch(inner, (1, len(inner)), torch.float32))
        results[tokens, places] = second(
            inner[:, : spec.inner], None if second_bias is None else second_bias[expert], expert
        )


def run_split_experts(
    spec: Experts,
    stacks: list[tuple[TensorParallelMatrix, Tensor | None]],
    gate: Program,
    top_k: int,
    source: int,
    choice: int,
    selected: bool,
    batch: Batch,
) -> None:
    """Each rank makes its rows of every expert's outputs. One all-reduce for each stack joins them."""
    x, ids = (batch.columns(*each, selected).flatten(0, 1) for each in ((source, spec.hidden), (choice, top_k)))
    pairs = {expert: torch.where(ids.flatten() == expert)[0] for expert in _routed_to(ids, spec)}

    def products(stack: TensorParallelMatrix, bias: Tensor | None, inputs: Callable[[Tensor], Tensor]) -> Tensor:
        y, own = x.new_zeros(ids.numel(), stack.param.rows), stack.own_rows
        for expert, at in pairs.items():
            added = None if bias is None else bias[expert, own]
            y[at, own] = with_adapter(stack.inner, stack.inner.multiply_natively, inputs(at), added, expert)
        stack.sum_in_place(y)
        return y

    inner = products(*stacks[0], lambda at: x[at // top_k])
    gate.run(Batch(inner, (1, len(inner)), torch.float32))
    results = batch.columns(choice + 2 * top_k, top_k * spec.hidden, selected)
    results.copy_(products(*stacks[1], lambda at: inner[at, : spec.inner]).view(results.shape))


def _routed_to(ids: Tensor, spec: Experts) -> list[int]:
    return [int(each) for each in ids.unique() if 0 <= each < spec.count]
