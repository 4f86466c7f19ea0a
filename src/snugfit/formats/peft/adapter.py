"""Reads, checks and writes LoRA adapters in PEFT's format."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import filterfalse
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from snugfit.formats.peft.base_model import Base
from snugfit.formats.peft.head_copy import HEAD_COPY
from snugfit.formats.stored.integrity import verify_files
from snugfit.hub.model_files import ADAPTER_CONFIG, ModelFiles
from snugfit.io.paths import user_path
from snugfit.io.safetensors import SafetensorsWriter, open_safetensors, verify_safetensors
from snugfit.io.tensors import FileTensor
from snugfit.io.text import read_json, write_json
from snugfit.modeling.multimodal import text_prefixes
from snugfit.modeling.source import Source
from snugfit.spec.anatomy import Param
from snugfit.spec.errors import InputError
from snugfit.spec.scheme import Layout
from snugfit.spec.tuning import ADAPTER_WEIGHTS, CHECKPOINTS_FOLDER, Adapter, Lora, Tuning
from snugfit.weights.lora import LoraBranch

ReadHalf = Callable[[str, tuple[int, int]], Tensor]  # reads LoRA's A or B matrix by name and shape

_PREFIX = "base_model.model."
_KEY = re.compile(r"(.+)\.lora_[AB]\.weight")
# What a multimodal model puts in the names of its text model's layers.
_TEXT_MODEL = re.compile(r"\b(language_model|text_model)\.")
# Parts of a multimodal model that text never passes through.
_OTHER_MODALITIES = re.compile(r"\.(vision_tower|vision_model|visual|audio_tower|multi_modal_projector)\.")
# With any of these set, an adapter is more than W + scale * B @ A.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens", "layer_replication"),
    *("arrow_config", "kasa_config", "target_parameters", "modules_to_save", "trainable_token_indices"),
)
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")  # values of init_lora_weights
_MERGE = "Merge it with PEFT into a dense model, which `snugfit export --format hf` makes of a stored one."


def verify_adapter(folder: Path) -> None:
    """Raises unless the adapter is finished, of a kind that snugfit runs, and undamaged."""
    check_files(folder)
    _check_kind(read_json(folder / ADAPTER_CONFIG), folder)
    verify_safetensors(folder / ADAPTER_WEIGHTS)
    verify_files(ModelFiles.local(folder))


def open_adapter(name: str, source: Source) -> Adapter:
    """Checks the adapter against the model, from its headers alone."""
    folder = user_path(name)
    config = read_json(folder / ADAPTER_CONFIG)
    tensors, layers = open_safetensors(folder / ADAPTER_WEIGHTS), {}
    params = {param.name: param for param in source.anatomy.params if len(param.shape) == 2}
    if head := next((param for param in params.values() if param.role == "head"), None):
        params.setdefault("lm_head.weight", head)  # a tied head has the embedding's name
    for key in filterfalse(_OTHER_MODALITIES.search, tensors):
        if HEAD_COPY.fullmatch(key) and config.get("bias", "none") == "none":
            continue  # `check_head_copy` compares it once the model's weights are open
        match = _KEY.fullmatch(key)
        module = match[1].removeprefix(_PREFIX) if match else ""
        param = params.get(f"{module}.weight") or params.get(f"{_TEXT_MODEL.sub('', module)}.weight")
        if match is None:
            raise InputError(f"{folder} holds {key[:200]}, which is not LoRA on a linear layer. {_MERGE}")
        if param is None:
            raise InputError(f"{folder} was made for another model: {source.name} has no linear layer {module[:200]}.")
        rank = _rank(tensors, match[1], param, folder)
        layers[param.name] = Lora(match[1], rank, _scale(config, module, rank, folder))
    if not layers:
        raise InputError(f"{folder / ADAPTER_WEIGHTS} holds no weights.")
    return Adapter(folder / ADAPTER_WEIGHTS, layers)


def check_files(folder: Path) -> None:
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}, so it is not a finished adapter.")
    if not (folder / ADAPTER_CONFIG).is_file():
        advice = " Run the same `snugfit train` again to finish it." * (folder / CHECKPOINTS_FOLDER).is_dir()
        raise InputError(f"{folder} has no {ADAPTER_CONFIG}, so it is not a finished adapter.{advice}")
    if not (folder / ADAPTER_WEIGHTS).exists() and (folder / "adapter_model.bin").exists():
        raise InputError(f"{folder} has its weights as a pickle. Load it in PEFT and save it again, as safetensors.")


def _check_kind(config: Mapping[str, Any], folder: Path) -> None:
    if str(config.get("peft_type")).upper() != "LORA":
        raise InputError(f"{folder} is an adapter of the kind {config.get('peft_type')!s:.40}. snugfit runs LoRA.")
    if used := [option for option in _VARIANTS if config.get(option)]:
        raise InputError(f"{folder} uses {used[0]}, which snugfit cannot run. {_MERGE}")
    if str(config.get("init_lora_weights")).lower().startswith(_CHANGES_BASE):
        raise InputError(f"{folder} is for a base that {config['init_lora_weights']:.40} changed. {_MERGE}")


def _rank(tensors: Mapping[str, FileTensor], key: str, param: Param, folder: Path) -> int:
    down, up = (getattr(tensors.get(f"{key}.lora_{half}.weight"), "shape", None) for half in "AB")
    rank = down[0] if down else 0
    if not rank or (down, up) != ((rank, param.cols), (param.rows, rank)):
        raise InputError(
            f"{folder} was made for another model: its halves for {param.name} are {down} and {up}, "
            f"but that matrix is {param.rows} x {param.cols}."
        )
    return int(rank)


def _scale(config: Mapping[str, Any], module: str, rank: int, folder: Path) -> float:
    try:
        special = (
            alpha for key, alpha in (config.get("alpha_pattern") or {}).items() if re.match(rf"(.*\.)?({key})$", module)
        )
        scale = float(next(special, config.get("lora_alpha", 8))) / (
            math.sqrt(rank) if config.get("use_rslora") else rank
        )
    except (TypeError, ValueError, AttributeError, re.error):
        scale = math.nan
    if not math.isfinite(scale):
        raise InputError(f"{folder / ADAPTER_CONFIG} has no valid lora_alpha or alpha_pattern.")
    return scale


def fingerprint(adapter: Adapter) -> str:
    """A digest of the adapter's weights and scales."""
    checksums = {key: tensor.checksum() for key, tensor in open_safetensors(adapter.path).items()}
    return xxhash.xxh3_64_hexdigest(repr((sorted(checksums.items()), sorted(adapter.layers.items()))).encode())


