"""A checkpoint's tensors under the names that its files give them, with quantized ones joined to their scales."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from snugfit.formats.quantized.layers import join_quantized
from snugfit.hub.client import OutOfReachError
from snugfit.hub.model_files import WEIGHT_FILES, ModelFiles
from snugfit.io.number_formats import Published, with_fp8_scales
from snugfit.modeling.checkpoint_files import (
    HEADER_READERS,
    file_tensors,
    header_file,
    is_fp8,
    quantization_of,
    weight_groups,
)
from snugfit.spec.errors import InputError
from snugfit.spec.progress import Progress

_FP8_SCALES = ("scale", "qscale_weight", "scale_weight")  # names beside `weight` that do not start with it


def open_shards(origin: ModelFiles, progress: Progress) -> dict[str, Published]:
    """Downloads the weights if need be."""
    if not (names := origin.weight_files()) and not origin.fetch(WEIGHT_FILES[0]):
        raise InputError(f"{origin.name} has no weights: neither {' nor '.join(WEIGHT_FILES)}, whole or in shards.")
    tensors: dict[str, Published] = {}
    for filename in names:
        if (path := origin.fetch(filename, progress)) is None:
            raise InputError(f"{origin.name} lacks {filename}, which its index lists.")
        tensors |= file_tensors(path)
    return _decoded(tensors, quantization_of(origin))


def peek_shards(origin: ModelFiles) -> dict[str, Published] | None:
    """As `open_shards`, from the files' headers alone. None if there are no weights, or no way to see their headers."""
    with suppress(OutOfReachError), ThreadPoolExecutor(HEADER_READERS) as pool:
        if files := [header_file(origin, name) for name in origin.weight_files()]:
            tensors = {name: tensor for found in pool.map(file_tensors, files) for name, tensor in found.items()}
            return _decoded(tensors, quantization_of(origin))
    return None


def _decoded(tensors: dict[str, Published], settings: Mapping[str, Any]) -> dict[str, Published]:
    """Joins quantized tensors with their scales."""
    join_quantized(tensors, settings)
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
    return tensors


def _block_size(settings: Mapping[str, Any]) -> tuple[int, int] | None:
    groups = weight_groups(settings)
    block = settings.get("weight_block_size") or next(
        filter(None, (group.get("block_structure") for group in groups)), None
    )
    if not block:
        return None
    if not (isinstance(block, list) and len(block) == 2 and all(type(size) is int and size > 0 for size in block)):
        raise InputError(f"The size of FP8 blocks should be two whole numbers, not {block!r:.40}.")
    return block[0], block[1]
