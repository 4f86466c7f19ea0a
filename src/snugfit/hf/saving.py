"""Writes a checkpoint that stock transformers loads, a run of rows at a time."""

import copy
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from snugfit.files.safetensors import SafetensorsWriter
from snugfit.files.text import write_json
from snugfit.hf.hub import CONFIG_FILE, Origin
from snugfit.hf.skeleton import Model
from snugfit.spec.anatomy import SLAB_BYTES, Param
from snugfit.spec.scheme import ITEM_BYTES, Layout

SHARD_BYTES = 5 * 10**9
# Of a matrix, or of one of its experts, runs of rows from top to bottom. Of any other tensor, all of it.
Read = Callable[[Param, int | None], Iterator[Tensor]]


def copy_companions(origin: Origin, folder: Path) -> list[Path]:
    """The tokenizer, chat template, generation config and licence."""
    copies = {path: folder / path.relative_to(origin.folder) for path in origin.companions()}
    for path, target in copies.items():
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target)
    return [*copies.values()]


def write_checkpoint(folder: Path, model: Model, params: Sequence[Param], dtype: str, read: Read) -> None:
    """Under the names that `model` has for them, which transformers takes as well as those it converts."""
    shards: list[list[Param]] = [[]]
    for param in params:
        if shards[-1] and sum(each.dense_bytes for each in (*shards[-1], param)) > SHARD_BYTES:
            shards.append([])
        shards[-1].append(param)
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        with SafetensorsWriter(folder / name, {p.name: Layout(p.shape, p.dtype) for p in shard}) as writer:
            for param in shard:
                for piece in _pieces(param, read):
                    writer.append(param.name, piece.cpu().to(getattr(torch, param.dtype)))
            writer.finish()
        files |= {param.name: name for param in shard}
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(param.dense_bytes for param in params)}, "weight_map": files}
        write_json(folder / "model.safetensors.index.json", index)
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = getattr(torch, dtype), [type(model).__name__]
    (folder / CONFIG_FILE).write_text(config.to_json_string(), encoding="utf-8")


def _pieces(param: Param, read: Read) -> Iterator[Tensor]:
    """In the order of the file, where a transposed matrix goes by columns."""
    for expert in param.each_expert() if param.is_matrix else (None,):
        if not (param.is_matrix and param.transposed):
            yield from read(param, expert)
            continue
        step, dtype = max(SLAB_BYTES // ITEM_BYTES[param.dtype] // param.rows, 1), getattr(torch, param.dtype)
        for start in range(0, param.cols, step):
            yield torch.cat([run[:, start : start + step].to("cpu", dtype, copy=True) for run in read(param, expert)]).T
