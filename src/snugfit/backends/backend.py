"""The interface to one kind of device. The defaults suit any accelerator with a standard torch device module."""

import os
import warnings
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from snugfit.kernels.device import Kernel
from snugfit.kernels.layers import Layers
from snugfit.spec.errors import summarize
from snugfit.spec.hardware import Abilities
from snugfit.spec.sizes import KIB, MIB
from snugfit.system import host


class Backend:
    collective: str | None = None  # torch.distributed's backend
    socket_variable = "GLOO_SOCKET_IFNAME"  # names the network interface that its collectives use
    visible_variable: str | None = None  # the environment variable that hides devices
    workspace_bytes = 256 * KIB  # allocator rounding, our kernel checks, and the vendor libraries' workspaces
    shares_host_memory = False
    fuses_adamw = False  # torch has a fused AdamW kernel for it
    fused_bytes = 0  # more, on a device that has the vendor's fused operators
    graph_class = ""  # its name in the device's module
    most_graphs = 2**14  # that one model keeps
    allocator_variable: str | None = None  # the environment variable with its allocator's settings
    host_bytes = 128 * MIB  # of the vendor's code and tables, which page in as a model runs

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.portable = Kernel(self.is_out_of_memory)
        self._visible_at_start: dict[str, str | None] = {}

    def __deepcopy__(self, memo: object) -> "Backend":
        return self

    @property
    def module(self) -> Any:
        return getattr(torch, self.kind, None)

    def load(self) -> None:
        """Registers these devices with torch, if their extension is installed. It never raises."""

    def count(self) -> int:
        self.load()
        if self.module is None or not self.module.is_available():
            return 0
        if self.visible_variable:  # the runtime has read it by now, and will not read it again
            self._visible_at_start.setdefault(self.visible_variable, os.environ.get(self.visible_variable))
        return int(self.module.device_count())

    def absence(self) -> str:
        """Why `count` is 0."""
        return f"torch {torch.__version__} sees no {self.kind} device."

    def notices(self) -> list[str]:
        """What is wrong with the installation or the environment, and what to do."""
        if not self.count() or not self.visible_variable:
            return []
        name, now = self.visible_variable, os.environ.get(self.visible_variable)
        wanted = None if now is None else sum(map(bool, now.split(",")))
        if now == self._visible_at_start[name] and (wanted is None or wanted >= self._started_count()):
            return []
        return [
            f"{name} was set or changed after the {self.kind} runtime had started, so it has no effect. "
            "Set it before Python starts, or choose devices with --device."
        ]

    def _started_count(self) -> int:
        """The devices that the runtime found when it started."""
        return self.count()

    def versions(self) -> dict[str, str]:
        return {}

    def model(self, device: torch.device) -> str:
        return str(getattr(self.module, "get_device_name", lambda _: self.kind)(device.index))

    def memory(self, device: torch.device) -> tuple[int, int]:
        """(free, total) bytes. Memory that this process's allocator has reserved but not allocated counts as free."""
        free, total = self.module.mem_get_info(device.index)
        return free + self.module.memory_reserved(device.index) - self.allocated_bytes(device), total

    def allocated_bytes(self, device: torch.device) -> int:
        return int(self.module.memory_allocated(device.index))

    def peak_bytes(self, device: torch.device) -> int:
        """The most that the allocator has reserved, which is what the device loses."""
        return int(self.module.max_memory_reserved(device.index))

    def cap_memory(self, device: torch.device, nbytes: int | None) -> None:
        """At the cap the allocator gives back what it has cached, and then raises. None lifts it."""
        if hasattr(self.module, "set_per_process_memory_fraction") and not self.shares_host_memory:
            share = 1.0 if nbytes is None else min(nbytes / self.memory(device)[1], 1.0)
            self.module.set_per_process_memory_fraction(share, device.index)

    def configure(self) -> None:
        """Before the first tensor. Segments that can grow keep reserved memory close to what is allocated."""
        if self.allocator_variable and not {self.allocator_variable, "PYTORCH_ALLOC_CONF"} & os.environ.keys():
            os.environ[self.allocator_variable] = "expandable_segments:True"

    def abort_collectives(self, device: torch.device) -> None:
        torch.distributed.distributed_c10d._abort_process_group()

    def abilities(self) -> Abilities:
        """As planned for. It needs no device."""
        return Abilities()

    def new_graph(self) -> Any:
        return getattr(self.module, self.graph_class)()

    def refusing_waits(self) -> AbstractContextManager[None]:
        """Makes a wait for the device raise before it reaches the runtime, where it would break a capture."""
        return nullcontext()

    def dtypes(self, device: torch.device) -> tuple[str, ...]:
        return ("float32", "bfloat16", "float16") if self._has_bfloat16(device) else ("float32", "float16")

    def _has_bfloat16(self, device: torch.device) -> bool:
        return bool(self.module.is_bf16_supported())

    def synchronize(self, device: torch.device) -> None:
        self.module.synchronize(device.index)

    def pinned(self, nbytes: int) -> Tensor:
        """A uint8 buffer on the host that the device can copy from while it computes."""
        try:
            with torch.inference_mode(False):
                return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        except RuntimeError as error:
            warnings.warn(f"Memory cannot be pinned, so copies will be slower: {summarize(error)}", stacklevel=1)
            return host.allocate(nbytes)

    def pinned_copy(self, tensor: Tensor) -> Tensor:
        """Of a small tensor on the host. torch does not reuse its memory until copies from it have happened."""
        with suppress(RuntimeError):
            return tensor.pin_memory()
        return tensor

    def pin_in_place(self, buffer: Tensor) -> None:
        """Makes copies from ordinary host memory as fast as from `pinned`, where the vendor can."""

    def release_pinned(self) -> None:
        """torch keeps freed pinned buffers, and reuses each only for one of the same size."""
        # Not torch.accelerator's call, which crashes where a backend has no such cache.
        getattr(self.module, "host_empty_cache", lambda: None)()

    def seed(self, seed: int) -> None:
        """Seeds the CPU and the current device. torch.manual_seed seeds every kind, which takes far longer."""
        torch.default_generator.manual_seed(seed)
        getattr(self.module, "manual_seed", lambda seed: None)(seed)

    def rng_state(self, device: torch.device) -> Tensor:
        state: Tensor = self.module.get_rng_state(device)
        return state

    def set_rng_state(self, device: torch.device, state: Tensor) -> None:
        self.module.set_rng_state(state, device)

    def is_out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, torch.OutOfMemoryError) or (
            isinstance(error, RuntimeError) and "out of memory" in str(error).lower()
        )

    def fast_kernels(self, device: torch.device) -> list[Kernel]:
        """Fastest first. Each is verified against the portable kernel before it is used."""
        return []

    def fast_layers(self) -> list[Layers]:
        """Fused forms of the steps between products. A model is tried with them before they are used."""
        return []
