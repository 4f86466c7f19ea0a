"""Runs an attention module's forward with a function of snugfit's in place of transformers' attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from snugfit.modeling import compat

_NAME = "snugfit"

Attend = Callable[..., tuple[Tensor, Any]]  # one of transformers' attention functions, less its first argument


def is_plain_inference(module: Any, options: dict[str, Any], implementations: tuple[str, ...]) -> bool:
    usual = compat.attention_implementation(module.config) in implementations and not options.get("output_attentions")
    return usual and not (module.training or torch.is_grad_enabled())


def attending_by(module: Any, attend: Attend, **replaced: object) -> Any:
    """Stands for `module` in its class's forward, with the attributes in `replaced` too."""
    config = _Altered(module.config, **{compat.ATTENTION_IMPLEMENTATION: _NAME})
    return _Altered(module, config=config, attend=attend, **replaced)


class _Altered:
    """An object with a few attributes replaced."""

    def __init__(self, original: object, **replaced: object) -> None:
        vars(self).update(replaced, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


AttentionInterface.register(_NAME, lambda altered, *args, **options: altered.attend(*args, **options))
