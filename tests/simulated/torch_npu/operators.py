"""Ascend's weight-only matmul, with the limits that torch_npu and CANN document for the 910B."""

import torch

MOST = 65535


def _need(condition, rule):
    if not condition:
        raise RuntimeError(f"aclnnWeightQuantBatchMatmulV2 failed: {rule}")


def npu_convert_weight_to_int4pack(weight, inner_k_tiles=0):
    """Element i of each eight goes to bits 4i to 4i + 3, in two's complement."""
    _need(weight.dtype == torch.int32 and weight.dim() == 2 and weight.shape[1] % 8 == 0, "int32, in eights")
    fields = (weight.cpu().long() & 15).unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)
    return fields.sum(-1).to(torch.int32).to(weight.device)


def _values(weight):
    """[K, N] float32 on the host."""
    if weight.dtype == torch.int8:
        return weight.cpu().float()
    # CANN relabels the words as int4 and keeps their offset, so it reads from an eighth as far in.
    weight = weight.as_strided(weight.shape, weight.stride(), weight.storage_offset() // 8)
    transposed = not weight.is_contiguous()
    words = (weight.T if transposed else weight).cpu()
    nibbles = (words[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32) & 15).flatten(1)
    values = torch.where(nibbles < 8, nibbles, nibbles - 16).float()
    return values.T if transposed else values


def npu_weight_quant_batchmatmul(
    x,
    weight,
    antiquant_scale,
    antiquant_offset=None,
    quant_scale=None,
    quant_offset=None,
    bias=None,
    antiquant_group_size=0,
):
    offset = torch.zeros_like(antiquant_scale) if antiquant_offset is None else antiquant_offset
    operands, group = (x, weight, antiquant_scale, offset), antiquant_group_size
    _need(quant_scale is None and quant_offset is None, "an int8 result is not simulated")
    _need(x.device.type == "npu" and all(t.device == x.device for t in operands), "all on one NPU")
    _need(x.dim() == weight.dim() == 2 and x.numel(), "x and weight have two dimensions, and x is not empty")
    _need(x.dtype in (torch.float16, torch.bfloat16), "x is float16 or bfloat16")
    _need(weight.dtype in (torch.int8, torch.int32), "weight is int8, or int4 in int32")
    _need(all(t.is_contiguous() or t.T.is_contiguous() for t in operands), "contiguous or transposed")
    _need(antiquant_scale.dtype == offset.dtype == x.dtype, "scale and offset have x's type")
    _need(antiquant_scale.shape == offset.shape, "scale and offset have one shape")
    _need(not (torch.is_grad_enabled() and x.requires_grad), "it has no derivative")
    values = _values(weight)
    k, n = values.shape
    _need(x.shape[1] == k and k <= MOST and n <= MOST, "K agrees, and K and N are at most 65535")
    _need(group == 0 or (32 <= group < k and group % 32 == 0), "the group is 0, or a multiple of 32 below K")
    _need(offset.shape in ([(-(-k // group), n)] if group else [(1,), (1, 1), (n,), (1, n)]), "the scale's shape")
    _need(bias is None or bias.dtype == (torch.float32 if x.dtype == torch.bfloat16 else x.dtype), "the bias's type")
    scale, offset = (t.cpu().float() for t in (antiquant_scale, offset))
    if group:
        scale, offset = (t.repeat_interleave(group, 0)[:k] for t in (scale, offset))
    y = x.cpu().float() @ ((values + offset) * scale).to(x.dtype).float()
    return (y if bias is None else y + bias.cpu()).to(x.dtype).to(x.device)
