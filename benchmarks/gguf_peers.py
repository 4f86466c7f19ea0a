"""Q4_0 files for llama.cpp, of families that snugfit does not export. They have no tokenizer."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from math import prod, sqrt
from pathlib import Path
from typing import Any

import gguf
import llamacpp
import numpy as np
from gguf import GGMLQuantizationType as Type
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from synthetic import DECAY_RATE, dense_values, generator, random_bytes, spread
from torch import Tensor
from transformers import AutoConfig

from snugfit.modeling.source import open_source
from snugfit.spec.anatomy import Param

RUN_BLOCKS = 2**16
ARCHITECTURES = {
    "granitemoe": "granitemoe",
    "qwen3_moe": "qwen3moe",
    "gpt_oss": "gpt-oss",
    "gemma3_text": "gemma3",
    "phi3": "phi3",
    "qwen3_5_moe_text": "qwen35moe",
}
_SANDWICHED = ("gpt_oss", "gemma3_text", "qwen3_5_moe_text")  # their post_attention_layernorm is not `ffn_norm`
# By transformers' name within a block. Two names cut a stack's outputs in halves.
_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "qkv")},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "self_attn.o_proj": "attn_output",
    "self_attn.sinks": "attn_sinks",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    "mlp.gate_up_proj": "ffn_up",
    **dict.fromkeys(("mlp.gate", "mlp.router", "block_sparse_moe.router.layer"), "ffn_gate_inp"),
    **dict.fromkeys(("mlp.experts.gate_up_proj", "block_sparse_moe.input_linear"), "ffn_gate_exps ffn_up_exps"),
    **dict.fromkeys(("mlp.experts.down_proj", "block_sparse_moe.output_linear"), "ffn_down_exps"),
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.dt": "ssm_dt",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}


@dataclass(frozen=True)
class Stored:
    name: str
    shape: tuple[int, ...]
    type: Type
    pieces: Iterable[np.ndarray]


def random_q4_0(stored: Path, path: Path) -> Path:
    """The shapes of a stored model, in random blocks of the same sizes as `synthetic` gives. Keeps an existing file."""
    if not path.exists():
        source, random = open_source(stored), generator()
        config = source.config
        tensors = [each for param in source.anatomy.params for each in _random(param, config.model_type, random)]
        if "long_factor" in config.rope_parameters:
            for kind in ("long", "short"):
                factors = np.array(config.rope_parameters[f"{kind}_factor"], np.float32)
                tensors.append(Stored(f"rope_factors_{kind}.weight", factors.shape, Type.F32, [factors]))
        _write(path, config, tensors)
    return path


def granite_dense(name: str, path: Path) -> None:
    """The real weights of a Granite mixture."""
    config = AutoConfig.from_pretrained(name)
    tensors: list[Stored] = []
    with safe_open(hf_hub_download(name, "model.safetensors"), "pt") as checkpoint:
        for key in checkpoint.keys():  # noqa: SIM118, it is no dict
            tensors += _converted(key, checkpoint.get_tensor(key), config)
        _write(path, config, tensors)


def granite_q4_0(name: str, path: Path) -> Path:
    """Those through llama.cpp's own quantizer. Keeps an existing file."""
    if not path.exists():
        granite_dense(name, dense := path.with_name("dense.gguf"))
        llamacpp.quantize(dense, path)
        dense.unlink()
    return path


def _names(name: str, model_type: str) -> list[str]:
    prefix, suffix = "", ".bias" if name.endswith("bias") else "" if name.endswith("A_log") else ".weight"
    if name.startswith("model.layers."):
        _, _, layer, name = name.split(".", 3)
        prefix = f"blk.{layer}."
    name = name.removesuffix(".weight").removesuffix(".bias").removesuffix("_bias")
    found = "post_attention_norm" if name == "post_attention_layernorm" and model_type in _SANDWICHED else _NAMES[name]
    return [f"{prefix}{each}{suffix}" for each in found.split()]


def _converted(key: str, values: Tensor, config: Any) -> Iterator[Stored]:
    def piece(part: Tensor, wide: bool) -> Iterator[np.ndarray]:
        yield (part.float() if wide else part.half()).contiguous().numpy()

    if key.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates adjacent pairs
        pairs = config.hidden_size // config.num_attention_heads // 2
        values = values.unflatten(0, (-1, 2, pairs)).transpose(1, 2).flatten(0, 2)
    names = _names(key, config.model_type)
    for name, part in zip(names, values.chunk(len(names), min(values.dim() - 1, 1)), strict=True):
        wide = part.dim() == 1 or "ffn_gate_inp" in name
        yield Stored(name, tuple(part.shape), Type.F32 if wide else Type.F16, piece(part, wide))


