"""A config for transformers from a GGUF file's metadata, with llama.cpp's defaults for what that leaves out."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch

from snugfit.formats.gguf.families import FAMILIES
from snugfit.formats.gguf.header import GgufEntry, Header
from snugfit.formats.gguf.tensors import FLOATS, values_of
from snugfit.formats.quantized.tensor import read_small
from snugfit.spec.errors import InputError

Json = dict[str, Any]

_TYPES = {"gemma3": "gemma3_text", "gpt-oss": "gpt_oss", "qwen3moe": "qwen3_moe", "qwen2moe": "qwen2_moe"}
_TYPES |= {"qwen35": "qwen3_5_text", "qwen35moe": "qwen3_5_moe_text", "mistral3": "llama"}
_TYPES |= {name: name for name in ("llama", "qwen2", "qwen3", "gemma", "gemma2", "gpt2", "phi3", "smollm3")}
_TYPES |= {name: name for name in ("granite", "granitemoe")}
_IDLE = {"vocab_size", "attention.value_length", "rope.scaling.finetuned", "attention.causal", "feed_forward_length"}
_IDLE |= {"expert_count", "expert_used_count", "rope.scaling.original_context_length", "rope.scaling.factor"}
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_REQUIRED = object()


class _Keys:
    """Those of the file's architecture. It notes which have not been read."""

    def __init__(self, header: Header, arch: str, name: str) -> None:
        self._values = {k.removeprefix(f"{arch}."): v for k, v in header.metadata.items() if k.startswith(f"{arch}.")}
        self._name, self._arch, self.unread = name, arch, self._values.keys() - _IDLE

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        self.unread.discard(key)
        if (value := self._values.get(key, default)) is _REQUIRED:
            raise InputError(f"The metadata of {self._name} lacks {self._arch}.{key}.")
        return float(f"{value:.7g}") if isinstance(value, float) else value  # the digits that float32 has


def config_of(header: Header, name: str) -> tuple[Json, list[str]]:
    """And the settings that it has no place for."""
    arch, tensors = str(header.metadata.get("general.architecture")), header.tensors
    get = _Keys(header, arch, name)
    if header.metadata.get("general.type") == "adapter":
        raise InputError(f"{name} is an adapter in llama.cpp's format, and not a model.")
    if get("pooling_type", 0) > 0 or not get("attention.causal", True):
        raise InputError(f"{name} is an embedding model: it gives vectors, and cannot write text.")
    if arch not in _TYPES or "token_embd.weight" not in tensors:
        raise InputError(
            f"{name} is a GGUF file of the architecture {arch[:60]}, and snugfit reads {', '.join(sorted(_TYPES))}. "
            "Name the model that it was made from."
        )
    kind = "mixtral" if arch == "llama" and get("expert_count", 0) else _TYPES[arch]
    try:
        config = _gpt2(get) if kind == "gpt2" else _decoder(get, kind, tensors)
    except (TypeError, ValueError, ZeroDivisionError, IndexError) as error:
        raise InputError(f"The metadata of {name} has values that snugfit cannot use: {error}.") from error
    tied = "output.weight" not in tensors or bool(FAMILIES[kind].shared_head)
    rows = tensors["token_embd.weight"].shape[0]
    dtype = _dtype(tensors)
    dtype = "bfloat16" if dtype == "float16" and kind.startswith("gemma") else dtype  # its activations overflow
    common = {"model_type": kind, "vocab_size": rows, "tie_word_embeddings": tied, "dtype": dtype}
    return common | config, sorted(get.unread)


def _dtype(tensors: Mapping[str, GgufEntry]) -> str:
    """That of most of the blocks' weights. Quantized ones were most likely bfloat16."""
    counts = Counter[str]()
    for name, entry in tensors.items():
        counts[entry.kind] += math.prod(entry.shape) * name.startswith("blk.")
    return str(FLOATS.get(counts.most_common(1)[0][0], torch.bfloat16)).removeprefix("torch.")


def _gpt2(get: _Keys) -> Json:
    sizes = {"n_layer": "block_count", "n_positions": "context_length", "n_embd": "embedding_length"}
    sizes |= {"n_inner": "feed_forward_length", "n_head": "attention.head_count"}
    get("attention.head_count_kv", None)
    return {name: get(key) for name, key in sizes.items()} | {"layer_norm_epsilon": get("attention.layer_norm_epsilon")}


