"""Packs existing codes into GGUF's blocks of 32 weights. The gguf library can only quantize from floats."""

from functools import partial

import torch
from torch import Tensor

from snugfit.exporting.merged_weights import Form
from snugfit.quant.packed import Grid
from snugfit.spec.scheme import Scheme

BLOCK_COLS = 32


def _decode(scheme: Scheme, grid: Grid) -> Tensor:
    if not scheme.float_zeros:
        return grid.dequantize(BLOCK_COLS)
    codes = grid.codes.unflatten(1, (-1, BLOCK_COLS))
    return torch.addcmul(_offsets(grid).float()[..., None], codes.float(), grid.scales[..., None]).flatten(1)


def _offsets(grid: Grid) -> Tensor:
    return (-grid.zeros * grid.scales).half()


def _form(bits: int, offsets: bool) -> Form:
    scheme = Scheme(bits, BLOCK_COLS, float_zeros=offsets, symmetry="none" if offsets else "signed")
    return Form(f"Q{bits}_{int(offsets)}", scheme, partial(_decode, scheme))


FORMS = (_form(4, False), _form(4, True), _form(5, False), _form(5, True), _form(8, False))  # smallest first


def encode(grid: Grid, scheme: Scheme) -> Tensor:
    """Returns [rows, bytes]. A block is its scale, its offset (Q4_1, Q5_1), its fifth bits (Q5), then its codes."""
    codes = grid.codes.unflatten(1, (-1, BLOCK_COLS))
    if scheme.float_zeros:
        fields = [grid.scales.half()[..., None], _offsets(grid)[..., None]]
    else:
        mirrored = grid.zeros != scheme.middle_code
        codes = codes ^ (mirrored.to(torch.uint8) * scheme.max_code)[..., None]  # max_code - code
        fields = [torch.where(mirrored, -grid.scales, grid.scales).half()[..., None]]
    if scheme.bits == 5:
        fields.append(((codes >> 4).unflatten(2, (4, 8)) << torch.arange(8, dtype=torch.uint8)).sum(-1).to(torch.uint8))
    fields.append(codes ^ 128 if scheme.bits == 8 else codes[..., :16] & 15 | codes[..., 16:] << 4)
    return torch.cat([_bytes(field, codes) for field in fields], 2).flatten(1)


def _bytes(field: Tensor, codes: Tensor) -> Tensor:
    return field.reshape(-1).contiguous().view(torch.uint8).view(*codes.shape[:2], -1)
