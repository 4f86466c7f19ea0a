"""Packs existing codes into GGUF's blocks. The gguf library can only quantize from floats, and not to the K types."""

from functools import partial

import torch
from torch import Tensor

from snugfit.exporting.merged_weights import Form
from snugfit.quant.packed import Grid
from snugfit.spec.gguf_types import MXFP4, TYPES
from snugfit.spec.scheme import Scheme

BLOCK_COLS = 32  # of the smallest types


def _decode(scheme: Scheme, grid: Grid) -> Tensor:
    if not scheme.float_zeros:
        return grid.dequantize(scheme)
    codes = grid.codes.unflatten(1, (-1, BLOCK_COLS))
    return torch.addcmul(_offsets(grid).float()[..., None], codes.float(), grid.scales[..., None]).flatten(1)


def _offsets(grid: Grid) -> Tensor:
    return (-grid.zeros * grid.scales).half()


_SCHEMES = TYPES | {f"Q{bits}_1": Scheme(bits, BLOCK_COLS, float_zeros=True) for bits in (4, 5)}
FORMS = {name: Form(name, scheme, partial(_decode, scheme)) for name, scheme in _SCHEMES.items()}
AFFINE_FORMS = tuple(FORMS[name] for name in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"))  # smallest first


def encode(grid: Grid, scheme: Scheme) -> Tensor:
    """Returns [rows, bytes]."""
    codes = grid.codes.unflatten(1, (-1, scheme.block_size or BLOCK_COLS))
    fields = _large_block(grid, codes, scheme) if scheme.block_size else _small_block(grid, codes, scheme)
    as_bytes = (field.reshape(-1).contiguous().view(torch.uint8).view(*codes.shape[:2], -1) for field in fields)
    return torch.cat([*as_bytes], 2).flatten(1)


def _small_block(grid: Grid, codes: Tensor, scheme: Scheme) -> list[Tensor]:
    """Its scale, its offset (Q4_1, Q5_1), its fifth bits (Q5), then its codes."""
    if scheme == MXFP4:
        assert grid.block_scales is not None
        fields = [((grid.scales * grid.block_scales[..., 0]).log2() + 128).clamp_(min=0).to(torch.uint8)]
    elif scheme.float_zeros:
        fields = [grid.scales.half(), _offsets(grid)]
    elif scheme.levels:
        fields = [grid.scales.half()]
    else:
        mirrored = grid.zeros != scheme.middle_code
        codes = codes ^ (mirrored.to(torch.uint8) * scheme.max_code)[..., None]  # max_code - code
        fields = [torch.where(mirrored, -grid.scales, grid.scales).half()]
    if scheme.bits == 5:
        fields.append(_packed(codes >> 4, 1, 1))
    return [*fields, codes ^ 128 if scheme.bits == 8 else _packed(codes, 4, 16)]


def _large_block(grid: Grid, codes: Tensor, scheme: Scheme) -> list[Tensor]:
    """Of 256 weights, as in ggml-common.h."""
    assert grid.block_scales is not None
    units, scales = grid.block_scales.half(), grid.scales.reshape(*codes.shape[:2], -1).to(torch.int8)
    if scheme.mins:  # Q4_K and Q5_K. The last four scales and mins lend their top bits to the first four.
        both = torch.stack([scales.view(torch.uint8), grid.zeros.reshape(scales.shape).to(torch.uint8)], 2)
        first, last = both[..., :4], both[..., 4:]
        fifth = [_packed(codes >> 4, 1, 32)] * (scheme.bits == 5)
        return [units, first | last >> 4 << 6, _packed(last.flatten(2), 4, 4), *fifth, _packed(codes, 4, 32)]
    if scheme.bits == 6:
        return [_packed(codes, 4, 64), _packed(codes >> 4, 2, 32), scales, units]
    six = (scales + 32).view(torch.uint8)
    if scheme.bits == 3:
        return [_packed(codes >> 2, 1, 32), _packed(codes, 2, 32), _packed(six, 4, 8), _packed(six >> 4, 2, 4), units]
    return [units, _packed(six >> 4, 2, 1), _packed(six, 4, 1), _packed(codes, 4, 16)]  # IQ4_XS


def _packed(values: Tensor, width: int, apart: int) -> Tensor:
    """The low `width` bits of each. A byte holds values that are so far `apart`, the first in its lowest bits."""
    fields = (values & (1 << width) - 1).unflatten(-1, (-1, 8 // width, apart))
    shifts = torch.arange(0, 8, width, dtype=torch.uint8)[:, None]
    return torch.sum(fields << shifts, -2, dtype=torch.uint8)
