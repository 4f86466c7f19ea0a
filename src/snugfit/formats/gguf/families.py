"""The GGUF metadata of each model family. A setting that llama.cpp cannot express is refused."""

from dataclasses import dataclass
from typing import Any

import gguf
import torch
from gguf import MODEL_ARCH
from torch import Tensor

from snugfit.modeling.skeleton import compute_buffers
from snugfit.modeling.source import Source
from snugfit.spec.errors import InputError

_SILU, _GELU = ("silu", "swish"), ("gelu_pytorch_tanh", "gelu_new")
_YARN = {"attention_factor": None, "beta_fast": 32, "beta_slow": 1, "mscale": None}  # fixed in llama.cpp


@dataclass(frozen=True)
class Family:
    arch: MODEL_ARCH
    activations: tuple[str, ...] = _SILU
    paired_rotation: bool = False  # llama.cpp rotates neighbouring rows of q and k, where transformers rotates halves
    norm_offset: float = 0.0  # what transformers adds to every norm's weight
    large_layers: int = 0  # Gemma only: at this depth, llama.cpp scales queries by hidden / heads
    normed_experts: bool | None = None  # whether llama.cpp normalizes the top-k routing weights
    shared_head: bool | None = None  # whether llama.cpp always ties the head to the embedding


FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "ministral", "mixtral"), Family(MODEL_ARCH.LLAMA, paired_rotation=True)),
    "qwen2": Family(MODEL_ARCH.QWEN2),
    "qwen3": Family(MODEL_ARCH.QWEN3),
    "qwen3_moe": Family(MODEL_ARCH.QWEN3MOE, normed_experts=True),
    "gemma": Family(MODEL_ARCH.GEMMA, (*_GELU, "gelu"), norm_offset=1, shared_head=True),
    "gemma2": Family(MODEL_ARCH.GEMMA2, _GELU, norm_offset=1, large_layers=46, shared_head=True),
    "gemma3_text": Family(MODEL_ARCH.GEMMA3, _GELU, norm_offset=1, large_layers=62),
    "gpt2": Family(MODEL_ARCH.GPT2, _GELU),
}


