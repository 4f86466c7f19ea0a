"""The rows of an 8-bit KV cache: a key's or a value's int8 codes, and then a float32 scale for each group of them."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from snugfit.spec.scheme import CACHE_SCALE_COLS


def encode_rows(states: Tensor) -> Tensor:
    size = states.shape[-1]
    groups = pad(states.detach().float(), (0, -size % CACHE_SCALE_COLS)).unflatten(-1, (-1, CACHE_SCALE_COLS))
    scales = groups.abs().amax(-1) / 127
    codes = (groups / scales.clamp(min=1e-30)[..., None]).round().to(torch.int8).flatten(-2)[..., :size]
    return torch.cat([codes.view(torch.uint8), scales.contiguous().view(torch.uint8)], dim=-1)


def decode_rows(rows: Tensor, like: Tensor) -> Tensor:
    size = like.shape[-1]
    states = rows[..., :size].view(torch.int8).to(like.dtype)
    scales = rows[..., size:].clone(memory_format=torch.contiguous_format).view(torch.float32).to(like.dtype)
    for group, columns in enumerate(states.split(CACHE_SCALE_COLS, dim=-1)):
        columns.mul_(scales[..., group, None])
    return states
