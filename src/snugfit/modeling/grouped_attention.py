"""Grouped-query attention to a long KV cache, without a copy of the keys and values for each query head.

With a mask, transformers repeats them. Here the heads of a group become more queries of one head, and the mask repeats.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from snugfit.modeling import known_parts
from snugfit.modeling.code_identity import recognize
from snugfit.modeling.own_attention import attending_by, is_plain_inference


def attend_in_groups(model: nn.Module) -> list[nn.Module]:
    """Returns the modules that it changed."""
    grouped = (module for module in model.modules() if getattr(module, "num_key_value_groups", 1) > 1)
    found = [module for module in grouped if recognize(module, known_parts.ATTENTIONS) is not None]
    for module in found:
        vars(module)["forward"] = partial(_forward, module)
    return found


def _forward(module: Any, /, *args: Any, **options: Any) -> Any:
    plain = is_plain_inference(module, options, ("sdpa",))
    return type(module).forward(attending_by(module, partial(_attend, module)) if plain else module, *args, **options)


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> Any:
    (batch, heads, tokens, size), kv_heads = query.shape, key.shape[1]
    # With more tokens than that, the masks would be larger than the keys and values.
    if mask is None or mask.shape[1:3] != (1, tokens) or tokens > kv_heads * size or options.get("softcap"):
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    folded, masks = query.reshape(batch, kv_heads, -1, size), mask.repeat(1, 1, heads // kv_heads, 1)
    mixed = scaled_dot_product_attention(folded, key, value, masks, scale=options.get("scaling"))
    return mixed.reshape(batch, heads, tokens, -1).transpose(1, 2).contiguous(), None
