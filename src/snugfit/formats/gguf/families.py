"""The model families that are read from GGUF files and written to them, and how llama.cpp differs for each."""

from dataclasses import dataclass

from gguf import MODEL_ARCH

_SILU, _GELU = ("silu", "swish"), ("gelu_pytorch_tanh", "gelu_new")


@dataclass(frozen=True)
class Family:
    arch: MODEL_ARCH
    activations: tuple[str, ...] = _SILU
    paired_rotation: bool = False  # llama.cpp rotates neighbouring rows of q and k, where transformers rotates halves
    norm_offset: float = 0.0  # what transformers adds to every norm's weight
    large_layers: int = 0  # Gemma only: at this depth, llama.cpp scales queries by hidden / heads
    normed_experts: bool | None = None  # whether llama.cpp normalizes the top-k routing weights
    shared_head: bool | None = None  # whether llama.cpp always ties the head to the embedding
    interleaved: bool = False  # the experts' gates and ups alternate in one matrix
    post_attention_norm: bool = False  # is llama.cpp's name for the norm before the feed-forward layer


FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "ministral", "mixtral"), Family(MODEL_ARCH.LLAMA, paired_rotation=True)),
    "qwen2": Family(MODEL_ARCH.QWEN2),
    "qwen3": Family(MODEL_ARCH.QWEN3),
    "qwen3_moe": Family(MODEL_ARCH.QWEN3MOE, normed_experts=True),
    "gemma": Family(MODEL_ARCH.GEMMA, (*_GELU, "gelu"), norm_offset=1, shared_head=True),
    "gemma2": Family(MODEL_ARCH.GEMMA2, _GELU, norm_offset=1, large_layers=46, shared_head=True),
    "gemma3_text": Family(MODEL_ARCH.GEMMA3, _GELU, norm_offset=1, large_layers=62),
    "gpt2": Family(MODEL_ARCH.GPT2, _GELU),
    "granite": Family(MODEL_ARCH.GRANITE, paired_rotation=True),
    "granitemoe": Family(MODEL_ARCH.GRANITE_MOE, paired_rotation=True),
    "smollm3": Family(MODEL_ARCH.SMOLLM3, paired_rotation=True),
    "phi3": Family(MODEL_ARCH.PHI3),
    "gpt_oss": Family(MODEL_ARCH.GPT_OSS, interleaved=True, post_attention_norm=True),
    "qwen2_moe": Family(MODEL_ARCH.QWEN2MOE, normed_experts=False),
    "qwen3_5_text": Family(MODEL_ARCH.QWEN35, norm_offset=1, post_attention_norm=True),
    "qwen3_5_moe_text": Family(MODEL_ARCH.QWEN35MOE, norm_offset=1, post_attention_norm=True),
}
