"""A checkpoint's tensors under the names its files give them."""

from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from snugfit.hub.client import OutOfReachError
from snugfit.hub.model_files import CONFIG_FILE, WEIGHT_FILES, ModelFiles
from snugfit.hub.repository import RemoteFile
from snugfit.io.number_formats import Mxfp4, Published, with_fp8_scales
from snugfit.io.safetensors import open_safetensors
from snugfit.io.tensors import OpenFile
from snugfit.io.text import read_json
from snugfit.io.torch_bin import open_pickled
from snugfit.spec.errors import InputError
from snugfit.spec.progress import Progress
from snugfit.spec.settings import DTYPES

HEADER_READERS = 8  # threads, since a large model has a hundred files on the Hub
_FP8_METHODS = ("fp8", "fbgemm_fp8")
_FP8_SCALES = ("scale", "qscale_weight", "scale_weight")  # names beside `weight` that do not start with it


def quantization_of(origin: ModelFiles) -> dict[str, Any]:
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


def is_fp8(settings: Mapping[str, Any]) -> bool:
    method = settings.get("quant_method")
    return method in _FP8_METHODS or (method == "compressed-tensors" and settings.get("format") == "float-quantized")


def open_shards(origin: ModelFiles, progress: Progress) -> dict[str, Published]:
    """Downloads the weights if need be."""
    if not (names := origin.weight_files()) and not origin.fetch(WEIGHT_FILES[0]):
        raise InputError(f"{origin.name} has no weights: neither {' nor '.join(WEIGHT_FILES)}, whole or in shards.")
    tensors: dict[str, Published] = {}
    for filename in names:
        if (path := origin.fetch(filename, progress)) is None:
            raise InputError(f"{origin.name} lacks {filename}, which its index lists.")
        tensors |= _tensors(path)
    return _decoded(tensors, quantization_of(origin))


def peek_shards(origin: ModelFiles) -> dict[str, Published] | None:
    """As `open_shards`, from the files' headers alone. None if there are no weights, or no way to see their headers."""
    with suppress(OutOfReachError), ThreadPoolExecutor(HEADER_READERS) as pool:
        if files := [_header_file(origin, name) for name in origin.weight_files()]:
            tensors = {name: tensor for found in pool.map(_tensors, files) for name, tensor in found.items()}
            return _decoded(tensors, quantization_of(origin))
    return None


def weights_dtype(origin: ModelFiles) -> str | None:
    """The dtype that takes most bytes in the first weight file. None for a Hub `.bin`, even once downloaded."""
    with suppress(OutOfReachError):
        for name in origin.weight_files()[:1]:
            if name.endswith(".safetensors") or not origin.repository:
                sizes = Counter[str]()
                for tensor in _tensors(_header_file(origin, name)).values():
                    sizes[tensor.data.dtype] += tensor.data.nbytes
                return next((dtype for dtype, _ in sizes.most_common() if dtype in DTYPES), None)
    return None


def _header_file(origin: ModelFiles, filename: str) -> OpenFile:
    if not origin.repository or (origin.folder / filename).exists():
        origin.remote_path(filename)
        return OpenFile(origin.folder / filename)
    if not filename.endswith(".safetensors") or origin.repository.listing is None:
        raise OutOfReachError(f"{filename} is not downloaded.")
    if not origin.has(filename):
        raise InputError(f"{origin.name} lacks {filename}, which its index lists.")
    return RemoteFile(origin.repository, origin.remote_path(filename))


def _tensors(file: Path | OpenFile) -> dict[str, Published]:
    path = file.path if isinstance(file, OpenFile) else file
    if path.suffix == ".safetensors":
        return {name: Published(data) for name, data in open_safetensors(file).items()}
    return {name: Published(*found) for name, found in open_pickled(path).items()}


def _decoded(tensors: dict[str, Published], settings: Mapping[str, Any]) -> dict[str, Published]:
    """Joins quantized tensors with their scales."""
    block = _block_size(settings)
    scaled = {f"{layer}.weight" for layer, _, leaf in (name.rpartition(".") for name in tensors) if "scale" in leaf}
    for name, tensor in list(tensors.items()):
        if tensor.data.dtype.startswith(("float8_e4", "float8_e5")):
            stem = name.removesuffix(".weight")
            spellings = f"{name}_scale_inv", f"{name}_scale", *(f"{stem}.{leaf}" for leaf in _FP8_SCALES)
            if found := next((each for each in spellings if each in tensors), None):
                tensors[name] = with_fp8_scales(name, tensor, tensors.pop(found).data, block)
            elif is_fp8(settings) or name in scaled:  # otherwise it is a plain cast, which needs none
                raise InputError(
                    f"{name} in {tensor.data.file.path} is FP8, and has no scales that snugfit knows. "
                    "Name the model that it was made from."
                )
        elif name.endswith("_blocks") and tensor.data.dtype == "uint8":
            stem = name.removesuffix("_blocks")
            scales = tensors.pop(f"{stem}_scales", None)
            if scales is None or (*scales.shape, 16) != tensor.shape:
                raise InputError(f"{name} in {tensor.data.file.path} has no matching MXFP4 scales.")
            tensors[stem] = Mxfp4(tensors.pop(name).data, flipped=True, scales=scales.data)
    return tensors


def _block_size(settings: Mapping[str, Any]) -> tuple[int, int] | None:
    groups = (group.get("weights") or {} for group in (settings.get("config_groups") or {}).values())
    block = settings.get("weight_block_size") or next((group.get("block_structure") for group in groups), None)
    if not block:
        return None
    if not (isinstance(block, list) and len(block) == 2 and all(type(size) is int and size > 0 for size in block)):
        raise InputError(f"The size of FP8 blocks should be two whole numbers, not {block!r:.40}.")
    return block[0], block[1]
