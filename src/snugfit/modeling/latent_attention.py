"""Multi-head latent attention (DeepSeek-V2, arXiv 2405.04434) without expanding the whole KV cache.

transformers caches one latent vector for each token, and expands all of them to every head's keys and values in each
pass. Here a few tokens attend in the latent space itself, and a prompt expands a few heads at a time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention

from snugfit.modeling.code_identity import recognize
from snugfit.modeling.own_attention import attending_by, is_plain_inference
from snugfit.weights.matrix import DeviceMatrix
from snugfit.weights.weight_tensor import WeightTensor

# Their forwards hand the results of `expand_kv` straight to the attention function.
FAMILIES = dict.fromkeys(("deepseek_v3.DeepseekV3Attention", "deepseek_v2.DeepseekV2Attention"), True)
FEW_TOKENS, HEAD_GROUPS = 4, 16


def attend_latently(model: nn.Module, always: bool = False) -> list[nn.Module]:
    """Returns the modules that it changed. Unless `always`, a short cache is expanded, since that is less work."""
    found = [module for module in model.modules() if hasattr(module, "expand_kv") and recognize(module, FAMILIES)]
    for module in found:
        vars(module)["forward"] = partial(_forward, module, always)
    return found


def _forward(module: Any, always: bool, /, *args: Any, **options: Any) -> Any:
    def attend(query: Tensor, latent: Tensor, rotated: Tensor, mask: Any, scaling: float, **_: Any) -> Any:
        return _attend(module, always, query, latent, rotated, mask, scaling).transpose(1, 2), None

    plain = is_plain_inference(module, options, ("sdpa", "eager"))
    altered = attending_by(module, attend, expand_kv=lambda *latents: latents) if plain else module
    return type(module).forward(altered, *args, **options)


def _attend(
    module: Any, always: bool, query: Tensor, latent: Tensor, rotated: Tensor, mask: Tensor | None, scaling: float
) -> Tensor:
    """`query` is [batch, heads, tokens, size], and `latent` and `rotated` have one head. Returns the same form."""
    (_, heads, tokens, _), (length, rank) = query.shape, latent.shape[2:]
    attend: Callable[..., Tensor] = partial(
        scaled_dot_product_attention, attn_mask=mask, scale=scaling, is_causal=mask is None and tokens > 1
    )
    if tokens <= FEW_TOKENS and length <= rank and not always:
        return attend(query, *module.expand_kv(latent, rotated))
    weights = _weights(module.kv_b_proj, latent).unflatten(0, (heads, -1)).mT
    to_keys, to_values = weights.split([module.qk_nope_head_dim, module.v_head_dim], -1)
    if tokens <= FEW_TOKENS and (mask is not None or tokens == 1):
        plain, turned = query.split([to_keys.shape[-1], rotated.shape[-1]], -1)
        absorbed = torch.einsum("bhtn,hrn->bhtr", plain, to_keys).flatten(1, 2)
        scores = (absorbed @ latent[:, 0].mT).float() + turned.flatten(1, 2) @ rotated[:, 0].mT
        scores = scores.mul_(scaling).unflatten(1, (heads, tokens))
        if mask is not None:  # not minus infinity: a row of padding may see nothing
            scores = scores.masked_fill_(~mask, -1e30) if mask.dtype == torch.bool else scores.add_(mask)
        mixed = scores.softmax(-1).to(latent.dtype).flatten(1, 2) @ latent[:, 0]
        return torch.einsum("bhtr,hrv->bhtv", mixed.unflatten(1, (heads, tokens)), to_values)
    found, step, size = [], max(heads // HEAD_GROUPS, 1), to_values.shape[-1]
    for own, key_weights, value_weights in zip(
        query.split(step, 1), to_keys.split(step), to_values.split(step), strict=True
    ):
        keys = torch.cat([_expand(latent, key_weights), rotated.expand(-1, own.shape[1], -1, -1)], -1)
        # Fused kernels want values as wide as the keys.
        values = pad(_expand(latent, value_weights), (0, max(keys.shape[-1] - size, 0)))
        found.append(attend(own, keys, values)[..., :size])
        del keys, values
    return torch.cat(found, 1)


def _weights(layer: Any, latent: Tensor) -> Any:
    """[outputs, rank]. The product with the identity gives them if they are adapted, offloaded or on several ranks."""
    weight = layer.weight if type(layer) is nn.Linear else None
    if weight is not None and not isinstance(weight, WeightTensor):
        return weight
    if isinstance(matrix := getattr(weight, "matrix", None), DeviceMatrix) and not matrix.adapter:
        return matrix.dense(None, latent.dtype)
    return layer(torch.eye(latent.shape[-1], dtype=latent.dtype, device=latent.device)).T


def _expand(latent: Tensor, weights: Tensor) -> Tensor:
    """[batch, 1, length, rank] by [heads, rank, size], with no copy of the latents for each head."""
    flat = latent[:, 0] @ weights.transpose(0, 1).flatten(1)
    return torch.unflatten(flat, -1, (len(weights), -1)).transpose(1, 2)
