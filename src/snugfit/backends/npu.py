"""Huawei Ascend NPUs, through torch_npu, with the vendor's weight-only matmul for 4 and 8 bits."""

import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor

from snugfit.backends.backend import Backend
from snugfit.backends.extensions import import_failure
from snugfit.kernels.device import DeviceWeight, Kernel, channel_layouts, scale_channels, split_channels
from snugfit.quant.packed import PackedWeight, bit_field
from snugfit.spec.errors import summarize
from snugfit.spec.scheme import CHUNK_COLS, TILE_ROWS, VENDOR_WIDTHS, Layout, Scheme
from snugfit.spec.sizes import MIB, ceil_div, round_up

PACKAGE = "torch_npu"
VISIBLE = "ASCEND_RT_VISIBLE_DEVICES"
MOST_COLS = 65535  # of one matmul. The limit on rows is the same, and DEVICE_RUN_ROWS keeps within it.


class Npu(Backend):
    collective = "hccl"
    socket_variable = "HCCL_SOCKET_IFNAME"
    visible_variable = VISIBLE
    attention_bytes = 16 * MIB  # each causal call builds a mask of 2,048 x 2,048, and its triangle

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


class WeightQuantMatmul(Kernel):
    """w = (signed code + offset) * scale. Weights are [cols, rows], which CANN recommends for scales by group."""

    name = "npu_weight_quant_batchmatmul"
    most_tokens = 2**31 - 1
    repacks = True
    row_dims: ClassVar[Mapping[str, int]] = {"codes": 1, "scales": 1, "offsets": 1}

    def accepts(self, scheme: Scheme, cols: int, dtype: torch.dtype) -> bool:
        sixteen = dtype in (torch.float16, torch.bfloat16)
        return (
            sixteen and scheme.affine and scheme.bits in VENDOR_WIDTHS and cols <= MOST_COLS and not cols % CHUNK_COLS
        )

    def layouts(self, scheme: Scheme, rows: int, cols: int, dtype: torch.dtype) -> dict[str, Layout]:
        rows = round_up(rows, TILE_ROWS)
        grid = Layout((ceil_div(cols, scheme.group_cols(cols)), rows), str(dtype).removeprefix("torch."))
        # Stored as int32 at 8 bits too, since not every indexing operator supports one-byte types.
        codes = Layout((cols, rows * scheme.bits // 32), "int32")
        return {"codes": codes, "scales": grid, "offsets": grid} | channel_layouts(scheme, cols)

    def repack(self, weight: PackedWeight, dtype: torch.dtype) -> dict[str, Tensor]:
        grid, (factor, channels), middle = weight.unpack(), split_channels(weight), 1 << weight.scheme.bits - 1
        signed = (grid.codes ^ middle).T.contiguous()  # code - middle, in two's complement
        if weight.scheme.bits == 4:  # as npu_convert_weight_to_int4pack would, which takes a trip to the host
            signed = (signed[:, ::2] + signed[:, 1::2] * 16).contiguous()
        scales, offsets = (grid.scales * factor).T.to(dtype), (middle - grid.zeros).T.to(dtype)
        return {"codes": signed.view(torch.int32), "scales": scales, "offsets": offsets} | channels

    def dequantize(self, weight: DeviceWeight) -> Tensor:
        words, bits = weight.parts["codes"].contiguous(), weight.scheme.bits
        if bits == 4:
            nibbles = [(bit_field(words, shift, 4) ^ 0x08080808).view(torch.int8) for shift in (0, 4)]
            values = torch.stack(nibbles, -1).flatten(1).float().sub_(8)
        else:
            values = words.view(torch.int8).float()
        group = weight.scheme.group_cols(weight.cols)
        groups = torch.nn.functional.pad(values, (0, 0, 0, -weight.cols % group)) if weight.cols % group else values
        groups = torch.unflatten(groups, 0, (-1, group))
        groups.add_(weight.parts["offsets"][:, None]).mul_(weight.parts["scales"][:, None])
        return scale_channels(groups.flatten(0, 1)[: weight.cols].T, weight)

    def multiply(self, x: Tensor, weight: DeviceWeight) -> Tensor:
        parts, group = weight.parts, weight.scheme.group_cols(weight.cols)
        if "codes" not in weight.operands:
            codes = parts["codes"]
            weight.operands["codes"] = _at_offset_zero(codes) if weight.scheme.bits == 4 else codes.view(torch.int8)
        y: Tensor = sys.modules[PACKAGE].npu_weight_quant_batchmatmul(
            scale_channels(x, weight),
            weight.operands["codes"],
            parts["scales"],
            parts["offsets"],
            antiquant_group_size=group if group < weight.cols else 0,  # 0: one group for each row
        )
        return y


def _at_offset_zero(words: Tensor) -> Tensor:
    """The same bytes in a storage that starts with them. CANN takes an int32 weight's offset as a count of nibbles."""
    start = words.storage_offset() * words.element_size()
    with torch.inference_mode(False):
        return words.new_empty(0).set_(
            words.untyped_storage()[start : start + words.nbytes], 0, words.shape, words.stride()
        )
