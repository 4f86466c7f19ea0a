"""Checks for the small files of a folder that snugfit wrote: its tokenizer, chat templates and configs.

Weights carry checksums of their own. docs/format.md describes both.
"""

import json
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from snugfit.formats.huggingface.config_changes import changed_settings, listed
from snugfit.formats.huggingface.writer import FREE_SETTINGS
from snugfit.formats.stored.manifest import MANIFEST_FILE, find_manifest
from snugfit.hub.model_files import ADAPTER_CONFIG, CONFIG_FILE, GENERATION_CONFIG, TOKENIZER_CONFIG, ModelFiles
from snugfit.io.checked_json import json_checksum
from snugfit.io.tensors import file_checksum
from snugfit.io.text import read_json, write_json
from snugfit.spec.errors import InputError

CHECKS_FILE = "snugfit-checks.json"
# Settings of a model's config that its weights do not depend on.
EDITABLE = (*FREE_SETTINGS, "max_position_embeddings", "transformers_version", "_name_or_path")
# For the other config files, the only settings that are checked.
_ADAPTER_SCALING = ("use_rslora", "alpha_pattern", "rank_pattern")  # unless snugfit wrote these, none may be set
_CHECKED = {
    GENERATION_CONFIG: ("eos_token_id",),
    ADAPTER_CONFIG: ("peft_type", "r", "lora_alpha", "fan_in_fan_out", "target_parameters", *_ADAPTER_SCALING),
}


def write_checks(folder: Path, stored: bool = False) -> None:
    """Call it once the other files are written. The config of a `stored` model is checked by its manifest instead."""
    names = (GENERATION_CONFIG, ADAPTER_CONFIG, TOKENIZER_CONFIG, *(() if stored else (CONFIG_FILE,)))
    configs = {name: read_json(folder / name) for name in names if (folder / name).is_file()}
    for name, config in configs.items():
        write_json(folder / name, config)  # in a layout that `_saved_anew` tells from that of transformers
    configs.pop(TOKENIZER_CONFIG, None)
    files = ModelFiles.local(folder).tokenizer_files()
    checks = {
        "tokenizer": {str(path.relative_to(folder)): file_checksum(path) for path in files},
        "chat_template": _template_checksum(folder),
        "settings": {name: _checked_settings(name, config) for name, config in configs.items()},
    }
    write_json(folder / CHECKS_FILE, checks)


def verify_files(origin: ModelFiles) -> None:
    """Raises if a file differs from what snugfit wrote. A folder from elsewhere has no checks, and passes."""
    if (origin.folder / CONFIG_FILE).is_file() and (manifest := find_manifest(origin)):
        _verify_stored_config(origin.folder / CONFIG_FILE, manifest.config)
    if not origin.has(CHECKS_FILE) or (path := origin.fetch(CHECKS_FILE)) is None:
        return
    checks = read_json(path)
    try:
        faults = [*_tokenizer_faults(origin, checks), *_config_faults(origin, checks["settings"])]
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged. Copy {origin.name} again.") from error
    if faults:
        raise InputError(
            f"{origin.name} is damaged, or was edited: {listed(faults)}. Copy or make it again. "
            f"If you edited it on purpose, delete its {CHECKS_FILE}."
        )


def _verify_stored_config(path: Path, written: Mapping[str, Any]) -> None:
    found = read_json(path)
    if faults := [*changed_settings(_checked_settings(CONFIG_FILE, written), found)]:
        raise InputError(
            f"{path} has changed since it was written, or is damaged: {listed(faults)}. The weights depend on that. "
            f'If you meant it, make the same change under "config" in {MANIFEST_FILE}.'
        )
    if edits := [*changed_settings(written, found)]:
        warnings.warn(f"{path} has changed since it was written: {listed(edits)}.", stacklevel=1)


def _checked_settings(name: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of the config file `name` that must not change, or the answers would be wrong."""
    if name in _CHECKED:
        return {key: config[key] for key in _CHECKED[name] if key in config}
    kept = {key: value for key, value in config.items() if key not in EDITABLE}
    return {key: _checked_settings(name, value) if isinstance(value, dict) else value for key, value in kept.items()}


def _tokenizer_faults(origin: ModelFiles, checks: Mapping[str, Any]) -> Iterator[str]:
    found = {str(path.relative_to(origin.folder)): path for path in origin.tokenizer_files()}
    if not found and ADAPTER_CONFIG not in checks["settings"]:
        return  # a model with no tokenizer refuses text, whereas an adapter would silently take its base's
    if TOKENIZER_CONFIG in found and _saved_anew(found[TOKENIZER_CONFIG]):
        if checks.get("chat_template") not in (None, _template_checksum(origin.folder)):
            warnings.warn(
                f"The tokenizer in {origin.name} was saved again, and its chat template is not the one that snugfit "
                f"wrote. If you did not change it, it is damaged. If you did, delete {CHECKS_FILE} there.",
                stacklevel=1,
            )
        return
    for name, checksum in checks["tokenizer"].items():
        if name not in found:
            yield f"{name} is missing"
        elif file_checksum(found[name]) != checksum:
            yield f"{name} fails its checksum"


def _template_checksum(folder: Path) -> str | None:
    """Of the chat templates by name, whether they have files of their own or are in the tokenizer's config."""
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    files["default"] = folder / "chat_template.jinja"
    templates = {name: path.read_text("utf-8", "replace") for name, path in files.items() if path.is_file()}
    if not templates and (folder / TOKENIZER_CONFIG).is_file():
        inline = read_json(folder / TOKENIZER_CONFIG).get("chat_template") or {}
        templates = {each["name"]: each["template"] for each in inline} if isinstance(inline, list) else inline
    return json_checksum({"default": templates} if isinstance(templates, str) else templates) if templates else None


def _config_faults(origin: ModelFiles, settings: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    for name, written in settings.items():
        if (path := origin.fetch(name)) is None:
            yield f"{name} is missing"
        elif not _saved_anew(path):
            found = read_json(path)
            added = {key: None for key in _ADAPTER_SCALING if name == ADAPTER_CONFIG and found.get(key)}
            yield from (f"in {name}, {change}" for change in changed_settings(added | dict(written), found))


def _saved_anew(path: Path) -> bool:
    """Whether the user's own `save_pretrained` has replaced the file. Damage does not indent and sort a file anew."""
    content, data = read_json(path), path.read_bytes().rstrip()
    layouts = (json.dumps(content, indent=2, sort_keys=True, ensure_ascii=escaped) for escaped in (False, True))
    return any(data == layout.encode(errors="replace") for layout in layouts)
