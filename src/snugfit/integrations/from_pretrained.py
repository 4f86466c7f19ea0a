"""Turns the arguments of `from_pretrained` into those of `snugfit.load`. What has no counterpart is refused."""

import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, GenerationConfig, PreTrainedConfig
from transformers.utils.hub import cached_file

from snugfit.formats.huggingface.writer import FREE_SETTINGS
from snugfit.formats.peft.base_model import describe_precision, read_base
from snugfit.hub.model_files import ADAPTER_CONFIG, ModelFiles, locate
from snugfit.io.paths import user_path
from snugfit.modeling.checkpoint_files import quantization_of
from snugfit.modeling.quantizer import SnugfitConfig
from snugfit.modeling.skeleton import Model, read_config, required_attention
from snugfit.spec.errors import InputError

_HUB_OPTIONS = ("revision", "subfolder", "cache_dir", "token", "local_files_only", "force_download")
# These change nothing about what is loaded, or say how transformers' own loader should go about it.
_IGNORED = (
    *("name_or_path", "low_cpu_mem_usage", "use_safetensors", "weights_only", "offload_folder", "offload_state_dict"),
    *("offload_buffers", "disable_mmap", "tqdm_class", "adapter_name"),
)
_AUTOMATIC = ("auto", "balanced", "balanced_low_0", "sequential")
_NOT_COMPARED = ("_name_or_path", "quantization_config", "dtype", "transformers_version")


def load_pretrained(
    load: Callable[..., Model], kind: type, name: str | os.PathLike[str], arguments: Mapping[str, Any]
) -> Any:
    """`kind` is the class whose `from_pretrained` was called."""
    given = {key: value for key, value in arguments.items() if value is not None and not key.startswith("_")}
    trusted = bool(given.pop("trust_remote_code", False))
    if user_path(os.fspath(name)).is_dir():
        given.pop("revision", None)  # as transformers does
    origin = locate(name, trusted, **{key: given.pop(key) for key in _HUB_OPTIONS if key in given})
    settings = _settings(kind, origin, given, arguments)
    config = given.pop("quantization_config", SnugfitConfig())
    config = SnugfitConfig.from_dict(config) if isinstance(config, dict) else config
    adapter = given.pop("adapter_kwargs", {}).get("_adapter_model_path")
    stored = quantization_of(origin).get("quant_method") == config.quant_method
    keywords = config.keywords(stored=stored or bool(adapter and _base_settings(adapter, arguments)))
    if "max_memory" in given:
        if keywords["memory"] is not None:
            raise InputError("Give either max_memory or the SnugfitConfig's memory, not both.")
        keywords["memory"] = ",".join(f"{_device(key)}={size}" for key, size in given.pop("max_memory").items())
    keywords["dtype"] = given.pop("dtype", given.pop("torch_dtype", "auto"))
    keywords["device"] = _devices(given.pop("device_map", "auto"))
    keywords["adapter"] = adapter
    generation, reporting = given.pop("generation_config", None), given.pop("output_loading_info", False)
    if unknown := [key for key, value in given.items() if key not in _IGNORED and value is not False]:
        raise InputError(f"snugfit loads this model by its own plan, which has no place for {unknown[0]}.")
    model = load(origin, trust_remote_code=trusted, **keywords)
    model.config.update(settings)
    if generation is not None:
        model.generation_config = GenerationConfig.from_dict(generation.to_dict())
    nothing_amiss: dict[str, Any] = {
        key: [] for key in ("missing_keys", "unexpected_keys", "mismatched_keys", "error_msgs")
    }
    return (model, nothing_amiss) if reporting else model


def warn_of_other_base(adapter: str | os.PathLike[str], arguments: Mapping[str, Any]) -> None:
    """For an adapter that transformers has loaded by itself, and so not on weights that snugfit quantized."""
    if settings := _base_settings(adapter, arguments):
        warnings.warn(
            f"{adapter} was trained on snugfit's {describe_precision(settings)}, but transformers has applied it to "
            "the original checkpoint, so some of the tuning may be lost. For the base that it learned on, use "
            "snugfit.load(model, adapter=...), or pass quantization_config=snugfit.SnugfitConfig().",
            stacklevel=3,
        )


def _base_settings(adapter: str | os.PathLike[str], arguments: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """How snugfit quantized the base of a local or downloaded adapter, if it did."""
    options = {key: arguments[key] for key in ("subfolder", "cache_dir") if arguments.get(key)}
    with suppress(OSError, ValueError, InputError):
        if path := cached_file(adapter, ADAPTER_CONFIG, local_files_only=True, **options):
            return read_base(Path(path).parent).settings
    return None


def _settings(kind: type, origin: ModelFiles, given: dict[str, Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Takes the config, and any of its settings, out of `given`. Returns those that differ from the folder's."""
    own, passed = read_config(origin, text_only=False), given.pop("config", None)
    classes: list[object] = [
        MODEL_FOR_CAUSAL_LM_MAPPING.get(type(each), None) for each in (own, own.get_text_config(decoder=True))
    ]
    if kind not in classes and not (origin.trust_remote_code and kind.__name__.endswith("CausalLM")):
        raise InputError(
            f"snugfit loads causal language models, and {kind.__name__} is not that of {origin.name}. "
            "Use AutoModelForCausalLM, or load it as usual and call snugfit.quantize_module."
        )
    attention = given.pop("attn_implementation", getattr(passed, "_attn_implementation", None))
    if attention not in (None, "sdpa", required_attention(own.get_text_config(decoder=True))):
        raise InputError(f"snugfit's plan counts on sdpa, and has no place for attn_implementation={attention!r:.40}.")
    if not isinstance(passed, PreTrainedConfig | None):
        raise InputError("snugfit takes the config from the model's own folder.")
    expected = (own if type(own) is type(passed) else own.get_text_config(decoder=True)).to_dict()
    # A model's class gets config settings as keywords, where None and False are meaningful values.
    keys = (arguments.keys() & {*expected, *FREE_SETTINGS}).difference(_NOT_COMPARED)
    wanted = (passed.to_dict() if passed else {}) | {key: given.pop(key, None) for key in keys}
    changed = {k: v for k, v in wanted.items() if v != expected.get(k) and k not in _NOT_COMPARED}
    if fixed := sorted(changed.keys() - FREE_SETTINGS):
        raise InputError(f"snugfit builds the model as its config.json says. Change {fixed[0]} there.")
    return changed


def _devices(device_map: Any) -> str:
    if isinstance(device_map, Mapping):
        if device_map.keys() != {""}:
            raise InputError('snugfit places the layers itself. Pass device_map="auto" or one device, and max_memory.')
        device_map = device_map[""]
    return "auto" if device_map in _AUTOMATIC else _device(device_map)


def _device(key: object) -> str:
    """An integer is the index of an accelerator."""
    if not isinstance(key, int):
        return str(key)
    if (kind := torch.accelerator.current_accelerator()) is None:
        raise InputError(f"There is no accelerator {key} here.")
    return f"{kind.type}:{key}"
