"""Activation-aware scaling: one scale for each input channel, divided out of the weights before rounding.

A channel with large inputs gets finer steps, as in AWQ (arXiv 2306.00978), and one with large weights stops
stretching its groups' ranges, as in SINQ (arXiv 2509.22944).
"""

import torch
from torch import Tensor

INPUT_POWER = 0.175
WEIGHT_POWER = 0.25


def column_squares(rows: Tensor) -> Tensor:
    return sum((some.square().sum(0) for some in rows.split(32)), rows.new_zeros(())).cpu().double()


def channel_scales(weights: Tensor, inputs: Tensor) -> Tensor:
    """From the mean squares of each channel's weights and inputs. The scaled weights are of size about 1."""
    level = weights.mean()
    if not level:
        return torch.ones(len(weights))
    by_weight = (weights / level + 1e-4) ** WEIGHT_POWER
    return (level.sqrt() * by_weight / (inputs / inputs.median() + 1e-3) ** INPUT_POWER).float()
