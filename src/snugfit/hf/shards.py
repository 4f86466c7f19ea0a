"""A checkpoint's tensors under the names its files give them."""

from typing import Any

from snugfit.files.pickled import open_pickled
from snugfit.files.published import Fp8, Mxfp4, Published
from snugfit.files.safetensors import open_safetensors
from snugfit.files.text import read_json
from snugfit.hf.hub import CONFIG_FILE, Origin
from snugfit.spec.errors import InputError
from snugfit.spec.progress import Progress

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_FP8_METHODS = ("fp8", "fbgemm_fp8")


def quantization_of(origin: Origin) -> dict[str, Any]:
    """The config's quantization settings. Refuses any that snugfit cannot read."""
    raw = read_json(origin.folder / CONFIG_FILE)
    settings = raw.get("quantization_config") or (raw.get("text_config") or {}).get("quantization_config") or {}
    if not isinstance(settings, dict):
        raise InputError(f"The quantization_config of {origin.name} should be a JSON object.")
    method = settings.get("quant_method") or ("bitsandbytes" if "load_in_4bit" in settings else "another tool")
    if settings and not is_fp8(settings) and method not in ("snugfit", "mxfp4"):
        raise InputError(
            f"{origin.name} is already quantized with {method}, which snugfit does not read. "
            "Name the model that it was made from."
        )
    return settings


def is_fp8(settings: dict[str, Any]) -> bool:
    method = settings.get("quant_method")
    return method in _FP8_METHODS or (method == "compressed-tensors" and settings.get("format") == "float-quantized")


def open_shards(origin: Origin, progress: Progress) -> dict[str, Published]:
    """Downloads the weights if need be."""
    settings = quantization_of(origin)
    tensors: dict[str, Published] = {}
    for filename in _weight_files(origin, progress):
        path = origin.fetch(filename, progress)
        if path is None:
            raise InputError(f"{origin.name} lacks {filename}, which its index lists.")
        if filename.endswith(".safetensors"):
            tensors |= {name: Published(data) for name, data in open_safetensors(path).items()}
        else:
            tensors |= {name: Published(*found) for name, found in open_pickled(path).items()}
    groups = (group.get("weights") or {} for group in (settings.get("config_groups") or {}).values())
    block = settings.get("weight_block_size") or next((g.get("block_structure") for g in groups), None)
    return _decoded(tensors, tuple(block) if block else None)


def _weight_files(origin: Origin, progress: Progress) -> list[str]:
    # What is on disk comes first, so that a model downloaded earlier opens without the network.
    names = [name for single in WEIGHT_FILES for name in (single, f"{single}.index.json")]
    for name in sorted(names, key=lambda name: not (origin.folder / name).exists()):
        if path := origin.fetch(name, progress):
            if name in WEIGHT_FILES:
                return [name]
            shards = read_json(path).get("weight_map")
            if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
                raise InputError(f"{path} has no weight_map from tensor names to files.")
            return sorted(set(shards.values()))
    raise InputError(f"{origin.name} has no weights: neither {' nor '.join(WEIGHT_FILES)}, whole or in shards.")


def _decoded(tensors: dict[str, Published], block: Any) -> dict[str, Published]:
    """Joins quantized tensors with their scales."""
    for name, tensor in list(tensors.items()):
        if tensor.data.dtype.startswith("float8"):
            scales = tensors.pop(f"{name}_scale_inv", None) or tensors.pop(f"{name}_scale", None)
            if scales is not None:
                tensors[name] = Fp8(tensor.data, tensor.flipped, scales=scales.data, block=block)
        elif name.endswith("_blocks") and tensor.data.dtype == "uint8":
            stem = name.removesuffix("_blocks")
            scales = tensors.pop(f"{stem}_scales", None)
            if scales is None or (*scales.shape, 16) != tensor.shape:
                raise InputError(f"{name} in {tensor.data.file.path} has no matching MXFP4 scales.")
            tensors[stem] = Mxfp4(tensors.pop(name).data, flipped=True, scales=scales.data)
    return tensors
