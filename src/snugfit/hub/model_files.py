"""Finds a model's files, in a folder or on the Hugging Face Hub. Nothing is fetched before it is needed."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from snugfit.hub.client import NoSuchRevisionError, OutOfReachError, out_of_reach
from snugfit.hub.repository import COMMIT, SHA256, Repository, open_repository
from snugfit.io.digests import digest_of, sampled_digest, sha256_of
from snugfit.io.paths import user_path
from snugfit.io.tensors import file_checksum
from snugfit.io.text import read_json
from snugfit.spec.errors import InputError, WriteError
from snugfit.spec.progress import QUIET, Progress
from snugfit.spec.sizes import format_size

CONFIG_FILE, ADAPTER_CONFIG = "config.json", "adapter_config.json"
TOKENIZER_CONFIG, GENERATION_CONFIG = "tokenizer_config.json", "generation_config.json"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
WEIGHTS_KEY = "transformers_weights"  # in config.json
TOKENIZER_FILES = (
    *("tokenizer*", "vocab*", "merges.txt", "*.model", "*.tiktoken", "*.spm", "tekken.json", "bpe.codes"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template*", "additional_chat_templates/*.jinja"),
    "processor_config.json",  # a multimodal model's may hold the chat template
)
_LEGAL_FILES = ("LICENSE*", "NOTICE*")
_MANIFEST_FILE = "snugfit.json"  # of a stored model


@dataclass(frozen=True)
class ModelFiles:
    """Where a model comes from. `locate` makes one from a user's name for it."""

    name: str  # a Hub id, or an absolute path
    folder: Path
    repository: Repository | None  # None for a local folder
    trust_remote_code: bool = False
    subfolder: str = ""  # of its repository

    @staticmethod
    def local(folder: Path, trust_remote_code: bool = False) -> "ModelFiles":
        return ModelFiles(str(folder), folder, None, trust_remote_code)

    def __fspath__(self) -> str:
        """Lets it be passed wherever a model's name or path is expected."""
        return self.name

    @property
    def commit(self) -> str | None:
        return self.repository.commit if self.repository else None

    def at(self, commit: str) -> "ModelFiles":
        """The same model on the Hub, at another commit."""
        assert self.repository is not None
        return locate(self.name, self.trust_remote_code, self.subfolder, commit, **self.repository.client)

    def remote_path(self, filename: str) -> str:
        if Path(filename).is_absolute() or ".." in Path(filename).parts or "\0" in filename:
            raise InputError(f"{self.name} names the file {filename!r}, which is outside its folder.")
        return str(PurePosixPath(self.subfolder, filename))

    def has(self, filename: str) -> bool:
        """In offline mode, a file of a commit that was never listed counts only if it is here."""
        remote, repository = self.remote_path(filename), self.repository
        if (self.folder / filename).exists():
            return True
        return repository is not None and not repository.lacks(remote) and repository.listing is not None

    def fetch(self, filename: str, progress: Progress = QUIET) -> Path | None:
        """The file's local path, or None if the model has no such file."""
        path, remote, repository = self.folder / filename, self.remote_path(filename), self.repository
        if not self.has(filename):
            if repository and not repository.lacks(remote):
                self._require_download()
            return None
        if repository and (repository.client.get("force_download") or not path.exists()):
            repository.download(remote, progress)
        if repository and repository.branch and _holds_weights(filename):
            self._advance_branch(repository)
        return path

    def companions(self) -> list[Path]:
        """Fetches what a model needs beside its config and weights: the tokenizer and the other small files."""
        if self.repository and self.repository.listing is None:
            self._require_download()
        return [path for name in sorted({*self._settings(), *self._find(_LEGAL_FILES)}) if (path := self.fetch(name))]

    def tokenizer_files(self) -> list[Path]:
        """The companions that make up the tokenizer and its chat templates. None of them is code."""
        names = {self.folder / name for name in self._tokenizer_names()}
        return [path for path in self.companions() if path in names]

    def weight_files(self) -> list[str]:
        """The names of the weight files, or none if the model has only a config. Only an index is fetched."""
        if self.has(_MANIFEST_FILE) and not self.has(WEIGHT_FILES[0]):
            return [name for name in self._find(["*.safetensors"]) if not name.startswith(("adapter", "consolidated"))]
        # What is on disk comes first, so that a model downloaded earlier opens without the network.
        names = [name for single in WEIGHT_FILES for name in (single, f"{single}.index.json")]
        found = self._named_weights() or sorted(filter(self.has, names), key=lambda n: not (self.folder / n).exists())
        if not found or not found[0].endswith(".json"):
            return found[:1]
        shards = read_json(path := self.fetch(found[0]) or self.folder / found[0]).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
            raise InputError(f"{path} has no weight_map from tensor names to files.")
        return sorted(set(shards.values()))

    @property
    def weights_holder(self) -> "ModelFiles":
        """Where the files that `weight_files` names are."""
        return self

    def weight_bytes(self, missing: bool = False) -> int:
        """Of the weight files on the Hub, or of those that are `missing` here. 0 for a local model."""
        holder = self.weights_holder
        if not (listing := holder.repository and holder.repository.listing):
            return 0
        names = (name for name in self.weight_files() if not (missing and (holder.folder / name).exists()))
        return sum(listed.size for name in names if (listed := listing.get(holder.remote_path(name))))

    def require_disk(self, output: Path | None = None, output_bytes: int = 0) -> None:
        """Refuses a download that its disk has no room for, with an output that may be on the same disk."""
        if (repository := self.weights_holder.repository) and (needed := self.weight_bytes(missing=True)):
            folder = next(each for each in (repository.cache, *repository.cache.parents) if each.exists())
            shared = output is not None and output.stat().st_dev == folder.stat().st_dev
            begun = (path for pattern in ("*/*.incomplete", "*/*.partial") for path in repository.cache.glob(pattern))
            free = shutil.disk_usage(folder).free + sum(path.stat().st_size for path in begun)
            if free < needed + shared * output_bytes:
                beside = f", and {format_size(output_bytes)} for the quantized model," * shared
                raise WriteError(
                    f"Downloading {self.name} needs {format_size(needed)}{beside} in {folder}, which has "
                    f"{format_size(free)} free. Make room, or set HF_HUB_CACHE to a folder on another disk."
                )

    def revision(self) -> str:
        """Changes with the config, weights, tokenizer, generation config or trusted code, and with nothing else."""
        names = {CONFIG_FILE, _MANIFEST_FILE, *self._settings(), *self.weight_files()}
        return digest_of({name: self.version(name) for name in names if self.has(name)})[:40]

    def earlier_revisions(self) -> list[str]:
        """What snugfit 0.1 recorded as the revision of these files: a commit, or a digest of a folder's listing."""
        if not self.has(_MANIFEST_FILE) and self._named_weights():  # it ignored that key, and read other files
            return []
        if not self.repository:
            files = (path for path in self.folder.iterdir() if path.is_file())
            own = sorted(path for path in files if path.name[0] != "." and path.suffix != ".gguf")
            listing = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in own]
            return [hashlib.sha256(repr(listing).encode()).hexdigest()[:40]]
        commits, revision = [self.repository.commit], self.revision()
        for other in self.repository.cached_commits():
            with suppress(InputError):
                if replace(self, folder=other.snapshot / self.subfolder, repository=other).revision() == revision:
                    commits.append(other.commit)
        return [f"{commit}/{self.subfolder}" if self.subfolder else commit for commit in commits]

    def fingerprint(self) -> str:
        """A digest of the weight files' SHA-256 hashes. It is the same on the Hub and in any copy."""
        return digest_of(sorted(map(self.weights_holder.sha256, self.weight_files())))

    def sample(self) -> str:
        """A quick digest of some pages of the weights that are on disk. snugfit 0.1 recorded it for a folder."""
        return sampled_digest(sorted(path for path in self.folder.iterdir() if _holds_weights(path.name)))

    def has_weights(self, recorded: str) -> bool:
        """`recorded` is a fingerprint, a sample, or a commit of this repository, perhaps with the subfolder."""
        if SHA256.fullmatch(recorded):
            return recorded == self.fingerprint()
        commit, _, subfolder = recorded.partition("/")
        if recorded == self.sample():
            return True
        if not self.repository or not COMMIT.fullmatch(commit) or subfolder not in ("", self.subfolder):
            return False
        with suppress(NoSuchRevisionError):
            other = self if commit == self.commit else self.at(commit)
            return other is self or (other.commit == commit and other.fingerprint() == self.fingerprint())
        return False

    def _find(self, patterns: Iterable[str]) -> list[str]:
        """The names of the files that match. `*` stays within a folder."""
        if self.repository and self.repository.listing is not None:
            paths = (PurePosixPath("/", path) for path in self.repository.listing)
            inside = [path for path in paths if path.is_relative_to(f"/{self.subfolder}")]
            names = [path.relative_to(f"/{self.subfolder}") for path in inside]
            return sorted({str(name) for each in patterns for name in names if ("/" / name).match(f"/{each}")})
        found = (path for pattern in patterns for path in self.folder.glob(pattern) if path.is_file())
        return sorted({str(path.relative_to(self.folder)) for path in found if path.name[0] != "."})

    def _named_weights(self) -> list[str]:
        """The file or index that the config names, which transformers reads in place of the usual ones."""
        config = self.folder / CONFIG_FILE
        if not config.is_file() or (name := read_json(config).get(WEIGHTS_KEY)) is None:
            return []
        if not (
            isinstance(name, str) and name.endswith((".safetensors", ".safetensors.index.json")) and self.has(name)
        ):
            raise InputError(
                f"{self.name} has no safetensors file or index {name!r:.200}, which its config names as {WEIGHTS_KEY}. "
                "Add the file, or mend config.json."
            )
        return [name]

    def _tokenizer_names(self) -> list[str]:
        return [name for name in self._find(TOKENIZER_FILES) if not name.endswith((".safetensors", ".py"))]

    def _settings(self) -> list[str]:
        """The small files that affect the model's output: tokenizer, generation config and trusted code."""
        return [*self._tokenizer_names(), *self._find([GENERATION_CONFIG, *["*.py"] * self.trust_remote_code])]

    def _listed_digest(self, filename: str) -> str | None:
        if self.repository and self.repository.listing is not None:
            listed = self.repository.listing.get(self.remote_path(filename))
            return listed.digest if listed else None
        path = self.folder / filename
        return path.readlink().name if self.repository and path.is_symlink() else None

    def version(self, filename: str) -> object:
        if digest := self._listed_digest(filename):
            return digest
        path = self.folder / filename
        if _holds_weights(filename) or filename.lower().endswith(".gguf"):  # too large to read for a plan
            return path.stat().st_size, path.stat().st_mtime_ns, sampled_digest([path])
        return file_checksum(path)

    def sha256(self, filename: str) -> str:
        if SHA256.fullmatch(digest := self._listed_digest(filename) or ""):
            return digest
        if (path := self.fetch(filename)) is None:
            raise InputError(f"{self.name} lacks {filename}, which its index lists.")
        return sha256_of(path)

    def _require_download(self) -> None:
        """In offline mode with no listing, a model whose tokenizer is here is taken to have all its files here."""
        if not (self.folder / TOKENIZER_CONFIG).exists():
            raise out_of_reach(self.name)

    def _advance_branch(self, repository: Repository) -> None:
        if all((self.folder / name).exists() for name in self.weight_files()):
            with suppress(OutOfReachError):
                self.companions()
                repository.advance_branch()


