"""Writes a checkpoint that stock transformers loads, a few rows at a time."""

import copy
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from snugfit.formats.huggingface.naming import Part, published_names
from snugfit.hub.model_files import CONFIG_FILE, TOKENIZER_CONFIG, WEIGHTS_KEY, ModelFiles
from snugfit.io.safetensors import SafetensorsWriter
from snugfit.io.text import read_json, write_json
from snugfit.modeling.skeleton import Model
from snugfit.modeling.text_model import EQUIVALENTS
from snugfit.spec.anatomy import Anatomy, Param
from snugfit.spec.scheme import Layout

SHARD_BYTES = 5 * 10**9
# The config settings that a caller may change: neither the plan nor the weights depend on them.
FREE_SETTINGS = ("use_cache", "pad_token_id", "bos_token_id", "eos_token_id", "output_hidden_states", "return_dict")
# Yields the given rows of a matrix or of one expert, in chunks from top to bottom. Other tensors come whole.
Read = Callable[[Param, int | None, range], Iterable[Tensor]]
# The next bytes of a tensor, or its next whole matrix as chunks of the rows of that matrix's transpose.
Piece = Tensor | Iterator[Tensor]


@dataclass(frozen=True)
class Bundle:
    """Tensors of a checkpoint that are written together."""

    layouts: Mapping[str, Layout]
    pieces: Callable[[], Iterable[tuple[str, Piece]]]  # each tensor's in order

    @property
    def nbytes(self) -> int:
        return sum(layout.nbytes for layout in self.layouts.values())


def copy_companions(origin: ModelFiles, folder: Path) -> None:
    """Copies the tokenizer, chat template, generation config and licence."""
    _copy(origin.companions(), origin, folder)


def replace_tokenizer(folder: Path, old: ModelFiles, new: ModelFiles | None) -> None:
    """Removes the tokenizer files that were copied from `old`, and copies those of `new`."""
    for path in old.tokenizer_files():
        (folder / path.relative_to(old.folder)).unlink()
    if new:
        _copy(new.tokenizer_files(), new, folder)


def retire_token_map(folder: Path) -> None:
    """Folds special_tokens_map.json into the config, or it would overrule a tokenizer that is saved there later."""
    legacy, path = folder / "special_tokens_map.json", folder / TOKENIZER_CONFIG
    if legacy.exists() and path.exists():
        if "added_tokens_decoder" not in (config := read_json(path)):  # only then does the old file count
            write_json(path, config | {role: _typed(token) for role, token in read_json(legacy).items()})
        legacy.unlink()


def write_checkpoint(folder: Path, origin: ModelFiles, model: Model, anatomy: Anatomy, read: Read) -> None:
    names = published_names(model, anatomy.params)
    shards = into_shards([dense_bundle(param, part, read) for param in anatomy.params for part in names[param.name]])
    for filename, bundles in shards.items():
        write_shard(folder / filename, bundles)
    write_description(folder, shards, origin, model, anatomy.dtype)


def dense_bundle(param: Param, part: Part, read: Read) -> Bundle:
    shape = param.shape if part.rows is None else (len(part.rows), param.cols)
    return Bundle({part.name: Layout(shape, param.dtype)}, partial(_dense_pieces, param, part, read))


def into_shards(bundles: Sequence[Bundle]) -> dict[str, list[Bundle]]:
    """Groups the bundles into shards, by file name."""
    shards, held = [list[Bundle]()], 0
    for bundle in bundles:
        if held and held + bundle.nbytes > SHARD_BYTES:
            shards, held = [*shards, []], 0
        shards[-1].append(bundle)
        held += bundle.nbytes
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}


def write_shard(path: Path, bundles: Sequence[Bundle]) -> None:
    with SafetensorsWriter(path, {name: layout for each in bundles for name, layout in each.layouts.items()}) as writer:
        for bundle in bundles:
            for name, piece in bundle.pieces():
                if isinstance(piece, Tensor):
                    writer.append(name, piece)
                else:
                    writer.append_transposed(name, piece)
        writer.finish()


def write_description(
    folder: Path,
    shards: Mapping[str, Sequence[Bundle]],
    origin: ModelFiles,
    model: Model,
    dtype: str,
    quantization: Mapping[str, Any] | None = None,
) -> None:
    """Writes the shard index and config.json."""
    if len(shards) > 1:
        files = {name: file for file, bundles in shards.items() for bundle in bundles for name in bundle.layouts}
        total = sum(bundle.nbytes for bundles in shards.values() for bundle in bundles)
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": files})
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = getattr(torch, dtype), [type(model).__name__]
    # The published keys stay too. Without `rope_theta`, older readers would silently take a default.
    published = read_json(origin.folder / CONFIG_FILE)
    settings = text_settings(published, model)
    settings |= json.loads(config.to_json_string()) | {"torch_dtype": dtype}
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:  # Emu3's text model is found only by the config around it
        settings = published | {key: settings[key] for key in ("architectures", "dtype", "torch_dtype")}
    settings = {key: value for key, value in settings.items() if key not in ("quantization_config", WEIGHTS_KEY)}
    write_json(folder / CONFIG_FILE, settings | ({"quantization_config": quantization} if quantization else {}))


def text_settings(published: dict[str, Any], model: Model) -> dict[str, Any]:
    """The part of a config.json that `model` was built from."""
    inner = published.get("text_config")
    if (
        model.config.model_type in EQUIVALENTS.values()
        and (inner or published).get("model_type") != model.config.model_type
    ):
        return dict(model.config.to_diff_dict())
    return inner if isinstance(inner, dict) and not hasattr(model.config, "text_config") else published


def _copy(paths: Iterable[Path], origin: ModelFiles, folder: Path) -> None:
    for path in paths:
        target = folder / path.relative_to(origin.folder)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target)


def _typed(token: Any) -> Any:
    if isinstance(token, list):
        return [*map(_typed, token)]
    return (
        token | {"__type": "AddedToken", "special": True} if isinstance(token, dict) and "content" in token else token
    )


def _dense_pieces(param: Param, part: Part, read: Read) -> Iterator[tuple[str, Piece]]:
    dtype, whole = getattr(torch, param.dtype), param.is_matrix and part.rows is None
    for expert in param.each_expert() if whole else (part.expert,):
        runs = (
            run.cpu().to(dtype) for run in read(param, expert, range(param.rows) if whole else part.rows or range(0))
        )
        yield from [(part.name, runs)] if whole and param.transposed else ((part.name, run) for run in runs)
