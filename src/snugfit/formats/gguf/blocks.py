"""Takes GGUF's blocks apart into codes and scales, as in ggml-common.h. The gguf library gives only floats."""

from collections.abc import Callable

import torch
from torch import Tensor

from snugfit.formats.quantized.floats import mxfp4_grid
from snugfit.io.number_formats import power_of_two
from snugfit.quant.packed import Grid
from snugfit.quant.scales import decode_scales
from snugfit.spec.gguf_types import READ_TYPES
from snugfit.spec.scheme import Scheme

Parts = tuple[Tensor, ...]  # codes, scales, and perhaps zero-points or mins, and block scales


def decode(data: Tensor, kind: str, cols: int) -> Grid:
    """`data` is [rows, bytes]. The result is in the scheme that READ_TYPES has for `kind`."""
    scheme, (read, sizes), rows = READ_TYPES[kind], _LAYOUTS[kind], len(data)
    codes, scales, zeros, units = (*read(scheme, *data.view(-1, sum(sizes)).split(sizes, 1)), None, None)[:4]
    assert codes is not None
    assert scales is not None
    codes, scales = codes.reshape(rows, cols), scales.reshape(rows, -1).float()
    if kind == "MXFP4":
        return mxfp4_grid(codes, scales)
    units = torch.full((rows, 1), 0.5) if kind == "NVFP4" else units  # its levels are doubled
    zeros = torch.zeros_like(scales) if zeros is None else zeros.reshape(rows, -1).float()
    return Grid(codes, scales, zeros, None if units is None else units.view(rows, -1, 1 + scheme.mins))


def _fields(data: Tensor, width: int, apart: int) -> Tensor:
    """Each byte holds values that are so far `apart`, the first in its lowest bits."""
    runs = data.unflatten(-1, (-1, apart))
    return torch.stack([runs >> shift & (1 << width) - 1 for shift in range(0, 8, width)], -2).flatten(-3)


def _halves(data: Tensor) -> Tensor:
    return data.reshape(-1).clone().view(torch.float16).float().view(len(data), -1)


def _small_codes(*planes: Tensor) -> Tensor:
    """Of 32 weights: their nibbles, perhaps after their fifth bits."""
    low = _fields(planes[-1], 4, 16)
    return low | _fields(planes[0], 1, 1) << 4 if len(planes) > 1 else low


def _symmetric(scheme: Scheme, scale: Tensor, *planes: Tensor) -> Parts:
    """A negative scale becomes the same grid, mirrored."""
    codes, scales = planes[0] ^ 128 if scheme.bits == 8 else _small_codes(*planes), _halves(scale)
    mirrored = (scales < 0).to(torch.uint8)
    return codes ^ mirrored * scheme.max_code, scales.abs(), scheme.middle_code - mirrored


def _with_offset(scheme: Scheme, scale: Tensor, offset: Tensor, *planes: Tensor) -> Parts:
    ones = torch.ones(len(scale), 1)
    return _small_codes(*planes), ones, ones, torch.cat([_halves(scale), -_halves(offset)], 1)


def _q2_k(scheme: Scheme, both: Tensor, codes: Tensor, units: Tensor) -> Parts:
    return _fields(codes, 2, 32), both & 15, both >> 4, _halves(units)


def _q3_k(scheme: Scheme, third: Tensor, low: Tensor, nibbles: Tensor, tops: Tensor, unit: Tensor) -> Parts:
    scales = (_fields(nibbles, 4, 8) | _fields(tops, 2, 4) << 4).float() - 32
    return _fields(low, 2, 32) | _fields(third, 1, 32) << 2, scales, torch.zeros_like(scales), _halves(unit)


def _q4_k(scheme: Scheme, units: Tensor, first: Tensor, last: Tensor, *planes: Tensor) -> Parts:
    """And Q5_K. The last four scales and mins have their top bits in the bytes of the first four."""
    first, codes = first.unflatten(1, (2, 4)), _fields(planes[-1], 4, 32)
    both = torch.cat([first & 63, _fields(last, 4, 4).unflatten(1, (2, 4)) | first >> 6 << 4], 2)
    return codes | _fields(planes[0], 1, 32) << 4 if len(planes) > 1 else codes, both[:, 0], both[:, 1], _halves(units)


def _q6_k(scheme: Scheme, low: Tensor, high: Tensor, signed: Tensor, unit: Tensor) -> Parts:
    scales = signed.view(torch.int8)
    return _fields(low, 4, 64) | _fields(high, 2, 32) << 4, scales, torch.zeros_like(scales), _halves(unit)


def _iq4_xs(scheme: Scheme, unit: Tensor, tops: Tensor, nibbles: Tensor, codes: Tensor) -> Parts:
    scales = (_fields(nibbles, 4, 1) | _fields(tops, 2, 1) << 4).float() - 32
    return _fields(codes, 4, 16), scales, torch.zeros_like(scales), _halves(unit)


def _nvfp4(scheme: Scheme, scales: Tensor, codes: Tensor) -> Parts:
    return _fields(codes, 4, 8), decode_scales(scales & 127, scheme) * (scales != 127)  # which is NaN


# How to read each type's block, and the bytes of its fields.
_LAYOUTS: dict[str, tuple[Callable[..., Parts], list[int]]] = {
    "Q4_0": (_symmetric, [2, 16]),
    "Q5_0": (_symmetric, [2, 4, 16]),
    "Q8_0": (_symmetric, [2, 32]),
    "Q4_1": (_with_offset, [2, 2, 16]),
    "Q5_1": (_with_offset, [2, 2, 4, 16]),
    "Q2_K": (_q2_k, [16, 64, 4]),
    "Q3_K": (_q3_k, [32, 64, 8, 4, 2]),
    "Q4_K": (_q4_k, [4, 8, 4, 128]),
    "Q5_K": (_q4_k, [4, 8, 4, 32, 128]),
    "Q6_K": (_q6_k, [128, 64, 16, 2]),
    "IQ4_XS": (_iq4_xs, [2, 2, 4, 128]),
    "IQ4_NL": (lambda _, scale, codes: (_small_codes(codes), _halves(scale)), [2, 16]),
    "MXFP4": (lambda _, scale, codes: (_small_codes(codes), power_of_two(scale)), [1, 16]),
    "NVFP4": (_nvfp4, [4, 32]),
}
