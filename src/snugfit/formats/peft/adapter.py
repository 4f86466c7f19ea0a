"""Checks a LoRA adapter in PEFT's format, and matches its layers to a model's."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from snugfit.formats.peft.names import MAGNITUDES, NESTED, PREFIX, own_names, scale_of
from snugfit.formats.peft.overrides import DOWN, Overrides
from snugfit.formats.stored.integrity import verify_files
from snugfit.hub.model_files import ADAPTER_CONFIG, ModelFiles
from snugfit.io.paths import user_path
from snugfit.io.safetensors import open_safetensors, verify_safetensors
from snugfit.io.tensors import FileTensor
from snugfit.io.text import read_json
from snugfit.modeling.source import Source
from snugfit.spec.anatomy import Param
from snugfit.spec.errors import InputError
from snugfit.spec.tuning import ADAPTER_WEIGHTS, CHECKPOINTS_FOLDER, Adapter, Lora

_KEY = re.compile(rf"(.+)\.(?:lora_[AB]\.weight|{MAGNITUDES})")
# Parts of a multimodal model that text never passes through.
_OTHER_MODALITIES = re.compile(r"\.(vision_tower|vision_model|visual|audio_tower|multi_modal_projector|connector)\.")
# With any of these set, an adapter is more than W + scale * B @ A.
_VARIANTS = (
    *("use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens", "layer_replication"),
    *("arrow_config", "kasa_config"),
)
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")  # values of init_lora_weights
_MERGE = "Merge it with PEFT into a dense model, which `snugfit export --format hf` makes of a stored one."


def verify_adapter(folder: Path) -> None:
    """Raises unless the adapter is finished, of a kind that snugfit runs, and undamaged."""
    check_files(folder)
    _check_kind(read_json(folder / ADAPTER_CONFIG), folder)
    verify_safetensors(folder / ADAPTER_WEIGHTS)
    verify_files(ModelFiles.local(folder))


def with_adapter(base: Source, name: str, merging: bool = False) -> Source:
    """Checks the adapter against the model, from its headers. For `merging`, a tied head with LoRA is untied."""
    folder = user_path(name)
    config, every = read_json(folder / ADAPTER_CONFIG), open_safetensors(folder / ADAPTER_WEIGHTS)
    tensors = {key: tensor for key, tensor in every.items() if not _OTHER_MODALITIES.search(key)}
    if not tensors:
        raise InputError(f"{folder / ADAPTER_WEIGHTS} holds no weights for a text model.")
    keys = {key: match[1] for key in tensors if (match := _KEY.fullmatch(key)) and f"{match[1]}.{DOWN}" not in tensors}
    rest = {key: tensor for key, tensor in tensors.items() if key not in keys}
    heads = {weight for weight, param in _matrices(base).items() if param.role == "head"}
    on_head = any(f"{own}.weight" in heads for key in keys.values() for own in own_names(key.removeprefix(PREFIX)))
    untie, source, overrides = merging and on_head, base, {}
    if rest or untie:
        matched = Overrides(rest, config, base, folder, untie)
        source, overrides = matched.source, matched.found
    layers = _layers(dict.fromkeys(keys.values()), tensors, config, source, folder)
    return source.adapted(base, Adapter(folder / ADAPTER_WEIGHTS, layers, overrides, len(tensors) < len(every)))


def _matrices(source: Source) -> dict[str, Param]:
    """By each name that an adapter may use for them."""
    params = {param.name: param for param in source.anatomy.params if len(param.shape) == 2}
    if head := next((param for param in params.values() if param.role == "head"), None):
        params.setdefault("lm_head.weight", head)  # a tied head has the embedding's name
    return params


def _layers(
    keys: Iterable[str], tensors: Mapping[str, FileTensor], config: Mapping[str, Any], source: Source, folder: Path
) -> dict[str, Lora]:
    stacks, layers = expert_stacks(source) if config.get("target_parameters") else {}, dict[str, Lora]()
    params = _matrices(source)
    for key in keys:
        names = own_names(module := key.removeprefix(PREFIX).replace(NESTED, ""))
        if own := next((stacks[name] for name in names if name in stacks), None):
            layers |= _expert_layers(tensors, config, module, own, folder)
            continue
        if (param := next(filter(None, (params.get(f"{name}.weight") for name in names)), None)) is None:
            raise InputError(f"{folder} was made for another model: {source.name} has no linear layer {module[:200]}.")
        layer = _layer(tensors, key, param, False, bool(config.get("use_dora")), folder)
        targeted = f"{module}.weight" if _is_targeted(config, f"{module}.weight") else module
        layers[param.name] = replace(layer, scale=scale_of(config, targeted, layer.rank, folder))
    return layers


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


def expert_stacks(source: Source) -> dict[str, list[tuple[Param, bool]]]:
    """Each module's stacks, in the order that PEFT wraps them. With each, whether PEFT takes its inputs for outputs."""
    model, found = source.skeleton(), dict[str, list[tuple[Param, bool]]]()
    stacks = {param.name: param for param in source.anatomy.matrices if param.experts}
    for name in (name for name, _ in model.named_parameters() if name in stacks):
        module = name.rpartition(".")[0]
        swapped = stacks[name].transposed != getattr(model.get_submodule(module), "is_transposed", False)
        found.setdefault(module, []).append((stacks[name], swapped))
    return found


