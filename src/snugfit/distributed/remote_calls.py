"""The registry of remote procedure calls (RPC). Rank 0 names one of these functions, and can run nothing else."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

from snugfit.distributed import wire
from snugfit.spec.errors import SnugfitError

F = TypeVar("F", bound=Callable[..., Any])

# These define such functions. A rank imports one when it is first named, since imports count in its memory.
MODULES = (
    "snugfit.engine.ranks",
    "snugfit.engine.load",
    "snugfit.jobs.quantization",
    "snugfit.loading.launch",
    "snugfit.training.worker_calls",
)
_CALLS: dict[str, Callable[..., Any]] = {}


def remote(function: F) -> F:
    """Registers a function for `Controller.call`, and allows the dataclasses in its annotations on the wire."""
    _CALLS[_name(function)] = function
    _, *annotations = function.__annotations__.values()  # the first is the rank's own `Worker`
    for annotation in annotations:
        wire.allow(annotation)
    return function


def name_of(function: Callable[..., Any]) -> str:
    if _CALLS.get(name := _name(function)) is not function:
        raise TypeError(f"{name} cannot be called on other ranks, since it is not marked @remote.")
    return name


def named(name: str) -> Callable[..., Any]:
    if (module := name.partition(":")[0]) in MODULES:
        import_module(module)
    if name not in _CALLS:
        raise SnugfitError(f"Rank 0 asked for {name[:100]}, which is not a known call. Do all run the same snugfit?")
    return _CALLS[name]


def _name(function: Callable[..., Any]) -> str:
    return f"{function.__module__}:{function.__qualname__}"
