"""Every use of a private name of transformers, so that a new version has one file to check."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig

# Methods of `generate` that the guard wraps.
PREPARE_CACHE, PREPARE_LENGTH, PREFILL = "_prepare_cache_for_generation", "_prepare_generated_length", "_prefill"
APPLY_GATE = "_apply_gate"  # of a module of experts: its activation, from gates and ups
ATTENTION_IMPLEMENTATION = "_attn_implementation"  # of a config
# GIT shifts its mask for an absent image, and Kosmos counts positions from past its padding index.
_OWN_POSITIONS = ("git", "kosmos-2", "kosmos-2.5")


def stock_method(model: Any, name: str) -> Callable[..., Any]:
    """The class's method bound to `model`, whatever the instance has in its place."""
    method: Callable[..., Any] = getattr(type(model), name).__get__(model)
    return method


def decode_special_floats(config: dict[str, Any]) -> Any:
    """config.json spells infinity and NaN as objects."""
    return PreTrainedConfig._decode_special_floats(config)


def supports_dynamic_cache(model: Any) -> bool:
    return bool(model._supports_default_dynamic_cache())


def takes_padding(model: Any) -> bool:
    """Whether a left-padded row gets the result that it would alone."""
    named = inspect.signature(model.forward).parameters
    return "attention_mask" in named and "position_ids" in named and model.config.model_type not in _OWN_POSITIONS


def float32_patterns(model: Any, dtype: torch.dtype) -> list[str]:
    """Glob patterns of the tensors that stay in float32 when the model is loaded in `dtype`."""
    return list(model._get_dtype_plan(dtype))


def attention_implementation(config: Any) -> str | None:
    name: str | None = vars(config).get("_attn_implementation_internal")  # the public property is slow
    return name


def merged_generation_config(model: Any, config: Any = None, **settings: Any) -> Any:
    """A copy of `config` or the model's, with transformers' defaults and then `settings`."""
    return model._prepare_generation_config(config, **settings)[0]


def logits_processors(model: Any, config: Any, prompt: Tensor) -> Any:
    """What `generate` would apply to the logits after `prompt`, which is [1, tokens]."""
    model._prepare_special_tokens(config, True, device=prompt.device, batch_size=1)
    return model._get_logits_processor(config, prompt.shape[1], prompt, device=prompt.device)


def mask_length(config: Any, mask: Tensor | None) -> int:
    """`generate` drops an attention mask that is all ones, and notes its length in the config."""
    return int(getattr(config, "_mask_length", 0) if mask is None else mask.shape[1])


def stock_sample(model: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers' own loop for greedy decoding and sampling."""
    return type(model)._sample(model, *args, **kwargs)


def generation_inputs(model: Any, length: int) -> dict[str, Any]:
    """The keywords with which `generate` starts on one prompt of `length` tokens."""
    named, positions = inspect.signature(model.forward).parameters, torch.arange(length, device=model.device)[None]
    usual = {"attention_mask": torch.ones_like(positions), "position_ids": positions, "logits_to_keep": 1}
    cache = {"cache": DynamicCache(config=model.config)} if supports_dynamic_cache(model) else {}
    return {name: value for name, value in usual.items() if name in named} | cache | {"use_cache": True}


def next_generation_inputs(model: Any, output: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    return dict(model._update_model_kwargs_for_generation(output, keywords))