class Architecture:
    """`frequency_factors`, if there are any, go into the file as a tensor."""

    def __init__(self, source: Source) -> None:
        self._source, self._config, self.notes = source, source.config, list[str]()
        config: Any = source.config
        if config.model_type not in FAMILIES:
            raise InputError(
                f"snugfit writes GGUF for {', '.join(FAMILIES)}, and {source.name} is a {config.model_type} model. "
                "Export it as hf, and give that to llama.cpp's convert_hf_to_gguf.py."
            )
        self.family, self.layers = FAMILIES[config.model_type], int(config.num_hidden_layers)
        self.head_size = int(self._get("head_dim") or config.hidden_size // config.num_attention_heads)
        ropes = self._get("rope_parameters") or {}
        self._rope, self._local_rope = ropes.get("full_attention", ropes), ropes.get("sliding_attention")
        kinds = self._get("layer_types") or ["sliding_attention"] * self.layers
        self._sliding = [kind == "sliding_attention" and bool(self._get("sliding_window")) for kind in kinds]
        self._check()
        self.frequency_factors = self._frequency_factors() if self._rope.get("rope_type") == "llama3" else None
        self._context = source.anatomy.max_context or 2048
        if any(self._sliding) and not self.family.large_layers and config.sliding_window < self._context:
            self._context = config.sliding_window
            self.notes.append(f"llama.cpp has no sliding window here, so the context is {self._context:,} tokens.")

    def describe(self, writer: gguf.GGUFWriter) -> None:
        config: Any = self._config
        writer.add_vocab_size(config.vocab_size)
        writer.add_block_count(self.layers)
        writer.add_context_length(self._context)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(self._get("intermediate_size") or self._get("n_inner") or 4 * config.hidden_size)
        writer.add_head_count(config.num_attention_heads)
        if self.family.arch == MODEL_ARCH.GPT2:
            writer.add_layer_norm_eps(config.layer_norm_epsilon)
            return
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        self._describe_rope(writer)
        if experts := self._get("num_local_experts") or self._get("num_experts"):
            writer.add_expert_count(experts)
            writer.add_expert_used_count(config.num_experts_per_tok)
            writer.add_expert_feed_forward_length(self._get("moe_intermediate_size") or config.intermediate_size)
        if self.family.large_layers:
            self._describe_gemma(writer)

    def _describe_rope(self, writer: gguf.GGUFWriter) -> None:
        rope = self._rope
        writer.add_rope_dimension_count(self.head_size)
        writer.add_rope_freq_base(rope["rope_theta"])
        if self._local_rope:
            writer.add_rope_freq_base_swa(self._local_rope["rope_theta"])
        if rope.get("rope_type") in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
            writer.add_rope_scaling_factor(rope["factor"])
        if rope.get("rope_type") == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])

    def _describe_gemma(self, writer: gguf.GGUFWriter) -> None:
        config: Any = self._config
        if any(self._sliding) or self.family.arch == MODEL_ARCH.GEMMA2:
            writer.add_sliding_window(config.sliding_window)
            writer.add_sliding_window_pattern(self._window_period() or self.layers + 1)
        if config.final_logit_softcapping:
            writer.add_final_logit_softcapping(config.final_logit_softcapping)
        if self.family.arch == MODEL_ARCH.GEMMA2:
            writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
        large = self.layers == self.family.large_layers
        assumed = config.hidden_size // config.num_attention_heads if large else self.head_size
        if assumed != config.query_pre_attn_scalar:  # this factor scales both queries and keys
            writer.add_rope_scaling_attn_factors((assumed / config.query_pre_attn_scalar) ** 0.25)

    def _window_period(self) -> int:
        """The period of the full-attention layers among the sliding ones, or 0 if there are none."""
        return self._sliding.index(False) + 1 if False in self._sliding else 0

    def _check(self) -> None:
        family, rope, period = self.family, self._rope, self._window_period()
        activation = self._get("hidden_activation") or self._get("hidden_act") or self._get("activation_function")
        kind = rope.get("rope_type", "default")
        kinds = ("default", "linear", "yarn", "dynamic", *["llama3"] * family.paired_rotation)
        tuned = [key for key, usual in _YARN.items() if rope.get(key) not in (None, usual)]
        regular = [not period or (index + 1) % period > 0 for index in range(self.layers)]
        caps = self._get("attn_logit_softcapping"), self._get("final_logit_softcapping")
        obstacles = {
            f"the activation {activation}": activation not in family.activations,
            f"rotary embeddings of the type {kind}": kind not in kinds,
            "these settings of YaRN": kind == "yarn" and (tuned or rope.get("truncate") is False),
            "scaled rotations in sliding layers": (self._local_rope or {}).get("rope_type", "default") != "default",
            "this order of sliding layers": family.large_layers and self._sliding != regular,
            "these soft caps": not all(caps) if family.arch == MODEL_ARCH.GEMMA2 else caps[0],
            "a head of its own": family.shared_head and not self._source.anatomy.tied_head,
            "this norm_topk_prob": family.normed_experts not in (None, self._get("norm_topk_prob")),
            "dense layers among its experts": self._get("mlp_only_layers")
            or (self._get("decoder_sparse_step") or 1) > 1,
            "attention in both directions": self._get("use_bidirectional_attention"),
            "biases in its attention": self._get("attention_bias") and not family.paired_rotation,
            "this scaling of attention": self._get("scale_attn_by_inverse_layer_idx")
            or self._get("scale_attn_weights") is False,
        }
        if found := [what for what, present in obstacles.items() if present]:
            raise InputError(
                f"llama.cpp cannot run a {self._config.model_type} model with {found[0]}, as {self._source.name} has."
            )

    def _frequency_factors(self) -> Tensor:
        """The factor by which RoPE scaling divides each frequency."""
        model: Any = self._source.skeleton("float32")
        compute_buffers(model)
        plain = self._rope["rope_theta"] ** -(torch.arange(0, self.head_size, 2, dtype=torch.float64) / self.head_size)
        factors: Tensor = (plain / model.model.rotary_emb.inv_freq).float()
        return factors

    def _get(self, key: str) -> Any:
        return getattr(self._config, key, None)
