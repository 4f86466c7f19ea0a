"""What a request does to the logits beyond transformers' processors: biases, OpenAI's penalties and a grammar."""

from collections import Counter
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from snugfit.spec.settings import Sampling

if TYPE_CHECKING:
    from snugfit.engine.constraint import Constraint


class LogitRules:
    def __init__(self, sampling: Sampling, constraint: "Constraint | None") -> None:
        self._sampling, self._constraint = sampling, constraint
        self._counts: Counter[int] = Counter()  # of the answer's tokens
        self._offsets: Tensor | None = None  # to add to the logits

    @staticmethod
    def shifts(sampling: Sampling) -> bool:
        return bool(sampling.logit_bias or sampling.presence_penalty or sampling.frequency_penalty)

    def apply(self, logits: Tensor) -> Tensor:
        if self._offsets is None and self.shifts(self._sampling):
            offsets = torch.zeros(len(logits), dtype=torch.float32, device="cpu")
            for token, bias in self._sampling.logit_bias:
                offsets[token] = bias
            self._offsets = offsets.to(logits.device)
        logits = logits if self._offsets is None else logits + self._offsets
        if self._constraint is None:
            return logits
        return logits.masked_fill(self._constraint.forbidden().to(logits.device), -torch.inf)

    def advance(self, token: int) -> None:
        if self._offsets is not None:
            self._counts[token] += 1
            once = (self._sampling.presence_penalty or 0) * (self._counts[token] == 1)
            self._offsets[token] -= once + (self._sampling.frequency_penalty or 0)
        if self._constraint:
            self._constraint.advance(token)
