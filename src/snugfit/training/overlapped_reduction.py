"""All-reduces the replicas' gradients during a step's last backward pass, a block at a time and in place.

It takes the blocks' gradients that every replica holds on its device. The optimizer reduces the rest afterwards.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import compress, groupby
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from snugfit.distributed.groups import Groups
from snugfit.modeling.block_io import hidden_of
from snugfit.spec.anatomy import Anatomy
from snugfit.training.trained_tensor import TrainedTensor


@dataclass(frozen=True)
class _Bucket:
    block: str
    tensors: list[TrainedTensor]
    span: Tensor  # their gradients, and the zeros that align them


class OverlappedReduction:
    """Every replica starts the same buckets in the same order, however many micro-batches it has."""

    def __init__(self, model: nn.Module, anatomy: Anatomy, owners: Mapping[TrainedTensor, str], groups: Groups) -> None:
        """`owners` has each trained tensor's name in the model, in the order of their gradients in memory."""
        self._model, self._groups = model, groups
        blocks = {param.name: param.unit for param in anatomy.params if param.name not in anatomy.borrowed}
        own = [_is_held(each, groups) and blocks.get(name) in anatomy.blocks for each, name in owners.items()]
        agreed = groups.all_reduce(torch.tensor([*own, False], dtype=torch.float32), "dp") == groups.mesh.dp
        places = {each: blocks[owners[each]] for each in compress(owners, agreed.tolist())}
        runs = ((block, [*run]) for block, run in groupby(owners, places.get) if block)
        buckets = (_Bucket(block, run, _span(run)) for block, run in runs)
        self._buckets = sorted(buckets, key=lambda bucket: -anatomy.units.index(bucket.block))
        self.tensors = [*places]
        self._waiting, self._started = deque(self._buckets), list[Any]()

    @contextmanager
    def last_pass(self) -> Iterator[None]:
        """Around the forward pass whose backward pass completes the gradients."""
        begun = set[str]()

        def on_result(block: str, *call: Any) -> None:
            begun.add(block)
            if (hidden := hidden_of(call[-1])).requires_grad:  # autograd gets here after all that came later
                hidden.register_hook(partial(self._start_all_but, frozenset(begun)))

        with ExitStack() as stack:
            for block in {bucket.block for bucket in self._buckets}:
                stack.enter_context(self._model.get_submodule(block).register_forward_hook(partial(on_result, block)))
            yield

    def finish(self) -> None:
        """Waits for all the sums. A tensor that no replica used is left without a gradient."""
        self._start_all_but(frozenset())
        for work in self._started:
            work.wait()
        self._waiting, self._started = deque(self._buckets), []
        used = torch.tensor([*(bool(each.summed) for each in self.tensors), False], dtype=torch.float32)
        for trained, count in zip(self.tensors, self._groups.all_reduce(used, "dp").tolist(), strict=False):
            trained.in_flight, trained.summed = False, {piece.start: None for piece in trained.pieces if count}

    def _start_all_but(self, unfinished: frozenset[str], _: Tensor | None = None) -> None:
        while self._waiting and self._waiting[0].block not in unfinished:
            bucket = self._waiting.popleft()
            for trained in bucket.tensors:
                trained.apply_deferred()  # if this step has not used it, it still holds the last step's gradient
                for piece in trained.pieces:
                    trained.read_gradient(piece)  # which zeroes a piece that has none
                trained.in_flight = True
            self._started.append(dist.all_reduce(bucket.span, group=self._groups.group("dp"), async_op=True))


def _is_held(trained: TrainedTensor, groups: Groups) -> bool:
    held = trained.gradient.tensor if trained.gradient else None
    return held is not None and held.device == groups.device and "dp" in trained.shard.reduce_axes


def _span(run: Sequence[TrainedTensor]) -> Tensor:
    held = [each.gradient.tensor for each in run if each.gradient and each.gradient.tensor is not None]
    start = min(int(each.storage_offset()) for each in held)
    return held[0].as_strided((max(each.storage_offset() + len(each) for each in held) - start,), (1,), start)
