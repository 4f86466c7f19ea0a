"""Activation checkpointing: a block keeps only its inputs, perhaps offloaded, and reruns in the backward pass."""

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
    """Inputs that are offloaded to disk go to `spill`, which may be cleared after each backward pass."""
    offload = {"device": None, "cpu": _in_host_memory, "disk": partial(_on_disk, spill)}[training.inputs]
    for name, block in find_blocks(model).items():
        if name in training.recomputed:
            vars(block)["forward"] = partial(_forward, block.forward, offload)


def _forward(
    block_forward: Callable[..., Any], offload: Callable[[Tensor], Any] | None, /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return block_forward(*args, **kwargs)
    inputs, run = detach_carried(block_forward, args, kwargs)
    with saved_tensors_hooks(offload, lambda fetch: fetch()) if offload else nullcontext():
        replay = partial(_same_random_numbers, inputs[0].device)
        return checkpoint(run, *inputs, use_reentrant=False, preserve_rng_state=False, context_fn=replay)


def _in_host_memory(tensor: Tensor) -> Callable[[], Tensor]:
    return partial(tensor.detach().cpu().to, tensor.device)


def _on_disk(spill: Spill, tensor: Tensor) -> Callable[[], Tensor]:
    fetch, device = spill.keep(tensor.detach().cpu()), tensor.device
    return lambda: fetch().to(device)


def _same_random_numbers(device: torch.device) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """Contexts that replay the RNG state on recomputation. torch's own way needs functions that some devices lack."""
    devices = dict.fromkeys((CPU, device))

    def states() -> list[Tensor]:
        return [backend_for(each).rng_state(each) for each in devices]

    def restore(saved: list[Tensor]) -> None:
        for each, state in zip(devices, saved, strict=True):
            backend_for(each).set_rng_state(each, state)

    @contextmanager
    def replaying(first: list[Tensor]) -> Iterator[None]:
        now = states()
        restore(first)
        try:
            yield
        finally:
            restore(now)

    return nullcontext(), replaying(states())
