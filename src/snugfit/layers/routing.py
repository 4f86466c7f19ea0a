"""Carries tensors between the devices that a model is split over."""

from collections.abc import Iterator, Mapping, Set
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.backends.copies import move
from snugfit.kernels.dispatch import Slab
from snugfit.layers.matrix import Matrix
from snugfit.layers.standin import StandIn

_READ_ONLY = ("attention_mask", "position_embeddings")  # some models pass a dict of them, by kind of layer


class RemoteMatrix(Matrix):
    """A matrix on `device` that is used from others. Inputs go to it, and results come back."""

    def __init__(self, inner: Matrix, device: torch.device, home: torch.device) -> None:
        super().__init__(inner.param)
        self.inner, self._device, self._home = inner, device, home

    def slabs(self, expert: int | None) -> Iterator[Slab]:
        return self.inner.slabs(expert)

    def lookup(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        return move(self.inner.lookup(move(ids, self._device), dtype), ids.device)

    def multiply(self, x: Tensor, bias: Tensor | None, expert: int | None) -> Tensor:
        bias = None if bias is None else move(bias, self._device)
        return move(self.inner.multiply(move(x, self._device), bias, expert), x.device)

    def multiply_reversed(self, x: Tensor, expert: int | None) -> Tensor:
        return move(self.inner.multiply_reversed(move(x, self._device), expert), x.device)

    def dense(self, expert: int | None, dtype: torch.dtype) -> Tensor:
        return move(self.inner.dense(expert, dtype), self._home)


def route(model: nn.Module, home: torch.device, blocks: Mapping[str, torch.device], exits: Set[str]) -> None:
    """The model's inputs go home, a block's go to its device, and the outputs of `exits` go home again."""
    model.register_forward_pre_hook(partial(_send_inputs, home), with_kwargs=True)
    if set(blocks.values()) <= {home}:
        return
    for name, device in blocks.items():
        block = model.get_submodule(name)
        block.register_forward_pre_hook(partial(_send_inputs, device), with_kwargs=True)
        if name in exits:
            block.register_forward_hook(partial(_send_outputs, home))


def _send_inputs(device: torch.device, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    tables = {name: value for name in _READ_ONLY if isinstance(value := kwargs.get(name), dict)}
    sent = {name: {key: _sent(each, device) for key, each in table.items()} for name, table in tables.items()}
    return _sent(args, device), {name: _sent(value, device) for name, value in kwargs.items()} | sent


def _send_outputs(device: torch.device, module: nn.Module, args: Any, output: Any) -> Any:
    return [_sent(member, device) for member in output] if isinstance(output, list) else _sent(output, device)


def _sent(value: Any, device: torch.device) -> Any:
    """Caches, lists and dicts stay the objects they are, since blocks write to them."""
    if isinstance(value, Tensor) and not isinstance(value, StandIn):
        return move(value, device)
    if isinstance(value, tuple):
        members = [_sent(member, device) for member in value]
        return type(value)(*members) if hasattr(value, "_fields") else tuple(members)
    return value
