"""The compiled routines for quantizing a model. Each call releases the GIL, and runs on its caller's thread alone."""

from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

from snugfit.kernels.cpu.native import DTYPES, INSTRUCTION_SETS
from snugfit.quant import ranges
from snugfit.quant.packed import Grid
from snugfit.spec.scheme import Scheme
from snugfit.spec.sizes import ceil_div

with suppress(ImportError):
    from snugfit.kernels.cpu import _native


def round_groups(weight: Tensor, importance: Tensor, scheme: Scheme) -> tuple[Grid, Tensor]:
    """As `ranges.round_groups`, which also takes what the compiled routine cannot. It may overwrite `weight`."""
    plain = all(t.is_cpu and t.dtype == torch.float32 and t.is_contiguous() for t in (weight, importance))
    if len(INSTRUCTION_SETS) < 2 or not plain or scheme.symmetry != "none" or scheme.short_scales:
        return ranges.round_groups(weight, importance, scheme)
    (rows, cols), shrinks = weight.shape, _shrinks(scheme.bits)
    if importance.shape != (cols,):
        raise ValueError(f"{tuple(importance.shape)} importances do not suit {cols} columns")
    group_cols = scheme.group_cols(cols)
    codes, groups = weight.new_empty((rows, cols), dtype=torch.uint8), (rows, ceil_div(cols, group_cols))
    scales, zeros = weight.new_empty(groups), weight.new_empty(groups)
    addresses = (tensor.data_ptr() for tensor in (weight, importance, shrinks, codes, scales, zeros))
    _native.round_groups(*addresses, rows, cols, group_cols, shrinks.numel(), scheme.max_code)
    return Grid(codes, scales, zeros), weight


@cache
def _shrinks(bits: int) -> Tensor:
    return torch.tensor(ranges.SHRINKS[bits], dtype=torch.float32, device="cpu")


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
