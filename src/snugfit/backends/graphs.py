"""Graph capture: records a device's work once, and then launches all of it in one call.

A graph holds one device's kernels and nothing else. Work that needs the host, another device or a collective goes
through `between`, which ends the graph and starts another. A recording replays those graphs and that work in order.
"""

import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from snugfit.backends.registry import backend_for

T = TypeVar("T")


class _Active(threading.local):
    recording: "Recording | None" = None


_active, _one_at_a_time = _Active(), threading.Lock()
_idle_streams: dict[torch.device, list[Any]] = {}


class Pools:
    """What some recordings share on each device: their temporaries, and the stream that they are captured on.

    Use one's results before another is replayed, and drop them all together: torch frees the workspace that a
    stream's matmuls use along with any graph of that stream.
    """

    def __init__(self) -> None:
        self._held: dict[torch.device, tuple[Any, Any]] = {}

    def on(self, device: torch.device) -> tuple[Any, Any]:
        """The pool's handle, and the stream."""
        if device not in self._held:
            # torch has only a few dozen streams, and hands them out in turn, so ours are used again.
            module, idle = backend_for(device).module, _idle_streams.setdefault(device, [])
            stream = idle.pop() if idle else module.Stream(device)
            weakref.finalize(self, idle.append, stream)
            self._held[device] = module.graph_pool_handle(), stream
        return self._held[device]


class Recording:
    def __init__(self, pools: Pools) -> None:
        self._steps: list[Callable[[], object]] = []
        self._pools, self._open = pools, ExitStack()
        self.graph_count = 0

    def capture(self, devices: Sequence[torch.device], work: Callable[[], T], untried: bool = False) -> T:
        """`work` starts on the first device, and must have run once. Its result has no values until `replay`.

        `untried` work may turn out to wait for the device.
        """
        backend = backend_for(devices[0])
        with _one_at_a_time, ExitStack() as stack:
            for device in devices:
                backend.synchronize(device)
            backend.module.empty_cache()  # the allocator cannot do that during a capture
            stack.enter_context(warnings.catch_warnings(action="ignore"))  # of graphs that turn out to be empty
            stack.enter_context(backend.refusing_waits() if untried else nullcontext())
            stack.callback(gc.enable if gc.isenabled() else gc.disable)
            gc.disable()  # destroying a graph is illegal while another is captured
            _active.recording = self
            try:
                self._begin(devices[0])
                result = work()
                self._open.close()
            finally:
                _active.recording = None
                with suppress(RuntimeError):  # a capture that has failed may fail to end too
                    self._open.close()
        return result

    def replay(self) -> None:
        for step in self._steps:
            step()

    def _begin(self, device: torch.device) -> None:
        backend, (pool, stream) = backend_for(device), self._pools.on(device)
        graph, self._device = backend.new_graph(), device
        self._open.enter_context(backend.module.stream(stream))
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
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
