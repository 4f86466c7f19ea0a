"""What a checkpoint's small files and headers say of it: how it is quantized, and its dtype."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from snugfit.hub.client import OutOfReachError
from snugfit.hub.model_files import CONFIG_FILE, ModelFiles
from snugfit.hub.repository import RemoteFile
from snugfit.io.number_formats import Published
from snugfit.io.safetensors import open_safetensors
from snugfit.io.tensors import OpenFile
from snugfit.io.text import read_json
from snugfit.io.torch_bin import open_pickled
from snugfit.spec.errors import InputError
from snugfit.spec.settings import DTYPES

HEADER_READERS = 8  # threads, since a large model has a hundred files on the Hub
_FP8_METHODS = ("fp8", "fbgemm_fp8")
# Files that hold the settings when config.json does not, and the method of each.
_SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
# For each method that is read: the keys that name a variant of it, and the variants that are read.
_VARIANTS = {
    **dict.fromkeys(("snugfit", "mxfp4", "bitsandbytes", *_FP8_METHODS), ((), ())),
    "gptq": (("checkpoint_format", "format"), ("gptq", "gptq_v2")),
    "awq": (("version", "format"), ("gemm",)),
    "modelopt": (("quant_algo",), ("nvfp4", "w4a16_nvfp4", "fp8")),
    "compressed-tensors": (
        ("format",),
        (*(f"{each}-quantized" for each in ("float", "int", "pack", "nvfp4-pack", "mxfp4-pack")), "mixed-precision"),
    ),
}


def quantization_of(origin: ModelFiles) -> dict[str, Any]:
    """The checkpoint's quantization settings, with their `quant_method`. Refuses any that snugfit cannot read."""
    raw = read_json(origin.folder / CONFIG_FILE)
    settings = raw.get("quantization_config") or (raw.get("text_config") or {}).get("quantization_config") or {}
    if not isinstance(settings := settings or _from_own_file(origin), dict):
        raise InputError(f"The quantization_config of {origin.name} should be a JSON object.")
    if not settings:
        return {}
    method = str(settings.get("quant_method") or ("bitsandbytes" if "load_in_4bit" in settings else "another tool"))
    if (obstacle := _obstacle(method, settings)) is not None:
        raise InputError(
            f"{origin.name} is already quantized with {method[:40]}{obstacle[:80]}, which snugfit does not read. "
            "Name the model that it was made from."
        )
    return settings | {"quant_method": method}


def _from_own_file(origin: ModelFiles) -> object:
    for name, method in _SETTINGS_FILES.items():
        if origin.has(name) and (path := origin.fetch(name)):
            settings = (found := read_json(path)).get("quantization", found)
            return {"quant_method": method} | settings if isinstance(settings, dict) else settings
    return {}


def _obstacle(method: str, settings: Mapping[str, Any]) -> str | None:
    if method not in _VARIANTS:
        return ""
    keys, known = _VARIANTS[method]
    if other := [str(settings[key]) for key in keys if settings.get(key) and str(settings[key]).lower() not in known]:
        return f" as {other[0]}"
    sparsity = settings.get("sparsity_config")
    obstacles = {
        " as marlin": settings.get("is_marlin_format"),
        " with transforms": settings.get("transform_config") or settings.get("rotation"),
        " with compressed sparsity": isinstance(sparsity, dict) and sparsity.get("format", "dense") != "dense",
    }
    return next((what for what, present in obstacles.items() if present), None)


def is_fp8(settings: Mapping[str, Any]) -> bool:
    method = settings.get("quant_method")
    return method in _FP8_METHODS or (method == "compressed-tensors" and settings.get("format") == "float-quantized")


def weight_groups(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """How compressed-tensors has quantized the weights of each group of layers."""
    return [group["weights"] for group in (settings.get("config_groups") or {}).values() if group.get("weights")]


def weights_dtype(origin: ModelFiles) -> str | None:
    """The dtype that takes most bytes in the first weight file. None for a Hub `.bin`, even once downloaded."""
    with suppress(OutOfReachError):
        for name in origin.weight_files()[:1]:
            if name.endswith(".safetensors") or not origin.repository:
                sizes = Counter[str]()
                for tensor in file_tensors(header_file(origin, name)).values():
                    sizes[tensor.data.dtype] += tensor.data.nbytes
                return next((dtype for dtype, _ in sizes.most_common() if dtype in DTYPES), None)
    return None


def header_file(origin: ModelFiles, filename: str) -> OpenFile:
    if not origin.repository or (origin.folder / filename).exists():
        origin.remote_path(filename)
        return OpenFile(origin.folder / filename)
    if not filename.lower().endswith((".safetensors", ".gguf")) or origin.repository.listing is None:
        raise OutOfReachError(f"{filename} is not downloaded.")
    if not origin.has(filename):
        raise InputError(f"{origin.name} lacks {filename}, which its index lists.")
    return RemoteFile(origin.repository, origin.remote_path(filename))


def file_tensors(file: Path | OpenFile) -> dict[str, Published]:
    path = file.path if isinstance(file, OpenFile) else file
    if path.suffix == ".safetensors":
        return {name: Published(data) for name, data in open_safetensors(file).items()}
    return {name: Published(*found) for name, found in open_pickled(path).items()}
