"""Graph capture: records a device's work once, and then launches all of it in one call.

A graph holds one device's kernels and nothing else. Work that needs the host, another device or a collective goes
through `between`, which ends the graph and starts another. A recording replays those graphs and that work in order.
"""

import gc
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from snugfit.backends.registry import backend_for

T = TypeVar("T")


class _Active(threading.local):
    recording: "Recording | None" = None


_active = _Active()


class Recording:
    """Recordings that share `pools` share their temporaries, so use one's results before another is replayed."""

    def __init__(self, pools: dict[torch.device, Any]) -> None:
        self._pools = pools
        self._steps: list[Callable[[], object]] = []
        self._open = ExitStack()
        self.graph_count = 0

    def capture(self, devices: Sequence[torch.device], work: Callable[[], T]) -> T:
        """`work` starts on the first device, and must have run once. Its result has no values until `replay`."""
        for device in devices:
            backend_for(device).prepare_capture(device)
        collecting = gc.isenabled()
        gc.disable()  # destroying a graph is illegal while another is captured
        _active.recording = self
        try:
            with warnings.catch_warnings(action="ignore"):  # of graphs that turn out to be empty
                self._begin(devices[0])
                result = work()
                self._open.close()
        finally:
            _active.recording = None
            with suppress(RuntimeError):  # a capture that has failed fails to end too
                self._open.close()
            if collecting:
                gc.enable()
        return result

    def replay(self) -> None:
        for step in self._steps:
            step()

    def _begin(self, device: torch.device) -> None:
        backend = backend_for(device)
        graph, self._device = backend.new_graph(), device
        if device not in self._pools:
            self._pools[device] = backend.module.graph_pool_handle()
        self._open.enter_context(backend.module.stream(backend.capture_stream(device)))
        graph.capture_begin(pool=self._pools[device], capture_error_mode="thread_local")
        self._open.callback(graph.capture_end)
        self._steps.append(graph.replay)
        self.graph_count += 1

    def _break(self, device: torch.device | None) -> Callable[[Callable[[], object]], None]:
        """Starts the next graph. The result adds a step just before that."""
        self._open.close()
        add = partial(self._steps.insert, len(self._steps))
        self._begin(device or self._device)
        return add


def is_capturing() -> bool:
    return _active.recording is not None


def between(work: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The result of `work`, which has that shape, in that dtype on that device. No graph holds `work`."""
    if (recording := _active.recording) is None:
        return work().to(dtype).to(device)
    add = recording._break(device)
    out = torch.empty(tuple(shape), dtype=dtype, device=device)
    add(lambda: out.copy_(work().to(dtype)))
    return out


def outside(work: Callable[[], object]) -> None:
    """As `between`, for work with no result."""
    if (recording := _active.recording) is None:
        work()
    else:
        recording._break(None)(work)
