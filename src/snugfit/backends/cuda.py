"""The CUDA backend, for NVIDIA GPUs."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec

import torch
from torch import Tensor

from snugfit.backends.backend import Backend
from snugfit.backends.cuda_kernels import Tinygemm, Triton
from snugfit.kernels.device import Kernel
from snugfit.kernels.layers import Layers
from snugfit.spec.hardware import Abilities
from snugfit.spec.scheme import WIDTHS
from snugfit.spec.sizes import MIB

AMPERE = (8, 0)  # the first with bfloat16 and tinygemm
_PORTABLE = 1  # cudaHostRegisterPortable: for every device


class Cuda(Backend):
    collective = "nccl"
    socket_variable = "NCCL_SOCKET_IFNAME"
    fuses_adamw = True
    visible_variable = "CUDA_VISIBLE_DEVICES"
    graph_class = "CUDAGraph"
    allocator_variable = "PYTORCH_CUDA_ALLOC_CONF"
    # cuBLAS takes up to 32 MiB for each of two streams, and each of three pools reserves in steps of 22 MiB.
    workspace_bytes = 136 * MIB
    host_bytes = 768 * MIB  # kernels load on first use, and Triton's compiler runs in this process

    def __init__(self) -> None:
        super().__init__("cuda")
        self._tinygemm, self._triton = Tinygemm(self.is_out_of_memory), Triton(self.is_out_of_memory)

    def absence(self) -> str:
        if not torch.backends.cuda.is_built():
            return f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch."
        return "torch sees no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."

    def notices(self) -> list[str]:
        missing = "Triton is not installed, so most quantized layers take a slower path on the GPU."
        return super().notices() + ([missing] if self.count() and not find_spec("triton") else [])

    def _started_count(self) -> int:
        return torch._C._cuda_getDeviceCount()  # device_count() reads the variable again

    def versions(self) -> dict[str, str]:
        return {"CUDA": str(torch.version.cuda)} if torch.version.cuda else {}

    def _has_bfloat16(self, device: torch.device) -> bool:
        return torch.cuda.get_device_capability(device) >= AMPERE  # is_bf16_supported() counts emulation

    def release_pinned(self) -> None:
        getattr(torch.accelerator, "empty_host_cache", lambda: None)()

    def pin_in_place(self, buffer: Tensor) -> None:
        runtime = torch.cuda.cudart()
        if runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, _PORTABLE) == runtime.cudaError.success:
            weakref.finalize(buffer.untyped_storage(), runtime.cudaHostUnregister, buffer.data_ptr()).atexit = False
        else:
            with suppress(RuntimeError):  # the next launch would report that error as its own
                torch.ones(1, device=self.kind)

    def configure(self) -> None:
        super().configure()
        # cuDNN's attention plans anew for each length, and a KV cache has another at every token.
        torch.backends.cuda.enable_cudnn_sdp(False)

    @contextmanager
    def refusing_waits(self) -> Iterator[None]:
        """Before torch 2.13, a broken capture leaves the allocator and the random generator unusable."""
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)

    def abilities(self) -> Abilities:
        # NCCL's buffers were measured at 544 MB for two ranks, and 688 MB for more.
        return Abilities(True, WIDTHS, True, (*WIDTHS, 16), 10, True, 672 * MIB)

    def fast_kernels(self, device: torch.device) -> list[Kernel]:
        tinygemm = self._has_bfloat16(device) and not torch.version.hip
        return [
            kernel for kernel, usable in ((self._triton, find_spec("triton")), (self._tinygemm, tinygemm)) if usable
        ]

    def fast_layers(self) -> list[Layers]:
        if not find_spec("triton"):
            return []
        from snugfit.kernels.triton.layers import TritonLayers

        return [TritonLayers()]
