"""llama.cpp as a peer: a Llama checkpoint in its Q4_0, and greedy decoding through its C interface."""

import ctypes
import json
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from transformers import AutoConfig


def quantized(name: str, folder: Path) -> Path:
    """By llama.cpp's own quantizer, with its usual choice of type for each tensor."""
    path, dense = folder / f"{Path(name).name}-Q4_0.gguf", folder / "dense.gguf"
    if not path.exists():
        _convert(Path(snapshot_download(name, allow_patterns=["*.json", "model*.safetensors"])), dense)
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
        if llama_cpp.llama_model_quantize(bytes(dense), bytes(path), ctypes.byref(options)):
            raise RuntimeError(f"llama.cpp could not quantize {name}")
        dense.unlink()
    return path


def weight_bytes(path: Path) -> int:
    """Without the tokenizer, which is in the file too."""
    return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)


def _convert(checkpoint: Path, path: Path) -> None:
    config, writer = AutoConfig.from_pretrained(checkpoint), gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    bpe = json.loads((checkpoint / "tokenizer.json").read_text())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in bpe["merges"]])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for shard in sorted(checkpoint.glob("model*.safetensors")):
        with safe_open(shard, "pt") as tensors:
            for key in tensors.keys():  # noqa: SIM118 (it is no dict)
                tensor = tensors.get_tensor(key)
                if key.endswith(("q_proj.weight", "k_proj.weight")):  # it rotates neighbours, not halves
                    tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
                stored = tensor.to(torch.float16 if tensor.dim() == 2 else torch.float32)
                writer.add_tensor(names.get_name(key, try_suffixes=(".weight",)), stored.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Engine:
    """Only the last token's logits are computed, and sampling is a bare argmax."""

    def __init__(self, path: Path, context: int, flash_attention: bool) -> None:
        threads = torch.get_num_threads()
        options = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": flash_attention}
        self._llama = llama_cpp.Llama(str(path), n_ctx=context, verbose=False, **options)

    def rewind(self, length: int) -> None:
        self._llama.n_tokens = length

    def next_token(self, ids: list[int]) -> int:
        self._llama.eval(ids)
        logits = llama_cpp.llama_get_logits_ith(self._llama.ctx, -1)
        return int(np.ctypeslib.as_array(logits, (self._llama.n_vocab(),)).argmax())
