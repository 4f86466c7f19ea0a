"""The CUDA backend: torch's tinygemm kernel for 4 bits in bfloat16, and a Triton kernel for the rest."""

from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from typing import ClassVar

import torch
from torch import Tensor

from snugfit.backends.backend import Backend
from snugfit.kernels.device import DeviceWeight, Kernel, channel_layouts, scale_channels, split_channels
from snugfit.quant.packed import PackedWeight
from snugfit.spec.scheme import HALF_CHUNK, TILE_ROWS, Layout, Scheme
from snugfit.spec.sizes import MIB, round_up

AMPERE = (8, 0)  # the first with bfloat16 and tinygemm


class Cuda(Backend):
    collective = "nccl"
    socket_variable = "NCCL_SOCKET_IFNAME"
    fuses_adamw = True
    visible_variable = "CUDA_VISIBLE_DEVICES"
    workspace_bytes = 72 * MIB  # cuBLAS takes up to 32 MiB from the allocator, and cuBLASLt as much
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

    def fast_kernels(self, device: torch.device) -> list[Kernel]:
        tinygemm = self._has_bfloat16(device) and not torch.version.hip
        return [
            kernel for kernel, usable in ((self._tinygemm, tinygemm), (self._triton, find_spec("triton"))) if usable
        ]


class Triton(Kernel):
    name = "Triton"
    most_tokens = 64

    def accepts(self, scheme: Scheme, cols: int, dtype: torch.dtype) -> bool:
        return scheme.affine or (
            scheme.scale_type == "e3m4" and not scheme.block_size and scheme.group_size != HALF_CHUNK
        )

    def multiply(self, x: Tensor, weight: DeviceWeight) -> Tensor:
        from snugfit.kernels.triton_matmul import matmul

        with torch.cuda.device(x.device):  # Triton launches on the current device
            return matmul(x, weight)


class Tinygemm(Kernel):
    """w = (code - 8) * scale + offset, with bfloat16 scales and offsets."""

    name = "tinygemm"
    most_tokens = 64
    repacks = True
    row_dims: ClassVar[Mapping[str, int]] = {"grids": 1}

    def accepts(self, scheme: Scheme, cols: int, dtype: torch.dtype) -> bool:
        group = scheme.group_cols(cols)
        whole = group in (32, 64, 128, 256) and not cols % group
        return scheme.affine and scheme.bits == 4 and dtype == torch.bfloat16 and whole

    def layouts(self, scheme: Scheme, rows: int, cols: int, dtype: torch.dtype) -> dict[str, Layout]:
        rows, inner = round_up(rows, TILE_ROWS), _inner_tiles(cols)
        return {
            "codes": Layout((rows // 8, cols // (16 * inner), 32, inner // 2), "int32"),
            "grids": Layout((cols // scheme.group_cols(cols), rows, 2), "bfloat16"),
        } | channel_layouts(scheme, cols)

    def repack(self, weight: PackedWeight, dtype: torch.dtype) -> dict[str, Tensor]:
        grid, (factor, channels) = weight.unpack(), split_channels(weight)
        scales = (grid.scales * factor).bfloat16().float()
        grids = torch.stack([scales, (8 - grid.zeros) * scales], -1).transpose(0, 1).bfloat16()
        return {"codes": _pack(grid.codes), "grids": grids} | channels

    def dequantize(self, weight: DeviceWeight) -> Tensor:
        words = weight.parts["codes"].contiguous()
        shuffled = _nibbles(words)  # [rows / 8, cols / span, 8 * span]
        codes = shuffled[..., _positions(_inner_tiles(weight.cols), words.device)].unflatten(2, (8, -1))
        scales, offsets = weight.parts["grids"].transpose(0, 1).float().split(1, dim=-1)
        values = codes.transpose(1, 2).reshape(*scales.shape[:2], -1).float().sub_(8).mul_(scales).add_(offsets)
        return scale_channels(values.flatten(1), weight)

    def multiply(self, x: Tensor, weight: DeviceWeight) -> Tensor:
        group = weight.scheme.group_cols(weight.cols)
        return torch._weight_int4pack_mm(scale_channels(x, weight), weight.parts["codes"], group, weight.parts["grids"])


def _inner_tiles(cols: int) -> int:
    return next(count for count in (8, 4, 2) if not cols % (16 * count))


def _pack(codes: Tensor) -> Tensor:
    pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).contiguous()
    return torch._convert_weight_to_int4pack(pairs, _inner_tiles(codes.shape[1]))


def _nibbles(words: Tensor) -> Tensor:
    pairs = words.flatten(2).view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(2)


@cache
def _positions(inner: int, device: torch.device) -> Tensor:
    """Where each code of a block of 8 rows lands. torch does not document that, so we pack the codes' own indices."""
    with torch.inference_mode(False):
        index = torch.arange(8 * 16 * inner, device=device).view(8, -1)
        digits = [_nibbles(_pack((index >> shift & 15).to(torch.uint8))).long() << shift for shift in (0, 4, 8)]
        return torch.stack(digits).sum(0).flatten().argsort()
