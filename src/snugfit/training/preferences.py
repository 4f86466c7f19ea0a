"""The losses of DPO (arXiv 2305.18290) and KTO (arXiv 2402.01306), from the log-probabilities of whole answers."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


@dataclass(frozen=True)
class Preferences:
    """Of some examples. A tensor has a value for each sequence, and for DPO the chosen and the rejected alternate."""

    beta: float
    reference: Tensor  # log-probabilities under the model that training began with
    good: Tensor | None = None  # for KTO
    baseline: float = 0.0  # KTO's estimate of the KL divergence from that model

    def losses(self, scores: Tensor) -> Tensor:
        """Of each example, from the tuned model's log-probabilities."""
        margins = self._margins(scores)
        return -logsigmoid(margins) if self.good is None else 1 - margins.sigmoid()

    def slopes(self, scores: Tensor) -> Tensor:
        """The derivative of the summed loss by each sequence's cross-entropy. It depends only on its own example."""
        with torch.enable_grad():
            (found,) = torch.autograd.grad(self.losses(scores := scores.detach().requires_grad_()).sum(), scores)
        return -found

    def figures(self, scores: Tensor) -> dict[str, float]:
        """Means over the examples."""
        margins = self._margins(scores)
        found = {"loss": self.losses(scores), "reward_accuracy": (margins > 0).double(), "reward_margin": margins}
        means = {name: float(values.mean()) for name, values in found.items()}
        return means if self.good is None else means | {"kl": self.baseline}

    def _margins(self, scores: Tensor) -> Tensor:
        """By how much each example's reward is on the right side."""
        gains = scores - self.reference
        if self.good is None:
            return self.beta * (gains[::2] - gains[1::2])
        return self.beta * torch.where(self.good, gains - self.baseline, self.baseline - gains)
