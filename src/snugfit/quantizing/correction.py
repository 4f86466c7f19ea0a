"""Error correction for `best`: a layer that adds to the residual stream also undoes the errors that are in it so far.

As in Qronos (arXiv 2505.11695) and GPTAQ (arXiv 2504.02692), the calibration text runs through the quantized model
too, and the layer is solved to give the original's results from the quantized model's inputs. Here those results are
the residual stream after the layer, since matching only the layer's own output gains little.

The quantized model has no forward pass of its own. Each block is called again, with the quantized model's hidden
states, and stopped at the layer that is to be solved. All activations wait on disk.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from math import prod
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.formats.stored.reader import written_slabs
from snugfit.io.safetensors import open_safetensors
from snugfit.io.spill import Spill, Spilled
from snugfit.io.tensors import FileTensor
from snugfit.kernels import dispatch
from snugfit.modeling.skeleton import quiet
from snugfit.quant.solver import Shortfall
from snugfit.quant.statistics import Statistics, take_sample, token_weights
from snugfit.quantizing.host_products import add_product
from snugfit.spec.anatomy import Anatomy, Param
from snugfit.spec.sizes import ceil_div
from snugfit.system.host import release_memory
from snugfit.system.workers import Workers, torch_threads

BAND_WEIGHTS, JOB_COLS = 2**22, 384  # of a matrix's shortfall, summed at a time and in one job
OUTLIER = 2.0  # times the median of the tokens' misses
SAMPLED_ROWS = 48  # from which the share of chance in a correction is judged
TOLERANCE = 0.03  # of a layer's output, by which the block's may differ from a plain sum

Load = Callable[[], Tensor]
# In place of a matrix's product with x. It is given that product with the original weights too, as a function.
Product = Callable[[Param, int | None, Tensor, Tensor | None, Callable[[], Tensor]], Tensor]


class _LayerReachedError(Exception):
    """The rest of the block is not needed yet."""


@dataclass
class _Call:
    """Of a block in the original model, for one batch."""

    hidden: Spilled
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: dict[str, Spilled] = field(default_factory=dict)  # of the layers that may add to the residual stream
    products: dict[tuple[str, int | None], Spilled] = field(default_factory=dict)  # in the quantized model
    output: Tensor | None = None


class ErrorCorrection:
    """`spill` lasts for one block, and `carried` for all of them."""

    def __init__(self, anatomy: Anatomy, workers: Workers, spill: Spill, carried: Spill) -> None:
        """The anatomy has the schemes to be written."""
        self.product: Product | None = None  # set while a block is being called again
        self._anatomy, self._workers, self._spill, self._carried = anatomy, workers, spill, carried
        self._params = {param.name: param for param in anatomy.matrices}
        self._blocks: dict[str, nn.Module] = {}
        self._calls: dict[str, dict[object, _Call]] = defaultdict(dict)  # by block and by batch
        self._hidden: dict[object, Spilled] = {}  # of the quantized model, before the current block
        self._latest: dict[object, _Call] = {}
        # Blocks that cannot be called again, such as those that share state.
        self._irregular = set(anatomy.blocks if anatomy.joined else ())
        self._scales: dict[str, float] = {}  # by which the residual stream takes each layer's output

    def before_block(self, unit: str, block: nn.Module, batch: object, args: Any, kwargs: Any) -> None:
        """The original model is about to call it."""
        if not (args and isinstance(args[0], Tensor)) or batch in self._calls[unit]:
            self._irregular.add(unit)
            return
        if (latest := self._latest.get(batch)) is None or latest.output is not args[0]:
            self._hidden.pop(batch, None)  # the model has done something between the blocks, so errors start afresh
        self._blocks[unit] = block
        self._latest[batch] = self._calls[unit][batch] = _Call(self._spill.put(args[0]), args[1:], kwargs)

    def after_block(self, batch: object, output: Any) -> None:
        if call := self._latest.get(batch):
            call.output = _first(output)

    def after_product(self, param: Param, batch: object, y: Tensor) -> None:
        call = self._calls[param.unit].get(batch)
        if call and _like_hidden(param, y, call):
            if param.name in call.outputs:
                self._irregular.add(param.unit)
            call.outputs[param.name] = self._spill.put(y.reshape(call.hidden.shape))

    def find_layers(self, unit: str) -> None:
        """Once the original has run that block: which layers' outputs it adds to its input, times one same factor."""
        self._scales, calls = {}, [*self._calls[unit].values()]
        if unit in self._irregular or not calls or calls[0].output is None:
            return
        added = _noise(calls[0].hidden.shape)
        base = self._probe(unit, calls[0], None, added * 0)
        if base.shape != added.shape or not _is_near(self._probe(unit, calls[0], None, added) - base, added):
            return
        for name in (name for name in calls[0].outputs if all(name in call.outputs for call in calls)):
            change = self._probe(unit, calls[0], name, added * 0) - base
            scale = float((change * added).sum() / added.square().sum())
            usual = next(iter(self._scales.values()), scale)
            if _is_near(change, usual * added):
                self._scales[name] = usual

    def corrects(self, param: Param) -> bool:
        return param.name in self._scales

    def observe(self, param: Param, path: Path) -> tuple[Statistics, Shortfall]:
        """The layer's inputs in the quantized model, and its shortfall. The file has the matrices before it."""
        statistics, misses = Statistics(param.cols, param.sketch_rank), []

        def reached(x: Tensor, miss: Tensor) -> None:
            statistics.add(take_sample(x, param.sketch_rank, self._spill.keep))
            _damp_outliers(miss.view(-1, param.rows)).mul_(token_weights(x))
            misses.append(self._spill.keep(miss.bfloat16()))

        for batch in self._calls[param.unit]:
            with suppress(_LayerReachedError):
                self._run(param.unit, batch, path, param, reached)
            release_memory()
        return statistics, self._shortfall(param, statistics.inputs, misses)

    def _shortfall(self, param: Param, inputs: list[Load], misses: list[Load]) -> Shortfall:
        def summed(rows: int, select: Callable[[Tensor], Tensor]) -> Tensor:
            band = torch.zeros(rows, param.cols)
            for load, miss in zip(inputs, misses, strict=True):
                own, pairs = select(miss()), zip(band.split(JOB_COLS, 1), load().split(JOB_COLS, 1), strict=True)
                self._workers.run(partial(add_product, total, own.flatten(0, -2), x) for total, x in pairs)
            return band

        def sampled(miss: Tensor) -> Tensor:
            some = miss[..., :: ceil_div(param.rows, SAMPLED_ROWS)]
            return torch.cat([some, torch.stack([window * next(signs) for window in some])], -1)

        def read(start: int, stop: int) -> Tensor:
            self._spill.read(offset + 4 * start * param.cols, rows := torch.empty(stop - start, param.cols))
            return rows

        offset, signs = self._spill.reserve(4 * param.count), cycle((1, -1))
        for start, stop in param.slabs(max(BAND_WEIGHTS // param.cols, 1)):
            band = summed(stop - start, itemgetter((..., slice(start, stop))))
            self._spill.write(offset + 4 * start * param.cols, band)
            del band
        count = ceil_div(param.rows, ceil_div(param.rows, SAMPLED_ROWS))
        return Shortfall(read, *summed(2 * count, sampled).chunk(2))

    def finish(self, unit: str, path: Path) -> None:
        """Runs the quantized model through a block whose file is whole."""
        for batch in self._calls[unit] if self._scales else ():
            hidden = self._run(unit, batch, path, None, None).contiguous()
            if (old := self._hidden.get(batch)) and (old.shape, old.dtype) == (tuple(hidden.shape), hidden.dtype):
                self._carried.write(old.offset, hidden)
            else:
                self._hidden[batch] = self._carried.put(hidden)
            release_memory()
        if not self._scales:
            self._hidden.clear()
        del self._calls[unit]
        self._scales = {}

    def _run(
        self, unit: str, batch: object, path: Path, last: Param | None, reached: Callable[[Tensor, Tensor], None] | None
    ) -> Tensor:
        """The quantized block, up to the layer `last`. `reached` gets that one's input, and what its output lacks."""
        call = self._calls[unit][batch]
        hidden = self._spill.get(call.hidden)
        # Between the two residual streams.
        gap = hidden.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        if batch in self._hidden:
            hidden = self._carried.get(self._hidden[batch])
        gap -= hidden
        order, met, written = [*self._params], set(), open_safetensors(path)

        def product(
            param: Param, expert: int | None, x: Tensor, bias: Tensor | None, dense: Callable[[], Tensor]
        ) -> Tensor:
            key = param.name, expert
            if param.unit != unit or (last and order.index(param.name) >= order.index(last.name)):
                y = dense()
            elif key in call.products and key not in met:
                y = self._spill.get(call.products[key])
            else:
                y = self._quantized_product(self._params[param.name], expert, x, bias, written)
                if last and key not in met:
                    call.products[key] = self._spill.put(y)
            met.add(key)
            if scale := self._scales.get(param.name):
                gap.add_(self._spill.get(call.outputs[param.name]), alpha=scale).sub_(y.view_as(gap), alpha=scale)
                if reached and last and param.name == last.name:
                    reached(x.reshape(*gap.shape[:-1], -1), gap.div_(scale))
                    raise _LayerReachedError
            return y

        with self._replacing(product):
            return _first(self._blocks[unit](hidden, *call.args, **call.kwargs))

    def _quantized_product(
        self, param: Param, expert: int | None, x: Tensor, bias: Tensor | None, written: Mapping[str, FileTensor]
    ) -> Tensor:
        y, start = x.new_empty((*x.shape[:-1], param.rows)), 0
        with torch_threads(self._workers.count):  # the kernel gives the same result for any count
            for slab in written_slabs(written, param, expert):
                y[..., start : start + slab.rows] = dispatch.matmul(x, slab)
                start += slab.rows
        return y if bias is None else y.add_(bias)

    def _probe(self, unit: str, call: _Call, chosen: str | None, hidden: Tensor) -> Tensor:
        """The block's output if every product gave zeros, but the `chosen` one noise."""

        def product(param: Param, expert: int | None, x: Tensor, *_: object) -> Tensor:
            shape = (*x.shape[:-1], param.rows)
            return _noise(shape).to(x.dtype) if param.name == chosen else x.new_zeros(shape)

        with self._replacing(product):
            return _first(
                self._blocks[unit](hidden.to(call.hidden.dtype, copy=True), *call.args, **call.kwargs)
            ).float()

    @contextmanager
    def _replacing(self, product: Product) -> Iterator[None]:
        self.product = product
        try:
            with torch.no_grad(), quiet():
                yield
        finally:
            self.product = None


def _damp_outliers(misses: Tensor) -> Tensor:
    """Of [tokens, size], in place. The further a token's miss is beyond the usual, the less of it is left.

    A token with massive activations misses by far more than all the others together, yet by little of its own size, and
    the norms divide by that. Least squares would wreck the layer to undo it.
    """
    sizes = misses.norm(dim=1, keepdim=True)
    return misses.mul_((OUTLIER * sizes.median() / sizes.clamp(min=1e-30)).clamp_(max=1).square_())


def _is_near(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).norm() < TOLERANCE * expected.norm())


def _like_hidden(param: Param, y: Tensor, call: _Call) -> bool:
    """Some layers take all windows as one list of tokens."""
    *tokens, size = call.hidden.shape
    return not param.experts and y.shape in ((*tokens, size), (prod(tokens), size))


def _first(output: Any) -> Tensor:
    first: Tensor = output[0] if isinstance(output, tuple | list) else output
    return first


def _noise(shape: tuple[int, ...]) -> Tensor:
    """Its size differs from token to token, so that no norm can leave it as it is."""
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    noise.view(-1, shape[-1])[::2] *= 4
    return noise
