"""The settings of a config that the weights depend on, and how two versions of them differ."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from snugfit.modeling.skeleton import Config

SHOWN_CHANGES = 3
# Settings that do not change what the weights compute, or that snugfit has options for.
_INCIDENTAL = re.compile(
    r"architectures|auto_map|quantization_config|(torch_)?dtype|use_cache|cache_implementation|return_dict|id2label"
    r"|label2id|problem_type|task_specific_params|max_position_embeddings|pretraining_tp|gradient_checkpointing"
    r"|output_(attentions|hidden_states|router_logits)|(transformers|initializer|unsloth)_\w+"
    r"|\w*(token_id|name_or_path|dropout|dropout_prob|pdrop|layerdrop|loss_coef)"
)


def config_identity(config: Config) -> dict[str, Any]:
    """As transformers parsed them, so that saving the config again in another spelling changes nothing."""
    return _essential(json.loads(config.to_json_string(use_diff=False)))


def config_changes(recorded: Mapping[str, Any] | None, config: Config) -> str:
    """In words, or empty. A setting that only one side has comes from another version of transformers, and passes."""
    if not recorded:
        return ""
    found = config_identity(config)
    return listed([*changed_settings({key: value for key, value in recorded.items() if key in found}, found)])


def changed_settings(written: Mapping[str, Any], found: Mapping[str, Any]) -> Iterator[str]:
    """How a config differs from what was written. Damage cannot add a key without losing one, so additions pass."""
    for key, before in written.items():
        after = found.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from (f"{key}.{change}" for change in changed_settings(before, after))
        elif before != after and json.dumps(before) != json.dumps(after):  # NaN equals itself only as text
            yield f"{key} was {json.dumps(before):.60} and is {json.dumps(after) if key in found else 'missing':.60}"


def listed(changes: Sequence[str]) -> str:
    more = len(changes) - SHOWN_CHANGES
    return "; ".join(changes[:SHOWN_CHANGES]) + (f"; and {more} more" if more > 0 else "")


def _essential(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A value with a slash is left out too: it may be a local path, which a result must not hold."""
    kept = {key: _essential(value) if isinstance(value, dict) else value for key, value in settings.items()}
    return {key: value for key, value in kept.items() if not _INCIDENTAL.fullmatch(key) and "/" not in str(value)}
