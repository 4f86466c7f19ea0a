"""Chunked prefill for Mamba-1 layers.

transformers' scan over several tokens starts from a zero state, whatever the cache holds. Its step-by-step scan,
which it uses when asked to keep every token's state, continues from the cache.
"""

import sys
from typing import Any

from torch import nn


def continue_scans(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(module, "A_log") and hasattr(sys.modules.get(type(module).__module__), "mamba_selective_scan"):
            module.register_forward_pre_hook(_step_from_cache, with_kwargs=True)


def _step_from_cache(mixer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    cache = kwargs.get("cache")
    if cache is None or not cache.has_previous_state(mixer.layer_idx):
        return None
    return args, kwargs | {"cache": _Stepwise(cache)}


class _Stepwise:
    """A cache that asks for every token's state. The real one then keeps the last."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return sys.maxsize
