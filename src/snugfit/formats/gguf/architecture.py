"""Writes a model's config as GGUF metadata. A setting that llama.cpp cannot express is refused."""

from typing import Any

import gguf
import torch
from gguf import MODEL_ARCH
from torch import Tensor

from snugfit.formats.gguf.families import FAMILIES
from snugfit.modeling.skeleton import compute_buffers
from snugfit.modeling.source import Source
from snugfit.spec.errors import InputError

_YARN = {"attention_factor": None, "beta_fast": 32, "beta_slow": 1, "mscale": None}  # fixed in llama.cpp


class Architecture:
    """`tensors` are the rotary factors that go into the file beside the weights."""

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
        self._full = [kind == "full_attention" for kind in kinds]
        self._sliding = [kind == "sliding_attention" and bool(self._get("sliding_window")) for kind in kinds]
        self._check()
        self._rotated = int(self.head_size * self._rope.get("partial_rotary_factor", 1))
        self.tensors = self._rotary_factors()
        gpt_oss = self.family.arch == MODEL_ARCH.GPT_OSS
        if gpt_oss and self._rope.get("truncate") is False:
            self.notes.append("llama.cpp rounds the bounds of YaRN's ramp, which changes a few rotations slightly.")
        self._context = source.anatomy.max_context or 2048
        if any(self._sliding) and not (self.family.large_layers or gpt_oss) and config.sliding_window < self._context:
            self._context = config.sliding_window
            self.notes.append(f"llama.cpp has no sliding window here, so the context is {self._context:,} tokens.")

    def describe(self, writer: gguf.GGUFWriter) -> None:
        config: Any = self._config
        writer.add_vocab_size(config.vocab_size)
        writer.add_block_count(self.layers)
        writer.add_context_length(self._context)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(self._get("n_inner") or self._get("intermediate_size") or 4 * config.hidden_size)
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
        if shared := self._get("shared_expert_intermediate_size"):
            writer.add_expert_shared_feed_forward_length(shared)
        if self.family.large_layers:
            self._describe_gemma(writer)
        elif self.family.arch == MODEL_ARCH.GPT_OSS:
            writer.add_sliding_window(config.sliding_window)
        elif self.family.arch in (MODEL_ARCH.GRANITE, MODEL_ARCH.GRANITE_MOE):
            writer.add_attention_scale(config.attention_multiplier)
            writer.add_embedding_scale(config.embedding_multiplier)
            writer.add_residual_scale(config.residual_multiplier)
            writer.add_logit_scale(config.logits_scaling)
        elif self._get("linear_num_value_heads"):
            self._describe_delta_net(writer)

    def _describe_delta_net(self, writer: gguf.GGUFWriter) -> None:
        config: Any = self._config
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
        writer.add_full_attention_interval(self._period() or self.layers + 1)
        writer.add_rope_dimension_sections([len(range(axis, self._rotated // 2, 3)) for axis in range(3)] + [0])

    def _describe_rope(self, writer: gguf.GGUFWriter) -> None:
        rope = self._rope
        writer.add_rope_dimension_count(self._rotated)
        writer.add_rope_freq_base(rope["rope_theta"])
        if self._local_rope:
            writer.add_rope_freq_base_swa(self._local_rope["rope_theta"])
        if rope.get("rope_type") in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
            writer.add_rope_scaling_factor(rope["factor"])
        if rope.get("rope_type") in ("yarn", "longrope"):
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        if rope.get("rope_type") == "longrope":
            if self.family.arch == MODEL_ARCH.LLAMA:  # which loads the factors only then
                writer.add_rope_scaling_type(gguf.RopeScalingType.LONGROPE)
            writer.add_rope_scaling_attn_factors(float(self._rotary().attention_scaling))

    def _describe_gemma(self, writer: gguf.GGUFWriter) -> None:
        config: Any = self._config
        if any(self._sliding) or self.family.arch == MODEL_ARCH.GEMMA2:
            writer.add_sliding_window(config.sliding_window)
            writer.add_sliding_window_pattern(self._period() or self.layers + 1)
        if config.final_logit_softcapping:
            writer.add_final_logit_softcapping(config.final_logit_softcapping)
        if self.family.arch == MODEL_ARCH.GEMMA2:
            writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
        large = self.layers == self.family.large_layers
        assumed = config.hidden_size // config.num_attention_heads if large else self.head_size
        if assumed != config.query_pre_attn_scalar:  # this factor scales both queries and keys
            writer.add_rope_scaling_attn_factors((assumed / config.query_pre_attn_scalar) ** 0.25)

    def _period(self) -> int:
        """That of the full-attention layers among the others, or 0 if there are none."""
        return self._full.index(True) + 1 if True in self._full else 0

    def _check(self) -> None:
        family, rope, period = self.family, self._rope, self._period()
        activation = self._get("hidden_activation") or self._get("hidden_act") or self._get("activation_function")
        kind = rope.get("rope_type", "default")
        llama, gpt_oss, hybrid = (
            family.arch == MODEL_ARCH.LLAMA,
            family.interleaved,
            self._get("linear_num_value_heads"),
        )
        scaled = ["llama3"] * llama + ["longrope"] * (llama or family.arch == MODEL_ARCH.PHI3)
        kinds, unrotated = ("default", "linear", "yarn", "dynamic", *scaled), self._get("no_rope_layers")
        tuned = [key for key, usual in _YARN.items() if rope.get(key) not in (None, usual)]
        regular = [not period or (index + 1) % period > 0 for index in range(self.layers)]
        caps = self._get("attn_logit_softcapping"), self._get("final_logit_softcapping")
        obstacles = {
            f"the activation {activation}": activation not in family.activations,
            f"rotary embeddings of the type {kind}": kind not in kinds,
            "these settings of YaRN": kind == "yarn" and (tuned or (rope.get("truncate") is False and not gpt_oss)),
            "scaled rotations in sliding layers": (self._local_rope or {}).get("rope_type", "default") != "default",
            "this order of sliding layers": (family.large_layers or gpt_oss) and self._sliding != regular,
            "this period of sliding layers": gpt_oss and period != 2,
            "this limit of its activation": gpt_oss
            and (self._get("swiglu_limit"), self._get("swiglu_alpha")) != (7, 1.702),
            "this order of recurrent layers": hybrid and [not full for full in self._full] != regular,
            "keys and values of two sizes": hybrid
            and self._get("linear_key_head_dim") != self._get("linear_value_head_dim"),
            "these layers without rotation": unrotated
            and any(bool(on) != bool((n + 1) % 4) for n, on in enumerate(unrotated[: self.layers])),
            "a tied head": gpt_oss and self._source.anatomy.tied_head,
            "these soft caps": not all(caps) if family.arch == MODEL_ARCH.GEMMA2 else caps[0],
            "a head of its own": family.shared_head and not self._source.anatomy.tied_head,
            "this norm_topk_prob": family.normed_experts not in (None, self._get("norm_topk_prob")),
            "dense layers among its experts": self._get("mlp_only_layers")
            or (self._get("decoder_sparse_step") or 1) > 1,
            "attention in both directions": self._get("use_bidirectional_attention"),
            "biases in its attention": self._get("attention_bias") and not (llama or gpt_oss),
            "this scaling of attention": self._get("scale_attn_by_inverse_layer_idx")
            or self._get("scale_attn_weights") is False,
        }
        if found := [what for what, present in obstacles.items() if present]:
            untied = found[0] == "a head of its own" and self._source.unadapted.anatomy.tied_head
            cause = "which the adapter gives it" if untied else f"as {self._source.name} has"
            raise InputError(f"llama.cpp cannot run a {self._config.model_type} model with {found[0]}, {cause}.")

    def _rotary_factors(self) -> dict[str, Tensor]:
        """The factors by which RoPE scaling divides each frequency."""
        rope, kind = self._rope, self._rope.get("rope_type")
        if kind == "longrope":
            return {
                f"rope_factors_{each}.weight": torch.tensor(rope[f"{each}_factor"]).float()
                for each in ("long", "short")
            }
        if kind != "llama3":
            return {}
        plain = rope["rope_theta"] ** -(torch.arange(0, self.head_size, 2, dtype=torch.float64) / self.head_size)
        return {"rope_freqs.weight": (plain / self._rotary().inv_freq).float()}

    def _rotary(self) -> Any:
        model: Any = self._source.skeleton("float32")
        compute_buffers(model)
        return model.model.rotary_emb

    def _get(self, key: str) -> Any:
        return getattr(self._config, key, None)
