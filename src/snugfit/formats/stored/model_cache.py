"""The cache of quantized models, one folder for each model revision and set of settings."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import Timeout
from platformdirs import user_cache_path

from snugfit.formats.stored.manifest import MANIFEST_FILE
from snugfit.io.atomic_write import JOB_FILE, partial_folder, partial_lock
from snugfit.io.paths import user_path
from snugfit.io.text import read_json
from snugfit.spec.errors import InputError, SnugfitError, WriteError

# Only folders named like this are ever listed or removed, wherever the cache has been pointed.
_FOLDER = re.compile(r"(\.)?(?P<id>\w[\w.-]*--[0-9a-f]{8}-[0-9a-f]{8})(?(1)\.partial)")


@dataclass(frozen=True)
class CacheEntry:
    id: str
    model: str
    settings: Mapping[str, Any]
    size_bytes: int
    state: str  # ready, partial or damaged
    path: Path
    revision: str = ""


def cache_root() -> Path:
    return user_path(os.environ.get("SNUGFIT_CACHE") or user_cache_path("snugfit") / "models").absolute()


def cache_path(source: Mapping[str, Any], settings: Mapping[str, Any]) -> Path:
    return cache_root() / f"{_prefix(source)}-{_digest(settings)}"


@contextmanager
def writing_cache() -> Iterator[None]:
    """Says how to get round a cache that is full or read-only."""
    try:
        yield
    except WriteError as error:
        raise WriteError(f"{error} Set SNUGFIT_CACHE to another folder.") from error


def cached_variants(source: Mapping[str, Any]) -> list[Path]:
    """Finished folders for this revision of the model, whatever their settings."""
    return sorted(path.parent for path in cache_root().glob(f"{_prefix(source)}-*/{MANIFEST_FILE}"))


def list_entries() -> list[CacheEntry]:
    folders = sorted(cache_root().iterdir()) if cache_root().is_dir() else []
    matches = ((folder, _FOLDER.fullmatch(folder.name)) for folder in folders if folder.is_dir())
    return [_describe(folder, match["id"]) for folder, match in matches if match]


def select_entries(name: str) -> list[CacheEntry]:
    """The entries that have this id, or were made from this model."""
    names = {name, os.path.realpath(user_path(name))}
    chosen = [entry for entry in list_entries() if entry.id == name or entry.model in names]
    if not chosen:
        raise InputError(f"Nothing in the cache is named {name!r}. `snugfit cache list` shows what is there.")
    return chosen


def remove_entry(entry: CacheEntry) -> None:
    """A process that is running the model keeps its open files. One that is still writing it is left alone."""
    output = cache_root() / entry.id
    try:
        partial_folder(output).mkdir(exist_ok=True)
        with partial_lock(output).acquire(timeout=0):
            if output.exists():
                # Renamed first, so that a kill cannot leave half a model under the real name.
                shutil.rmtree(partial_folder(output) / "removed", ignore_errors=True)
                output.rename(partial_folder(output) / "removed")
            shutil.rmtree(partial_folder(output))
    except Timeout as error:
        raise SnugfitError(f"Another process is writing {entry.id}. Stop it first.") from error
    except OSError as error:
        raise SnugfitError(f"Cannot remove {entry.path}: {error.strerror}.") from error


def _describe(folder: Path, entry_id: str) -> CacheEntry:
    partial, nbytes = folder.name != entry_id, 0
    with suppress(OSError):  # a writer may finish meanwhile
        nbytes = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    try:
        raw = read_json(folder / (JOB_FILE if partial else MANIFEST_FILE))
        model, settings = str(raw["source"]["model"]), dict(raw["settings"])
        revision = str(raw["source"].get("revision", ""))
    except (InputError, KeyError, TypeError, ValueError):
        return CacheEntry(entry_id, "", {}, nbytes, "partial" if partial else "damaged", folder)
    return CacheEntry(entry_id, model, settings, nbytes, "partial" if partial else "ready", folder, revision)


def _prefix(source: Mapping[str, Any]) -> str:
    label = re.sub(r"[^\w.-]+", "_", Path(source["model"]).name, flags=re.ASCII).lstrip(".-")[:60] or "model"
    return f"{label}--{_digest(source)}"


def _digest(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(dict(content), sort_keys=True).encode()).hexdigest()[:8]
