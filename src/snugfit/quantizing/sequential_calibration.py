"""Sequential (block-by-block) calibration, as in GPTQ: all windows run through one block before the next.

Each batch of windows is an ordinary forward pass in a greenlet, paused before the next block. So the model's own
code wires its blocks together, and only the activations between two blocks stay in memory.
"""

from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from snugfit.backends.registry import CPU
from snugfit.modeling.probe import forward_options
from snugfit.modeling.skeleton import find_blocks, quiet
from snugfit.modeling.source import Source
from snugfit.offload.disk_prefetch import DiskPrefetcher
from snugfit.planner.memory import calibration_batch
from snugfit.quant.statistics import Keep, Sample, Statistics, take_sample
from snugfit.quantizing.calibration import Windows, batches
from snugfit.quantizing.correction import ErrorCorrection
from snugfit.quantizing.observed import Backing, ObservedMatrix, observed_model
from snugfit.spec.anatomy import POOL_RANK, Param
from snugfit.spec.sizes import MIB
from snugfit.system.host import release_memory, resident_bytes

Key = tuple[str, int | None]  # a matrix, and an expert of it
# Paused windows' tensors fragment the heap, so without trimming it can grow with every window.
HEAP_GROWTH_BYTES = 32 * MIB


class _HeadReachedError(Exception):
    """The logits are not needed."""


class SequentialCalibration:
    def __init__(
        self,
        source: Source,
        backing: Backing,
        windows: Windows,
        units: set[str],
        keep: Keep | None,
        correction: ErrorCorrection | None = None,
    ) -> None:
        """Statistics are kept for `units` alone. With `keep`, so are the inputs of their matrices."""
        self.correction, self._keep = correction, keep
        self._last: tuple[Tensor, int, Sample] | None = None  # an input, a rank, and their sample
        self._positions = {unit: position for position, unit in enumerate(source.anatomy.units)}
        self._until = -1
        self._wanted = set(units)
        self._statistics: dict[tuple[str, str, int | None], Statistics] = {}
        self._pools: dict[Param, Statistics] = {}
        # The experts of a module's first stack all read the same hidden states. Its last has each one's own.
        stacks = [param for param in source.anatomy.matrices if param.experts]
        self._pooled = {a.name for a, b in pairwise(stacks) if a.name.rpartition(".")[0] == b.name.rpartition(".")[0]}
        self._top_k = max(source.anatomy.active_experts, 1)
        self._model = observed_model(
            source, backing.checkpoint, lambda param, prefetcher: _Recorder(param, prefetcher, backing, self)
        )
        for name, block in find_blocks(self._model).items():
            block.register_forward_pre_hook(partial(self._before_block, name), with_kwargs=True)
            block.register_forward_hook(self._after_block)
        length = max(map(len, windows))
        size = calibration_batch(source.measure(length, 1, length, "any")) if backing.device == CPU else 1
        self._greenlets = {greenlet(partial(self._forward, batch)): batch for batch in batches(windows, size)}
        self._shape = 0, 0  # of the batch that is running

    def run_through(self, unit: str) -> dict[Key, Statistics]:
        """Runs every window through `unit`, and returns its matrices' statistics. Units come in the anatomy's order."""
        self._until = self._positions[unit]
        ceiling = resident_bytes() + HEAP_GROWTH_BYTES
        with torch.no_grad(), quiet():
            for window, batch in self._greenlets.items():
                self._shape = len(batch), len(batch[0])
                if not window.dead:
                    window.switch()
                if resident_bytes() > ceiling:
                    release_memory()
        self._wanted.discard(unit)
        self._last = None
        found = {key[1:]: self._statistics.pop(key) for key in list(self._statistics) if key[0] == unit}
        for param in [param for param in self._pools if param.unit == unit]:
            pool = self._pools.pop(param)
            moments = pool.moments() if pool.finite else None
            for expert in param.each_expert():
                found.setdefault((param.name, expert), Statistics(param.cols, param.sketch_rank)).pool = moments
        return found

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
            if param.name in self._pooled and x.dim() == 2:
                self._pool(param, x[(expert or 0) % self._top_k :: self._top_k])  # each token comes top_k times

    def _pool(self, param: Param, x: Tensor) -> None:
        rank = min(POOL_RANK, param.cols // 4)
        if param not in self._pools:
            self._pools[param] = Statistics(param.cols, rank)
        self._pools[param].add(take_sample(x, rank))

    def _sample(self, param: Param, x: Tensor) -> Sample:
        if self._last is None or self._last[0] is not x or self._last[1] != param.sketch_rank:
            count, length = self._shape  # some layers take all windows as one list of tokens
            windows = x.reshape(count, length, -1) if not param.experts and x.shape[:-1] == (count * length,) else x
            self._last = x, param.sketch_rank, take_sample(windows, param.sketch_rank, self._keep)
        return self._last[2]

    def _forward(self, batch: Windows) -> None:
        with suppress(_HeadReachedError):
            self._model(input_ids=torch.tensor(batch), **forward_options(self._model, None, 0))

    def _before_block(self, unit: str, block: nn.Module, args: Any, kwargs: Any) -> None:
        if self.correction and self.correction.product:
            return
        while self._positions[unit] > self._until:
            parent = getcurrent().parent
            assert parent is not None
            parent.switch()
        if self.correction:
            self.correction.before_block(unit, block, getcurrent(), args, kwargs)

    def _after_block(self, block: nn.Module, args: Any, output: Any) -> None:
        if self.correction and not self.correction.product:
            self.correction.after_block(getcurrent(), output)


class _Recorder(ObservedMatrix):
    def __init__(
        self, param: Param, prefetcher: DiskPrefetcher, backing: Backing, calibrator: SequentialCalibration
    ) -> None:
        super().__init__(param, prefetcher, backing)
        self._calibrator = calibrator

    def multiply(self, x: Tensor, bias: Tensor | None, expert: int | None) -> Tensor:
        correction = self._calibrator.correction
        if correction and correction.product:
            return correction.product(self.param, expert, x, bias, partial(super().multiply, x, bias, expert))
        record = partial(self._calibrator.record, self.param, expert, x)
        if self.param.role == "head":
            record()
            raise _HeadReachedError
        y = self.multiply_beside(x, bias, expert, [record])
        if correction:
            correction.after_product(self.param, getcurrent(), y)
        return y
