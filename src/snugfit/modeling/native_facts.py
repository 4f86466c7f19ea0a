"""What the planner needs to know of a model's block specs."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import DynamicCache

from snugfit.modeling import compat
from snugfit.modeling.block_spec import block_spec, expert_specs, model_spec
from snugfit.modeling.kv_cache import can_batch, can_rewind
from snugfit.modeling.longrope import rotates_by_length
from snugfit.spec.blocks import STACKS, Attention, ModelSpec, Opaque, workspace_stride

MOST_TOP_K = 16  # for experts whose router is of an unknown kind, if the config does not say


def native_facts(model: Any, blocks: Mapping[str, nn.Module], standard_cache: bool, top_k: int) -> dict[str, Any]:
    """Fields of its Anatomy."""
    whole = model_spec(model)
    whole = whole if standard_cache or isinstance(whole, str) else "it has a KV cache of its own kind"
    specs, experts = [block_spec(block) for block in blocks.values()], expert_specs(model)
    fusable = bool(specs) and all(s and s.fusable and not isinstance(s.feed_forward, Opaque) for s in specs)
    floats = max((workspace_stride(spec.floats) for spec in specs if spec), default=0)
    # Experts that run by themselves have a workspace of their own.
    if not fusable:
        floats += max((workspace_stride(e.hidden + e.floats(top_k or MOST_TOP_K)) for e in experts), default=0)
    eager = compat.attention_implementation(model.config) == "eager"
    facts = {
        "fusable": fusable,
        "obstacle": whole if isinstance(whole, str) else "",
        "rotates_by_length": any(rotates_by_length(module) for module in model.modules()),
        "workspace_floats": floats,
        "mask_bytes": 3 + 2 * model.config.dtype.itemsize if eager else 1,  # two kinds, and making one boolean
        "expert_pairs": tuple(tuple(f"{each.path}.{name}" for name in STACKS) for each in experts),
    }
    if isinstance(whole, ModelSpec) and whole.has_device_form:
        sizes = (block.mixer.head_size for block in whole.blocks if isinstance(block.mixer, Attention))
        facts |= {"graph_form": "spec", "rotary_values": max(sizes) * len(set(whole.rotary_kinds))}
    elif standard_cache and compat.takes_padding(model):
        layers = DynamicCache(config=model.config).layers
        facts["graph_form"] = "static" if all(map(can_batch, layers)) and any(map(can_rewind, layers)) else ""
    if isinstance(whole, ModelSpec):
        mixers = [(block.mixer, window) for block, window in zip(whole.blocks, whole.windows, strict=True)]
        facts["windows"] = tuple((w, 2 * m.kv_heads * m.head_size) for m, w in mixers if isinstance(m, Attention) and w)
        facts["state_bytes"] = sum(4 * m.state_floats for m, _ in mixers if not isinstance(m, Attention))
    return facts