def _random(param: Param, model_type: str, random: np.random.Generator) -> Iterator[Stored]:
    names = _names(param.name, model_type)
    for name in names:
        if param.is_matrix:
            shape = (*param.shape[:-2], param.rows // len(names), param.cols)
            # As llama-quant.cpp chooses without an importance matrix. It would differ for mixtures of exactly 8.
            kind = Type.Q4_0 if param.role != "head" else Type.Q8_0 if param.cols % 256 else Type.Q6_K
            yield Stored(name, shape, kind, _blocks(kind, prod(shape), spread(param), random))
            continue
        shape = tuple(size for size in (*param.shape[:-1], param.shape[-1] // len(names)) if size != 1)
        if name.endswith(("norm.weight", "ssm_a")):  # these hold the gain and the rate themselves
            values = np.full(shape, -DECAY_RATE if name.endswith("ssm_a") else 1, np.float32)
        else:
            values = dense_values(replace(param, shape=shape), model_type, random).numpy()
        yield Stored(name, shape, Type.F32, [values])


def _blocks(kind: Type, weights: int, size: float, random: np.random.Generator) -> Iterator[np.ndarray]:
    """Random codes, and scales of either sign that give the weights a standard deviation of `size`."""
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    levels = {Type.Q4_0: 16, Type.Q8_0: 256, Type.Q6_K: 64 * 8}[kind]
    magnitudes = np.linspace(0.8, 1.2, 128) * size * sqrt(12) / levels
    scales = np.concatenate([magnitudes, -magnitudes]).astype(np.float16)
    for done in range(0, weights // block_weights, RUN_BLOCKS):
        count = min(RUN_BLOCKS, weights // block_weights - done)
        blocks = random_bytes(random, count * block_bytes).reshape(count, block_bytes)
        if kind == Type.Q6_K:  # 192 bytes of codes, an int8 scale for each 16 weights, and then the block's scale
            blocks[:, 192:208] = 8
        blocks.view(np.float16)[:, -1 if kind == Type.Q6_K else 0] = scales[random_bytes(random, count)]
        yield blocks


def _metadata(config: Any) -> dict[str, Any]:
    head_size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    width = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
    keys = {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "feed_forward_length": width,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": int(head_size * rope.get("partial_rotary_factor", 1)),
    }
    if experts := getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None):
        keys |= {"expert_count": experts, "expert_used_count": config.num_experts_per_tok}
        keys["expert_feed_forward_length"] = width
    if window := getattr(config, "sliding_window", None):
        keys["attention.sliding_window"] = window
    if trained := rope.get("original_max_position_embeddings"):
        keys["rope.scaling.original_context_length"] = trained
    if rope["rope_type"] == "yarn":
        keys |= {"rope.scaling.type": "yarn", "rope.scaling.factor": rope["factor"]}
    if local := config.rope_parameters.get("sliding_attention"):
        keys["rope.freq_base_swa"] = local["rope_theta"]
    if config.model_type == "granitemoe":
        keys |= {
            "attention.scale": config.attention_multiplier,
            "embedding_scale": config.embedding_multiplier,
            "residual_scale": config.residual_multiplier,
            "logit_scale": config.logits_scaling,
        }
    if config.model_type == "qwen3_5_moe_text":
        keys |= {
            "expert_shared_feed_forward_length": config.shared_expert_intermediate_size,
            "rope.dimension_sections": [*rope["mrope_section"], 0],
            "ssm.conv_kernel": config.linear_conv_kernel_dim,
            "ssm.state_size": config.linear_key_head_dim,
            "ssm.group_count": config.linear_num_key_heads,
            "ssm.time_step_rank": config.linear_num_value_heads,
            "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        }
    return keys


def _write(path: Path, config: Any, tensors: list[Stored]) -> None:
    architecture = ARCHITECTURES[config.model_type]
    writer = gguf.GGUFWriter(pending := path.with_suffix(".partial"), architecture)
    writer.add_tokenizer_model("none")
    adders: dict[type, Any] = {
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in _metadata(config).items():
        adders[type(value)](f"{architecture}.{key}", value)
    for tensor in tensors:
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[tensor.type]
        nbytes = prod(tensor.shape) // block_weights * block_bytes
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), nbytes, tensor.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with pending.open("ab") as file:  # the library would want each tensor whole
        for tensor in tensors:
            writer.write_padding(file, file.tell())
            file.writelines(piece.data for piece in tensor.pieces)
        writer.write_padding(file, file.tell())
    pending.rename(path)
