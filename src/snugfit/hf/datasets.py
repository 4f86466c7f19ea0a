"""Finds data: a file, a folder, or the files of a dataset on the Hugging Face Hub."""

import os
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import DatasetCard, constants, hf_hub_download, list_repo_files, try_to_load_from_cache

from snugfit.files.examples import Data, data_files, parse_columns
from snugfit.files.paths import user_path
from snugfit.files.records import kind_of
from snugfit.hf.hub import download_bar
from snugfit.spec.errors import InputError, summarize
from snugfit.spec.progress import QUIET, Progress

_HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)((?::[\w.-]+){0,2})")
_SPLITS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "eval"),
}
Layout = dict[str, dict[str, list[str]]]  # files, by config and then by split


def open_data(
    name: str | os.PathLike[str],
    columns: str | Mapping[str, str] | None = None,
    splits: Sequence[str] = ("train",),
    progress: Progress = QUIET,
) -> Data:
    """On the Hub, `owner/name[:config][:split]`. Without a split it is the first of `splits` that there is."""
    if not isinstance(name, str | os.PathLike) or not os.fspath(name):
        raise InputError("Data is a file, a folder or a dataset on the Hub.")
    text, mapped = os.fspath(name), parse_columns(columns)
    path, match = user_path(text), _HUB_NAME.fullmatch(text)
    local = os.path.lexists(path) or os.path.isdir(path.parent) or kind_of(path)  # noqa: PTH112
    if match is None or local or isinstance(name, os.PathLike):
        return Data(text, data_files(path), mapped)
    try:
        return Data(text, _download(match[1], match[2].split(":")[1:], splits, progress), mapped)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"There is no file {text}, and no such dataset came from the Hub: {summarize(error)}"
        ) from error


def _download(repo: str, tags: list[str], splits: Sequence[str], progress: Progress) -> list[Path]:
    def fetch(filename: str) -> Path:
        with download_bar(filename, progress) as bar:
            return Path(hf_hub_download(repo, filename, repo_type="dataset", tqdm_class=bar))

    card = try_to_load_from_cache(repo, "README.md", repo_type="dataset")
    if constants.HF_HUB_OFFLINE and isinstance(card, str):
        folder = Path(card).parent
        names = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    else:
        names = sorted(list_repo_files(repo, repo_type="dataset"))
    configs = DatasetCard.load(fetch("README.md")).data.get("configs") if "README.md" in names else None
    files = [name for name in names if kind_of(Path(name)) and not re.search(r"(?i)readme|license|dataset_info", name)]
    layout = _declared(configs, files) if configs else {"default": _by_name(files)}
    return [fetch(name) for name in _chosen(repo, layout, tags, splits)]


def _declared(configs: list[dict[str, Any]], files: list[str]) -> Layout:
    """As the dataset's card has it, the default config first."""
    layout: Layout = {}
    for config in sorted(configs, key=lambda config: not config.get("default")):
        folder, entries = config.get("data_dir", ""), config.get("data_files") or "*"
        found: dict[str, list[str]] = {}
        for entry in entries if isinstance(entries, list) else [entries]:
            paths = entry["path"] if isinstance(entry, dict) else entry
            patterns = [
                str(Path(folder, path)).replace("**/", "*") for path in (paths if isinstance(paths, list) else [paths])
            ]
            matched = [name for name in files if any(fnmatch(name, pattern) for pattern in patterns)]
            named = {entry["split"]: matched} if isinstance(entry, dict) else {"train": matched}
            for split, names in (named if config.get("data_files") else _by_name(matched)).items():
                found.setdefault(split, []).extend(names)
        layout["default" if config.get("default") and not layout else config["config_name"]] = found
        layout[config["config_name"]] = found
    return layout


def _by_name(files: list[str]) -> dict[str, list[str]]:
    def named(words: Sequence[str]) -> list[str]:
        return [name for name in files if set(words) & set(re.split(r"[^a-z]+", name.lower()))]

    return {split: names for split, words in _SPLITS.items() if (names := named(words))} or {"train": files}


def _chosen(repo: str, layout: Layout, tags: list[str], splits: Sequence[str]) -> list[str]:
    config = tags[0] if tags and (tags[0] in layout or len(tags) == 2) else None
    asked = tags[bool(config) :]
    config = config or ("default" if "default" in layout or len(layout) > 1 else next(iter(layout)))
    if config not in layout:
        raise InputError(
            f"{repo} has the configs {', '.join(layout)[:300]}. Name one, as in {repo}:{next(iter(layout))}."
        )
    offered = {split: names for split, names in layout[config].items() if names}
    if not offered:
        raise InputError(f"{repo} has no files in JSON Lines, JSON, CSV, TSV, Parquet or text.")
    split = next((split for split in asked or splits if split in offered), None)
    if split is None:
        raise InputError(
            f"{repo} has the splits {', '.join(offered)[:300]}. Name one, as in {repo}:{next(iter(offered))}."
        )
    return offered[split]
