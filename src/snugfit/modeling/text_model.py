"""The text model of an image-text model."""

import dataclasses
from typing import Any

from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, PreTrainedConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from snugfit.spec.errors import InputError

# Text models that compute for text what another family does, which has the native runner and exports.
# Their rotations differ only where a token's three positions do, which is in an image.
EQUIVALENTS = {
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text", "qwen2_5_omni_text"), "qwen2"),
    "qwen3_vl_text": "qwen3",
    "qwen3_vl_moe_text": "qwen3_moe",
}
DECODERS = ("language_model", "text_model")  # what an image-text model calls its own


def text_config(config: PreTrainedConfig, name: str) -> PreTrainedConfig:
    """That of a causal language model, or else the whole config, whose model then runs without its towers."""
    text = getattr(config, "text_config", None)
    _refuse_special_prompts(text or config, name)
    if isinstance(text, PreTrainedConfig) and text.model_type in EQUIVALENTS:
        text = _equivalent(text)
    if isinstance(text, PreTrainedConfig) and type(text) in MODEL_FOR_CAUSAL_LM_MAPPING:
        text.dtype = text.dtype or config.dtype
        if isinstance(tied := getattr(config, "tie_word_embeddings", None), bool):
            text.tie_word_embeddings = tied  # the head belongs to the outer model
        if config.model_type == "cohere2_vision":
            text.logit_scale = 1.0  # its head, unlike Aya Vision's, does not scale the logits
        text.name_or_path = config.name_or_path
        return text
    if config.is_encoder_decoder or not (type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or runs_whole(config)):
        raise InputError(
            f"{name} is a {config.model_type} model, which is not a causal language model. "
            "snugfit.quantize_module can quantize it from Python."
        )
    return config


def _refuse_special_prompts(config: PreTrainedConfig, name: str) -> None:
    """Prompts run in chunks, and from cached prefixes, so a token's attention must not depend on where one ends."""
    if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        cause = "attends in both directions within its prompt"
    elif "reference_sliding_attention" in (getattr(config, "layer_types", None) or ()):
        cause = "has a sliding window that starts where its prompt ends"
    else:
        return
    raise InputError(f"{name} {cause}, which snugfit cannot run. snugfit.quantize_module can quantize it from Python.")


def runs_whole(config: PreTrainedConfig) -> bool:
    """Whether only an image-text class can run it."""
    return type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def _equivalent(text: PreTrainedConfig) -> PreTrainedConfig:
    kind: Any = CONFIG_MAPPING[EQUIVALENTS[text.model_type]]
    known = [field.name for field in dataclasses.fields(kind) if field.name != "architectures"]
    settings = {key: getattr(text, key) for key in known if hasattr(text, key)}
    rope = {key: value for key, value in settings["rope_parameters"].items() if "mrope" not in key and key != "type"}
    normed = {"norm_topk_prob": True} if "norm_topk_prob" in known else {}  # the image-text family always does that
    config: PreTrainedConfig = kind(**settings | normed | {"rope_parameters": rope})
    return config


def decoder_path(model: nn.Module) -> str | None:
    paths = (path for path, _ in model.named_modules() if path.rpartition(".")[2] in DECODERS and path.count(".") < 2)
    return next(paths, None)


def tower_paths(model: Any) -> list[str]:
    """The modules beside an image-text model's decoder and head."""
    if (decoder := decoder_path(model)) is None:
        return []
    head, parents = model.get_output_embeddings(), {"", decoder.rpartition(".")[0]}
    beside = ((path, module) for path, module in model.named_modules() if path and path.rpartition(".")[0] in parents)
    return [path for path, module in beside if path not in (decoder, *parents) and module is not head]


def remove_towers(model: nn.Module) -> None:
    """Each leaves its plain attributes, which the model's forward may read even for text."""
    for path in tower_paths(model):
        own = {key: value for key, value in vars(model.get_submodule(path)).items() if not key.startswith("_")}
        model.set_submodule(path, empty := nn.Module())
        vars(empty).update(own)
