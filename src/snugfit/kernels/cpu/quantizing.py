"""The compiled routines for quantizing a model. Each call releases the GIL, and runs on its caller's thread alone."""

from contextlib import suppress
from functools import cache
from typing import get_args

import torch
from torch import Tensor

from snugfit.kernels.cpu.native import DTYPES, INSTRUCTION_SETS
from snugfit.quant.packed import Grid
from snugfit.quant.ranges import end_levels, nearest, shrinks
from snugfit.quant.scales import SMALLEST_SCALE, scale_range, smallest_step
from snugfit.quant.stage import Stage
from snugfit.quant.stage import round_stage as plain_round_stage
from snugfit.spec.levels import MANTISSA_BITS
from snugfit.spec.scheme import Scheme, Symmetry
from snugfit.spec.sizes import ceil_div

with suppress(ImportError):
    from snugfit.kernels.cpu import _native


LEVEL_PLACES = 512  # as in csrc/quantizing.h


def round_stage(weight: Tensor, shifts: Tensor, stage: Stage, grid: Grid, scheme: Scheme) -> float:
    """As `round_stage` in quant/stage.py, which also takes what the compiled routine cannot."""
    if not INSTRUCTION_SETS or (described := _describe(scheme)) is None:
        return plain_round_stage(weight, shifts, stage, grid, scheme)
    (rows, cols), size = weight.shape, len(stage.columns)
    width, groups, block = scheme.group_cols(cols), scheme.group_count(cols), scheme.block_cols(cols)
    blocks = ceil_div(cols, block)
    addresses = (
        _address(weight, (rows, cols)),
        _address(shifts, (size, rows)),
        _address(stage.columns, (size,), torch.int64),
        _address(stage.carry, (size, size)),
        _address(stage.costs, (size,)),
        _address(grid.codes, (rows, cols), torch.uint8),
        _address(grid.scales, (rows, groups)),
        _address(grid.zeros, (rows, groups)),
        0 if grid.block_scales is None else _address(grid.block_scales, (rows, blocks, 1 + scheme.mins)),
    )
    sizes = rows, cols, width, groups, block // width, blocks
    return _native.round_stage(addresses, sizes, size, stage.searches, described[0])


def _address(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> int:
    if not (tensor.is_cpu and tensor.is_contiguous() and tensor.shape == shape and tensor.dtype == dtype):
        raise ValueError(f"the kernel needs a contiguous {dtype} of {shape}, not a {tensor.dtype} of {tensor.shape}")
    return tensor.data_ptr()


@cache
def _describe(scheme: Scheme) -> tuple[tuple[float, ...], list[Tensor]] | None:
    """The scheme as the routine takes it, and the tensors that this points into. Levels must be whole numbers."""
    if any(level != int(level) for level in scheme.table):
        return None
    tensors = [torch.tensor(shrinks(scheme), dtype=torch.float32, device="cpu")]
    if scheme.table:
        places = (torch.arange(LEVEL_PLACES, dtype=torch.float32, device="cpu") - LEVEL_PLACES / 2 + 0.5) / 2
        one = places.new_ones(1)
        codes, levels = nearest(places, one, one, one, scheme)
        tensors += [levels, codes.to(torch.uint8)]
    addresses = [*(tensor.data_ptr() for tensor in tensors), 0, 0][:3]
    if scheme.scale_type == "float16":
        scales = 7 if scheme.short_scales else 10, -1e6 if scheme.levels else SMALLEST_SCALE, 1e6, SMALLEST_SCALE
    else:
        scales = MANTISSA_BITS.get(scheme.scale_type, 10), *scale_range(scheme), smallest_step(scheme)
    form = len(tensors[0]), scheme.max_code, scheme.mins, get_args(Symmetry).index(scheme.symmetry)
    return (*addresses, *form, *(end_levels(scheme) if scheme.levels else (0, 0)), *scales), tensors


class Int16Inputs:
    """x of [tokens, cols], rounded once for products with many pieces of a dense weight. It needs AVX2.

    The products are off by about 0.05%, less than rounding them to bfloat16 adds.
    """

    def __init__(self, x: Tensor) -> None:
        if "avx2" not in INSTRUCTION_SETS:
            raise ValueError("this processor has no avx2 kernel")
        x = x if x.stride(1) == 1 else x.clone(memory_format=torch.contiguous_format)
        self._tokens, self._cols = x.shape
        self._packed = x.new_empty(_native.int16_input_bytes(*x.shape), dtype=torch.uint8)
        _native.int16_inputs(_rows(x), self._packed.data_ptr())

    def multiply(self, weight: Tensor, out: Tensor) -> None:
        """out = x @ weight.T"""
        if weight.shape[1] != self._cols or out.shape != (self._tokens, weight.shape[0]):
            raise ValueError(f"{tuple(out.shape)} is not the product with a {tuple(weight.shape)} weight")
        _native.int16_product(self._packed.data_ptr(), _rows(weight), False, _rows(out))

    def add_reversed(self, weight: Tensor, total: Tensor) -> None:
        """total += x @ weight, for a float32 `total`."""
        shaped = weight.shape[0] == self._cols and total.shape == (self._tokens, weight.shape[1])
        if not shaped or total.dtype != torch.float32:
            raise ValueError(f"cannot add the product with a {tuple(weight.shape)} weight to {tuple(total.shape)}")
        _native.int16_product(self._packed.data_ptr(), _rows(weight), True, _rows(total))


def _rows(matrix: Tensor) -> tuple[int, ...]:
    if not matrix.is_cpu or matrix.dtype not in DTYPES or (matrix.stride(1) != 1 and matrix.shape[1] > 1):
        raise ValueError(f"the kernel cannot take {matrix.dtype} on {matrix.device} with strides {matrix.stride()}")
    return matrix.data_ptr(), *matrix.shape, matrix.stride(0), DTYPES[matrix.dtype]
