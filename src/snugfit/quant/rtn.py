"""Round-to-nearest (RTN) quantization, and what every solver shares: groups, scales and zero-points."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from snugfit.quant.packed import Grid
from snugfit.quant.scales import storable
from snugfit.spec.scheme import Scheme


def grouped(matrix: Tensor, scheme: Scheme) -> Tensor:
    """[..., cols] to [..., groups, group_cols]. Zeros fill the last group."""
    cols, width = matrix.shape[-1], scheme.group_cols(matrix.shape[-1])
    missing = scheme.group_count(cols) * width - cols
    return torch.unflatten(pad(matrix, (0, missing)) if missing else matrix, -1, (-1, width))


def extent(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's lowest and highest value, widened to include zero. [..., 1] each."""
    return groups.amin(-1, keepdim=True).clamp_(max=0), groups.amax(-1, keepdim=True).clamp_(min=0)


def cover(low: Tensor, high: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """The scale and integer zero-point of the grid from `low` to `high`."""
    if scheme.symmetry == "none":
        scales = storable((high - low) / scheme.max_code, scheme)
        return scales, (-low / scales).round_().clamp_(0, scheme.max_code)
    # One side has a step more than the other. A signed grid gives it to the side that reaches further.
    zeros = scheme.middle_code - ((high > -low) & (scheme.symmetry == "signed")).float()
    return storable(torch.maximum(-low / zeros, high / (scheme.max_code - zeros)), scheme), zeros


def snap(groups: Tensor, scales: Tensor, zeros: Tensor, scheme: Scheme, cols: int) -> Grid:
    """Each value's nearest code."""
    codes = torch.addcmul(zeros, groups, scales.reciprocal()).round_().clamp_(0, scheme.max_code)
    return Grid(codes.to(torch.uint8).flatten(1)[:, :cols], scales.squeeze(-1), zeros.squeeze(-1))


def round_to_nearest(weight: Tensor, scheme: Scheme) -> Grid:
    groups = grouped(weight, scheme)
    return snap(groups, *cover(*extent(groups), scheme), scheme, weight.shape[1])
