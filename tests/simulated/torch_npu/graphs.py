"""NPUGraph, and the way that a kernel written in Python takes part in a capture and in the counts."""

import ctypes
import itertools
import weakref
from contextlib import contextmanager
from functools import partial, wraps
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

_handles, _captured = itertools.count(1), []


def graph_pool_handle():
    return 0, next(_handles)


def take_counts():
    """Since the last call. A replay is one launch, and its kernels are counted apart."""
    names = "launches", "graph_kernels", "waits", "bytes_to_device", "bytes_to_host"
    return SimpleNamespace(**dict(zip(names, torch.ops.simulated.take_counts(), strict=True)))


class NPUGraph:
    def capture_begin(self, pool=None, capture_error_mode="global"):
        self._id, self._steps = torch.ops.simulated.begin_capture((pool or graph_pool_handle())[1]), []
        weakref.finalize(self, torch.ops.simulated.destroy, self._id).atexit = False
        _captured.append(self)

    def capture_end(self):
        _captured.pop()._steps.append((torch.ops.simulated.recorded(), None))
        torch.ops.simulated.end_capture()

    def replay(self):
        start = 0
        torch.ops.simulated.count(False)
        for stop, step in self._steps:
            torch.ops.simulated.replay(self._id, start, start := stop)
            if step:
                torch.ops.simulated.count(True)
                with _inside(), torch.inference_mode():
                    step()


def host_alias(tensor):
    """The same memory as a CPU tensor."""
    storage = tensor.untyped_storage()
    memory = (ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).as_strided(
        tensor.shape, tensor.stride(), tensor.storage_offset()
    )


@contextmanager
def _inside():
    torch.ops.simulated.nest(1)
    try:
        yield
    finally:
        torch.ops.simulated.nest(-1)


def kernel(function, written=lambda *_, **__: ()):
    """It is one launch, whatever it does. `written` gives the arguments that it may write to."""

    def again(arguments, options, results):
        for result, found in zip(tree_leaves(results), tree_leaves(function(*arguments, **options)), strict=True):
            if isinstance(result, torch.Tensor):
                result.copy_(found)

    @wraps(function)
    def launch(*arguments, **options):
        if (place := torch.ops.simulated.recorded()) < 0:
            torch.ops.simulated.count(False)
        for tensor in written(*arguments, **options) if place >= 0 else ():
            torch.ops.simulated.will_write(tensor)
        with _inside():
            results = function(*arguments, **options)
        if place >= 0:
            frozen = tree_map_only(torch.Tensor, torch.ops.simulated.frozen, (arguments, options, results))
            _captured[-1]._steps.append((place, partial(again, *frozen)))
        return results

    return launch
