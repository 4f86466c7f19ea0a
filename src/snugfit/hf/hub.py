"""Finds a model's files, in a folder or on the Hugging Face Hub. Nothing is fetched before it is needed."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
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

CONFIG_FILE, ADAPTER_CONFIG = "config.json", "adapter_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
TOKENIZER_FILES = (
    *("tokenizer*", "vocab*", "merges.txt", "*.model", "*.tiktoken", "*.spm", "tekken.json", "bpe.codes"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template*", "additional_chat_templates/*.jinja"),
)
# What a model needs beside its config and weights.
COMPANIONS = (*TOKENIZER_FILES, "generation_config.json", "LICENSE*", "NOTICE*")
CODE = ("*.py",)


@dataclass(frozen=True)
class Origin:
    """Where a model comes from. `locate` makes one from a user's name for it."""

    name: str  # a Hub id, or an absolute path
    folder: Path
    commit: str | None  # None for a local folder
    trust_remote_code: bool = False
    subfolder: str = ""  # of its repository on the Hub
    client: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)  # options, such as a token

    @staticmethod
    def local(folder: Path, trust_remote_code: bool = False) -> "Origin":
        return Origin(str(folder), folder, None, trust_remote_code)

    def __fspath__(self) -> str:
        """So it can stand wherever a model is named."""
        return self.name

    def revision(self) -> str:
        """Changes whenever the model's files do."""
        if self.commit:
            return f"{self.commit}/{self.subfolder}" if self.subfolder else self.commit
        files = (path for path in self.folder.iterdir() if path.is_file())
        own = sorted(path for path in files if path.name[0] != "." and path.suffix != ".gguf")  # an export may go here
        listing = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in own]
        return hashlib.sha256(repr(listing).encode()).hexdigest()[:40]

    def fingerprint(self) -> str:
        """As `revision`, but it stays the same when a folder is copied. It samples each file of weights."""
        if self.commit:
            return self.revision()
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
        path, remote = self.folder / filename, str(Path(self.subfolder, filename))
        if self.commit and (self.client.get("force_download") or not path.exists()):
            if try_to_load_from_cache(self.name, remote, self.client.get("cache_dir"), self.commit) is _CACHED_NO_EXIST:
                return None
            with _hub_errors(self.name), download_bar(filename, progress) as bar:
                try:
                    hf_hub_download(self.name, remote, revision=self.commit, tqdm_class=bar, **self.client)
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
            remote = [str(Path(self.subfolder, pattern)) for pattern in patterns]
            with _hub_errors(self.name), download_bar("", QUIET) as bar:
                try:
                    snapshot_download(
                        self.name, revision=self.commit, allow_patterns=remote, tqdm_class=bar, **self.client
                    )
                except errors.LocalEntryNotFoundError:
                    if not self._has_companions:
                        raise
        found = {path for pattern in patterns for path in self.folder.glob(pattern) if path.is_file()}
        return sorted(path for path in found if not fnmatch(path.name, "*.safetensors"))

    def tokenizer_files(self) -> list[Path]:
        """The companions that make up the tokenizer and its chat templates."""
        return [path for path in self.companions() if any(map(path.match, TOKENIZER_FILES))]

    @property
    def _has_companions(self) -> bool:
        """Offline, those that are not here are then taken not to exist."""
        return (self.folder / TOKENIZER_CONFIG).exists()


def locate(
    model: str | os.PathLike[str],
    trust_remote_code: bool = False,
    subfolder: str = "",
    revision: str | None = None,
    **client: Any,
) -> Origin:
    """Makes sure of config.json, and of nothing else. `client` has options for the Hub's."""
    if isinstance(model, Origin):
        return model
    name = os.fspath(model)
    folder = user_path(name)
    if name and os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        folder /= subfolder
        if not (folder / CONFIG_FILE).is_file():
            advice = (
                " It is an adapter: name its base, and give this as --adapter." * (folder / ADAPTER_CONFIG).exists()
            )
            raise InputError(f"{folder} has no {CONFIG_FILE}, so it is not a model folder.{advice}")
        return Origin.local(folder.resolve(), trust_remote_code)
    if os.path.exists(folder) and name:  # noqa: PTH110
        raise InputError(f"{folder} is a file. Name the folder that holds the model's {CONFIG_FILE}.")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise InputError(f"{name[:200]!r} is neither a folder nor a Hugging Face id such as owner/model.")
    with _hub_errors(name), download_bar(CONFIG_FILE, QUIET) as bar:
        remote = Path(subfolder, CONFIG_FILE)
        path = Path(hf_hub_download(name, str(remote), revision=revision, tqdm_class=bar, **client))
    return Origin(name, path.parent, path.parents[len(remote.parts) - 1].name, trust_remote_code, subfolder, client)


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
