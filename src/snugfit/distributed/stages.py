"""Pipeline parallelism for inference: hidden states go from stage to stage, and every stage gets the logits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from snugfit.backends.graphs import between, outside
from snugfit.distributed.groups import Groups
from snugfit.modeling.pipeline_stage import StageModel
from snugfit.modeling.skeleton import Model
from snugfit.spec.plan import Plan
from snugfit.spec.sizes import ceil_div

# With fewer tokens a pass is bound by reading its weights, so two passes would take twice as long as one.
LEAST_CPU_TOKENS, LEAST_DEVICE_TOKENS = 16, 256
MICRO_BATCHES_PER_STAGE = 4


class Stages:
    """Connects this rank's stage to the others. With the same logits, they all pick the same tokens."""

    def __init__(self, model: Model, stage_model: StageModel, whole: Plan, groups: Groups) -> None:
        self._group, self._stage, self._count = groups.group("pp"), groups.place.stage, groups.mesh.pp
        self._least_tokens = _least_tokens(whole)
        self._overlapping = False
        stage_model.receive, stage_model.send = self._receive, self._send
        model.register_forward_hook(self._share_logits, prepend=True)

    def micro_batch_tokens(self, tokens: int) -> int | None:
        """The most in one pass, of a step that has `tokens`; or None if it is not worth cutting. All stages agree."""
        count = min(tokens // self._least_tokens, MICRO_BATCHES_PER_STAGE * self._count) if self._least_tokens else 1
        return ceil_div(tokens, count) if count > 1 else None

    @contextmanager
    def overlapping(self) -> Iterator[None]:
        """A stage starts its next pass without waiting for the logits, which are wrong until they are `shared`."""
        self._overlapping = True
        try:
            yield
        finally:
            self._overlapping = False

    def enter(self, embedded: Tensor) -> Tensor:
        """The hidden states that this stage starts from. Like the next two, it may be called within a capture."""
        like = embedded.shape, embedded.dtype, embedded.device
        return between(partial(self._receive, embedded), *like) if self._stage else embedded

    def leave(self, hidden: Tensor) -> None:
        if self._stage < self._count - 1:
            outside(partial(self._send, hidden))

    def share(self, logits: Tensor) -> Tensor:
        """The last stage's."""
        outside(partial(self._broadcast, logits := logits.contiguous()))
        return logits

    def shared(self, logits: Sequence[Tensor]) -> list[Tensor]:
        """As `share`, in one broadcast."""
        return list(self.share(torch.cat(list(logits))).split([len(each) for each in logits]))

    def _share_logits(self, module: Any, args: Any, output: Any) -> None:
        if not self._overlapping:
            output.logits = self._broadcast(output.logits.detach().contiguous())

    def _broadcast(self, logits: Tensor) -> Tensor:
        dist.broadcast(logits, group=self._group, group_src=self._count - 1)
        return logits

    def _receive(self, like: Tensor) -> Tensor:
        hidden = torch.empty_like(like, memory_format=torch.contiguous_format)
        dist.recv(hidden, group=self._group, group_src=self._stage - 1)
        return hidden

    def _send(self, hidden: Tensor) -> None:
        dist.send(hidden.detach().contiguous(), group=self._group, group_dst=self._stage + 1)


def _least_tokens(whole: Plan) -> int | None:
    """In a micro-batch. None if weights are offloaded, since each pass would fetch them again."""
    if any(share.offloaded for share in whole.shares):
        return None
    experts = max((param.experts for param in whole.anatomy.matrices), default=0)
    tokens_per_use = max(experts // max(whole.anatomy.active_experts, 1), 1)  # an expert sees only some of the tokens
    return tokens_per_use * (LEAST_DEVICE_TOKENS if whole.accelerators else LEAST_CPU_TOKENS)
