"""snugfit.json: what a stored model holds, and how it was made. docs/format.md describes it."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from snugfit.files.text import read_json, write_json
from snugfit.hf.hub import Origin
from snugfit.spec.anatomy import Anatomy, Param
from snugfit.spec.errors import InputError, summarize
from snugfit.spec.scheme import ITEM_BYTES, Scheme

MANIFEST_FILE = "snugfit.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Entry:
    """One tensor of the model."""

    param: Param
    file: str
    checksums: Mapping[str, str]  # XXH3-64 of each part
    error: float | None = None  # of the layer's output, relative, as the solver estimated it

    def key(self, part: str) -> str:
        return part_key(self.param, part)

    def to_dict(self) -> dict[str, Any]:
        param = self.param
        return {
            "file": self.file,
            "shape": list(param.shape),
            "dtype": param.dtype,
            "role": param.role,
            "transposed": param.transposed,
            "scheme": asdict(param.scheme) if param.scheme else None,
            "reason": param.reason or None,
            "error": self.error,
            "xxh3": dict(self.checksums),
        }

    @staticmethod
    def from_dict(name: str, raw: dict[str, Any]) -> "Entry":
        scheme = Scheme(**raw["scheme"]) if raw["scheme"] else None
        param = Param(
            name, tuple(raw["shape"]), raw["dtype"], "", raw["role"], raw["reason"] or "", raw["transposed"], scheme
        )
        sound = all(type(size) is int and size >= 0 for size in param.shape) and param.dtype in ITEM_BYTES
        if not sound or not isinstance(raw["file"], str) or raw["xxh3"].keys() != param.layouts().keys():
            raise ValueError(f"the entry for {name} is inconsistent")
        return Entry(param, raw["file"], raw["xxh3"], raw["error"])


@dataclass(frozen=True)
class Manifest:
    source: Mapping[str, Any]  # model and revision
    settings: Mapping[str, Any]
    entries: Mapping[str, Entry]
    config: Mapping[str, Any] = field(default_factory=dict)  # config.json as it was written

    def apply(self, anatomy: Anatomy, name: str) -> Anatomy:
        """The anatomy with the schemes that are stored."""
        params = []
        for param in anatomy.params:
            entry = self.entries.get(param.name)
            if entry is None or entry.param.shape != param.shape:
                raise InputError(f"{name} has no {param.name} of shape {param.shape}, which its config.json calls for.")
            stored = entry.param
            role = stored.role if stored.scheme else "dense"
            params.append(replace(param, role=role, transposed=stored.transposed, scheme=stored.scheme))
        return replace(anatomy, params=tuple(params))


def changed_settings(written: Mapping[str, Any], found: Mapping[str, Any]) -> Iterator[str]:
    """How a config differs from what was written. Damage cannot add a key without losing one, so additions pass."""
    for key, before in written.items():
        after = found.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from (f"{key}.{change}" for change in changed_settings(before, after))
        elif before != after and json.dumps(before) != json.dumps(after):  # NaN equals itself only as text
            yield f"{key} was {json.dumps(before):.60} and is {json.dumps(after) if key in found else 'missing':.60}"


def part_key(param: Param, part: str) -> str:
    """The name of a tensor in its safetensors file."""
    return f"{param.name}.{part}" if param.scheme else param.name


def fetch_manifest(origin: Origin) -> Manifest:
    origin.fetch(MANIFEST_FILE)
    return read_manifest(origin.folder)


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_FILE
    raw = read_json(path)
    version = raw.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        raise InputError(f"{folder} is in format {version}, and this snugfit reads up to {FORMAT_VERSION}. Upgrade it.")
    try:
        if raw["format"] != "snugfit" or version != FORMAT_VERSION:
            raise ValueError("it names no known format")
        entries = {name: Entry.from_dict(name, entry) for name, entry in raw["tensors"].items()}
        return Manifest(dict(raw["source"]), dict(raw["settings"]), entries, dict(raw.get("config", {})))
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise InputError(f"{path} is damaged: {summarize(error)}") from error


def write_manifest(folder: Path, manifest: Manifest) -> None:
    content = {
        "format": "snugfit",
        "format_version": FORMAT_VERSION,
        "source": dict(manifest.source),
        "settings": dict(manifest.settings),
        "config": dict(manifest.config),
        "tensors": {name: entry.to_dict() for name, entry in manifest.entries.items()},
    }
    write_json(folder / MANIFEST_FILE, content)
