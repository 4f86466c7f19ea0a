"""LongRoPE, as in Phi-3: a sequence that is longer than the model's original context is rotated with other factors.

transformers picks the factors from the positions of each pass. That is wrong for the first chunks of a long prompt,
and for keys that were cached before the sequence grew past the switch.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from snugfit.modeling.skeleton import Model


class LongRope:
    """`switch` is the longest sequence that has the short factors, or None if the plan's context never passes it."""

    def __init__(self, model: Model, context: int) -> None:
        found = {module: length for module in model.modules() if (length := _switch(module)) and length < context}
        self.switch, self._long = min(found.values(), default=None), False
        for module in found:
            vars(module)["forward"] = partial(self._rotate, module.forward)

    def is_long(self, length: int) -> bool:
        return self.switch is not None and length > self.switch

    def alike(self, first: int, second: int) -> bool:
        """Whether sequences of these two lengths are rotated in the same way."""
        return self.is_long(first) == self.is_long(second)

    @contextmanager
    def within(self, length: int) -> Iterator[None]:
        """Around passes over parts of a sequence that is `length` tokens long."""
        before, self._long = self._long, self.is_long(length)
        try:
            yield
        finally:
            self._long = before

    def _rotate(self, forward: Callable[..., Any], x: Tensor, position_ids: Tensor, *args: Any, **options: Any) -> Any:
        if not self._long or self.switch is None:
            return forward(x, position_ids, *args, **options)
        past_switch = torch.cat([position_ids, torch.full_like(position_ids[..., :1], self.switch)], dim=-1)
        return tuple(table[..., :-1, :] for table in forward(x, past_switch, *args, **options))


def rotates_by_length(module: Any) -> bool:
    """As dynamic NTK scaling does too."""
    return any(kind in str(getattr(module, "rope_type", "")) for kind in ("longrope", "dynamic"))


def _switch(module: Any) -> int | None:
    if getattr(module, "rope_type", None) != "longrope":
        return None
    return int(module.config.rope_parameters["original_max_position_embeddings"])
