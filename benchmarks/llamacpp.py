"""llama.cpp as a peer: a Llama checkpoint in its Q4_0, and greedy decoding through its C interface."""

import ctypes
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import torch
from llama_cpp._logger import set_verbose

import snugfit


def quantize(dense: Path, path: Path) -> None:
    """By llama.cpp's own quantizer, with its usual choice of type for each tensor."""
    options, pending = llama_cpp.llama_model_quantize_default_params(), path.with_suffix(".partial")
    options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
    set_verbose(False)
    if llama_cpp.llama_model_quantize(bytes(dense), bytes(pending), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not make {path.name}")
    pending.rename(path)


def quantized(name: str, folder: Path) -> Path:
    path, dense = folder / f"{Path(name).name}-Q4_0.gguf", folder / "dense.gguf"
    if not path.exists():
        snugfit.export(name, dense, "gguf")
        quantize(dense, path)
        dense.unlink()
    return path


def weight_bytes(path: Path) -> int:
    """Without the tokenizer, which is in the file too."""
    return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)


def token_bytes(path: Path) -> int:
    """Of weights, read to decode one token: only the chosen experts, and the embedding only if it is the head."""
    reader = gguf.GGUFReader(path)
    sizes = {tensor.name: int(tensor.n_bytes) for tensor in reader.tensors}
    keys = {key.partition(".")[2]: field.contents() for key, field in reader.fields.items() if ".expert_" in key}
    chosen = keys.get("expert_used_count", 1) / keys.get("expert_count", 1)
    if "output.weight" in sizes:
        del sizes["token_embd.weight"]
    return round(sum(size * (chosen if "_exps." in name else 1) for name, size in sizes.items()))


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