def _holds_weights(filename: str) -> bool:
    return filename.endswith((".safetensors", ".bin"))


def locate(
    model: str | os.PathLike[str],
    trust_remote_code: bool = False,
    subfolder: str = "",
    revision: str | None = None,
    **client: Any,
) -> ModelFiles:
    """Finds a model, and downloads only its config.json. `client` has options for the Hub client."""
    if isinstance(model, ModelFiles):
        return model
    name = os.fspath(model)
    folder = user_path(name)
    if name and os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        folder /= subfolder
        if revision is not None:
            raise InputError(f"{folder} is a folder, and only a model on the Hub has revisions.")
        if not (folder / CONFIG_FILE).is_file():
            advice = (
                " It is an adapter: name its base, and give this as --adapter." * (folder / ADAPTER_CONFIG).exists()
            )
            advice += next((f" Name a GGUF file itself, as in {path}." for path in sorted(folder.glob("*.gguf"))), "")
            raise InputError(f"{folder} has no {CONFIG_FILE}, so it is not a model folder.{advice}")
        return ModelFiles.local(folder.resolve(), trust_remote_code)
    if os.path.exists(folder) and name:  # noqa: PTH110
        raise InputError(f"{folder} is a file. Name the folder that holds the model's {CONFIG_FILE}, or a .gguf file.")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise InputError(f"{name[:200]!r} is neither a folder nor a Hugging Face id such as owner/model.")
    repository = open_repository(name, str(PurePosixPath(subfolder, CONFIG_FILE)), revision, client)
    return ModelFiles(name, repository.snapshot / subfolder, repository, trust_remote_code, subfolder)
