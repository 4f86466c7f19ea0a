"""Ascend's own operators, with the limits that torch_npu and CANN document for the 910B."""

import torch

from torch_npu.graphs import kernel

MOST = 65535


def _need(condition, rule):
    if not condition:
        raise RuntimeError(f"an aclnn operator failed: {rule}")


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


@kernel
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


def _floats(*tensors):
    first = tensors[0]
    _need(first.device.type == "npu" and all(t.device == first.device for t in tensors), "all on one NPU")
    _need(first.numel(), "not empty")
    return [t.cpu().float() for t in tensors]


def _like(values, x):
    return values.to(x.dtype).to(x.device)


@kernel
def npu_rms_norm(x, gamma, epsilon=1e-6):
    _need(2 <= x.dim() <= 8 and gamma.dtype in (x.dtype, torch.float32), "2 to 8 dimensions, and gamma's type")
    values, weight = _floats(x, gamma)
    rstd = (values.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return _like(values * rstd * weight, x), rstd.to(x.device)


@kernel
def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    _need(x1.shape == x2.shape and x1.dtype == x2.dtype == gamma.dtype, "one shape, and one type")
    return *npu_rms_norm(summed := x1 + x2, gamma, epsilon), summed


@kernel
def npu_swiglu(x, dim=-1):
    _need(x.is_contiguous(), "contiguous")
    gate, up = _floats(x)[0].chunk(2, dim)
    return _like(torch.nn.functional.silu(gate) * up, x)


@kernel
def npu_rotary_mul(x, cos, sin, rotary_mode="half"):
    (batch, heads, length, size), (values, c, s) = x.shape, _floats(x, cos, sin)
    shapes = (1, 1, length, size), (batch, 1, length, size), x.shape
    _need(
        rotary_mode == "half" and x.dtype == cos.dtype == sin.dtype and cos.shape in shapes, "cos is 11SD, B1SD or BNSD"
    )
    _need(size % 2 == 0 and size < 896 and max(batch, heads) < 1000, "its sizes")
    _need(not c.abs().max() > 1, "cos is within 1")
    first, second = values.chunk(2, -1)
    return _like(values * c + torch.cat([-second, first], -1) * s, x)


@kernel
def npu_moe_gating_top_k_softmax(x, finished=None, k=1):
    _need(x.dim() == 2 and k <= min(x.shape[1], 1024), "k")
    weights, ids = _floats(x)[0].softmax(-1).topk(k)
    return _like(weights, x), ids.int().to(x.device), torch.arange(ids.numel()).view(k, -1).T.int().to(x.device)


@kernel
def npu_moe_init_routing_v2(
    x, expert_idx, *, active_num, expert_num, expert_tokens_num_type, expert_tokens_num_flag, active_expert_range
):
    _need(expert_idx.dtype == torch.int32 and len(expert_idx) == len(x) and x.is_contiguous(), "int32 experts")
    _need(active_num in (-1, expert_idx.numel()) and active_expert_range == [0, expert_num], "every pair is active")
    ids = expert_idx.cpu().flatten()
    order, counts = ids.argsort(stable=True), ids.bincount(minlength=expert_num) * expert_tokens_num_flag
    found = (
        x.cpu()[order // expert_idx.shape[1]],
        order.argsort().int(),
        counts if expert_tokens_num_type else counts.cumsum(0),
    )
    return *(each.to(x.device) for each in found), None


@kernel
def npu_grouped_matmul(
    x, weight, *, antiquant_scale, antiquant_offset, group_list, split_item, group_type, group_list_type=0
):
    (x,), (stack,), (scale,), (offset,) = x, weight, antiquant_scale, antiquant_offset
    _need((split_item, group_type) == (2, 0) and len(stack) <= 1024 and stack.is_contiguous(), "one stack")
    _need(group_list.dtype == torch.int64 and group_list.device == x.device, "an int64 group_list on the device")
    _need(scale.dim() == 2 or (stack.dtype == torch.int32 and not x.shape[1] % scale.shape[1]), "int8 is by channel")
    _need(stack.dtype == torch.int8 or not stack.storage_offset(), "an int32 weight's offset counts nibbles")
    counts = (group_list.cpu() if group_list_type else group_list.cpu().diff(prepend=torch.zeros(1).long())).tolist()
    _need(sum(counts) == len(x), "the groups cover all rows")
    group = x.shape[1] // scale.shape[1] if scale.dim() == 3 else 0
    each = zip(x.split(counts), stack, scale, offset, strict=True)
    found = [
        npu_weight_quant_batchmatmul(r, w.clone(), s, o, antiquant_group_size=group) for r, w, s, o in each if len(r)
    ]
    return [torch.cat(found)]
