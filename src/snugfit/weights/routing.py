"""Carries tensors between the devices that a model is split over."""

from collections.abc import Iterable, Mapping, Set
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from snugfit.backends.copies import move
from snugfit.weights.matrix import Matrix
from snugfit.weights.weight_tensor import WeightTensor
from snugfit.weights.wrapper import Product, Wrapper

_READ_ONLY = (
    "attention_mask",
    "position_embeddings",
    "position_ids",
)  # some models pass a dict of them, by kind of layer


class RemoteMatrix(Wrapper):
    """A matrix on `device` that is used from others. Inputs go to it, and results come back."""

    inner: Matrix

    def __init__(self, inner: Matrix, device: torch.device, home: torch.device) -> None:
        super().__init__(inner.param)
        self.inner, self.device, self._home = inner, device, home

    def lookup(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        return move(self.inner.lookup(move(ids, self.device), dtype), ids.device)

    def delegate(self, x: Tensor, product: Product) -> Tensor:
        return move(product(self.inner, move(x, self.device)), x.device)

    def dense(self, expert: int | None, dtype: torch.dtype) -> Tensor:
        return move(self.inner.dense(expert, dtype), self._home)


def route(model: nn.Module, home: torch.device, blocks: Mapping[str, torch.device], exits: Set[str]) -> None:
    """The model's inputs go home, a block's go to its device, and the outputs of `exits` go home again."""
    # The blocks on one device share a copy of each mask and table, for as long as the original lives.
    copies = {device: WeakIdKeyDictionary() for device in blocks.values()}
    model.register_forward_pre_hook(partial(_forget, [*copies.values()]))
    model.register_forward_pre_hook(partial(_send_inputs, home, None), with_kwargs=True)
    if set(blocks.values()) <= {home}:
        return
    for name, device in blocks.items():
        block = model.get_submodule(name)
        block.register_forward_pre_hook(partial(_send_inputs, device, copies[device]), with_kwargs=True)
        if name in exits:
            block.register_forward_hook(partial(_send_outputs, home))


def _forget(copies: Iterable[Any], *_: Any) -> None:
    for each in copies:
        each.clear()


def _send_inputs(device: torch.device, copies: Any, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    def send(name: str, value: Any) -> Any:
        if name in _READ_ONLY and isinstance(value, dict):
            return {key: _sent(each, device, copies) for key, each in value.items()}
        return _sent(value, device, copies if name in _READ_ONLY else None)

    return _sent(args, device), {name: send(name, value) for name, value in kwargs.items()}


def _send_outputs(device: torch.device, module: nn.Module, args: Any, output: Any) -> Any:
    return [_sent(worker, device) for worker in output] if isinstance(output, list) else _sent(output, device)


def _sent(value: Any, device: torch.device, copies: Any = None) -> Any:
    """Caches, lists and dicts stay the objects they are, since blocks write to them."""
    if isinstance(value, Tensor) and not isinstance(value, WeightTensor):
        if copies is None or value.device == device:
            return move(value, device)
        return copies[value] if value in copies else copies.setdefault(value, move(value, device))
    if isinstance(value, tuple):
        members = [_sent(worker, device, copies) for worker in value]
        return type(value)(*members) if hasattr(value, "_fields") else tuple(members)
    return value
