"""Any other accelerator that torch knows, such as XPU or MPS, on the portable path."""

import torch

from snugfit.backends.backend import Backend


class Generic(Backend):
    def __init__(self, kind: str) -> None:
        super().__init__(kind)
        self.collective = torch.distributed.Backend.default_device_backend_map.get(kind)

    def memory(self, device: torch.device) -> tuple[int, int]:
        if hasattr(self.module, "mem_get_info"):
            return super().memory(device)
        if hasattr(self.module, "recommended_max_memory"):  # MPS, which shares the host's memory
            total = self.module.recommended_max_memory()
            return max(total - self.allocated_bytes(device), 0), total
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
