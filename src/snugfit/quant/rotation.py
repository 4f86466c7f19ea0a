"""A Hadamard rotation of each run of columns, which spreads large weights and large inputs over their neighbours.

It is the incoherence processing of QuIP# (arXiv 2402.04396), within one group, so that it costs six additions an input.
"""

from functools import cache

import torch
from torch import Tensor

from snugfit.spec.scheme import ROTATED_COLS


def rotate(values: Tensor) -> Tensor:
    """[..., cols] floats. It is its own inverse. Columns past the last whole run stay as they are."""
    whole = values.shape[-1] // ROTATED_COLS * ROTATED_COLS
    with torch.autocast(values.device.type, enabled=False):
        runs = values[..., :whole].reshape(-1, ROTATED_COLS) @ _hadamard(values.device).to(values.dtype)
    mixed = runs.view(*values.shape[:-1], whole)
    return mixed if whole == values.shape[-1] else torch.cat([mixed, values[..., whole:]], -1)


def random_signs(count: int) -> Tensor:
    """For the channel scales. Without them the rotation would gather a run of like values into one."""
    return torch.randint(2, (count,), generator=torch.Generator().manual_seed(0), device="cpu") * 2.0 - 1


@cache
def _hadamard(device: torch.device) -> Tensor:
    signs = [[(-1) ** (row & col).bit_count() for col in range(ROTATED_COLS)] for row in range(ROTATED_COLS)]
    with torch.inference_mode(False):
        return torch.tensor(signs, dtype=torch.float32, device=device).div_(ROTATED_COLS**0.5)
