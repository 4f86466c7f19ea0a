"""Which experts each token goes to, kept on the device so that nothing waits for it."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Routing:
    """A pair is a token and one of its experts. Pairs are numbered token by token."""

    ids: Tensor  # [tokens, top_k] int64, contiguous
    weights: Tensor  # [tokens, top_k]
    experts: int

    @property
    def pairs(self) -> int:
        return self.ids.numel()

    @cached_property
    def by_expert(self) -> tuple[Tensor, Tensor]:
        """The pairs in the order of their experts; and where each expert's begin there, and then their end."""
        ids, order = self.ids.flatten().sort(stable=True)
        return order, torch.searchsorted(ids, torch.arange(self.experts + 1, device=ids.device))

    def for_each_pair(self, x: Tensor) -> Tensor:
        """`x` has a row for each token, or for each pair already."""
        return x[:, None].expand(-1, self.pairs // len(x), -1).flatten(0, 1)

    def add_bias(self, y: Tensor, bias: Tensor | None) -> Tensor:
        """In place. `bias` is [experts, rows]."""
        return y if bias is None else y.add_(bias.index_select(0, self.ids.flatten()))
