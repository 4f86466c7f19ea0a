"""Tiny random models of any family in transformers."""

import dataclasses
import inspect

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedTokenizerFast
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

VOCAB = 300
# A chat template with tools. It lists only their names, since each byte is a token.
HERMES = (
    "{% for each in tools or [] %}{{ each.function.name }} {% endfor %}"
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)

# Every family has its own names for the same sizes.
SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    64: """hidden_size n_embd d_model emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim lru_width
        attention_hidden_size mamba_d_ssm input_embedding_size output_embedding_size""",
    96: """intermediate_size ffn_dim n_inner d_ff dff d_inner ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dim_ff
        intermediate_size_mlp dense_intermediate_size shared_intermediate_size feed_forward_size
        shared_expert_intermediate_size moe_shared_expert_intermediate_size prefix_dense_intermediate_size""",
    32: """moe_intermediate_size expert_ffn_hidden_size expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank
        hidden_size_per_layer_input""",
    16: """head_dim d_head dim_head kv_channels v_head_dim attention_head_size global_head_dim linear_key_head_dim
        linear_value_head_dim linear_head_dim mamba_head_dim mamba_d_head mamba_headdim index_head_dim swa_head_dim""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size mamba_n_heads
        mamba_num_heads n_mamba_heads chunk_size mamba_chunk_size laurel_rank""",
    12: "sliding_window attention_chunk_size attention_window_size window_size sliding_window_size",
    4: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers num_blocks
        depth num_encoder_layers num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads num_experts num_local_experts
        n_routed_experts moe_num_experts linear_num_value_heads linear_num_heads index_n_heads
        swa_num_attention_heads""",
    2: """num_key_value_heads num_kv_heads num_experts_per_tok moe_k moe_topk top_k_experts linear_num_key_heads
        zero_expert_num num_global_key_value_heads swa_num_key_value_heads""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers",
    0: "num_kv_shared_layers num_nextn_predict_layers",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions context_length",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}

# Where a tower meets the text model.
JOINTS = {"out_hidden_size": 64, "text_hidden_size": 64, "codebook_dim": 64, "vision_feature_layer": [2, 1]}

# What shrinking by name cannot work out.
MIXED = {"layer_types": ["linear_attention", "full_attention"] * 2}
TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
}
INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
SPECIAL = {
    "bailing_hybrid": MIXED | {"head_dim": 16},
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 1, "IMGIMGAZ": 2}},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
    },
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 96, "hidden_size": 64},
    },
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"] * 2, "num_experts_per_tok": 2},
    "deepseek_v2": {"num_experts_per_tok": 3},  # with two, one token's second and third experts all but tie
    "dory": {"n_input_layers": 1, "n_output_layers": 1, "n_recurrent_layers": 2},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
    "fuyu": {"text_config": TEXT | {"model_type": "persimmon"}, "patch_size": 4},
    "got_ocr2": {"text_config": TEXT | {"model_type": "qwen2", "num_key_value_heads": 2}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"},
    "granitemoehybrid": MIXED,
    "kimi_linear": MIXED,
    "moss_transcribe_diarize": {
        "text_config": TEXT | {"model_type": "qwen3", "num_key_value_heads": 2, "head_dim": 16}
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "moshi": {"sliding_window": 256},  # as published, the window is the whole context
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 1},
    "qwen4_exp_text": INDEXER,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 4},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
    "zamba": {
        "num_hidden_layers": 8,
        "attn_layer_period": 3,
        "attn_layer_offset": 1,
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
    },
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
}
# A head of 16 has 8 frequencies, which the three axes of an image share. Some families rotate half of it.
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_AXES = "qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe qwen2_5_omni qwen3_omni_moe paddleocr_vl glm4v glm_ocr cosmos3_edge"
SPECIAL |= {f"{name}_text": {"rope_parameters": MROPE} for name in [*_AXES.split(), "hunyuan_vl"]}
SPECIAL["qwen3_omni_moe_text"] |= {"sliding_window": None}  # as published: its cache would slide, and its mask not
SPECIAL["glm4v_moe_text"] = {"rope_parameters": MROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}}
SPECIAL["ernie4_5_vl_moe_text"] = {
    "rope_parameters": MROPE | {"mrope_section": [3, 3, 2]},
    "moe_intermediate_size": [32, 32],
}


def tiny_config(family, **changes):
    return _shrunk(CONFIG_MAPPING[family], SPECIAL.get(family, {}) | changes)


def _shrunk(kind, changes):
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    defaults |= {
        name: p.default for name, p in inspect.signature(kind.__init__).parameters.items() if name not in defaults
    }
    options = {name: SIZE_OF[name] for name in defaults if name in SIZE_OF}
    options |= {name: 1 for name, value in defaults.items() if name.endswith("_token_id") and isinstance(value, int)}
    options |= {
        name: value for name, value in {"is_decoder": True, "is_encoder_decoder": False}.items() if name in defaults
    }
    if "kv_lora_rank" in defaults:  # latent attention has a key for every head, and derives the head's size
        options |= {"num_key_value_heads": 4}
        options.pop("head_dim", None)
    for name, part in kind.sub_configs.items():
        if isinstance(part, type) and issubclass(part, PreTrainedConfig):
            options[name] = _shrunk(part, SPECIAL.get(part.model_type, {}))
    return kind(**options | changes)


def tiny_image_text_model(family, **changes):
    """Its parts are of the kinds that its default config has."""
    usual, parts = CONFIG_MAPPING[family](), {}
    for name in (name for name in usual.sub_configs if getattr(usual, name, None) is not None):
        part = getattr(usual, name)
        joints = {key: value for key, value in JOINTS.items() if hasattr(part, key)}
        parts[name] = _shrunk(type(part), joints | SPECIAL.get(part.model_type, {}))
    return tiny_model(family, AutoModelForImageTextToText, **parts | changes)


def tiny_model(family, kind=AutoModelForCausalLM, **changes):
    """Its weights are large and its biases not zero, so that a mistake anywhere shows in the logits."""
    torch.manual_seed(0)
    config = tiny_config(family, **changes)
    model = kind.from_config(config, dtype=torch.float32, experts_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.06
    return model.eval()


def tiny_tokenizer():
    """One token for each byte, with a chat template."""
    symbols = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}<s>assistant:{% endif %}"
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template)


def tool(name, properties, required=(), **more):
    parameters = {"type": "object", "properties": properties, "required": [*required], **more}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def save_tiny(folder, family="llama", **changes):
    model = tiny_model(family, **changes)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return model


def token_ids(rows=1, length=20):
    return torch.randint(3, 250, (rows, length), generator=torch.Generator().manual_seed(1))
