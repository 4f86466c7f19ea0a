"""The routers' load-balancing loss (arXiv 2101.03961), taken for each sequence and layer (as in arXiv 2412.19437).

It is `E * sum(f * P)` over E experts. `f` is an expert's choices for each token of the sequence, and `P` its mean
probability. A sequence counts by its tokens, so the loss does not depend on how a step is split.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from snugfit.modeling.skeleton import Model
from snugfit.spec.errors import InputError


@dataclass(frozen=True)
class _Pass:
    owners: Tensor  # flat: the number of each token's sequence, or `sequences` for padding
    sequences: int
    top_k: int
    weight: float  # of the gradient of one layer's loss, summed over the tokens

    def slopes(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The probabilities, and the slope of that sum in each. Both are [tokens, experts]."""
        chances, owners = logits.reshape(len(self.owners), -1).float().softmax(-1), self.owners.to(logits.device)
        chosen = torch.zeros_like(chances).scatter_(1, chances.topk(self.top_k).indices, 1.0)
        counts = chances.new_zeros(self.sequences + 1, chances.shape[1]).index_add_(0, owners, chosen)
        shares = counts * (self.top_k * chances.shape[1]) / counts.sum(1, keepdim=True).clamp(min=1)
        return chances, shares.index_select(0, owners) * (owners < self.sequences)[:, None]


class BalancingLoss:
    """Its gradient enters at each router, so that it crosses no checkpointed block or pipeline stage."""

    def __init__(self, model: Model, top_k: int) -> None:
        routers = dict(_routers(model))
        if not (routers and top_k):
            raise InputError(f"A {model.config.model_type} model has no balancing loss. Leave out --router-loss.")
        self._top_k, self._layers = top_k, len(routers)
        self._pass: _Pass | None = None
        self._sums: list[Tensor] = []
        for router, index in routers.items():
            router.register_forward_hook(partial(self._routed, index))

    @contextmanager
    def including(self, owners: Tensor, sequences: int, weight: float) -> Iterator[None]:
        """Around a forward pass. Its backward pass adds the gradient of `weight` times the sum over its tokens."""
        self._pass = _Pass(owners.flatten(), sequences, self._top_k, weight / self._layers)
        try:
            yield
        finally:
            self._pass = None

    def take_sum(self) -> float:
        """Over the tokens since the last call, of the mean over the layers."""
        sums, self._sums = self._sums, []
        return sum(map(float, sums)) / self._layers

    def _routed(self, index: int, router: nn.Module, _: Any, output: Any) -> Any:
        """A checkpointed block comes here again, outside `including`, and only to save the logits."""
        if not torch.is_grad_enabled():
            return None
        results = [*output] if isinstance(output, tuple) else [output]
        logits = results[index if isinstance(output, tuple) else 0]
        if self._pass:
            self._sums.append(torch.mul(*self._pass.slopes(logits.detach())).sum())
        if not logits.requires_grad:
            return None
        places = [place for place, each in enumerate(results) if isinstance(each, Tensor) and each.requires_grad]
        tracked = (results[place] for place in places)
        copies = _WithGradient.apply(self._pass, logits, *tracked)  # type: ignore[no-untyped-call]
        for place, copy in zip(places, copies, strict=True):
            results[place] = copy
        return tuple(results) if isinstance(output, tuple) else results[0]


class _WithGradient(torch.autograd.Function):
    """Passes a router's results on. When their gradient comes back, the logits get that of the loss too."""

    @staticmethod
    def forward(ctx: Any, own: _Pass | None, logits: Tensor, *results: Tensor) -> tuple[Tensor, ...]:
        ctx.own = own
        ctx.save_for_backward(logits)
        return tuple(each.clone() for each in results)  # some models change them in place

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (logits,) = ctx.saved_tensors
        chances, slopes = ctx.own.slopes(logits)
        gradient = chances * (slopes - (slopes * chances).sum(1, keepdim=True)) * ctx.own.weight
        return None, gradient.to(logits.dtype).view(logits.shape), *gradients


def _routers(model: Model) -> Iterator[tuple[nn.Module, int]]:
    """With the place of the logits in each one's results. Families that balance by a bias instead have none."""
    for owner in model.modules():
        if isinstance(owner, PreTrainedModel) and hasattr(inspect.getmodule(type(owner)), "load_balancing_loss_func"):
            recorder = owner.can_record_outputs.get("router_logits")
            kind = getattr(recorder, "target_class", None)
            yield from ((each, recorder.index) for each in owner.modules() if recorder and type(each) is kind)
