"""The backend for Huawei's Ascend NPUs, through torch_npu."""

import os
import re
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from itertools import pairwise

import torch

from snugfit.backends.backend import Backend
from snugfit.backends.extensions import import_failure
from snugfit.backends.npu_kernels import PACKAGE, FusedLayers, WeightQuantMatmul
from snugfit.kernels.device import Kernel
from snugfit.kernels.layers import Layers
from snugfit.spec.errors import summarize
from snugfit.spec.hardware import Abilities
from snugfit.spec.scheme import VENDOR_WIDTHS
from snugfit.spec.sizes import MIB

VISIBLE = "ASCEND_RT_VISIBLE_DEVICES"


class Npu(Backend):
    collective = "hccl"
    socket_variable = "HCCL_SOCKET_IFNAME"
    visible_variable = VISIBLE
    graph_class = "NPUGraph"
    most_graphs = 1500  # each holds a stream, and older drivers have 2,048
    allocator_variable = "PYTORCH_NPU_ALLOC_CONF"
    # Operators take their workspace from the allocator, in a graph's pool too: an estimated 48 MiB each time. A causal
    # call of attention also builds a mask of 2,048 x 2,048, and its triangle.
    fused_bytes = 112 * MIB

    def __init__(self) -> None:
        super().__init__("npu")
        self._kernel = WeightQuantMatmul(self.is_out_of_memory)

    def load(self) -> None:
        self._failure()

    def _failure(self) -> Exception | None:
        return import_failure(PACKAGE) if PACKAGE in sys.modules or find_spec(PACKAGE) else None

    def absence(self) -> str:
        error = self._failure()
        if error is None and self.module is None:
            return f"{PACKAGE} is not installed. Install CANN, and {PACKAGE} {_release(torch.__version__)}."
        if error is None:
            return " ".join(_visibility_notices()) or f"{PACKAGE} sees no NPU. Check `npu-smi info` and {VISIBLE}."
        if "Two accelerators" in str(error):
            remedy = "It cannot share a process with another accelerator. Install torch's CPU build."
        elif re.search(r"lib(hccl|ascend|acl|graph|ge_|opapi)|ASCEND_|CANN|set_env", str(error)):
            remedy = "CANN is missing or not set up. Install it, and run `source set_env.sh` from its folder."
        else:
            remedy = ""
        return " ".join(filter(None, [f"{PACKAGE} does not load ({summarize(error)}).", remedy, *self._mismatch()]))

    def notices(self) -> list[str]:
        found = []
        if "NPU_VISIBLE_DEVICES" in os.environ:
            found.append(f"NPU_VISIBLE_DEVICES means nothing to Ascend's runtime. Set {VISIBLE}, or use --device.")
        if self._failure() is not None:
            return [*found, self.absence()]
        if self.module is None:
            return found
        return [*found, *self._mismatch(), *(_visibility_notices() or super().notices())]

    def _mismatch(self) -> list[str]:
        theirs, ours = _release(self.versions().get(PACKAGE, "")), _release(torch.__version__)
        if not theirs or theirs == ours:
            return []
        return [f"{PACKAGE} {theirs} is made for torch {theirs}, but torch is {ours}. Install matching versions."]

    def _started_count(self) -> int:
        # device_count() reads the variable again until the first tensor is made.
        return int(sys.modules[PACKAGE]._C._npu_getDeviceCount())

    def versions(self) -> dict[str, str]:
        with suppress(PackageNotFoundError):
            return {PACKAGE: version(PACKAGE)}
        return {PACKAGE: found} if (found := getattr(sys.modules.get(PACKAGE), "__version__", None)) else {}

    def _has_bfloat16(self, device: torch.device) -> bool:
        # is_bf16_supported() compares chip numbers, which lets the 310B through.
        return super()._has_bfloat16(device) and not self.model(device).startswith("Ascend310")

    def is_out_of_memory(self, error: BaseException) -> bool:
        # Launches are queued, so it may also come up later, as the runtime's own error 207001.
        late = isinstance(error, RuntimeError) and re.search(r"\b207001\b|EL0004", str(error))
        return bool(late) or super().is_out_of_memory(error)

    def fast_kernels(self, device: torch.device) -> list[Kernel]:
        return [self._kernel]

    def fast_layers(self) -> list[Layers]:
        return [FusedLayers()]

    def abilities(self) -> Abilities:
        # HCCL takes twice HCCL_BUFFSIZE for each group, and 40 MB for each link of a pipeline.
        size = os.environ.get("HCCL_BUFFSIZE", "")
        collective_bytes = (2 * (int(size) if size.isdecimal() else 200) + 40) * MIB
        return Abilities(True, VENDOR_WIDTHS, False, (4,), 36, False, collective_bytes)

    def abort_collectives(self, device: torch.device) -> None:
        """HCCL does not answer to torch's own call."""
        for group in list(torch.distributed.distributed_c10d._world.pg_map):
            with suppress(RuntimeError, AttributeError):  # a group on the host
                group._get_backend(device).abort_hccl_comm("another rank has failed")  # type: ignore[attr-defined]


def _release(text: str) -> str:
    return found[0] if (found := re.match(r"\d+\.\d+\.\d+", text)) else ""


def _visibility_notices() -> list[str]:
    value = os.environ.get(VISIBLE)
    if value is None:
        return []
    ids = [int(digits) for digits in re.findall(r"[0-9]{1,9}", value)]
    if not ids:
        return [f"{VISIBLE}={value[:40]!r} hides every NPU. Unset it to use them."]
    remedy = f"Set {VISIBLE}={','.join(map(str, sorted(set(ids))))}"
    if any(first >= second for first, second in pairwise(ids)):
        return [f"{VISIBLE}={value[:40]!r} does not ascend, which hides every NPU. {remedy}; --device gives an order."]
    if not re.fullmatch(r"[0-9]+(,[0-9]+)*,?", value):
        return [f"{VISIBLE}={value[:40]!r} is read only up to its first space or stray character. {remedy}."]
    return []