def cut_halves(param: Param, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """For a tensor-parallel shard: slices A if the matrix is split by columns, and B if by rows."""
    if param.cut is None:
        return down, up
    own = slice(param.cut.start, param.cut.stop)
    return (down[:, own].contiguous(), up) if param.cut.columns else (down, up[own].clone())


class AdapterReader:
    def __init__(self, adapter: Adapter) -> None:
        self._adapter, self._tensors = adapter, open_safetensors(adapter.path)

    def read(self, param: Param, device: torch.device) -> LoraBranch:
        layer = self._adapter.layers[param.name]
        halves = (self._half(f"{layer.key}.lora_{half}.weight") for half in "AB")
        down, up = (half.to(device) for half in cut_halves(param, *halves))
        return LoraBranch(down, up, layer.scale)

    def _half(self, key: str) -> Tensor:
        values = self._tensors[key].read().view(self._tensors[key].shape).float()
        if not values.isfinite().all():
            raise InputError(f"{key} in {self._adapter.path} is not finite.")
        return values


def half_names(param: Param) -> tuple[str, str]:
    module = param.name.removesuffix(".weight")
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def write_adapter(
    folder: Path, source: Source, layers: Sequence[Param], read: ReadHalf, tuning: Tuning, base: Base
) -> None:
    """Uses the layer names that PEFT finds when it loads the same checkpoint."""
    own, published = text_prefixes(source)

    def renamed(name: str) -> str:
        return published + name.removeprefix(own) if name.startswith(own) else name

    shapes = {
        name: shape
        for param in layers
        for name, shape in zip(half_names(param), ((tuning.rank, param.cols), (param.rows, tuning.rank)), strict=True)
    }
    layouts = {_PREFIX + renamed(name): Layout(shape, "float32") for name, shape in shapes.items()}
    with SafetensorsWriter(folder / ADAPTER_WEIGHTS, layouts, base.to_metadata()) as writer:
        for name, shape in shapes.items():
            writer.append(_PREFIX + renamed(name), read(name, shape))
        writer.finish()
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.commit,
        "r": tuning.rank,
        "lora_alpha": tuning.alpha,
        "lora_dropout": tuning.dropout,
        "target_modules": [renamed(param.name).removesuffix(".weight") for param in layers],
        "fan_in_fan_out": all(param.transposed for param in layers),
        "bias": "none",
        "inference_mode": True,
    }
    write_json(folder / ADAPTER_CONFIG, config)