def _is_targeted(config: Mapping[str, Any], name: str) -> bool:
    return any(f".{name}".endswith(f".{target}") for target in config.get("target_parameters") or ())


def _expert_layers(
    tensors: Mapping[str, FileTensor],
    config: Mapping[str, Any],
    module: str,
    own: list[tuple[Param, bool]],
    folder: Path,
) -> dict[str, Lora]:
    """Their keys differ only by nesting: the module's first stack is the innermost."""
    named = {f"{module}.{param.name.rpartition('.')[2]}": (param, swapped) for param, swapped in own}
    targeted, layers = [name for name in named if _is_targeted(config, name)], {}
    version = tuple(map(int, re.findall(r"\d+", str(config.get("peft_version") or 1))[:3]))
    if not targeted or f"{PREFIX}{module}{NESTED * len(targeted)}.lora_A.weight" in tensors:
        raise InputError(f"{folder} holds more for {module[:200]} than its target_parameters name.")
    for depth, name in enumerate(reversed(targeted)):
        param, swapped = named[name]
        swapped = not param.transposed if version < (0, 19, 1) else swapped  # until then, every stack was [in, out]
        layer = _layer(tensors, PREFIX + module + NESTED * depth, param, swapped, False, folder)
        layers[param.name] = replace(layer, scale=scale_of(config, name, layer.rank, folder))
    return layers


def _layer(tensors: Mapping[str, FileTensor], key: str, param: Param, swapped: bool, dora: bool, folder: Path) -> Lora:
    """With no scale yet."""
    down, up = (getattr(tensors.get(f"{key}.lora_{half}.weight"), "shape", None) for half in "AB")
    rank = down[0] // (param.experts or 1) if down else 0
    layer = Lora(key, rank, 0.0, dora, bool(param.experts), swapped)
    if not rank or (down, up) != stored_shapes(param, layer):
        raise InputError(
            f"{folder} was made for another model: its halves for {param.name} are {down} and {up}, "
            f"but that matrix is {param.rows} x {param.cols}."
        )
    if getattr(tensors.get(f"{key}.{MAGNITUDES}"), "shape", None) != ((param.rows,) if dora else None):
        raise InputError(f"In {folder}, use_dora does not agree with the magnitudes that {param.name} has.")
    return layer


def stored_shapes(param: Param, layer: Lora) -> tuple[tuple[int, int], tuple[int, int]]:
    """Of A and B."""
    rows, cols = (param.cols, param.rows) if layer.swapped else (param.rows, param.cols)
    return ((ranks := layer.rank * (param.experts or 1)), cols), (rows, ranks)


def fingerprint(adapter: Adapter) -> str:
    """A digest of the adapter's weights and scales."""
    checksums = {key: tensor.checksum() for key, tensor in open_safetensors(adapter.path).items()}
    settings = [each for each in sorted(adapter.overrides.items()) if each[1].lora or each[1].tokens]
    described = sorted(checksums.items()), sorted(adapter.layers.items()), *settings
    return xxhash.xxh3_64_hexdigest(repr(described).encode())
