"""Sequential (block-by-block) calibration, as in GPTQ: all windows run through one block before the next.

Each batch of windows is an ordinary forward pass in a greenlet, paused before the next block. So the model's own
code wires its blocks together, and only the activations between two blocks stay in memory.
"""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor

from snugfit.backends.registry import CPU
from snugfit.modeling.probe import forward_options
from snugfit.modeling.skeleton import find_blocks, quiet
from snugfit.modeling.source import Source
from snugfit.offload.disk_prefetch import DiskPrefetcher
from snugfit.planner.memory import calibration_batch
from snugfit.quant.statistics import Keep, Sample, Statistics, take_sample
from snugfit.quantizing.calibration import Windows, batches
from snugfit.quantizing.observed import Backing, ObservedMatrix, observed_model
from snugfit.spec.anatomy import Param
from snugfit.spec.sizes import MIB
from snugfit.system.host import release_memory, resident_bytes

Key = tuple[str, int | None]  # a matrix, and an expert of it
# Paused windows' tensors fragment the heap, so without trimming it can grow with every window.
HEAP_GROWTH_BYTES = 32 * MIB


class _HeadReachedError(Exception):
    """The logits are not needed."""


class SequentialCalibration:
    def __init__(self, source: Source, backing: Backing, windows: Windows, units: set[str], keep: Keep | None) -> None:
        """Statistics are kept for `units` alone. With `keep`, so are the inputs of their linears."""
        self._keep = keep
        self._last: tuple[Tensor, int, Sample] | None = None  # an input, a rank, and their sample
        self._positions = {unit: position for position, unit in enumerate(source.anatomy.units)}
        self._until = -1
        self._wanted = set(units)
        self._statistics: dict[tuple[str, str, int | None], Statistics] = {}
        self._model = observed_model(
            source, backing.checkpoint, lambda param, prefetcher: _Recorder(param, prefetcher, backing, self)
        )
        for name, block in find_blocks(self._model).items():
            block.register_forward_pre_hook(partial(self._pause_before, self._positions[name]))
        length = max(map(len, windows))
        size = calibration_batch(source.measure(length, 1, length, "any")) if backing.device == CPU else 1
        self._greenlets = [greenlet(partial(self._forward, batch)) for batch in batches(windows, size)]

    def run_through(self, unit: str) -> dict[Key, Statistics]:
        """Runs every window through `unit`, and returns its matrices' statistics. Units come in the anatomy's order."""
        self._until = self._positions[unit]
        ceiling = resident_bytes() + HEAP_GROWTH_BYTES
        with torch.no_grad(), quiet():
            for window in self._greenlets:
                if not window.dead:
                    window.switch()
                if resident_bytes() > ceiling:
                    release_memory()
        self._wanted.discard(unit)
        self._last = None
        return {key[1:]: self._statistics.pop(key) for key in list(self._statistics) if key[0] == unit}

    @property
    def pending(self) -> bool:
        """Whether inputs have been kept for a unit that has not been quantized yet."""
        return any(statistics.inputs for statistics in self._statistics.values())

    def close(self) -> None:
        for window in self._greenlets:
            if window:
                window.throw()
        self._greenlets.clear()

    def record(self, param: Param, expert: int | None, x: Tensor) -> None:
        if param.unit in self._wanted:
            key = param.unit, param.name, expert
            if key not in self._statistics:
                self._statistics[key] = Statistics(param.cols, param.sketch_rank)
            self._statistics[key].add(self._sample(param, x))

    def _sample(self, param: Param, x: Tensor) -> Sample:
        if self._last is None or self._last[0] is not x or self._last[1] != param.sketch_rank:
            keep = self._keep if param.role == "linear" else None
            self._last = x, param.sketch_rank, take_sample(x, param.sketch_rank, keep)
        return self._last[2]

    def _forward(self, batch: Windows) -> None:
        with suppress(_HeadReachedError):
            self._model(input_ids=torch.tensor(batch), **forward_options(self._model, None, 0))

    def _pause_before(self, position: int, *_: Any) -> None:
        while position > self._until:
            parent = getcurrent().parent
            assert parent is not None
            parent.switch()


class _Recorder(ObservedMatrix):
    def __init__(
        self, param: Param, prefetcher: DiskPrefetcher, backing: Backing, calibrator: SequentialCalibration
    ) -> None:
        super().__init__(param, prefetcher, backing)
        self._calibrator = calibrator

    def multiply(self, x: Tensor, bias: Tensor | None, expert: int | None) -> Tensor:
        record = partial(self._calibrator.record, self.param, expert, x)
        if self.param.role == "head":
            record()
            raise _HeadReachedError
        return self.multiply_beside(x, bias, expert, [record])
