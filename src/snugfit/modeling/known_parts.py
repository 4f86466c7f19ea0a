"""The parts of transformers' decoders that have a native form, and how each differs from Llama's.

A key is a reference class. Any class with the same code counts as that one, so a family needs lines here only for
parts of its own. An entry has fields of the part's spec in spec/blocks.py, or makes them from the module. Names of
submodules stand for their specs.
"""

from collections.abc import Callable
from math import pi, sqrt
from typing import Any

from snugfit.spec.blocks import Activation

Fields = dict[str, Any]
Entry = Fields | Callable[[Any], Fields]

SILU = Activation("swish")
_TANH_GELU = Activation("swish", 2 * sqrt(2 / pi), 2 * sqrt(2 / pi) * 0.044715)

ACTIVATIONS = {  # by the name of the class or function
    **dict.fromkeys(("SiLU", "SiLUActivation", "silu"), SILU),
    **dict.fromkeys(("GELUTanh", "NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation"), _TANH_GELU),
    "GELUActivation": Activation("gelu"),
    "QuickGELUActivation": Activation("swish", 1.702),
    "ReLU": Activation("relu"),
    "ReLUSquaredActivation": Activation("squared_relu"),
}

NORMS: dict[str, Entry] = {
    **{key: {} for key in ("llama.LlamaRMSNorm", "gpt_oss.GptOssRMSNorm", "helium.HeliumRMSNorm")},
    "gemma.GemmaRMSNorm": lambda m: {"offset": 1.0, "epsilon": m.eps},
    "cohere.CohereLayerNorm": {"centred": True},
    "olmo.OlmoLayerNorm": {"centred": True, "offset": 1.0, "epsilon": 1e-5},
}

_NORMED: Fields = {"norms": ("q_norm", "k_norm")}

ATTENTIONS: dict[str, Entry] = {
    "llama.LlamaAttention": {},
    "qwen2.Qwen2Attention": {},
    "qwen3.Qwen3Attention": _NORMED,
    "mistral.MistralAttention": {},
    "qwen3_5.Qwen3_5Attention": _NORMED | {"gated": True},
    "gpt_oss.GptOssAttention": {"rotary": "short", "sinks": True},
    "gemma2.Gemma2Attention": lambda m: {"cap": m.attn_logit_softcapping or 0.0},
    "gemma3.Gemma3Attention": _NORMED,
    "phi3.Phi3Attention": {"inputs": ("qkv_proj",)},
    "smollm3.SmolLM3Attention": lambda m: {"rotary": "halves" if m.use_rope else None},
    "olmoe.OlmoeAttention": lambda m: _NORMED | {"clip": m.config.clip_qkv or 0.0},
    "olmo.OlmoAttention": lambda m: {"clip": m.config.clip_qkv or 0.0},
    "olmo2.Olmo2Attention": _NORMED,
    "olmo3.Olmo3Attention": _NORMED,
    "apertus.ApertusAttention": _NORMED,
    "minimax_m2.MiniMaxM2Attention": _NORMED,
    "seed_oss.SeedOssAttention": {},
    "starcoder2.Starcoder2Attention": {},
    "glm.GlmAttention": {"rotary": "interleaved"},
    "helium.HeliumAttention": {"rotary": "interleaved"},
    "ernie4_5.Ernie4_5Attention": {"rotary": "interleaved"},
    "glm4_moe.Glm4MoeAttention": lambda m: _NORMED if m.use_qk_norm else {},
    "cohere.CohereAttention": lambda m: {"rotary": "repeated"} | (_NORMED if m.use_qk_norm else {}),
    "cohere2.Cohere2Attention": lambda m: {"rotary": None if m.sliding_window is None else "repeated"},
    "exaone4.Exaone4Attention": lambda m: (
        _NORMED | {"rotary": "halves" if m.sliding_window is None or m.is_sliding else None}
    ),
    "hunyuan_v1_dense.HunYuanDenseV1Attention": {"norms": ("query_layernorm", "key_layernorm"), "late_norms": True},
    "lfm2.Lfm2Attention": {"norms": ("q_layernorm", "k_layernorm"), "output": "out_proj"},
    "ministral3.Ministral3Attention": lambda m: {
        "growth": tuple(map(m.config.rope_parameters.get, ("llama_4_scaling_beta", "original_max_position_embeddings")))
    },
}

