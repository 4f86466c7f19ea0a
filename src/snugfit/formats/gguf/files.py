"""A GGUF model, local or on the Hub. Its metadata becomes a small folder in the cache, as transformers reads one."""

import json
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snugfit.formats.gguf.config import config_of
from snugfit.formats.gguf.header import GgufEntry, Header, read_header
from snugfit.formats.gguf.tensors import match_gguf
from snugfit.formats.gguf.tokenizer import TokenizerFiles
from snugfit.formats.huggingface.matching import Matched
from snugfit.formats.own_layout import OwnLayout
from snugfit.formats.stored.model_cache import cache_root, writing_cache
from snugfit.hub.client import out_of_reach
from snugfit.hub.model_files import CONFIG_FILE, GENERATION_CONFIG, TOKENIZER_CONFIG, ModelFiles
from snugfit.hub.repository import open_listed
from snugfit.io.atomic_write import writing
from snugfit.io.digests import digest_of, sampled_digest
from snugfit.modeling.checkpoint_files import header_file
from snugfit.modeling.skeleton import Model
from snugfit.spec.anatomy import Anatomy
from snugfit.spec.errors import InputError
from snugfit.spec.progress import QUIET, Progress
from snugfit.system.host import release_memory

METADATA_FOLDER, METADATA_VERSION = ".gguf", 2  # raise the version when the same file gives other small files
_SPLIT = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_NO_MODEL = re.compile(r"mmproj|(^|/)mtp-|(^|[/.-])imatrix\.gguf$", re.IGNORECASE)
_UNREAD = ".unread"  # in the folder: the settings that snugfit passes over


@dataclass(frozen=True, kw_only=True)
class GgufFiles(OwnLayout):
    holder: ModelFiles  # the folder or the repository that the files are in
    names: tuple[str, ...]

    @property
    def commit(self) -> str | None:
        return self.holder.commit

    def at(self, commit: str) -> ModelFiles:
        assert self.holder.repository is not None
        return open_on_hub(self.holder.name, self.name.partition(":")[2], commit, self.holder.repository.client)

    def weight_files(self) -> list[str]:
        return [*self.names]

    @property
    def weights_holder(self) -> ModelFiles:
        return self.holder

    def fetch(self, filename: str, progress: Progress = QUIET) -> Path | None:
        if filename not in self.names:
            return super().fetch(filename)
        path = self.holder.fetch(filename, progress)
        if self.holder.repository and not self.weight_bytes(missing=True):
            self.holder.repository.advance_branch()
        return path

    def revision(self) -> str:
        return self.folder.name

    def earlier_revisions(self) -> list[str]:
        return []

    def sample(self) -> str:
        return sampled_digest(path for name in self.names if (path := self.holder.folder / name).exists())

    def match(self, skeleton: Model, anatomy: Anatomy) -> Matched:
        return match_gguf(self.name, self.header().tensors, skeleton, anatomy)

    def header(self, vocabulary: bool = False) -> Header:
        """The first file's metadata, and every file's tensors."""
        first, *others = (read_header(header_file(self.holder, name), vocabulary) for name in self.names)
        if (count := first.metadata.get("split.count") or 1) != len(self.names):
            raise InputError(f"{self.name} is one of {count} files. Keep their names, as in NAME-00001-of-00002.gguf.")
        tensors: dict[str, GgufEntry] = {name: e for each in (first, *others) for name, e in each.tensors.items()}
        return Header(first.metadata, tensors)


def open_local(path: Path, revision: str | None) -> GgufFiles:
    if revision is not None:
        raise InputError(f"{path} is a file, and only a model on the Hub has revisions.")
    holder, names = ModelFiles.local(path.absolute().parent.resolve()), _all_parts(path.name)
    if missing := [name for name in names if not os.path.isfile(holder.folder / name)]:  # noqa: PTH113
        advice = " One on the Hub is named as owner/repository:Q4_K_M." * (not path.parent.exists())
        raise InputError(f"There is no file {str(path.with_name(missing[0]))[:300]}.{advice}")
    return _described(str(holder.folder / names[0]), holder, names)


