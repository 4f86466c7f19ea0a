"""snugfit.json: what a stored model holds, and how it was made. docs/format.md describes it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from snugfit.hub.model_files import CONFIG_FILE, ModelFiles
from snugfit.io.checked_json import CHECKSUM_KEY, json_checksum
from snugfit.io.tensors import file_checksum
from snugfit.io.text import read_json, write_json
from snugfit.spec.anatomy import Anatomy, Param
from snugfit.spec.errors import InputError, summarize
from snugfit.spec.scheme import ITEM_BYTES, Scheme

MANIFEST_FILE = "snugfit.json"
FORMAT_VERSION = 2  # 1 is the same, with only affine schemes
_DEFINING = ("shape", "dtype", "role", "transposed", "scheme", "xxh3")  # keys of an entry


@dataclass(frozen=True)
class Entry:
    """One tensor of the model."""

    param: Param
    file: str
    checksums: Mapping[str, str]  # XXH3-64 of each part
    error: float | None = None  # the solver's estimate of the layer's relative output error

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
            "scheme": param.scheme.to_dict() if param.scheme else None,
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
    weights: str | None = None  # the fingerprint of the checkpoint that it was made from

    @property
    def checksum(self) -> str:
        """Covers each tensor's layout and values, and so does not depend on the model's name or location."""
        described = ((name, entry.to_dict()) for name, entry in self.entries.items())
        return json_checksum({name: [each[key] for key in _DEFINING] for name, each in described})

    def has_width(self, bits: int, anatomy: Anatomy) -> bool:
        """Whether `--bits` describes it. In a mixture of experts that is the width of the experts."""
        return bits == anatomy.bits or (bits == self.settings.get("bits") and not self.settings.get("mixed"))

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


def part_key(param: Param, part: str) -> str:
    """The name of a tensor in its safetensors file."""
    return f"{param.name}.{part}" if param.scheme else param.name


def fetch_manifest(origin: ModelFiles) -> Manifest:
    origin.fetch(MANIFEST_FILE)
    return read_manifest(origin.folder)


def find_manifest(origin: ModelFiles) -> Manifest | None:
    """None unless it is a stored model."""
    marker = read_json(origin.folder / CONFIG_FILE).get("quantization_config")
    return fetch_manifest(origin) if isinstance(marker, dict) and marker.get("quant_method") == "snugfit" else None


def read_manifest(folder: Path) -> Manifest:
    return _parse_manifest(folder, file_checksum(folder / MANIFEST_FILE))


@lru_cache(1)
def _parse_manifest(folder: Path, _checksum: str) -> Manifest:
    """Checking, planning and loading each ask for the manifest, so it is parsed again only if its bytes change."""
    path = folder / MANIFEST_FILE
    raw = read_json(path)
    version = raw.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        raise InputError(f"{folder} is in format {version}, and this snugfit reads up to {FORMAT_VERSION}. Upgrade it.")
    try:
        if raw["format"] != "snugfit" or version not in range(1, FORMAT_VERSION + 1):
            raise ValueError("it names no known format")
        entries = {name: Entry.from_dict(name, entry) for name, entry in raw["tensors"].items()}
        source, settings, config = dict(raw["source"]), dict(raw["settings"]), dict(raw.get("config", {}))
        manifest = Manifest(source, settings, entries, config, raw.get("source_weights"))
        if raw.get(CHECKSUM_KEY, expected := _record_checksum(manifest)) != expected:
            raise ValueError("it fails its checksum")
        return manifest
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise InputError(f"{path} is damaged: {summarize(error)}") from error


def write_manifest(folder: Path, manifest: Manifest) -> None:
    content = {
        "format": "snugfit",
        "format_version": FORMAT_VERSION,
        "source": dict(manifest.source),
        "source_weights": manifest.weights,
        "settings": dict(manifest.settings),
        CHECKSUM_KEY: _record_checksum(manifest),
        "config": dict(manifest.config),
        "tensors": {name: entry.to_dict() for name, entry in manifest.entries.items()},
    }
    write_json(folder / MANIFEST_FILE, content)


def _record_checksum(manifest: Manifest) -> str:
    """`config` is left out: it is compared with config.json, and people may change the two together."""
    return json_checksum([manifest.checksum, dict(manifest.settings), manifest.weights])
