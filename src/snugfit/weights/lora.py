"""LoRA: a low-rank update beside a frozen matrix (arXiv 2106.09685)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import dropout, linear


@dataclass(eq=False)
class LoraBranch:
    """The update `scale * up @ down`. Both are float32, and are cast to the dtype of each input."""

    down: Tensor  # [rank, cols]: PEFT's lora_A
    up: Tensor  # [rows, rank]: its lora_B
    scale: float
    dropout: float = 0.0  # of inputs, while gradients are tracked

    def __call__(self, x: Tensor, flipped: bool) -> Tensor:
        first, second = (self.up.T, self.down.T) if flipped else (self.down, self.up)
        x = dropout(x, self.dropout) if self.dropout and torch.is_grad_enabled() else x
        return linear(linear(x, first.to(x.dtype)) * self.scale, second.to(x.dtype))

    def dense(self) -> Tensor:
        return self.up @ self.down * self.scale