DELTA_NETS: dict[str, Entry] = {
    "qwen3_5.Qwen3_5GatedDeltaNet": {"inputs": ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")},
    "qwen3_next.Qwen3NextGatedDeltaNet": {"inputs": ("in_proj_qkvz", "in_proj_ba")},
}
GATED_NORMS: dict[str, Entry] = {"qwen3_5.Qwen3_5RMSNormGated": {}, "qwen3_next.Qwen3NextRMSNormGated": {}}
CONVOLUTIONS: dict[str, Entry] = {"lfm2.Lfm2ShortConv": {}}

MLPS: dict[str, Entry] = {
    "llama.LlamaMLP": {},
    "seed_oss.SeedOssMLP": {},
    "phi3.Phi3MLP": {"inputs": ("gate_up_proj",), "activation": "activation_fn"},
    "arcee.ArceeMLP": {"inputs": ("up_proj",)},
    "lfm2.Lfm2MLP": {"inputs": ("w1", "w3"), "output": "w2", "activation": SILU},
    "starcoder2.Starcoder2MLP": {"inputs": ("c_fc",), "output": "c_proj", "activation": "act"},
    "granitemoeshared.GraniteMoeSharedMLP": {
        "inputs": ("input_linear",),
        "output": "output_linear",
        "activation": "activation",
    },
}

EXPERTS: dict[str, Entry] = {
    "mixtral.MixtralExperts": {},
    "gpt_oss.GptOssExperts": lambda m: {
        "activation": Activation("swish", m.alpha, limit=m.limit, up_offset=1.0, interleaved=True),
        "transposed": True,
    },
}

ROUTERS: dict[str, Entry] = {
    "qwen3_moe.Qwen3MoeTopKRouter": lambda m: {"normalized": m.norm_topk_prob},
    "mixtral.MixtralTopKRouter": {},
    "qwen3_5_moe.Qwen3_5MoeTopKRouter": {},
    "granitemoe.GraniteMoeTopKRouter": {},
    "gpt_oss.GptOssTopKRouter": {},
    "minimax_m2.MiniMaxM2TopKRouter": {"sigmoid": True},
    "lfm2_moe.Lfm2MoeTopKRouter": lambda m: {
        "sigmoid": True,
        "normalized": m.norm_topk_prob,
        "epsilon": 1e-6,
        "factor": m.routed_scaling_factor,
    },
    "deepseek_v3.DeepseekV3TopkRouter": lambda m: {
        "sigmoid": True,
        "normalized": m.norm_topk_prob,
        "epsilon": 1e-20,
        "factor": m.routed_scaling_factor,
        "groups": (m.num_group, m.topk_group),
    },
}

MIXTURES: dict[str, Entry] = {
    "qwen3_moe.Qwen3MoeSparseMoeBlock": {},
    "mixtral.MixtralSparseMoeBlock": {},
    "olmoe.OlmoeSparseMoeBlock": {},
    "granitemoe.GraniteMoeMoE": {"router": "router"},
    "gpt_oss.GptOssMLP": {"router": "router"},
    "qwen2_moe.Qwen2MoeSparseMoeBlock": {"shared": "shared_expert", "shared_gate": "shared_expert_gate"},
    "deepseek_v3.DeepseekV3MoE": {"shared": "shared_experts", "correction": "gate.e_score_correction_bias"},
    "minimax_m2.MiniMaxM2SparseMoeBlock": {"correction": "e_score_correction_bias"},
    "lfm2_moe.Lfm2MoeSparseMoeBlock": lambda m: {"correction": "expert_bias"} if m.use_expert_bias else {},
}

_POST_NORMS: Fields = {
    "mixer_norms": (None, "post_attention_layernorm"),
    "feed_forward_norms": (None, "post_feedforward_layernorm"),
}
_PARALLEL: Fields = {"feed_forward_norms": (None, None), "parallel": True}


def _hybrid(block: Any) -> Fields:
    return {"mixer": "linear_attn"} if block.block_type == "linear_attention" else {}


BLOCKS: dict[str, Entry] = {
    "llama.LlamaDecoderLayer": {},
    "mixtral.MixtralDecoderLayer": {},
    "phi3.Phi3DecoderLayer": {},
    "gpt_oss.GptOssDecoderLayer": {},
    "qwen3_5.Qwen3_5DecoderLayer": _hybrid,
    "qwen3_next.Qwen3NextDecoderLayer": _hybrid,
    "granite.GraniteDecoderLayer": lambda m: {"scale": m.residual_multiplier},
    "granitemoe.GraniteMoeDecoderLayer": lambda m: {"scale": m.residual_multiplier, "feed_forward": "block_sparse_moe"},
    "granitemoeshared.GraniteMoeSharedDecoderLayer": lambda m: {
        "scale": m.residual_multiplier,
        "feed_forward": "block_sparse_moe",
        "shared": m.shared_mlp and "shared_mlp",
    },
    "gemma2.Gemma2DecoderLayer": {
        "mixer_norms": ("input_layernorm", "post_attention_layernorm"),
        "feed_forward_norms": ("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    },
    "vaultgemma.VaultGemmaDecoderLayer": {"feed_forward_norms": ("pre_feedforward_layernorm", None)},
    "glm4.Glm4DecoderLayer": {
        "mixer_norms": ("input_layernorm", "post_self_attn_layernorm"),
        "feed_forward_norms": ("post_attention_layernorm", "post_mlp_layernorm"),
    },
    "olmo2.Olmo2DecoderLayer": _POST_NORMS,
    "flex_olmo.FlexOlmoDecoderLayer": _POST_NORMS,
    "cohere.CohereDecoderLayer": _PARALLEL,
    "cohere2.Cohere2DecoderLayer": _PARALLEL,
    "apertus.ApertusDecoderLayer": {
        "mixer_norms": ("attention_layernorm", None),
        "feed_forward_norms": ("feedforward_layernorm", None),
    },
    "lfm2.Lfm2DecoderLayer": lambda m: {
        "mixer": "self_attn" if m.is_attention_layer else "conv",
        "feed_forward": "feed_forward",
        "mixer_norms": ("operator_norm", None),
        "feed_forward_norms": ("ffn_norm", None),
    },
}

# The code around the blocks. One that `slides` masks by the windows that transformers' cache has. One with
# `one_window` masks every block by the config's `sliding_window`, and any other masks by none.
_SLIDES: Fields = {"slides": True}
_ONE_WINDOW: Fields = {"one_window": True}
_ROTARY_KINDS: Fields = _SLIDES | {"rotary_kinds": True}

BODIES: dict[str, Entry] = {
    **{f"{key}Model": {} for key in ("llama.Llama", "olmoe.Olmoe", "gemma.Gemma", "minimax_m2.MiniMaxM2")},
    **{f"{key}Model": {} for key in ("qwen3_5.Qwen3_5Text", "qwen3_5_moe.Qwen3_5MoeText", "qwen3_next.Qwen3Next")},
    **{f"{key}Model": _SLIDES for key in ("qwen2.Qwen2", "qwen2_moe.Qwen2Moe")},
    **{f"{key}Model": _ONE_WINDOW for key in ("mistral.Mistral", "mixtral.Mixtral", "starcoder2.Starcoder2")},
    **{f"{key}Model": _SLIDES for key in ("gpt_oss.GptOss", "gemma2.Gemma2", "ministral.Ministral", "cwm.Cwm")},
    **{f"{key}Model": _SLIDES for key in ("dots1.Dots1", "cohere2.Cohere2", "exaone4.Exaone4")},
    **{f"{key}Model": _ROTARY_KINDS for key in ("gemma3.Gemma3Text", "olmo3.Olmo3", "mellum.Mellum")},
    **{f"{key}Model": {"norm": "embedding_norm"} for key in ("lfm2.Lfm2", "lfm2_moe.Lfm2Moe")},
    "granite.GraniteModel": lambda m: {"embedding_factor": m.embedding_multiplier},
    "granitemoe.GraniteMoeModel": lambda m: {"embedding_factor": m.embedding_multiplier},
}

SCALED_EMBEDDINGS: dict[str, Entry] = {"gemma3.Gemma3TextScaledWordEmbedding": {}}

HEADS: dict[str, Entry] = {
    **{f"{key}ForCausalLM": {} for key in ("llama.Llama", "mixtral.Mixtral", "deepseek_v3.DeepseekV3")},
    "gemma2.Gemma2ForCausalLM": lambda m: {"logit_cap": m.config.final_logit_softcapping or 0.0},
    "granite.GraniteForCausalLM": lambda m: {"logit_factor": 1 / m.config.logits_scaling},
    "granitemoe.GraniteMoeForCausalLM": lambda m: {"logit_factor": 1 / m.config.logits_scaling},
    "cohere.CohereForCausalLM": lambda m: {"logit_factor": m.logit_scale},
}
