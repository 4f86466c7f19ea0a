"""The base model that an adapter learned on, and whether a given model is that base."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from snugfit.formats.stored.manifest import Manifest, find_manifest
from snugfit.hub.model_files import ADAPTER_CONFIG, CONFIG_FILE, ModelFiles
from snugfit.io.paths import shareable_name, user_path
from snugfit.io.safetensors import read_metadata
from snugfit.io.text import read_json
from snugfit.spec.errors import InputError
from snugfit.spec.settings import KEPT, Bits, Mixed
from snugfit.spec.tuning import ADAPTER_WEIGHTS, RUN_FILE

BASE_KEY = "snugfit.base"  # in the metadata of the adapter's weights


@dataclass(frozen=True)
class Base:
    """An adapter's record of its base model. One that PEFT wrote has only the name and commit."""

    name: str | None = None  # a Hub id or a path
    commit: str | None = None
    weights: str | None = None  # the fingerprint of the checkpoint
    quantized: str | None = None  # the checksum of the stored model that was made from it
    settings: Mapping[str, Any] | None = None  # the quantization settings; empty if the base was not quantized
    either: str | None = None  # a fingerprint that may be of the checkpoint or of the stored model
    config: Mapping[str, Any] | None = None  # its `config_identity`

    @property
    def bits(self) -> Bits | None:
        """The `bits` option that reproduces the base. None if that takes options that only `quantize` has."""
        settings = self.settings or {}
        own_text = not (settings.get("calibration") or "built-in").startswith("built-in")
        if own_text or settings.get("size_bytes") or settings.get("target"):
            return None
        if settings.get("method") in KEPT:
            return str(settings["method"])
        if settings.get("bits") is None:
            return "none"
        return Mixed(settings["bits"]) if settings["mixed"] else int(settings["bits"])

    def to_metadata(self) -> dict[str, str]:
        """The name and commit go in adapter_config.json, where PEFT reads them."""
        return {BASE_KEY: json.dumps({key: vars(self)[key] for key in ("weights", "quantized", "settings", "config")})}


def read_base(folder: Path) -> Base:
    config = read_json(folder / ADAPTER_CONFIG)
    name, commit = (config.get(key) for key in ("base_model_name_or_path", "revision"))
    named = Base(name if isinstance(name, str) and name else None, commit if isinstance(commit, str) else None)
    if recorded := read_metadata(folder / ADAPTER_WEIGHTS).get(BASE_KEY):
        return replace(named, **json.loads(recorded))
    return _from_run(folder / RUN_FILE, named) if (folder / RUN_FILE).is_file() else named


def _from_run(path: Path, named: Base) -> Base:
    """An adapter without the metadata has its base recorded in its run's training.json."""
    run = read_json(path)
    try:
        identity, plan = run["identity"], run["plan"]
        settings = {key: plan[key] for key in ("bits", "mixed")} | {k: identity[k] for k in ("method", "group_size")}
        return replace(named, either=identity["weights"], settings=settings if plan["bits"] else {})
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, so the adapter's base is unknown.") from error


def match_base(base: Base, origin: ModelFiles) -> Base | None:
    """Returns the base, completed from its folder, if `origin` has its weights at any precision, and else None.

    Names decide only where the weights are unknown.
    """
    folder, manifest = _folder(base), find_manifest(origin)
    if base.either and origin.has_weights(base.either):
        return base
    if not (base.weights or base.quantized):
        if not base.either and (base.name is None or (folder and folder.name == origin.name)):
            return base
        if folder and (not base.either or folder.has_weights(base.either)):
            base = _with_folder(base, folder)
        elif base.either and not manifest and not (folder and find_manifest(folder)):
            return None
    if manifest and base.quantized == manifest.checksum:
        return base
    if base.weights and manifest is None:
        return base if origin.has_weights(base.weights) else None
    if base.weights and manifest and manifest.weights:
        return base if manifest.weights == base.weights else None
    return base if _has_name(base, folder, origin) else None


def is_quantized_as(base: Base, origin: ModelFiles, manifest: Manifest) -> bool:
    """Whether a stored model has the base's own rounding, as far as the adapter recorded it."""
    if base.settings is None or (base.either and origin.has_weights(base.either)):
        return True
    if base.quantized:
        return base.quantized == manifest.checksum
    same_layout = base.settings.get("layout") == manifest.settings.get("layout")
    return bool(base.settings) and same_layout and base.settings.items() <= manifest.settings.items()


def describe_precision(settings: Mapping[str, Any] | None) -> str:
    if not settings:
        return "unquantized weights"
    if settings.get("method") in KEPT:
        return f"published weights (--bits {settings['method']})"
    bits = f"{settings['bits']}-bit" if settings.get("bits") else "mixed-precision"
    layout = f", {settings['layout']} layout" if "layout" in settings else ""
    return f"{bits} weights (method {settings.get('method')}, group size {settings.get('group_size')}{layout})"


def _with_folder(base: Base, folder: ModelFiles) -> Base:
    if manifest := find_manifest(folder):
        return Base(base.name, None, manifest.weights, manifest.checksum, manifest.settings)
    return replace(base, weights=folder.fingerprint())


def _has_name(base: Base, folder: ModelFiles | None, origin: ModelFiles) -> bool:
    theirs, ours = _names(folder) or [base.name or ""], _names(origin)
    if folder and all(Path(name).is_absolute() for name in (*theirs, *ours)):  # v1/final is not v2/final
        return bool({*theirs} & {*ours})
    return bool({*map(_last_name, theirs)} & {*map(_last_name, ours)})


def _folder(base: Base) -> ModelFiles | None:
    """The base's folder, if its name is a model folder on this machine."""
    path = user_path(base.name or "")
    return ModelFiles.local(path.resolve()) if base.name and os.path.isfile(path / CONFIG_FILE) else None  # noqa: PTH113


def _names(origin: ModelFiles | None) -> list[str]:
    """The model's name, and for a stored model also the name of the one that it was quantized from."""
    if origin is None:
        return []
    manifest = find_manifest(origin)
    return [origin.name, str(manifest.source.get("model"))] if manifest else [origin.name]


def _last_name(name: str) -> str:
    return Path(shareable_name(name)).name.lower()
