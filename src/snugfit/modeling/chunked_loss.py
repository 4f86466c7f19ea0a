"""Chunked cross-entropy: the next-token loss for a few positions at a time, so that the full logits never exist.

The model's own forward runs in two halves: up to the end of its body, and from there on with the body replaced by
a chunk of its result. Whatever a family does to its logits is then done here too.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.modeling.packing import Packing
from snugfit.modeling.probe import forward_options
from snugfit.modeling.skeleton import Model, find_blocks
from snugfit.spec.errors import InputError

IGNORED = -100  # a label that has no loss


class _BodyDone(Exception):
    pass


class Objective:
    def __init__(self, model: Model, packs: bool) -> None:
        self.model, self._packing = model, Packing(model) if packs else None
        if getattr(model.config, "output_router_logits", False):
            model.config.output_router_logits = False  # `BalancingLoss` takes the place of the model's own
        parts = next(iter(find_blocks(model)), "").split(".")[:-1]
        self._around = [model.get_submodule(".".join(parts[: depth + 1])) for depth in range(len(parts))]
        self._options = forward_options(model, None, 0)
        self._body: nn.Module | None = None
        self._wrap: Callable[[Tensor], Any] = lambda hidden: hidden

    def losses(
        self, hidden: Tensor, labels: Tensor, chunk_tokens: int, weights: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Each position's loss, flat. `labels` is [rows, tokens] on the host, and holds the token that follows each.

        With `weights` like those, the weighted sum is backpropagated through the head, and the gradient of `hidden`
        comes too.
        """
        flat = hidden.detach().flatten(0, 1)
        losses = flat.new_zeros(len(flat), dtype=torch.float32)
        gradient = None if weights is None else torch.zeros_like(flat)
        for wanted in _chunks(labels, chunk_tokens):
            targets, positions = labels.flatten()[wanted].to(flat.device), wanted.to(flat.device)
            own = None if weights is None else weights.flatten()[wanted, None].to(flat.device)
            losses[positions], chunk_gradient = self.chunk(flat[positions], targets, own)
            if gradient is not None and chunk_gradient is not None:
                gradient[positions] = chunk_gradient
        return losses, None if gradient is None else gradient.view(hidden.shape)

    def likeliest(self, hidden: Tensor, labels: Tensor, chunk_tokens: int) -> Tensor:
        """The token that the model would put after each position that has a label."""
        flat, chunks = hidden.flatten(0, 1), _chunks(labels, chunk_tokens)
        found = [self._logits(flat[wanted.to(flat.device)]).argmax(-1).cpu() for wanted in chunks]
        return torch.cat([labels.new_empty(0), *found])

    def hidden(self, ids: Tensor, lengths: Sequence[int]) -> Tensor:
        """The final hidden states: the output of the body, the outermost module around the blocks.

        If it packs, `ids` is one row of sequences that have those `lengths`.
        """
        found: list[Any] = []

        def enter(module: nn.Module, _: Any) -> None:
            self._body = self._body or module

        def leave(module: nn.Module, _: Any, output: Any) -> None:
            if module is self._body:
                found.append(output)
                raise _BodyDone

        hooks = [
            hook for m in self._around for hook in (m.register_forward_pre_hook(enter), m.register_forward_hook(leave))
        ]
        try:
            with ExitStack() as stack:
                more = stack.enter_context(self._packing.inputs(ids, lengths)) if self._packing else {}
                self.model(input_ids=ids, **self._options, **more)
        except _BodyDone:
            hidden, self._wrap = _unwrap(found.pop())
            if hidden.shape[:2] == ids.shape:
                return hidden
        finally:
            for hook in hooks:
                hook.remove()
        raise self._unsupported()

    def chunk(self, hidden: Tensor, targets: Tensor, weight: Tensor | float | None) -> tuple[Tensor, Tensor | None]:
        """The losses of [tokens, ...] hidden states, and with a `weight` their gradient."""
        logits = self._logits(hidden.requires_grad_(weight is not None))
        with torch.no_grad():
            values = torch.log_softmax(logits, -1, dtype=torch.float32)
            chosen = values.gather(1, targets[:, None])
            if weight is None:
                return -chosen[:, 0], None
            values = values.exp_().scatter_(1, targets[:, None], chosen.expm1()).mul_(weight).to(logits.dtype)
        logits.backward(values)
        return -chosen[:, 0], hidden.grad

    def _logits(self, hidden: Tensor) -> Tensor:
        assert self._body is not None
        vars(self._body)["forward"] = lambda *_, **__: self._wrap(hidden[None])
        try:
            ids = torch.zeros(1, len(hidden), dtype=torch.int64, device=hidden.device)
            logits: Tensor = self.model(input_ids=ids, **self._options).logits
        finally:
            del vars(self._body)["forward"]
        if logits.dim() != 3 or logits.shape[:2] != ids.shape:
            raise self._unsupported()
        return logits.squeeze(0)

    def _unsupported(self) -> InputError:
        return InputError(f"A {self.model.config.model_type} model cannot be trained: its head does not follow a body.")


def _chunks(labels: Tensor, size: int) -> Sequence[Tensor]:
    """Of the flat positions that have a label."""
    wanted = (labels.flatten() != IGNORED).nonzero()[:, 0]
    return wanted.split(size) if len(wanted) else ()


def _unwrap(output: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
    """The base model's hidden states, and a function that rebuilds its output around new ones."""
    if isinstance(output, Tensor):
        return output, lambda hidden: hidden
    if isinstance(output, dict):
        kind, key = type(output), next(iter(output))
        return output[key], lambda hidden: kind(**{key: hidden})
    rest = (None,) * (len(output) - 1)
    return output[0], lambda hidden: (hidden, *rest)
