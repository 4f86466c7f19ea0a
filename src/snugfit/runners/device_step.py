"""A decode step as tensors on the device, so that one captured graph serves any tokens at any positions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from snugfit.backends.copies import move
from snugfit.kernels.window import KeysAndValues, Window
from snugfit.modeling.longrope import LongRope
from snugfit.runners.step import Span

TOKEN, POSITION, OFFSET, RING_ROW, ANGLES = range(FIELDS := 5)


@dataclass(frozen=True, eq=False)
class Caches:
    """Where a runner keeps its sequences' keys, values and state."""

    tensors: Mapping[int, KeysAndValues]  # by layer
    rings: Mapping[int, tuple[int, int]] = field(default_factory=dict)  # by sliding layer: its window, its ring's size
    ring_rows: Mapping[int, int] = field(default_factory=dict)  # by slot
    states: Mapping[int, Mapping[int, Any]] = field(default_factory=dict)  # transformers' other layers, by slot


def describe(spans: Sequence[Span], size: int, caches: Caches, rope: LongRope) -> list[list[int]]:
    """[FIELDS, size]. The last token is repeated as padding, which writes the same keys to the same place."""
    tokens = [
        (token, position, span.offset, caches.ring_rows.get(span.slot, 0), angle_row(position, span.total, rope))
        for span in spans
        for position, token in enumerate(span.tokens, span.past)
    ]
    return [[*values] for values in zip(*tokens, *tokens[-1:] * (size - len(tokens)), strict=True)]


def angle_row(position: int, total: int, rope: LongRope) -> int:
    """In the rotary tables. With LongRoPE they have the short factors' positions first, and then the long ones'."""
    return position + (rope.switch or 0) * rope.is_long(total)


class DeviceStep:
    """For one pass. It keeps what the layers share."""

    def __init__(self, inputs: Tensor, width: int, caches: Caches) -> None:
        """`inputs` are those of `describe`, and no sequence is longer than `width`."""
        self.inputs, self.width, self.caches = inputs, width, caches
        self._copies = {inputs.device: inputs}
        self._windows: dict[object, Window] = {}

    def window(self, layer: int | None, device: torch.device) -> Window:
        """With no `layer`, that of full attention."""
        ring = None if layer is None else self.caches.rings.get(layer)
        if (device, ring) not in self._windows:
            if device not in self._copies:
                self._copies[device] = move(self.inputs, device)
            own = self._copies[device]
            self._windows[device, ring] = (
                Window(own[RING_ROW] * ring[1], own[POSITION], min(ring[0], self.width), ring[1])
                if ring
                else Window(own[OFFSET], own[POSITION], self.width)
            )
        return self._windows[device, ring]
