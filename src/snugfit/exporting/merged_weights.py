"""A model's weights with its adapter merged, a run of consecutive rows at a time, dense or quantized."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from snugfit.backends.registry import CPU
from snugfit.exporting.report import Loss
from snugfit.formats.huggingface.reader import Checkpoint
from snugfit.formats.peft.tensors import AdapterReader
from snugfit.formats.stored.reader import Store
from snugfit.planner.memory import EXPORT_RUN_WEIGHTS
from snugfit.quant.packed import Grid
from snugfit.quant.ranges import search_grid
from snugfit.quant.regrid import holds, regrid
from snugfit.spec.anatomy import Param
from snugfit.spec.errors import InputError
from snugfit.spec.scheme import CHUNK_COLS, Scheme
from snugfit.spec.tuning import Adapter
from snugfit.system.host import release_memory
from snugfit.weights.lora import LoraBranch

# Small allocations fragment glibc's heap between runs of rows, so without trimming it would grow with the model.
TRIM_WEIGHTS = 8 * EXPORT_RUN_WEIGHTS


@dataclass(frozen=True)
class Form:
    """A quantized type of an export format, such as Q4_0."""

    name: str
    scheme: Scheme
    decode: Callable[[Grid], Tensor]  # the values that its runtime will see


@dataclass(frozen=True)
class _Run:
    values: Tensor  # [rows, cols] float32
    grid: Grid | None = None  # as it is stored
    update: float = 0.0  # the sum of the squares of what the adapter added


class Weights:
    """Takes params with their stored schemes. `losses` has the error of each tensor that has been read."""

    def __init__(
        self, reader: Store | Checkpoint, adapter: Adapter | None, advance: Callable[[int], None], solved: Store | None
    ) -> None:
        """`solved` has the same matrices, quantized already to the forms that will be asked for."""
        self._solved = solved
        self._reader, self._advance, self._layers = reader, advance, adapter.layers if adapter else {}
        self._merged = {*adapter.layers, *adapter.overrides} if adapter else set()
        self._verified: set[str] = set()
        self._untrimmed = 0  # weights
        self._read_lora: Callable[[Param], LoraBranch] | None = None
        if adapter:
            self._read_lora = lru_cache(1)(partial(AdapterReader(adapter, reader).read, device=CPU))
        self.losses: dict[str, Loss] = {}

    def state(self) -> dict[str, Any]:
        return {name: asdict(loss) for name, loss in self.losses.items()}

    def restore(self, state: dict[str, Any]) -> None:
        self.losses = {name: Loss(**loss) for name, loss in state.items()}

    def dense(self, param: Param, expert: int | None, rows: range) -> Iterator[Tensor]:
        """Yields rows in the param's dtype, as the checkpoint writer's `Read`."""
        reason = "an adapter is merged" if param.name in self._merged else f"{param.dtype} has too few digits for them"
        loss = self.losses.setdefault(param.name, Loss("rounded", param.dtype, reason))
        for run in self._runs(param, expert, rows):
            written = run.values.to(getattr(torch, param.dtype))
            if written.is_floating_point() and written.dtype != run.values.dtype:
                finite = run.values.isfinite()  # some masks hold infinity on purpose
                if not torch.equal(finite, written.isfinite()):
                    raise InputError(f"{param.name} overflows {param.dtype}. Use --dtype bfloat16 or float32.")
                loss.add(run.values.where(finite, 0), written.where(finite, 0), run.update)
            yield written

    def grids(self, param: Param, expert: int | None, rows: range, form: Form) -> Iterator[Grid]:
        """Yields the solved codes, or the stored ones if `form` can hold them, or else quantizes uncalibrated."""
        kept = param.scheme if not self._solved and keeps(param, form.scheme, param.name in self._merged) else None
        loss = self.losses.setdefault(param.name, self._loss(param, form, bool(kept)))
        start, as_solved = rows.start, replace(param, scheme=form.scheme)
        if self._solved and param.name not in self._verified:
            self._solved.verify(as_solved)
        for run in self._runs(param, expert, rows):
            if self._solved:
                grid = self._solved.read_grid(as_solved, expert, start, start := start + len(run.values))[0]
            elif kept and run.grid:
                grid = regrid(run.grid, kept, form.scheme)
            else:
                grid = search_grid(run.values, torch.ones(param.cols), form.scheme)
            if not grid.scales.isfinite().all():
                raise InputError(f"{param.name} holds values too large to quantize.")
            loss.add(run.values, form.decode(grid), run.update)
            yield grid

    def _loss(self, param: Param, form: Form, kept: bool) -> Loss:
        if kept:
            return Loss("rounded", form.name, "it has fewer digits for scales or zero-points")
        if param.scheme is None:
            return Loss("quantized", form.name, "the model has them dense")
        if param.name in self._merged:
            return Loss("requantized", form.name, "an adapter is merged")
        cause = "has no scales for input channels" if param.scheme.channel_scales else "cannot hold their grid"
        return Loss("requantized", form.name, f"it {cause}")

    def _runs(self, param: Param, expert: int | None, rows: range) -> Iterator[_Run]:
        if isinstance(self._reader, Store) and param.name not in self._verified:
            self._reader.verify(param)
        self._verified.add(param.name)
        if len(param.shape) not in (2, 3) or "float" not in param.dtype or not param.count:
            yield self._checked(param, _Run(self._reader.read(_widened(param))))
            return
        step = max(EXPORT_RUN_WEIGHTS // param.cols // CHUNK_COLS, 1) * CHUNK_COLS
        for each in (expert,) if rows else param.each_expert():
            wanted = rows or range(param.rows)
            for start in wanted[::step]:
                yield self._checked(param, self._merge(param, each, start, min(start + step, wanted.stop)))

    def _checked(self, param: Param, run: _Run) -> _Run:
        if run.values.is_floating_point() and run.values.sum().isnan() and run.values.isnan().any():
            raise InputError(f"{param.name} holds NaN.")
        self._advance(run.values.numel())
        self._untrimmed += run.values.numel()
        if self._untrimmed >= TRIM_WEIGHTS:
            self._untrimmed = 0
            release_memory()
        return run

    def _merge(self, param: Param, expert: int | None, start: int, stop: int) -> _Run:
        run = self._read(param, expert, start, stop)
        if self._read_lora is None or param.name not in self._layers:
            return run
        merged = self._read_lora(param).merged(run.values, expert, slice(start, stop))
        return _Run(merged, None, float((merged - run.values).norm()) ** 2)

    def _read(self, param: Param, expert: int | None, start: int, stop: int) -> _Run:
        if isinstance(self._reader, Checkpoint):
            return _Run(self._reader.read_rows(_widened(param), expert, start, stop))
        if not self._reader.has_codes(param):
            return _Run(self._reader.read_rows(param, expert, start, stop))
        grid, values = self._reader.read_grid(param, expert, start, stop)
        return _Run(values, grid)


def keeps(param: Param, scheme: Scheme, merged: bool) -> bool:
    """Whether the matrix can go into `scheme` with the codes that it has."""
    return param.scheme is not None and not merged and holds(scheme, param.scheme, param.cols)


def _widened(param: Param) -> Param:
    """Reading in float32 means that nothing is rounded before the error is measured."""
    return replace(param, dtype="float32") if "float" in param.dtype else param
