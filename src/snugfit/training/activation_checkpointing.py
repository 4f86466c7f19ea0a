"""Blocks that keep only their inputs, on the device or off it, and run again in the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from snugfit.backends.registry import CPU, backend_for
from snugfit.io.spill import Spill
from snugfit.modeling.block_io import detach_carried
from snugfit.modeling.skeleton import Model, find_blocks
from snugfit.spec.training import Training


def recompute(model: Model, training: Training, spill: Spill) -> None:
    """Inputs that wait on disk go to `spill`, which may be cleared after each backward pass."""
    park = {"device": None, "cpu": _in_host_memory, "disk": partial(_on_disk, spill)}[training.inputs]
    for name, block in find_blocks(model).items():
        if name in training.recomputed:
            vars(block)["forward"] = partial(_forward, block.forward, park)


def _forward(real: Callable[..., Any], park: Callable[[Tensor], Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return real(*args, **kwargs)
    own, run = detach_carried(real, args, kwargs)
    with saved_tensors_hooks(park, lambda fetch: fetch()) if park else nullcontext():
        replay = partial(_same_random_numbers, own[0].device)
        return checkpoint(run, *own, use_reentrant=False, preserve_rng_state=False, context_fn=replay)


def _in_host_memory(tensor: Tensor) -> Callable[[], Tensor]:
    return partial(tensor.detach().cpu().to, tensor.device)


def _on_disk(spill: Spill, tensor: Tensor) -> Callable[[], Tensor]:
    fetch, device = spill.keep(tensor.detach().cpu()), tensor.device
    return lambda: fetch().to(device)


def _same_random_numbers(device: torch.device) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """Contexts for the first run and the second. torch's own way asks more of a device's module than all have."""
    devices = dict.fromkeys((CPU, device))

    def states() -> list[Tensor]:
        return [backend_for(each).rng_state(each) for each in devices]

    def restore(saved: list[Tensor]) -> None:
        for each, state in zip(devices, saved, strict=True):
            backend_for(each).set_rng_state(each, state)

    @contextmanager
    def again(first: list[Tensor]) -> Iterator[None]:
        now = states()
        restore(first)
        try:
            yield
        finally:
            restore(now)

    return nullcontext(), again(states())
