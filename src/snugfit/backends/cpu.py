"""The CPU backend. Its kernel is chosen in kernels/dispatch.py, since it needs no layout of its own."""

import platform
import re
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

from snugfit.backends.backend import Backend
from snugfit.kernels.dispatch import slow_path_notice
from snugfit.system import cgroup, host


class Cpu(Backend):
    collective = "gloo"
    fuses_adamw = True
    workspace_bytes = host_bytes = 0

    def __init__(self) -> None:
        super().__init__("cpu")

    def notices(self) -> list[str]:
        return [notice] if (notice := slow_path_notice()) else []

    def model(self, device: torch.device) -> str:
        with suppress(OSError):
            if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
                return found[1]
        return platform.machine()

    def memory(self, device: torch.device) -> tuple[int, int]:
        return host.free_bytes(), min([psutil.virtual_memory().total, *(limit for limit, _ in cgroup.allowances())])

    def allocated_bytes(self, device: torch.device) -> int:
        return host.resident_bytes()

    def peak_bytes(self, device: torch.device) -> int:
        return host.peak_bytes()

    def _has_bfloat16(self, device: torch.device) -> bool:
        return True

    def synchronize(self, device: torch.device) -> None:
        pass

    def rng_state(self, device: torch.device) -> Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, device: torch.device, state: Tensor) -> None:
        torch.set_rng_state(state)
