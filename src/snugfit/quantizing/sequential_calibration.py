"""Runs calibration windows through a model one block at a time.

Each window is an ordinary forward pass in a greenlet, paused at the door of the next block. So the model's own
code wires its blocks together, and only the activations between two blocks stay in memory.
"""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor

from snugfit.formats.huggingface.reader import Checkpoint
from snugfit.modeling.probe import forward_options
from snugfit.modeling.skeleton import find_blocks, quiet
from snugfit.modeling.source import Source
from snugfit.offload.disk_prefetch import DiskPrefetcher
from snugfit.quant.statistics import Keep, Sample, Statistics, take_sample
from snugfit.quantizing.calibration import Windows
from snugfit.quantizing.observed import ObservedMatrix, observed_model
from snugfit.spec.anatomy import Param
from snugfit.spec.sizes import MIB
from snugfit.system.host import release_memory, resident_bytes

Key = tuple[str, int | None]  # a matrix, and an expert of it
# What paused windows keep pins holes in the heap, so without trimming it can grow with every window.
HEAP_GROWTH_BYTES = 32 * MIB


class _HeadReachedError(Exception):
    """The logits are not needed."""


class SequentialCalibration:
    def __init__(
        self,
        source: Source,
        checkpoint: Checkpoint,
        windows: Windows,
        units: set[str],
        keep: Keep | None,
        device: torch.device,
    ) -> None:
        """Statistics are kept for `units` alone. With `keep`, so are the inputs of their linears."""
        self._keep = keep
        self._last: tuple[Tensor, int, Sample] | None = None  # an input, a rank, and their sample
        self._places = {unit: place for place, unit in enumerate(source.anatomy.units)}
        self._until = -1
        self._wanted = set(units)
        self._seen: dict[tuple[str, str, int | None], Statistics] = {}
        self._model = observed_model(source, checkpoint, lambda param, ring: _Recorder(param, ring, device, self))
        for name, block in find_blocks(self._model).items():
            block.register_forward_pre_hook(partial(self._wait, self._places[name]))
        self._passes = [greenlet(partial(self._forward, window)) for window in windows]

    def run_through(self, unit: str) -> dict[Key, Statistics]:
        """What the unit's matrices saw. Units must come in the anatomy's order."""
        self._until = self._places[unit]
        ceiling = resident_bytes() + HEAP_GROWTH_BYTES
        with torch.no_grad(), quiet():
            for window in self._passes:
                if not window.dead:
                    window.switch()
                if resident_bytes() > ceiling:
                    release_memory()
        self._wanted.discard(unit)
        self._last = None
        return {key[1:]: self._seen.pop(key) for key in list(self._seen) if key[0] == unit}

    @property
    def pending(self) -> bool:
        """Whether inputs have been kept for a unit whose turn has not come."""
        return any(statistics.inputs for statistics in self._seen.values())

    def close(self) -> None:
        for window in self._passes:
            if window:
                window.throw()
        self._passes.clear()

    def record(self, param: Param, expert: int | None, x: Tensor) -> None:
        if param.unit in self._wanted:
            key = param.unit, param.name, expert
            if key not in self._seen:
                self._seen[key] = Statistics(param.cols, param.sketch_rank)
            self._seen[key].add(self._sample(param, x))

    def _sample(self, param: Param, x: Tensor) -> Sample:
        if self._last is None or self._last[0] is not x or self._last[1] != param.sketch_rank:
            keep = self._keep if param.role == "linear" else None
            self._last = x, param.sketch_rank, take_sample(x, param.sketch_rank, keep)
        return self._last[2]

    def _forward(self, window: list[int]) -> None:
        with suppress(_HeadReachedError):
            self._model(input_ids=torch.tensor([window]), **forward_options(self._model, None, 0))

    def _wait(self, place: int, *_: Any) -> None:
        while place > self._until:
            parent = getcurrent().parent
            assert parent is not None
            parent.switch()


class _Recorder(ObservedMatrix):
    def __init__(
        self, param: Param, ring: DiskPrefetcher, device: torch.device, lockstep: SequentialCalibration
    ) -> None:
        super().__init__(param, ring, device)
        self._lockstep = lockstep

    def multiply(self, x: Tensor, bias: Tensor | None, expert: int | None) -> Tensor:
        self._lockstep.record(self.param, expert, x)
        if self.param.role == "head":
            raise _HeadReachedError
        return super().multiply(x, bias, expert)
