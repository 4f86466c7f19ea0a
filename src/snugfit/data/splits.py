"""Which files of a folder or a Hub dataset are data, and of which split. It follows the rules of `datasets`."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from snugfit.data.records import kind_of
from snugfit.spec.errors import InputError

Splits = dict[str, list[str]]  # each split's files

_WORDS = {  # a name with several belongs to the first, so that held-out rows are never learned
    "rejected": ("rejected",),
    "test": ("test", "testing", "eval", "evaluation", "heldout", "holdout"),
    "validation": ("validation", "valid", "val", "dev"),
    "train": ("train", "training"),
}
_SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}[^/]*")
_LICENCES = r"(mit|apache|a?l?gpl|bsd|cc|data(set)?|third[-_ ]party)[-\w. ]*"
# Files about the data, or of the tools around it.
_NOT_DATA = re.compile(
    rf"(.*(readme|(?-i:LICEN[CS]E|COPYING)).*|{_LICENCES}licen[cs]e|licen[cs]es?([-_. ]{_LICENCES})?|copying|notice"
    r"|notes?|changelog|changes|todo|contributing|code[-_ ]of[-_ ]conduct|(?-i:SECURITY)|citation|authors|requirements"
    r"|data_?card|merges)\.(md|te?xt)(\.gz)?"
    r"|((adapter_|generation_|tokenizer_)?config|tokenizer|special_tokens_map|.*\.safetensors\.index"
    r"|snugfit(-checks|-export)?|dataset_infos?|dataset_dict|package|croissant)\.json",
    re.IGNORECASE,
)
_NOTES = re.compile(r"(.*[-_ /])?(notes?|todo)\.\w+", re.IGNORECASE)
# A folder with one of these is a training run's output or a model.
_OUTPUT_FILES = (".lock", "snugfit-checks.json", "tokenizer_config.json", "adapter_config.json", "model.safetensors")


def folder_files(folder: Path) -> list[str]:
    names = []
    for parent, inner, files in os.walk(folder):
        inner[:] = [name for name in inner if not name.startswith(".") and not _is_output(Path(parent, name))]
        names += [str(Path(parent, name).relative_to(folder)) for name in files]
    return sorted(names)


def _is_output(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in _OUTPUT_FILES)


def choose_files(
    name: str, files: Sequence[str], configs: Any, tags: Sequence[str], splits: Sequence[str], mixed: bool
) -> list[str]:
    """`configs` are the card's, and `tags` the config and split asked for. Without one, the first of `splits` is used.

    Files of `mixed` formats may be read together, as in a user's own folder.
    """
    readable = [each for each in files if kind_of(Path(each)) and not re.search(r"(^|/)(\.|__.*/)", each)]
    # `save_to_disk` of the datasets library writes a state.json beside each dataset_info.json.
    states = {str(Path(each).with_name("state.json")) for each in readable if Path(each).name == "dataset_info.json"}
    data = [each for each in readable if not _NOT_DATA.fullmatch(Path(each).name) and each not in states]
    try:
        layout = _declared(configs, data) if configs else {"default": _by_name(_one_copy(data, mixed))}
    except (KeyError, TypeError, AttributeError, re.error) as error:
        raise InputError(f"The card of {name} does not list its configs as the Hub expects.") from error
    config = tags[0] if tags and (tags[0] in layout or len(tags) == 2) else None
    asked = tags[bool(config) :]
    config = config or ("default" if "default" in layout or len(layout) > 1 else next(iter(layout)))
    if config not in layout:
        raise InputError(
            f"{name} has the configs {', '.join(layout)[:300]}. Name one, as in {name}:{next(iter(layout))}."
        )
    if not (offered := {split: names for split, names in layout[config].items() if names}):
        raise InputError(f"{name} holds no data files in JSON Lines, JSON, CSV, TSV, Parquet or text.")
    whole = "train" if mixed and not asked and [*offered] == ["train"] else None  # a folder of held-out files, say
    if (split := next((split for split in asked or splits if split in offered), whole)) is None:
        raise InputError(
            f"{name} has the splits {', '.join(offered)[:300]}. Name one, as in {name}:{next(iter(offered))}."
        )
    if mixed and (left := sorted({*data} - {*offered[split]})):
        more = f" and {len(left) - 1:,} more" * (len(left) > 1)
        warnings.warn(f"Only the {split} split of {name} is read, and not {left[0]}{more}.", stacklevel=1)
    return offered[split]


def _one_copy(files: list[str], mixed: bool) -> list[str]:
    """Text beside rows is notes, and files that differ only in their suffix hold the same rows."""
    rows = [name for name in files if kind_of(Path(name)) != "text"]
    files = rows or [name for name in files if mixed or _suffix(name) != ".md"]
    # "my notes.md" beside .txt files is not data, but "lecture notes.txt" is.
    if not rows and (suffixes := {_suffix(name) for name in files if not _NOTES.fullmatch(name)}):
        files = [name for name in files if _suffix(name) in suffixes]
    counts = Counter(map(_suffix, files))
    best = sorted(counts, key=lambda suffix: (-counts[suffix], suffix != ".parquet", suffix != ".jsonl", suffix))
    stems: dict[str, str] = {}
    for name in sorted(files, key=lambda name: (best.index(_suffix(name)), name)):
        if mixed or kind_of(Path(name)) == kind_of(Path(f"a{best[0]}")):
            stems.setdefault(name[: name.lower().rindex(_suffix(name))], name)
    return sorted(stems.values())


def _suffix(name: str) -> str:
    return PurePosixPath(name.lower().removesuffix(".gz")).suffix


def _declared(configs: list[dict[str, Any]], files: list[str]) -> dict[str, Splits]:
    """The splits of each config that the dataset card declares."""
    layout: dict[str, Splits] = {}
    for config in configs:
        folder, entries = config.get("data_dir", ""), config.get("data_files")
        found: Splits = {} if entries else _by_name(_one_copy(_matching(files, folder, ["**"]), False), folder)
        for entry in (entries if isinstance(entries, list) else [entries]) if entries else ():
            split, paths = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
            found.setdefault(split, []).extend(_matching(files, folder, paths if isinstance(paths, list) else [paths]))
        layout[config["config_name"]] = found
        if config.get("default"):
            layout["default"] = found
    return layout


def _matching(files: list[str], folder: str, globs: list[str]) -> list[str]:
    """`*` stops at a slash, and `**` does not."""
    parts = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    pieces = (re.findall(r"\*\*/?|\[[^]]+]|.", str(PurePosixPath(folder, each))) for each in globs)
    patterns = [
        "".join(parts.get(p) or (p.replace("[!", "[^") if len(p) > 1 else re.escape(p)) for p in each)
        for each in pieces
    ]
    return [name for name in files if any(re.fullmatch(pattern, name) for pattern in patterns)]


def _by_name(files: list[str], folder: str = "") -> Splits:
    """The names of shards decide, or else those of folders, or else those of files."""
    paths = {name: PurePosixPath(name).relative_to(folder) for name in files}
    shards = {name: match[1] for name, path in paths.items() if (match := _SHARD.fullmatch(str(path)))}
    named = shards or {n: split for n, p in paths.items() if (split := _split_of(str(p.parent)) or _split_of(p.name))}
    named = named | {name: "rejected" for name, path in paths.items() if _split_of(path.name) == "rejected"}
    splits: Splits = {}
    for name, split in named.items():
        splits.setdefault(split, []).append(name)
    if not shards and ("train" not in splits or len(splits) == 1):
        splits["train"] = [name for name in files if named.get(name, "train") == "train"]
    return splits


def _split_of(name: str) -> str | None:
    """By whole words, as in `test_1`, `qaTest` and `testset`, but not `latest` or `DevOps`."""
    spaced = re.sub(r"(?<=[a-z])(?<![Dd]ev)(?=[A-Z])", " ", name).lower()
    joined = re.sub(r"(?<=h[eo]ld)[-_ ](?=out)", "", spaced)
    words = {re.sub(r"(data|dataset|set|split)$", "", word) for word in re.split(r"[-._ 0-9/]+", joined)}
    return next((split for split, own in _WORDS.items() if words.intersection(own)), None)
