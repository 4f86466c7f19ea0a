"""The one place where a kernel is launched."""

from functools import cache
from typing import Any

import torch
from torch import Tensor


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """On the device of the first argument. Triton itself would use the current one."""
    with torch.accelerator.device_index(arguments[0].device.index):
        kernel[grid](*arguments, **constants)


def has_tensor_cores(x: Tensor) -> bool:
    """Whether Triton multiplies such tensors on them. It does from Ampere on, and we ask for that only in 16 bits."""
    return x.itemsize == 2 and _capability(x.device) >= 8


@cache
def _capability(device: torch.device) -> int:
    """Triton's interpreter, on any other device, stands for a recent GPU."""
    major: int = getattr(torch.get_device_module(device), "get_device_capability", lambda _: (9, 0))(device)[0]
    return major


def power_of_two(least: int) -> int:
    """The sizes of a kernel's blocks must be such."""
    return 1 << (least - 1).bit_length()
