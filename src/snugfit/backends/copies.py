"""Asynchronous host-to-device copies that overlap computation, and verified peer-to-peer copies."""

import warnings
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from snugfit.backends.graphs import between, is_capturing
from snugfit.backends.registry import backend_for
from snugfit.spec.errors import summarize
from snugfit.spec.sizes import round_up

Event = Any  # None on a device without streams, where everything is done at once
PROBE_WORDS = 2**14


class Copier:
    """A dedicated stream for copies from pinned memory."""

    def __init__(self, device: torch.device) -> None:
        self._module, self._device = backend_for(device).module, device
        self._stream = self._module.Stream(device) if hasattr(self._module, "Stream") else None

    def record_stream(self, buffer: Tensor) -> None:
        """Keeps the allocator from reusing `buffer`, once it is freed, while a copy into it is in flight."""
        if self._stream is not None:
            buffer.record_stream(self._stream)

    def computed(self) -> Event:
        """Records an event after the computation queued so far."""
        return None if self._stream is None else self._module.current_stream(self._device).record_event()

    def send(self, sources: Sequence[Tensor], target: Tensor, after: Event, alignment: int = 1) -> Event:
        """Copies the sources, one after another, into `target` once `after` has fired. Returns the copy's event."""
        if self._stream is None:
            _copy(sources, target, alignment, non_blocking=False)
            return None
        self._stream.wait_event(after)
        with self._module.stream(self._stream):
            _copy(sources, target, alignment, non_blocking=True)
        return self._stream.record_event()

    def receive(self, source: Tensor, target: Tensor) -> Event:
        """Copies to pinned memory on the compute stream. Returns the copy's event."""
        target.copy_(source, non_blocking=self._stream is not None)
        return self.computed()

    def compute_after(self, event: Event) -> None:
        if event is not None:
            self._module.current_stream(self._device).wait_event(event)

    def block_until(self, event: Event) -> None:
        if event is not None:
            event.synchronize()


def _copy(sources: Sequence[Tensor], target: Tensor, alignment: int, non_blocking: bool) -> None:
    start = 0
    for source in sources:
        target[start : start + len(source)].copy_(source, non_blocking=non_blocking)
        start += round_up(len(source), alignment)


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, through the host where peer-to-peer copies are broken."""
    if tensor.device == device:
        return tensor
    if is_capturing():
        return between(partial(move, tensor, device), tensor.shape, tensor.dtype, device)
    direct = tensor.is_cpu or device.type == "cpu" or copies_directly(tensor.device, device)
    return (tensor if direct else tensor.cpu()).to(device)


@cache
def copies_directly(source: torch.device, target: torch.device) -> bool:
    fault = peer_fault(source, target)
    if fault:
        warnings.warn(f"Copies from {source} to {target} go through the host, because {fault}.", stacklevel=1)
    return not fault


def peer_fault(source: torch.device, target: torch.device) -> str | None:
    """Misconfigured peer access, such as behind an IOMMU, gives zeros or stale bytes and no error."""
    # A new pattern each time, since the target's memory may still hold the last one.
    generator = torch.Generator()
    generator.seed()
    words = torch.randint(1, 2**31, (PROBE_WORDS,), generator=generator, dtype=torch.int32, device="cpu")
    sent = words.to(source)
    try:
        arrived = sent.to(target).cpu()
    except RuntimeError as error:
        if backend_for(target).is_out_of_memory(error):
            raise
        return f"a direct copy raised: {summarize(error)}"
    return None if torch.equal(arrived, words) else "a direct copy arrived corrupted"