def open_on_hub(repository_name: str, tag: str, revision: str | None, client: Mapping[str, Any]) -> GgufFiles:
    """`tag` is a type such as Q4_K_M, or a file's name."""
    repository = open_listed(repository_name, revision, client)
    if repository.listing is None:
        raise out_of_reach(repository_name)
    files = sorted({_all_parts(path)[0] for path in repository.listing if path.lower().endswith(".gguf")})
    files = [path for path in files if not _NO_MODEL.search(path)]
    ending = re.compile(rf"(^|[-./]|(?<!\d)_){re.escape(_SPLIT.sub('', tag))}(\.gguf)?$", re.IGNORECASE)
    found = [path for path in files if ending.search(_SPLIT.sub("", path))]
    if _all_parts(tag)[0] in found:
        found = [_all_parts(tag)[0]]
    elif len({_SPLIT.sub("", Path(path).name) for path in found}) == 1:  # one model, both whole and split
        found = [path for path in found if not _SPLIT.search(path)] or found
    if len(found) != 1:
        problem = f"{'several files' if found else 'no file'} for {tag[:100]}"
        listed = ", ".join(found or files) or "no GGUF files"
        raise InputError(f"{repository_name} has {problem}. It has {listed:.1000}. Give a name after the colon.")
    holder = ModelFiles(repository_name, repository.snapshot, repository)
    return _described(f"{repository_name}:{tag}", holder, _all_parts(found[0]))


def _all_parts(name: str) -> tuple[str, ...]:
    if not (split := _SPLIT.search(name)):
        return (name,)
    return tuple(_SPLIT.sub(f"-{index + 1:05}-of-{split[1]}", name) for index in range(max(int(split[1]), 1)))


def _described(name: str, holder: ModelFiles, names: tuple[str, ...]) -> GgufFiles:
    if missing := [each for each in names if not holder.has(each)]:
        raise InputError(f"{holder.name} lacks {missing[0]}.")
    versions = [METADATA_VERSION, *map(holder.version, names)]
    files = GgufFiles(name, cache_root() / METADATA_FOLDER / digest_of(versions)[:40], None, holder=holder, names=names)
    if not files.folder.is_dir():
        with writing_cache(), writing(files.folder):
            _write_small_files(files)
        release_memory(collect=True)
    if unread := ", ".join(json.loads((files.folder / _UNREAD).read_text())):
        warnings.warn(f"{name} sets {unread:.300}, which snugfit passes over. Its answers may differ.", stacklevel=1)
    return files


def _write_small_files(files: GgufFiles) -> None:
    """The folder appears whole, or not at all."""
    header = files.header(vocabulary=True)
    (config, unread), contents = config_of(header, files.name), {}
    if header.metadata.get("tokenizer.ggml.model", "none") not in ("none", "no_vocab"):
        tokenizer = TokenizerFiles(header.metadata, files.name)
        config |= tokenizer.token_ids()
        contents = {
            "tokenizer.json": tokenizer.tokenizer(),
            TOKENIZER_CONFIG: tokenizer.tokenizer_config(),
            GENERATION_CONFIG: tokenizer.generation_config(),
        }
    files.folder.parent.mkdir(parents=True, exist_ok=True)
    pending = Path(tempfile.mkdtemp(".partial", ".", files.folder.parent))
    try:
        for name, content in {CONFIG_FILE: {"pad_token_id": None} | config, _UNREAD: unread, **contents}.items():
            with (pending / name).open("w") as file:
                json.dump(content, file)
        pending.chmod(files.folder.parent.stat().st_mode)
        pending.rename(files.folder)
    except OSError:
        if not files.folder.is_dir():  # another process may have been first
            raise
    finally:
        shutil.rmtree(pending, ignore_errors=True)
