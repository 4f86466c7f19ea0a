"""Packing: sequences lie end to end in one row, and attention runs on each by itself.

transformers can keep them apart with one mask, but that and the attention under it grow with the square of the row.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from snugfit.modeling import compat
from snugfit.modeling.skeleton import Model

_NAME = "snugfit_packed"
_ROW = ContextVar[tuple[str, Sequence[int]]]("row")  # the model's own attention, and the sequences' lengths


@dataclass(frozen=True)
class _Masks:
    """It goes wherever a mask would, and so is still right when a block runs again in the backward pass."""

    implementation: str
    lengths: Sequence[int]
    options: dict[str, Any]

    def of(self, length: int, device: torch.device) -> Any:
        """The mask that a sequence would get alone."""
        own = {"q_length": length, "kv_length": length, "attention_mask": None, "device": device}
        return AttentionMaskInterface()[self.implementation](**self.options | own)


class Packing:
    """From now on the model takes only packed rows."""

    def __init__(self, model: Model) -> None:
        self._implementation = compat.attention_implementation(model.config) or "eager"
        setattr(model.config, compat.ATTENTION_IMPLEMENTATION, _NAME)

    @contextmanager
    def inputs(self, ids: Tensor, lengths: Sequence[int]) -> Iterator[dict[str, Tensor]]:
        """Keywords for the model's forward. Given a mask, transformers does not look for sequences itself."""
        positions = torch.cat([torch.arange(length, device=ids.device) for length in lengths])
        earlier = _ROW.set((self._implementation, lengths))
        try:
            yield {"position_ids": positions[None], "attention_mask": torch.ones_like(ids, dtype=torch.bool)}
        finally:
            _ROW.reset(earlier)


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: _Masks, **options: Any) -> Any:
    masks, eager = attention_mask, vars(sys.modules[type(module).__module__]).get("eager_attention_forward")
    attend: Callable[..., Any] = AttentionInterface().get(masks.implementation, eager)
    parts = zip(*(each.split([*masks.lengths], 2) for each in (query, key, value)), strict=True)
    mixed = [attend(module, q, k, v, masks.of(q.shape[2], q.device), **options)[0] for q, k, v in parts]
    return torch.cat(mixed, 1), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, lambda **options: _Masks(*_ROW.get(), options))
