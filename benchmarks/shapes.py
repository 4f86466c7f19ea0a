"""The configs of published models that the benchmarks fill with random weights."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig, PreTrainedConfig


@dataclass(frozen=True)
class Shape:
    model_type: str
    full_layers: int
    layers: int  # to benchmark: for a mixture, the whole periods of its layer pattern that make 3 to 5 GB at 4 bits
    settings: Mapping[str, Any]

    def config(self, layers: int | None = None) -> PreTrainedConfig:
        settings = deepcopy(dict(self.settings)) | {"num_hidden_layers": layers or self.layers, "dtype": "bfloat16"}
        return AutoConfig.for_model(self.model_type, **settings)


def _widths(hidden: int, heads: int, kv_heads: int, head_size: int, vocabulary: int, context: int) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
    }


_QWEN3 = _widths(2048, 32, 4, 128, 151_936, 40_960) | {
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "tie_word_embeddings": False,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
_GPT_OSS = _widths(2880, 64, 8, 64, 201_088, 131_072) | {
    "intermediate_size": 2880,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "tie_word_embeddings": False,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 150_000.0,
        "factor": 32.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}
_GEMMA3 = _widths(1152, 4, 1, 256, 262_144, 32_768) | {
    "intermediate_size": 6912,
    "sliding_window": 512,
    "query_pre_attn_scalar": 256,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "default", "rope_theta": 1e6},
    },
}
_PHI4 = _widths(3072, 24, 8, 128, 200_064, 131_072) | {
    "intermediate_size": 8192,
    "sliding_window": 262_144,
    "original_max_position_embeddings": 4096,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 4096,
        "short_factor": [1.0] * 48,
        "long_factor": [32 ** (pair / 47) for pair in range(48)],  # made up, as the values cost no time
    },
}
_QWEN3_5 = _widths(2048, 16, 2, 256, 248_320, 262_144) | {
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "tie_word_embeddings": False,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
_LLAMA3 = _widths(4096, 32, 8, 128, 128_256, 131_072) | {
    "intermediate_size": 14_336,
    "tie_word_embeddings": False,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e5},
}

LLAMA_8B = Shape("llama", 32, 32, _LLAMA3)
SHAPES = {
    "Qwen3-30B-A3B": Shape("qwen3_moe", 48, 14, _QWEN3),
    "gpt-oss-20b": Shape("gpt_oss", 24, 4, _GPT_OSS),
    "Gemma-3-1B": Shape("gemma3_text", 26, 26, _GEMMA3),
    "Phi-4-mini": Shape("phi3", 32, 32, _PHI4),
    "Qwen3.5-35B-A3B": Shape("qwen3_5_moe_text", 40, 8, _QWEN3_5),
}
