"""Any other accelerator that torch knows, such as XPU or MPS, on the portable path."""

import torch

from snugfit.backends.backend import Backend
from snugfit.system import host

SHARED_SHARE = 0.75  # of the host's free memory, for a device that has none of its own


class Generic(Backend):
    def __init__(self, kind: str) -> None:
        super().__init__(kind)
        self.shares_host_memory = hasattr(self.module, "recommended_max_memory")  # MPS
        self.collective = torch.distributed.Backend.default_device_backend_map.get(kind)

    def memory(self, device: torch.device) -> tuple[int, int]:
        if hasattr(self.module, "mem_get_info"):
            return super().memory(device)
        if self.shares_host_memory:
            total = self.module.recommended_max_memory()
            return min(max(total - self.allocated_bytes(device), 0), int(SHARED_SHARE * host.free_bytes())), total
        return torch.accelerator.get_memory_info(device)

    def allocated_bytes(self, device: torch.device) -> int:
        if hasattr(self.module, "current_allocated_memory"):
            return int(self.module.current_allocated_memory())
        return torch.accelerator.memory_allocated(device)

    def peak_bytes(self, device: torch.device) -> int:
        if hasattr(self.module, "driver_allocated_memory"):  # MPS keeps no peak, but its pool seldom shrinks
            return int(self.module.driver_allocated_memory())
        return torch.accelerator.max_memory_allocated(device)

    def synchronize(self, device: torch.device) -> None:
        torch.accelerator.synchronize(device)

    def _has_bfloat16(self, device: torch.device) -> bool:
        try:
            ones = torch.ones(8, 8, dtype=torch.bfloat16, device=device)
            return float((ones @ ones)[0, 0]) == 8
        except (RuntimeError, TypeError):
            return False
