"""LoRA adapters in PEFT's files."""

import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from snugfit.files.paths import user_path
from snugfit.files.safetensors import SafetensorsWriter, open_safetensors
from snugfit.files.tensors import FileTensor
from snugfit.files.text import read_json, write_json
from snugfit.hf.hub import ADAPTER_CONFIG, Origin
from snugfit.hf.source import Source
from snugfit.layers.lora import LowRank
from snugfit.spec.anatomy import Param
from snugfit.spec.errors import InputError
from snugfit.spec.scheme import Layout
from snugfit.spec.tuning import CHECKPOINTS_FOLDER, Adapter, Lora, Tuning
from snugfit.store.manifest import fetch_manifest

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_KEY = re.compile(r"(.+)\.lora_[AB]\.weight")
_HEAD_COPY = re.compile(r".+\.lm_head\.base_layer\.(weight|bias)")  # PEFT saves it, frozen, with LoRA on the head
# Parts of a multimodal model that text never passes through.
_OTHER_SENSES = re.compile(r"\.(vision_tower|vision_model|visual|audio_tower|multi_modal_projector)\.")
# With any of these set, an adapter is more than W + scale * B @ A.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens", "layer_replication"),
    *("arrow_config", "kasa_config", "target_parameters", "modules_to_save", "trainable_token_indices"),
)
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")  # values of init_lora_weights
_MERGE = "Merge it with PEFT into a dense model, which `snugfit export --format hf` makes of a stored one."


def open_adapter(name: str, source: Source) -> Adapter:
    """Checks it against the model, from its headers alone."""
    folder = user_path(name)
    _check_files(folder)
    config = read_json(folder / ADAPTER_CONFIG)
    _check_kind(config, folder)
    tensors, layers = open_safetensors(folder / ADAPTER_WEIGHTS), {}
    params = {param.name: param for param in source.anatomy.params if len(param.shape) == 2}
    if head := next((param for param in params.values() if param.role == "head"), None):
        params.setdefault("lm_head.weight", head)  # tied, it goes by the embedding's name
    for key in filterfalse(_OTHER_SENSES.search, tensors):
        if _HEAD_COPY.fullmatch(key) and config.get("bias", "none") == "none":
            warnings.warn(f"{folder} has a copy of its base's head. The model's own is used.", stacklevel=1)
            continue
        match = _KEY.fullmatch(key)
        module = match[1].removeprefix(_PREFIX) if match else ""
        # One that was trained on a multimodal model has its text model's name in between.
        param = params.get(f"{module}.weight") or params.get(f"{module.replace('language_model.', '')}.weight")
        if match is None:
            raise InputError(f"{folder} holds {key[:200]}, which is not LoRA on a linear layer. {_MERGE}")
        if param is None:
            raise InputError(f"{folder} was made for another model: {source.name} has no linear layer {module[:200]}.")
        rank = _rank(tensors, match[1], param, folder)
        layers[param.name] = Lora(match[1], rank, _scale(config, module, rank, folder))
    if not layers:
        raise InputError(f"{folder / ADAPTER_WEIGHTS} holds no weights.")
    _check_base(config.get("base_model_name_or_path"), source, folder)
    return Adapter(folder / ADAPTER_WEIGHTS, layers)


def _check_files(folder: Path) -> None:
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}, so it is not a finished adapter.")
    if not (folder / ADAPTER_CONFIG).is_file():
        advice = " Run the same `snugfit train` again to finish it." * (folder / CHECKPOINTS_FOLDER).is_dir()
        raise InputError(f"{folder} has no {ADAPTER_CONFIG}, so it is not a finished adapter.{advice}")
    if not (folder / ADAPTER_WEIGHTS).exists() and (folder / "adapter_model.bin").exists():
        raise InputError(f"{folder} has its weights as a pickle. Load it in PEFT and save it again, as safetensors.")


def _check_base(base: object, source: Source, folder: Path) -> None:
    """Only warns, since a model may go by many names."""
    own = _names(source.origin, source.stored)
    if isinstance(base, str) and base and not own & _names(Origin.local(Path(base)), maybe_stored=True):
        warnings.warn(
            f"{folder} was trained on {base[:200]}, not {source.name}. Unless those are the same model, the answers "
            "will be wrong.",
            stacklevel=1,
        )


def _names(origin: Origin, maybe_stored: bool) -> set[str]:
    """Of a model and of any that it was quantized from, without their owners or parent folders."""
    names = [origin.name]
    if maybe_stored:
        with suppress(InputError, OSError, ValueError):
            names.append(str(fetch_manifest(origin).source.get("model")))
    # The Hub's cache keeps owner/model in models--owner--model/snapshots/COMMIT.
    return {Path(each.partition("/snapshots/")[0]).name.rpartition("--")[2].lower() for each in names}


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
    """Changes with its weights and its scales."""
    checksums = {key: tensor.checksum() for key, tensor in open_safetensors(adapter.path).items()}
    return xxhash.xxh3_64_hexdigest(repr((sorted(checksums.items()), sorted(adapter.layers.items()))).encode())


def cut_halves(param: Param, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """For a part of a matrix: the half that is on the side of the cut is cut too."""
    if param.cut is None:
        return down, up
    own = slice(param.cut.start, param.cut.stop)
    return (down[:, own].contiguous(), up) if param.cut.columns else (down, up[own].clone())


class AdapterReader:
    def __init__(self, adapter: Adapter) -> None:
        self._adapter, self._tensors = adapter, open_safetensors(adapter.path)

    def read(self, param: Param, device: torch.device) -> LowRank:
        layer = self._adapter.layers[param.name]
        halves = (self._half(f"{layer.key}.lora_{half}.weight") for half in "AB")
        down, up = (half.to(device) for half in cut_halves(param, *halves))
        return LowRank(down, up, layer.scale)

    def _half(self, key: str) -> Tensor:
        values = self._tensors[key].read().view(self._tensors[key].shape).float()
        if not values.isfinite().all():
            raise InputError(f"{key} in {self._adapter.path} is not finite.")
        return values


def half_names(param: Param) -> tuple[str, str]:
    module = param.name.removesuffix(".weight")
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def write_adapter(
    folder: Path, layers: Sequence[Param], read: Callable[[str, tuple[int, int]], Tensor], tuning: Tuning, base: Origin
) -> None:
    """`read` gives the half of that name and shape."""
    shapes = {
        name: shape
        for param in layers
        for name, shape in zip(half_names(param), ((tuning.rank, param.cols), (param.rows, tuning.rank)), strict=True)
    }
    with SafetensorsWriter(
        folder / ADAPTER_WEIGHTS, {_PREFIX + n: Layout(s, "float32") for n, s in shapes.items()}
    ) as writer:
        for name, shape in shapes.items():
            writer.append(_PREFIX + name, read(name, shape))
        writer.finish()
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.commit,
        "r": tuning.rank,
        "lora_alpha": tuning.alpha,
        "lora_dropout": tuning.dropout,
        "target_modules": [param.name.removesuffix(".weight") for param in layers],
        "fan_in_fan_out": all(param.transposed for param in layers),
        "bias": "none",
        "inference_mode": True,
    }
    write_json(folder / ADAPTER_CONFIG, config)
