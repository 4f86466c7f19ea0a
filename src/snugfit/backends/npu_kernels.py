"""Ascend's own operators: the weight-only matmul, grouped experts, and the fused steps between products."""

import sys
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from snugfit.kernels.device import CHANNELS, DeviceWeight, Kernel, channel_layouts, scale_channels, split_channels
from snugfit.kernels.layers import Layers, NormWeights, Tables
from snugfit.kernels.routing import Routing
from snugfit.quant.packed import PackedWeight, bit_field
from snugfit.spec.blocks import Activation, Router
from snugfit.spec.scheme import CHUNK_COLS, TILE_ROWS, VENDOR_WIDTHS, Layout, Scheme
from snugfit.spec.sizes import ceil_div, round_up

PACKAGE = "torch_npu"
MOST_COLS = 65535  # of one matmul. The limit on rows is the same, and DEVICE_RUN_ROWS keeps within it.
MOST_EXPERTS, MOST_HEADS = 1024, 999


def _vendor() -> Any:
    return sys.modules[PACKAGE]


class WeightQuantMatmul(Kernel):
    """w = (signed code + offset) * scale. Weights are [cols, rows], which CANN recommends for scales by group."""

    name = "npu_weight_quant_batchmatmul"
    most_tokens = 2**31 - 1
    repacks = True
    tiles_at_once = 2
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
        return scale_channels(_values(weight, torch.float32), weight)

    def unpack(self, weight: DeviceWeight, dtype: torch.dtype, ids: Tensor | None = None) -> Tensor:
        if ids is not None:
            return super().unpack(weight, dtype, ids)
        values = _values(weight, dtype)[: weight.rows]
        return values.mul_(weight.parts[CHANNELS].to(dtype)) if CHANNELS in weight.parts else values

    def groups_experts(self, stack: DeviceWeight | Tensor) -> bool:
        if isinstance(stack, Tensor) or len(stack.parts["codes"]) > MOST_EXPERTS:
            return False
        group = stack.scheme.group_cols(stack.cols)
        return group == stack.cols or (stack.scheme.bits == 4 and not stack.cols % group)

    def multiply_experts(
        self, x: Tensor, stack: DeviceWeight | Tensor, bias: Tensor | None, routing: Routing
    ) -> Tensor:
        assert isinstance(stack, DeviceWeight)
        parts, ids = stack.parts, routing.ids
        if CHANNELS in parts or len(x) == routing.pairs:
            x, ids = routing.for_each_pair(x), ids.view(-1, 1)
            x = (x * parts[CHANNELS].index_select(0, ids[:, 0])).to(x.dtype) if CHANNELS in parts else x
        rows, places, counts, _ = _vendor().npu_moe_init_routing_v2(
            x.contiguous(),
            ids.int(),
            active_num=routing.pairs,
            expert_num=routing.experts,
            expert_tokens_num_type=1,  # counts, and not their running sums
            expert_tokens_num_flag=True,
            active_expert_range=[0, routing.experts],
        )
        (y,) = _vendor().npu_grouped_matmul(
            [rows],
            [_codes(stack)],
            antiquant_scale=[parts["scales"].squeeze(1)],
            antiquant_offset=[parts["offsets"].squeeze(1)],
            group_list=counts,
            split_item=2,
            group_type=0,
            group_list_type=1,
        )
        return routing.add_bias(y.index_select(0, places)[:, : stack.rows], bias)

    def multiply(self, x: Tensor, weight: DeviceWeight) -> Tensor:
        parts, group = weight.parts, weight.scheme.group_cols(weight.cols)
        y: Tensor = _vendor().npu_weight_quant_batchmatmul(
            scale_channels(x, weight),
            _codes(weight),
            parts["scales"],
            parts["offsets"],
            antiquant_group_size=group if group < weight.cols else 0,  # 0: one group for each row
        )
        return y


class FusedLayers(Layers):
    """Attention is torch's, which the vendor fuses for a boolean mask. Its own takes lengths as lists on the host."""

    name = "CANN"

    def normalize(
        self, x: Tensor, norm: NormWeights, added: Tensor | None = None, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        spec, weight = norm.spec, norm.weight
        if spec.centred or spec.offset or weight is None or norm.bias is not None or weight.dtype != x.dtype:
            return super().normalize(x, norm, added, scale)
        if added is not None and scale == 1:
            out, _, summed = _vendor().npu_add_rms_norm(x, added, weight, spec.epsilon)
            return out, summed
        x = x if added is None else torch.add(x, added, alpha=scale)
        return _vendor().npu_rms_norm(x.reshape(-1, spec.size), weight, spec.epsilon)[0].view(x.shape), x

    def activate(self, y: Tensor, activation: Activation, size: int) -> Tensor:
        if activation != Activation("swish") or y.shape[1] == size:
            return super().activate(y, activation, size)
        out: Tensor = _vendor().npu_swiglu(y.contiguous())
        return out

    def route(self, logits: Tensor, router: Router, correction: Tensor | None) -> Routing:
        if router.sigmoid or correction is not None or router.groups[0] != router.groups[1]:
            return super().route(logits, router, correction)
        weights, ids, _ = _vendor().npu_moe_gating_top_k_softmax(logits.float(), k=router.top_k)
        weights = weights / (weights.sum(-1, keepdim=True) + router.epsilon) if router.normalized else weights
        return Routing(ids.long(), weights if router.factor == 1 else weights * router.factor, logits.shape[1])

    def rotate(self, heads: Tensor, tables: Tables, neighbours: bool) -> Tensor:
        whole = 2 * tables.pairs == heads.shape[-1] and tables.cos.dtype == heads.dtype
        if neighbours or not (whole and tables.bounded) or max(heads.shape[:2]) > MOST_HEADS:
            return super().rotate(heads, tables, neighbours)
        cos, sin = (table[:, None, None] for table in tables.doubled)
        out: Tensor = _vendor().npu_rotary_mul(heads[:, :, None].contiguous(), cos, sin)
        return out[:, :, 0]


def _values(weight: DeviceWeight, dtype: torch.dtype) -> Tensor:
    """[rows up to a whole tile, cols], without the channel scales. Codes and offsets are exact in 16 bits."""
    words = weight.parts["codes"].contiguous()
    if weight.scheme.bits == 4:
        nibbles = [(bit_field(words, shift, 4) ^ 0x08080808).view(torch.int8) for shift in (0, 4)]
        values = torch.stack(nibbles, -1).flatten(1).to(dtype).sub_(8)
    else:
        values = words.view(torch.int8).to(dtype)
    group = weight.scheme.group_cols(weight.cols)
    groups = torch.nn.functional.pad(values, (0, 0, 0, -weight.cols % group)) if weight.cols % group else values
    groups = torch.unflatten(groups, 0, (-1, group))
    groups.add_(weight.parts["offsets"][:, None]).mul_(weight.parts["scales"][:, None])
    return groups.flatten(0, 1)[: weight.cols].T


def _codes(weight: DeviceWeight) -> Tensor:
    if "codes" not in weight.operands:
        codes = weight.parts["codes"]
        weight.operands["codes"] = _at_offset_zero(codes) if weight.scheme.bits == 4 else codes.view(torch.int8)
    return weight.operands["codes"]


def _at_offset_zero(words: Tensor) -> Tensor:
    """The same bytes in a storage that starts with them. CANN takes an int32 weight's offset as a count of nibbles."""
    start = words.storage_offset() * words.element_size()
    with torch.inference_mode(False):
        return words.new_empty(0).set_(
            words.untyped_storage()[start : start + words.nbytes], 0, words.shape, words.stride()
        )
