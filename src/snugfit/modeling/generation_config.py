"""A model's stop tokens and sampling settings, from wherever transformers would take them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from snugfit.hub.model_files import CONFIG_FILE, GENERATION_CONFIG, ModelFiles
from snugfit.io.text import read_json, write_json
from snugfit.modeling.skeleton import Model, quiet
from snugfit.spec.errors import InputError, summarize
from snugfit.spec.tuning import Adapter

_PLANNED = ("use_cache", "cache_implementation", "cache_config", "prefill_chunk_size")  # the plan decides these
_TOKENS = ("eos_token_id", "bos_token_id", "pad_token_id")


def adopt_generation_config(
    model: Model, origin: ModelFiles, adapter: Adapter | None = None, stops: Iterable[int] = ()
) -> None:
    """The model also stops at the tokens that the adapter learned to stop at, and at `stops`."""
    built = {key: getattr(model.generation_config, key) for key in _TOKENS}  # the defaults of its config's class
    settings = _with_stops(_given(built) | _settings(origin), adapter, stops)
    try:
        with quiet():
            model.generation_config = GenerationConfig.from_dict(
                {key: value for key, value in settings.items() if key not in _PLANNED}
            )
    except (TypeError, ValueError) as error:
        raise InputError(f"The generation config of {origin.name} is not valid: {summarize(error)}") from error


def write_generation_config(
    folder: Path, origin: ModelFiles, adapter: Adapter | None = None, stops: Iterable[int] = ()
) -> None:
    """The same as a file, so that it no longer depends on the config beside it."""
    if settings := _with_stops(_settings(origin), adapter, stops):
        write_json(folder / GENERATION_CONFIG, settings)


def configured_stops(origin: ModelFiles) -> list[int]:
    return _stops(_settings(origin))


def stop_tokens(model: Model, stops: Iterable[int] = ()) -> list[int]:
    """Those of the model's generation config, and then `stops`, which are usually the tokenizer's."""
    configured = model.generation_config.eos_token_id
    every = [*(configured if isinstance(configured, list) else [configured]), *stops]
    return [token for token in dict.fromkeys(every) if isinstance(token, int)]


def stop_strings(model: Model) -> list[str]:
    configured = model.generation_config.stop_strings or []
    return [text for text in ([configured] if isinstance(configured, str) else configured) if text]


def _settings(origin: ModelFiles) -> dict[str, Any]:
    """Without generation_config.json, config.json's keys serve. A multimodal model's outer ones come first."""
    config = read_json(origin.folder / CONFIG_FILE)
    inner: dict[str, Any] = next(
        (config[key] for key in ("decoder", "text_config") if isinstance(config.get(key), dict)), {}
    )
    fallback = _given(inner) | _given(config)
    if path := origin.fetch(GENERATION_CONFIG):
        return {key: fallback[key] for key in _TOKENS if key in fallback} | _given(read_json(path))
    known = vars(GenerationConfig()).keys() - {"transformers_version", *_PLANNED}
    return {key: value for key, value in fallback.items() if key in known and not key.startswith(("_", "output_"))}


def _with_stops(settings: dict[str, Any], adapter: Adapter | None, stops: Iterable[int]) -> dict[str, Any]:
    path = adapter.path.with_name(GENERATION_CONFIG) if adapter else None
    own, learned = _stops(settings), _stops(read_json(path)) if path and path.is_file() else []
    every = [*dict.fromkeys([*own, *learned, *stops])]
    return settings if every == own else settings | {"eos_token_id": every}


def _stops(settings: dict[str, Any]) -> list[int]:
    value = settings.get("eos_token_id")
    tokens = value if isinstance(value, list) else [] if value is None else [value]
    if not all(type(token) is int for token in tokens):
        raise InputError(f"eos_token_id should be a token's number or a list of them, not {value!r:.60}.")
    return tokens


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}
