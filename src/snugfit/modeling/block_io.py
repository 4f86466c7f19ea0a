"""The arguments and results of blocks, whatever a family's signature is."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def carried(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Of a block's arguments, those that are its own: the hidden states, and any others that gradients go back to."""
    tensors = [value for value in (*args, *kwargs.values()) if type(value) is Tensor]
    return [tensor for tensor in tensors if tensor.requires_grad or tensor is tensors[0]]


class _Place(int):
    """Of a tensor among those that a block carries."""


def detach_carried(
    real: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Tensor], Callable[..., Any]]:
    """The tensors that a call of a block carries, and the call as a function of them that does not hold them."""
    own = carried(args, kwargs)
    places = {id(tensor): _Place(index) for index, tensor in enumerate(own)}
    positional = [places.get(id(value), value) for value in args]
    named = {key: places.get(id(value), value) for key, value in kwargs.items()}

    def run(*tensors: Tensor) -> Any:
        def filled(value: Any) -> Any:
            return tensors[value] if type(value) is _Place else value

        return real(*map(filled, positional), **{key: filled(value) for key, value in named.items()})

    return own, run


def hidden_of(result: Any) -> Tensor:
    hidden: Tensor = result[0] if isinstance(result, tuple | list) else result
    return hidden
