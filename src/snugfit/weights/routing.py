"""Moves activations between the accelerators that one process splits a model over, as with a device map."""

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

# Some models pass a dict of each, by kind of layer.
_READ_ONLY = ("attention_mask", "position_embeddings", "position_ids")


class RemoteMatrix(Wrapper):
    """A matrix on `device` that is used from others. Inputs go to it, and results come back."""

    inner: Matrix

    def __init__(self, inner: Matrix, device: torch.device, first_device: torch.device) -> None:
        super().__init__(inner.param)
        self.inner, self.device, self._first_device = inner, device, first_device

    def lookup(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        return move(self.inner.lookup(move(ids, self.device), dtype), ids.device)

    def delegate(self, x: Tensor, product: Product) -> Tensor:
        return move(product(self.inner, move(x, self.device)), x.device)

    def dense(self, expert: int | None, dtype: torch.dtype) -> Tensor:
        return move(self.inner.dense(expert, dtype), self._first_device)


def route(model: nn.Module, first_device: torch.device, blocks: Mapping[str, torch.device], exits: Set[str]) -> None:
    """Sends the model's inputs to `first_device`, a block's to its device, and the outputs of `exits` back."""
    # The blocks on one device share one copy of each mask and rotary table, while the original lives.
    copies = {device: WeakIdKeyDictionary() for device in blocks.values()}
    model.register_forward_pre_hook(partial(_forget, [*copies.values()]))
    model.register_forward_pre_hook(partial(_send_inputs, first_device, None), with_kwargs=True)
    if set(blocks.values()) <= {first_device}:
        return
    for name, device in blocks.items():
        block = model.get_submodule(name)
        block.register_forward_pre_hook(partial(_send_inputs, device, copies[device]), with_kwargs=True)
        if name in exits:
            block.register_forward_hook(partial(_send_outputs, first_device))


def _forget(copies: Iterable[Any], *_: Any) -> None:
    for each in copies:
        each.clear()


def _send_inputs(device: torch.device, copies: Any, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    def send(name: str, value: Any) -> Any:
        if name in _READ_ONLY and isinstance(value, dict):
            return {key: _moved(each, device, copies) for key, each in value.items()}
        return _moved(value, device, copies if name in _READ_ONLY else None)

    return _moved(args, device), {name: send(name, value) for name, value in kwargs.items()}


def _send_outputs(device: torch.device, module: nn.Module, args: Any, output: Any) -> Any:
    return [_moved(item, device) for item in output] if isinstance(output, list) else _moved(output, device)


def _moved(value: Any, device: torch.device, copies: Any = None) -> Any:
    """KV caches, lists and dicts are passed on unchanged, since blocks write to them."""
    if isinstance(value, Tensor) and not isinstance(value, WeightTensor):
        if copies is None or value.device == device:
            return move(value, device)
        return copies[value] if value in copies else copies.setdefault(value, move(value, device))
    if isinstance(value, tuple):
        members = [_moved(item, device, copies) for item in value]
        return type(value)(*members) if hasattr(value, "_fields") else tuple(members)
    return value
