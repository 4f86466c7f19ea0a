"""Finds a model's files, in a folder or on the Hugging Face Hub. Nothing is fetched before it is needed."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import (
    _CACHED_NO_EXIST,
    constants,
    errors,
    hf_hub_download,
    snapshot_download,
    try_to_load_from_cache,
)

from snugfit.files.paths import user_path
from snugfit.spec.errors import InputError, SnugfitError, summarize
from snugfit.spec.progress import QUIET, Advance, Progress

CONFIG_FILE = "config.json"
# What a model needs beside its config and weights.
COMPANIONS = (
    *("tokenizer*", "vocab*", "merges.txt", "*.model", "*.tiktoken", "*.spm", "tekken.json", "bpe.codes"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template*", "additional_chat_templates/*.jinja"),
    *("generation_config.json", "LICENSE*", "NOTICE*"),
)
CODE = ("*.py",)


@dataclass(frozen=True)
class Origin:
    """Where a model comes from. Make one with `locate`."""

    name: str  # a Hub id, or an absolute path
    folder: Path
    commit: str | None  # None for a local folder
    trust_remote_code: bool = False

    def revision(self) -> str:
        """Changes whenever the model's files do."""
        if self.commit:
            return self.commit
        files = sorted(path for path in self.folder.iterdir() if path.is_file() and path.name[0] != ".")
        listing = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        return hashlib.sha256(repr(listing).encode()).hexdigest()[:40]

    def fingerprint(self) -> str:
        """As `revision`, but it stays the same when a folder is copied. It samples each file of weights."""
        if self.commit:
            return self.commit
        digest = hashlib.sha256()
        for path in sorted(path for path in self.folder.iterdir() if path.suffix in (".safetensors", ".bin")):
            with path.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                for start in range(0, size, size // 64 + 1):
                    digest.update(os.pread(file.fileno(), 4096, start))
        return digest.hexdigest()[:40]

    def fetch(self, filename: str, progress: Progress = QUIET) -> Path | None:
        """The file's local path, or None if the model has no such file."""
        if Path(filename).is_absolute() or ".." in Path(filename).parts or "\0" in filename:
            raise InputError(f"{self.name} names the file {filename!r}, which is outside its folder.")
        path = self.folder / filename
        if self.commit and not path.exists():
            if try_to_load_from_cache(self.name, filename, revision=self.commit) is _CACHED_NO_EXIST:
                return None
            with _hub_errors(self.name), download_bar(filename, progress) as bar:
                try:
                    hf_hub_download(self.name, filename, revision=self.commit, tqdm_class=bar)
                except errors.RemoteEntryNotFoundError:
                    return None
                except errors.LocalEntryNotFoundError:
                    if filename not in COMPANIONS or not self._has_companions:
                        raise
        return path if path.exists() else None

    def companions(self) -> list[Path]:
        """Fetches the tokenizer and the other small files."""
        patterns = [*COMPANIONS, *(CODE if self.trust_remote_code else ())]
        if self.commit:
            with _hub_errors(self.name), download_bar("", QUIET) as bar:
                try:
                    snapshot_download(self.name, revision=self.commit, allow_patterns=patterns, tqdm_class=bar)
                except errors.LocalEntryNotFoundError:
                    if not self._has_companions:
                        raise
        found = {path for pattern in patterns for path in self.folder.glob(pattern) if path.is_file()}
        return sorted(path for path in found if not fnmatch(path.name, "*.safetensors"))

    @property
    def _has_companions(self) -> bool:
        """Offline, those that are not here are then taken not to exist."""
        return (self.folder / "tokenizer_config.json").exists()


def locate(model: str | os.PathLike[str], trust_remote_code: bool = False) -> Origin:
    """Makes sure of config.json, and of nothing else."""
    name = os.fspath(model)
    folder = user_path(name)
    if name and os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        if not (folder / CONFIG_FILE).is_file():
            raise InputError(f"{folder} has no {CONFIG_FILE}, so it is not a model folder.")
        return Origin(str(folder.resolve()), folder.resolve(), None, trust_remote_code)
    if os.path.exists(folder) and name:  # noqa: PTH110
        raise InputError(f"{folder} is a file. Name the folder that holds the model's {CONFIG_FILE}.")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise InputError(f"{name[:200]!r} is neither a folder nor a Hugging Face id such as owner/model.")
    with _hub_errors(name), download_bar(CONFIG_FILE, QUIET) as bar:
        snapshot = Path(hf_hub_download(name, CONFIG_FILE, tqdm_class=bar)).parent
    return Origin(name, snapshot, snapshot.name, trust_remote_code)


def download(name: str, subfolder: str, options: dict[str, Any]) -> Path:
    """All of a model's files at once, with the Hub client's own `options`, such as a revision or a token."""
    names = CONFIG_FILE, "snugfit.json", "*.safetensors", "*.index.json", *COMPANIONS, *CODE
    with _hub_errors(name), download_bar("", QUIET) as bar:

        def fetch(*patterns: str) -> Path:
            within = [str(Path(subfolder, pattern)) for pattern in patterns]
            return Path(snapshot_download(name, allow_patterns=within, tqdm_class=bar, **options), subfolder)

        folder = fetch(*names)
        return folder if any(folder.glob("*.safetensors")) else fetch("pytorch_model*.bin")


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    unknown = f"There is no folder {name}, and the Hugging Face Hub has no such model that you may read."
    try:
        yield
    except errors.GatedRepoError as error:
        raise InputError(f"{name} is gated. Accept its terms on the Hub, then run `hf auth login`.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(f"{unknown} Check the spelling, or run `hf auth login`.") from error
    except errors.RemoteEntryNotFoundError as error:
        raise InputError(f"The Hub has no {CONFIG_FILE} for {name}. Check the spelling.") from error
    except SnugfitError:
        raise
    except Exception as error:
        refusal = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
        if isinstance(refusal, errors.HfHubHTTPError) and refusal.response.status_code in (401, 403, 404):
            raise InputError(f"{unknown} Check the spelling, or run `hf auth login`.") from error
        if isinstance(error, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled):
            raise InputError(f"{name} is not a folder or fully downloaded, and the Hub is out of reach.") from error
        raise SnugfitError(f"Downloading {name} failed: {summarize(error)}") from error


@contextmanager
def download_bar(filename: str, progress: Progress) -> Iterator[Any]:
    """A class that the Hub client can use as its progress bar. Meanwhile downloads go over plain HTTP."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "disable": True})  # type: ignore[no-untyped-call]
            self.advance: Advance = tasks.enter_context(progress.task(f"Downloading {filename}", self.total or 0))
            self.advance(options.get("initial", 0))

        def update(self, n: float | None = 1) -> None:
            self.advance(int(n or 0))

    # The Xet client buffers gigabytes, which would break the memory limit.
    before, constants.HF_HUB_DISABLE_XET = constants.HF_HUB_DISABLE_XET, True
    try:
        with ExitStack() as tasks:
            yield Bar
    finally:
        constants.HF_HUB_DISABLE_XET = before
