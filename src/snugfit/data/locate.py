"""Finds data: a file, a folder, or the files of a dataset on the Hugging Face Hub."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load

from snugfit.data.examples import Data, DataOptions
from snugfit.data.records import kind_of
from snugfit.data.splits import choose_files, folder_files
from snugfit.hub.repository import Repository, open_listed
from snugfit.io.paths import user_path
from snugfit.spec.errors import InputError
from snugfit.spec.progress import QUIET, Progress

CARD = "README.md"
_TAGGED = re.compile(r"(.+?)((?::[\w.-]+){0,2})", re.DOTALL)
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(@\w[\w.-]*)?")


def open_data(
    name: str | os.PathLike[str],
    options: DataOptions = DataOptions(),  # noqa: B008 (it is frozen)
    splits: Sequence[str] = ("train",),
    progress: Progress = QUIET,
) -> Data:
    """A folder or a Hub id may have `[:config][:split]` after it, and a Hub id `@revision` before those.

    Without a split, the first of `splits` is used.
    """
    if not isinstance(name, str | os.PathLike) or not (match := _TAGGED.fullmatch(text := os.fspath(name))):
        raise InputError("Data is a file, a folder or a dataset on the Hub.")
    stem, tags = (text, []) if os.path.lexists(user_path(text)) else (match[1], match[2].split(":")[1:])
    path = user_path(stem)
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        files = choose_files(stem, folder_files(path), _configs(path / CARD), tags, splits, mixed=True)
        return Data(text, [path / each for each in files], options)
    local = os.path.lexists(path) or os.path.isdir(path.parent) or kind_of(path)  # noqa: PTH112
    if local or isinstance(name, os.PathLike) or not _HUB_NAME.fullmatch(stem):
        return Data(text, [user_path(text)], options)
    dataset, _, revision = stem.partition("@")
    repository = open_listed(dataset, revision or None, {"repo_type": "dataset"})
    pinned = ":".join([f"{repository.name}@{repository.commit}", *tags])
    return Data(text, _download(repository, tags, splits, progress), options, pinned)


def _download(repository: Repository, tags: list[str], splits: Sequence[str], progress: Progress) -> list[Path]:
    name = repository.name
    if (listing := repository.listing) is None:
        raise InputError(
            f"Offline, there is no telling whether all of {name} is here. Read it once with the network, or name its "
            f"folder, {repository.snapshot}."
        )

    def fetch(filename: str) -> Path:
        if not (path := repository.snapshot / filename).exists():
            repository.download(filename, progress)
        return path

    configs = _configs(fetch(CARD)) if CARD in listing else None
    paths = [fetch(each) for each in choose_files(name, sorted(listing), configs, tags, splits, mixed=False)]
    repository.advance_branch()
    return paths


def _configs(card: Path) -> Any:
    try:
        return (metadata_load(card) or {}).get("configs") if card.is_file() else None
    except UnicodeError:  # a dataset card is always UTF-8, so this README is not one
        return None
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"The header of {card}, which sets the dataset's splits apart, is not valid YAML.") from error
