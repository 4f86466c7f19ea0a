"""The arguments and results of blocks, whatever a family's signature is."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def carried(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """A block's activation inputs: the hidden states, and any other arguments that need gradients."""
    tensors = [value for value in (*args, *kwargs.values()) if type(value) is Tensor]
    return [tensor for tensor in tensors if tensor.requires_grad or tensor is tensors[0]]


class _InputIndex(int):
    """The index of a tensor among a block's activation inputs."""


def detach_carried(
    block_forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Tensor], Callable[..., Any]]:
    """Splits a block's call into its activation inputs, and a function of them that holds no reference to them."""
    inputs = carried(args, kwargs)
    indices = {id(tensor): _InputIndex(index) for index, tensor in enumerate(inputs)}
    positional = [indices.get(id(value), value) for value in args]
    named = {key: indices.get(id(value), value) for key, value in kwargs.items()}

    def run(*tensors: Tensor) -> Any:
        def filled(value: Any) -> Any:
            return tensors[value] if type(value) is _InputIndex else value

        return block_forward(*map(filled, positional), **{key: filled(value) for key, value in named.items()})

    return inputs, run


def hidden_of(result: Any) -> Tensor:
    hidden: Tensor = result[0] if isinstance(result, tuple | list) else result
    return hidden
