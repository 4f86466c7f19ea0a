"""Where a multimodal model keeps the text model that snugfit runs."""

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

from snugfit.modeling.skeleton import Model, quiet, read_config
from snugfit.modeling.source import Source
from snugfit.modeling.text_model import decoder_path


def text_prefixes(source: Source) -> tuple[str, str]:
    """The prefix of the decoder's tensor names in snugfit, and in the model that transformers loads."""
    if source.stored or not source.multimodal:  # transformers hands a stored model to snugfit
        return "", ""
    config, own = read_config(source.origin, text_only=False), source.skeleton()
    kind = AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModelForImageTextToText
    try:
        with torch.device("meta"), quiet():
            whole = kind.from_config(config)  # type: ignore[no-untyped-call]
    except (ValueError, ImportError):  # transformers has no such class, or it needs a library that is not installed
        return "", ""
    found = _prefix_of(whole, type(own.base_model)) or ((path := decoder_path(whole)) and f"{path}.")
    return (_prefix_of(own, type(own.base_model)) or "", found) if found else ("", "")


def _prefix_of(model: Model, kind: type) -> str | None:
    return next((f"{name}." for name, module in model.named_modules() if name and type(module) is kind), None)
