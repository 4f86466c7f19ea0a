"""The names that PEFT gives to an adapter's tensors, and the settings that it looks up by a layer's name."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from snugfit.hub.model_files import ADAPTER_CONFIG
from snugfit.spec.errors import InputError

PREFIX, MAGNITUDES, NESTED = "base_model.model.", "lora_magnitude_vector", ".base_layer"
# What a multimodal model puts in the names of its text model's layers.
_TEXT_MODEL = re.compile(r"\b(language_model|text_model)\.")


def own_names(name: str) -> tuple[str, str]:
    """What a module or tensor may be called in snugfit, which runs a multimodal model's text model alone."""
    return name, _TEXT_MODEL.sub("", name)


def scale_of(config: Mapping[str, Any], module: str, rank: int, folder: Path) -> float:
    try:
        special = (
            alpha for key, alpha in (config.get("alpha_pattern") or {}).items() if re.match(rf"(.*\.)?({key})$", module)
        )
        scale = float(next(special, config.get("lora_alpha", 8))) / (
            math.sqrt(rank) if config.get("use_rslora") else rank
        )
    except (TypeError, ValueError, AttributeError, re.error):
        scale = math.nan
    if not math.isfinite(scale):
        raise InputError(f"{folder / ADAPTER_CONFIG} has no valid lora_alpha or alpha_pattern.")
    return scale
