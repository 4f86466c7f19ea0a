"""What the native runner keeps for each sequence outside the KV pool: sliding windows and recurrent state."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from snugfit.runners.step import Span, Step
from snugfit.spec.blocks import Attention, BlockSpec, DeltaNet
from snugfit.system.host import allocate


class SequenceState:
    """For each layer: a ring of [2, kv heads, tokens, head size], floats as csrc/program.h has them, or None."""

    def __init__(self, blocks: Sequence[BlockSpec], rings: Sequence[int], dtype: torch.dtype) -> None:
        self._blocks = blocks
        self.layers = [_zeros(block, ring, dtype) for block, ring in zip(blocks, rings, strict=True)]
        self._addresses = array("q", [0 if each is None else each.data_ptr() for each in self.layers])
        self.address = self._addresses.buffer_info()[0]

    def copy_from(self, other: "SequenceState") -> None:
        for own, theirs in zip(self.layers, other.layers, strict=True):
            if own is not None and theirs is not None:
                own.copy_(theirs)

    def take_from(self, cache: Any, length: int) -> None:
        """Moves the state of `length` tokens here from a transformers cache, a layer at a time."""
        for block, held, layer in zip(self._blocks, self.layers, cache.layers, strict=True):
            if held is None or not length:
                continue
            if isinstance(block.mixer, Attention):
                count = min(layer.keys.shape[2], held.shape[2])
                places = torch.arange(length - count, length) % held.shape[2]
                held[0][:, places], held[1][:, places] = (t[0, :, -count:].to(held) for t in (layer.keys, layer.values))
                layer.keys, layer.values = layer.keys[:, :, :0].clone(), layer.values[:, :, :0].clone()
                continue
            inputs, recurrent = _parts(block, held)
            inputs.copy_(layer.conv_states[0][0, :, -len(inputs) :].T)
            if recurrent is not None:
                recurrent.copy_(layer.recurrent_states[0][0].view(recurrent.shape))
            layer.__init__(number_of_states=layer.number_of_states)

    def give_to(self, cache: Any, length: int, dtype: torch.dtype) -> None:
        """The reverse. Nothing may use this state afterwards."""
        for index, (block, layer) in enumerate(zip(self._blocks, cache.layers, strict=True)):
            held, self.layers[index] = self.layers[index], None
            if held is None:
                continue
            if isinstance(block.mixer, Attention):
                places = torch.arange(max(length - layer.sliding_window + 1, 0), length) % held.shape[2]
                keys, values = held[:, None, :, places]
                layer.lazy_initialization(keys, values)
                layer.keys, layer.values, layer.cumulative_length = keys, values, length
                continue
            layer.__init__(number_of_states=layer.number_of_states)
            if not length:
                continue
            inputs, recurrent = _parts(block, held)
            layer.update_conv_state(inputs.T[None].to(dtype), conv_kernel_size=block.mixer.taps)
            layer.cumulative_length_linear.fill_(length)
            if recurrent is not None:
                layer.update_recurrent_state(recurrent.flatten(2)[None])


class SlotStates:
    """By the engine's slots."""

    def __init__(self, new: Callable[[], SequenceState]) -> None:
        self._new = new
        self.states: dict[int, SequenceState] = {}

    def prepare(self, step: Step) -> None:
        """The plan has room for the live slots alone, so a state that ends here is handed on, not copied."""
        wanted = {*step.live, *(source for source, _ in step.forks)}
        self.states = {slot: state for slot, state in self.states.items() if slot in wanted}
        for index, (source, target) in enumerate(step.forks):
            if source in step.live or any(source == later for later, _ in step.forks[index + 1 :]):
                self.states[target] = self._new()
                self.states[target].copy_from(self.states[source])
            else:
                self.states[target] = self.states.pop(source)

    def of(self, span: Span) -> SequenceState:
        if not span.past:
            self.states.pop(span.slot, None)
            self.states[span.slot] = self._new()
        return self.states[span.slot]


def _zeros(block: BlockSpec, ring: int, dtype: torch.dtype) -> Tensor | None:
    """Fresh pages are zero."""
    if not isinstance(mixer := block.mixer, Attention):
        return allocate(4 * mixer.state_floats).view(torch.float32)
    shape = torch.Size((2, mixer.kv_heads, ring, mixer.head_size))
    return allocate(shape.numel() * dtype.itemsize).view(dtype).view(shape) if ring else None


def _parts(block: BlockSpec, held: Tensor) -> tuple[Tensor, Tensor | None]:
    """Views of the convolution's [taps - 1, channels] and the delta rule's [heads, key size, blocks, block]."""
    mixer = block.mixer
    assert not isinstance(mixer, Attention)
    inputs = held[: (mixer.taps - 1) * mixer.channels].view(-1, mixer.channels)
    if not isinstance(mixer, DeltaNet):
        return inputs, None
    size = 8 if mixer.value_size % 32 else 32  # as delta_block in csrc/kernel.h
    return inputs, held[inputs.numel() :].view(mixer.heads, -1, mixer.key_size, size).transpose(1, 2)
