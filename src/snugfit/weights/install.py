"""Installs tensors in a module tree, keeping tied weights tied, and guards them against moves and saves."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from snugfit.kernels.reference import in_rows
from snugfit.spec.anatomy import Param
from snugfit.spec.errors import SnugfitError
from snugfit.weights.lora import LoraBranch
from snugfit.weights.matrix import DenseMatrix, Matrix
from snugfit.weights.routing import RemoteMatrix
from snugfit.weights.weight_tensor import WeightTensor
from snugfit.weights.wrapper import innermost

_WRAPPED = ".base_layer."  # where PEFT keeps the layer that it adapts


def aliases(module: nn.Module) -> dict[str, list[str]]:
    """For the first name of each tensor in the state dict, every name it goes by."""
    names = defaultdict(list)
    for name, tensor in module.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            names[id(tensor)].append(name)
    return {group[0]: group for group in names.values()}


def install(module: nn.Module, names: list[str], tensor: Tensor) -> None:
    """Makes `tensor` the frozen parameter, or the buffer, behind each of `names`."""
    parameter = nn.Parameter(tensor, requires_grad=False)
    for name in names:
        path, _, leaf = name.rpartition(".")
        owner = module.get_submodule(path)
        setattr(owner, leaf, parameter if leaf in owner._parameters else tensor)


def weight_tensor(matrix: Matrix, device: torch.device | str = "cpu") -> WeightTensor:
    """A tensor of the shape and dtype that the model expects."""
    param = matrix.param
    return WeightTensor(matrix, getattr(torch, param.dtype), torch.device(device), param.transposed)


def as_weight_tensor(tensor: Tensor, param: Param) -> WeightTensor:
    """`tensor` is the model's matrix for `param`, of any kind."""
    return tensor if isinstance(tensor, WeightTensor) else weight_tensor(DenseMatrix(param, tensor), tensor.device)


def attach(weight: WeightTensor, make: Callable[[torch.device], LoraBranch]) -> LoraBranch:
    """Puts an adapter on a matrix, on the device that multiplies by it."""
    matrix = innermost(weight.matrix)
    matrix.adapter = make(weight.matrix.device if isinstance(weight.matrix, RemoteMatrix) else weight.device)
    return matrix.adapter


def matrices_of(module: nn.Module) -> list[Matrix]:
    return [innermost(tensor.matrix) for tensor in module.parameters() if isinstance(tensor, WeightTensor)]


@contextmanager
def without_adapters(module: nn.Module) -> Iterator[None]:
    held = {matrix: matrix.adapter for matrix in matrices_of(module)}
    try:
        for matrix in held:
            matrix.adapter = None
        yield
    finally:
        for matrix, adapter in held.items():
            matrix.adapter = adapter


def prevent_weight_copies(module: nn.Module) -> None:
    """Keeps torch from copying the weights of plain linear layers."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear) and not isinstance(layer.weight, WeightTensor):
            layer.register_forward_pre_hook(_inputs_in_rows)


def _inputs_in_rows(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(in_rows(x) if isinstance(x, Tensor) else x for x in inputs)


def forbid_moves(module: nn.Module) -> None:
    """Makes `to` refuse another device, and `load_state_dict` refuse new matrices, before anything changes."""
    vars(module)["_apply"] = partial(_apply_in_place, module)
    module.register_load_state_dict_pre_hook(_check_state)


def leave_out_of_adapters(module: nn.Module) -> None:
    """PEFT saves an embedding or head along with its LoRA. A WeightTensor has no bytes to save, and never changes."""
    for layer in module.modules():
        weight = layer._parameters.get("weight")
        if isinstance(weight, WeightTensor) and weight.matrix.param.role in ("embedding", "head"):
            layer.register_state_dict_post_hook(_drop_wrapped)
            layer.register_load_state_dict_pre_hook(_supply_wrapped)


def _drop_wrapped(layer: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    if prefix.endswith(_WRAPPED) and isinstance(state.get(f"{prefix}weight"), WeightTensor):
        del state[f"{prefix}weight"]


def _supply_wrapped(layer: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    if prefix.endswith(_WRAPPED) and isinstance(layer.weight, WeightTensor):
        state.setdefault(f"{prefix}weight", layer.weight)


def _check_state(module: nn.Module, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    for name, tensor in module.named_parameters(remove_duplicate=False):
        if isinstance(tensor, WeightTensor) and not tensor.is_same(state.get(prefix + name, tensor)):
            tensor.refuse_change()


def _apply_in_place(module: nn.Module, change: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
    for device in {tensor.device for tensor in module.parameters()}:
        if (wanted := change(torch.empty(0, device=device)).device) != device:
            raise SnugfitError(
                f"This model stays where snugfit put it, and cannot move from {device} to {wanted}. "
                "Load it again, and name the device."
            )
    return type(module)._apply(module, change, recurse)


def refuse_saving(module: nn.Module) -> None:
    """transformers would write a checkpoint without the values of WeightTensors."""
    if hasattr(module, "save_pretrained"):
        vars(module)["save_pretrained"] = _refuse


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise SnugfitError("A module that was quantized in place cannot be saved. snugfit.quantize writes a folder.")
