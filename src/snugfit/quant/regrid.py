"""Lossless conversion of quantized weights to another scheme that can represent all their values."""

import torch

from snugfit.quant.packed import Grid
from snugfit.spec.scheme import Scheme
from snugfit.spec.sizes import ceil_div


def holds(wanted: Scheme, stored: Scheme, cols: int) -> bool:
    """Whether `wanted` represents every value of `stored`, apart from the precision of scales."""
    if not (wanted.affine and stored.affine):
        return wanted == stored
    whole_groups = stored.group_cols(cols) >= cols or not stored.group_cols(cols) % wanted.group_cols(cols)
    if stored.channel_scales or not whole_groups or (stored.float_zeros and not wanted.float_zeros):
        return False
    if stored.bits != wanted.bits:
        return stored.bits < wanted.bits  # one more bit has room for any zero-point
    return wanted.symmetry == "none" or stored.symmetry in ("strict", wanted.symmetry)


def regrid(grid: Grid, stored: Scheme, wanted: Scheme) -> Grid:
    """For a scheme that `holds` the stored one."""
    if stored == wanted:
        return grid
    cols = grid.codes.shape[1]
    width = wanted.group_cols(cols)
    groups = torch.arange(ceil_div(cols, width)) * width // stored.group_cols(cols)
    scales, zeros = grid.scales[:, groups], grid.zeros[:, groups]
    if stored.bits == wanted.bits or wanted.symmetry == "none":
        return Grid(grid.codes, scales, zeros)
    shifts = (wanted.middle_code - zeros).to(torch.uint8).repeat_interleave(width, 1)[:, :cols]
    return Grid(grid.codes + shifts, scales, torch.full_like(zeros, wanted.middle_code))