def _decoder(get: _Keys, kind: str, tensors: Mapping[str, GgufEntry]) -> Json:
    hidden, heads = int(get("embedding_length")), int(get("attention.head_count"))
    size = int(get("attention.key_length", hidden // heads))
    config = {
        "num_hidden_layers": get("block_count") - get("nextn_predict_layers", 0),
        "max_position_embeddings": get("context_length"),
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": _shared_by_blocks(get("attention.head_count_kv", heads)),
        "head_dim": size,
        "rms_norm_eps": get("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(get, kind, size, tensors),
    }
    config |= {"intermediate_size": int(width)} if (width := get("feed_forward_length", 0)) else {}
    config |= {"attention_bias": True} if "blk.0.attn_output.bias" in tensors else {}
    config |= {"mlp_bias": True} if "blk.0.ffn_down.bias" in tensors else {}
    if get("attention.temperature_scale", 0) or get("rope.scaling.yarn_log_multiplier", 0):
        raise ValueError("it scales attention by position")
    if not all(rotating := get("attention.rope_pattern", [])):
        if kind != "smollm3":
            raise ValueError("some of its blocks have no rotations")
        config["no_rope_layers"] = [*map(int, rotating)]
    if get("expert_count", 0):
        config |= _experts(get, kind)
    for start, more in _OWN_SETTINGS.items():
        config |= more(get, config, kind) if kind.startswith(start) else {}
    return config


def _shared_by_blocks(count: int | list[int]) -> int:
    if isinstance(count, list) and len(set(count)) > 1:
        raise ValueError("its blocks have different counts of heads")
    return int(count[0] if isinstance(count, list) else count)


def _experts(get: _Keys, kind: str) -> Json:
    count, qwen = get("expert_count"), kind.startswith("qwen")
    config = {"num_experts" if qwen else "num_local_experts": count, "num_experts_per_tok": get("expert_used_count")}
    width = int(get("expert_feed_forward_length", 0) or get("feed_forward_length"))
    config |= {"moe_intermediate_size" if qwen else "intermediate_size": width}
    if kind in ("qwen2_moe", "qwen3_5_moe_text"):
        shared = get("expert_shared_feed_forward_length", 0) or get("feed_forward_length")
        config["shared_expert_intermediate_size"] = shared
    return config | ({} if (normed := FAMILIES[kind].normed_experts) is None else {"norm_topk_prob": normed})


def _rope(get: _Keys, kind: str, size: int, tensors: Mapping[str, GgufEntry]) -> Json:
    rope: Json = {"rope_type": "default", "rope_theta": get("rope.freq_base", 10000.0)}
    if (rotated := get("rope.dimension_count", size)) != size or kind.startswith("qwen3_5"):
        if not kind.startswith(("phi3", "qwen3_5")):
            raise ValueError(f"it rotates {rotated} of a head's {size} values")
        rope["partial_rotary_factor"] = rotated / size
    scaling, factor = get("rope.scaling.type", "linear"), get("rope.scaling.factor", 0) or get("rope.scale_linear", 1)
    context = get("context_length")
    original = {"original_max_position_embeddings": get("rope.scaling.original_context_length", 0) or context}
    if "rope_freqs.weight" in tensors:
        return rope | _frequency_factors(_floats(tensors["rope_freqs.weight"]), rope["rope_theta"], context)
    if "rope_factors_long.weight" in tensors:
        lists = {f"{each}_factor": _floats(tensors[f"rope_factors_{each}.weight"]) for each in ("long", "short")}
        more = {"factor": context / min(original.values()), "attention_factor": get("rope.scaling.attn_factor", 1.0)}
        return rope | {"rope_type": "longrope"} | lists | more | original
    if scaling == "yarn":
        betas = {
            f"beta_{each}": get(f"rope.scaling.yarn_beta_{each}", n) for each, n in (("fast", 32.0), ("slow", 1.0))
        }
        truncate = get("rope.scaling.yarn_truncate", kind != "gpt_oss")
        return rope | {"rope_type": "yarn", "factor": factor, "truncate": truncate} | betas | original
    if scaling not in ("linear", "none"):
        raise ValueError(f"its rotations are scaled by {scaling}")
    return rope | ({"rope_type": "linear", "factor": factor} if scaling == "linear" and factor != 1 else {})


def _floats(entry: GgufEntry) -> list[float]:
    if entry.data is None or entry.kind not in FLOATS:
        raise ValueError("its rotary factors are not floats")
    return values_of(read_small(entry.data), entry.kind).tolist()


def _frequency_factors(factors: list[float], theta: float, context: int) -> Json:
    """Llama 3's settings, if they give these factors. Otherwise LongRoPE holds any."""
    most, count, (low, high, original) = max(factors), len(factors), _LLAMA3.values()
    turns = (original * theta ** (-index / count) / (2 * math.pi) for index in range(count))
    kept = (min(max((each - low) / (high - low), 0), 1) for each in turns)
    if all(math.isclose(1 / own, (1 - k) / most + k, rel_tol=1e-4) for own, k in zip(factors, kept, strict=True)):
        return {"rope_type": "llama3", "factor": most} | _LLAMA3
    same = {"long_factor": factors, "short_factor": factors, "original_max_position_embeddings": context}
    return {"rope_type": "longrope", "factor": 1.0, "attention_factor": 1.0} | same


def _windows(get: _Keys, layers: int, period: int, usual: int = 0) -> Json:
    window, pattern = get("attention.sliding_window", usual), get("attention.sliding_window_pattern", period)
    sliding = pattern if isinstance(pattern, list) else [not pattern or (n + 1) % pattern for n in range(layers)]
    kinds = ["sliding_attention" if window and each else "full_attention" for each in sliding]
    return {"layer_types": kinds} | ({"sliding_window": window} if window else {})


def _gemma(get: _Keys, config: Json, kind: str) -> Json:
    layers, rope = config["num_hidden_layers"], config["rope_parameters"]
    if kind == "gemma":
        return {"hidden_act": "gelu_pytorch_tanh"}
    large = layers == FAMILIES[kind].large_layers
    assumed = config["hidden_size"] // config["num_attention_heads"] if large else config["head_dim"]
    own = {"query_pre_attn_scalar": round(assumed / get("rope.scaling.attn_factor", 1.0) ** 4)}
    if kind == "gemma2":
        caps = {f"{each}_logit_softcapping": usual for each, usual in (("attn", 50.0), ("final", 30.0))}
        return own | {key: get(key, usual) for key, usual in caps.items()} | _windows(get, layers, 2, 4096)
    local = {"rope_type": "default", "rope_theta": get("rope.freq_base_swa", 10000.0)}
    own |= {"rope_parameters": {"full_attention": rope, "sliding_attention": local}}
    return own | {"final_logit_softcapping": get("final_logit_softcapping", None) or None} | _windows(get, layers, 6)


def _granite(get: _Keys, config: Json, kind: str) -> Json:
    if not get("rope.scaling.finetuned", True):
        raise ValueError("it turns its rotations off")
    # Granite 4's converter writes these even for a model that has neither recurrent layers nor a shared expert.
    get.unread -= {key for key in get.unread if key.startswith(("ssm.", "expert_shared_"))}
    return {
        "logits_scaling": get("logit_scale"),
        "residual_multiplier": get("residual_scale", 0) or 1.0,
        "embedding_multiplier": get("embedding_scale", 0) or 1.0,
        "attention_multiplier": get("attention.scale", 0) or config["head_dim"] ** -0.5,
    }


def _phi3(get: _Keys, config: Json, kind: str) -> Json:
    original = get("rope.scaling.original_context_length", config["max_position_embeddings"])
    return {"sliding_window": get("attention.sliding_window", 0) or None, "original_max_position_embeddings": original}


def _qwen3_5(get: _Keys, config: Json, kind: str) -> Json:
    layers, period, values = config["num_hidden_layers"], get("full_attention_interval", 4), get("ssm.time_step_rank")
    recurrent = get("attention.recurrent_layers", [(index + 1) % period for index in range(layers)])[:layers]
    sections = {"mrope_section": get("rope.dimension_sections")[:3], "mrope_interleaved": True}
    return {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "linear_conv_kernel_dim": get("ssm.conv_kernel"),
        "linear_key_head_dim": get("ssm.state_size"),
        "linear_num_key_heads": get("ssm.group_count"),
        "linear_num_value_heads": values,
        "linear_value_head_dim": get("ssm.inner_size") // values,
        "rope_parameters": config["rope_parameters"] | sections,
    }


_OWN_SETTINGS: dict[str, Callable[[_Keys, Json, str], Json]] = {  # by the start of the model type
    "gemma": _gemma,
    "granite": _granite,
    "phi3": _phi3,
    "qwen3_5": _qwen3_5,
    "gpt_oss": lambda get, config, _: _windows(get, config["num_hidden_layers"], 2),
}
