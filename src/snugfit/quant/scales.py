"""The number types of groups' scales: which values each has, and their bytes."""

import torch
from torch import Tensor

from snugfit.spec.levels import MANTISSA_BITS
from snugfit.spec.scheme import Scheme

SMALLEST_SCALE = 2.0**-24  # float16's smallest subnormal


def scale_range(scheme: Scheme) -> tuple[float, float]:
    """The least and the most that a one-byte scale may be."""
    if mantissa := MANTISSA_BITS.get(scheme.scale_type):
        most = (2 - 2.0**-mantissa) * 2.0 ** (1 << 6 - mantissa)
        return -most, most
    count = 1 << scheme.scale_bits
    return (0, count - 1) if scheme.mins else (-count // 2, count // 2 - 1)


def smallest_step(scheme: Scheme) -> float:
    """Between two one-byte scales."""
    mantissa = MANTISSA_BITS.get(scheme.scale_type)
    return 2.0 ** (2 - (1 << 6 - mantissa) - mantissa) if mantissa else 1.0


def storable(scales: Tensor, scheme: Scheme) -> Tensor:
    """Rounded as the store will round them, so that codes are chosen for the scales that will be used."""
    if scheme.scale_type == "float16":
        scales = scales if scheme.levels else scales.clamp(min=SMALLEST_SCALE)
        return (scales.bfloat16() if scheme.short_scales else scales).half().float()
    scales = scales.clamp(*scale_range(scheme))
    if (mantissa := MANTISSA_BITS.get(scheme.scale_type)) is None:
        return scales.round()
    steps = torch.exp2(torch.frexp(scales).exponent - 1.0 - mantissa).clamp_(min=smallest_step(scheme))
    return (scales / steps).round_().mul_(steps)


def encode_scales(scales: Tensor, scheme: Scheme) -> Tensor:
    """Of `storable` values."""
    if scheme.scale_type == "float16":
        return scales.half()
    if scheme.scale_type == "int8":
        return scales.to(torch.int8).view(torch.uint8)
    sizes = decode_scales(torch.arange(128, dtype=torch.uint8, device=scales.device), scheme)
    return (torch.searchsorted(sizes, scales.abs().contiguous()) + 128 * (scales < 0)).to(torch.uint8)


def decode_scales(stored: Tensor, scheme: Scheme) -> Tensor:
    """In float32 arithmetic, which every accelerator has."""
    if scheme.scale_type == "float16":
        return stored.float()
    if scheme.scale_type == "int8":
        return stored.view(torch.int8).float()
    fields, unit = stored.float(), 1 << MANTISSA_BITS[scheme.scale_type]
    negative = (fields / 128).floor_()
    fields -= 128 * negative
    shifts = (fields / unit).floor_().sub_(1).clamp_(min=0)
    return (fields - unit * shifts) * torch.exp2(shifts) * (1 - 2 * negative) * smallest_step(scheme)
