"""The kernels for NVIDIA GPUs: snugfit's own in Triton, and torch's tinygemm for where Triton does not work."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import ClassVar

import torch
from torch import Tensor

from snugfit.kernels.device import DeviceWeight, Kernel, channel_layouts, scale_channels, split_channels
from snugfit.kernels.routing import Routing
from snugfit.quant.packed import PackedWeight
from snugfit.spec.scheme import HALF_CHUNK, TILE_ROWS, Layout, Scheme, compact
from snugfit.spec.sizes import round_up


class Triton(Kernel):
    """It reads the stored layout. Triton is imported on first use, since that takes time and memory."""

    name = "Triton"
    most_tokens = 128
    tiles_at_once = 4

    def accepts(self, scheme: Scheme, cols: int, dtype: torch.dtype) -> bool:
        if not scheme.rotated:
            return scheme.scale_type != "e3m4"
        return scheme.group_size != HALF_CHUNK and scheme == compact(scheme.bits, scheme.group_size)

    def multiply(self, x: Tensor, weight: DeviceWeight) -> Tensor:
        return self.multiply_all(x, [weight], [None])

    def multiply_all(self, x: Tensor, weights: Sequence[DeviceWeight], biases: Sequence[Tensor | None]) -> Tensor:
        from snugfit.kernels.triton.products import multiply

        return multiply(x, weights, biases)

    def unpack(self, weight: DeviceWeight, dtype: torch.dtype, ids: Tensor | None = None) -> Tensor:
        from snugfit.kernels.triton.products import unpack

        return unpack(weight, dtype, ids)

    def groups_experts(self, stack: DeviceWeight | Tensor) -> bool:
        return True

    def multiply_experts(
        self, x: Tensor, stack: DeviceWeight | Tensor, bias: Tensor | None, routing: Routing
    ) -> Tensor:
        from snugfit.kernels.triton.products import multiply_experts

        return multiply_experts(x, stack, bias, routing)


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
