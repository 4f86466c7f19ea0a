"""llama.cpp's K and IQ types as a peer: llama-quantize's files, made with an importance matrix."""

import subprocess
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import gguf
import gguf_peers
import llama_cpp
import numpy as np
import torch
from transformers import PreTrainedModel

import snugfit
from snugfit.backends.registry import CPU
from snugfit.formats.huggingface.reader import Checkpoint
from snugfit.modeling.source import open_source
from snugfit.quantizing.observed import Backing
from snugfit.quantizing.sequential_calibration import SequentialCalibration
from snugfit.spec.progress import Progress
from snugfit.system.workers import single_threaded_workers

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "gpt2": gguf.MODEL_ARCH.GPT2,
    "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE,
}
_STACKS = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}


def _names(name: str, config: object) -> list[str]:
    """Of the GGUF tensors that hold one of transformers' matrices, one above another."""
    if parts := _STACKS.get(name.rpartition(".")[2]):
        return [f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight" for part in parts]
    names = gguf.get_tensor_name_map(_ARCHITECTURES[config.model_type], config.num_hidden_layers)
    return [names.get_name(name, [".weight"])]


def write_dense(name: str, path: Path) -> None:
    if open_source(name).config.model_type == "granitemoe":
        gguf_peers.granite_dense(name, path)
    else:
        snugfit.export(name, path, "gguf")


def write_importance(name: str, windows: list[list[int]], path: Path) -> None:
    """What llama-imatrix writes: the summed squares of each linear layer's inputs, for each expert."""
    source, writer = open_source(name), gguf.GGUFWriter(path, "imatrix")
    writer.add_string("general.type", "imatrix")
    writer.add_array("imatrix.datasets", ["prose and code"])
    writer.add_uint32("imatrix.chunk_count", len(windows))
    writer.add_uint32("imatrix.chunk_size", len(windows[0]))
    anatomy, checkpoint = source.anatomy, Checkpoint(source.origin, source.skeleton(), source.anatomy, Progress())
    with (
        single_threaded_workers() as workers,
        closing(
            SequentialCalibration(source, Backing(checkpoint, CPU, workers), windows, set(anatomy.units), None)
        ) as run,
    ):
        for unit in anatomy.units:
            found = run.run_through(unit)
            for param in (p for p in anatomy.matrices if p.unit == unit and p.role == "linear"):
                each = [found.get((param.name, expert)) for expert in param.each_expert()]
                squares = torch.stack([s.squares.float() if s else torch.zeros(param.cols) for s in each]).numpy()
                counts = np.array([[s.tokens if s else 0] for s in each], np.float32)
                for tensor in _names(param.name, source.config):
                    writer.add_tensor(f"{tensor}.in_sum2", squares)
                    writer.add_tensor(f"{tensor}.counts", counts)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(dense: Path, importance: Path, kind: str, path: Path) -> None:
    """`kind` is one of llama-quantize's mixes, perhaps with a type for the embedding and head: `IQ4_XS+Q8_0`."""
    mix, _, outer = kind.partition("+")
    options = ["--output-tensor-type", outer, "--token-embedding-type", outer] if outer else []
    line = ["llama-quantize", "--imatrix", importance, *options, dense, pending := path.with_suffix(".partial"), mix]
    subprocess.run(line, check=True, capture_output=True)
    pending.rename(path)


def load_dequantized(model: PreTrainedModel, path: Path) -> None:
    """Gives a float32 model the values of the file's quantized matrices."""
    stored, config = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}, model.config
    for name, weight in model.named_parameters():
        if weight.dim() == 1 or "router" in name or "wpe" in name:
            continue
        parts = (stored[each] for each in _names(name, config))
        values = torch.cat([torch.tensor(gguf.dequantize(part.data, part.tensor_type)) for part in parts], -2)
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates adjacent pairs
            pairs = config.hidden_size // config.num_attention_heads // 2
            values = values.unflatten(0, (-1, pairs, 2)).transpose(1, 2).flatten(0, 2)
        weight.data.copy_(values.T if ".c_" in name else values)  # GPT-2 holds its linear layers as [in, out]


class Runner:
    """The logits that llama.cpp itself gives."""

    def __init__(self, path: Path, context: int) -> None:
        threads = torch.get_num_threads()
        options = {"n_threads": threads, "n_threads_batch": threads, "logits_all": True}
        self._llama = llama_cpp.Llama(str(path), n_ctx=context, n_batch=context, verbose=False, **options)

    def __call__(self, ids: Sequence[int]) -> torch.Tensor:
        self._llama.reset()
        self._llama.eval(ids)
        return torch.tensor(self._llama.scores[: len(ids)])
