"""One commit of a repository on the Hub: which files it has, and fetching them whole or by byte range."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub import (
    _CACHED_NO_EXIST,
    RepoFile,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    list_repo_tree,
    repo_info,
    try_to_load_from_cache,
)
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff  # type: ignore[attr-defined]

from snugfit.hub.client import OutOfReachError, download_bar, hub_errors, out_of_reach
from snugfit.io.tensors import OpenFile
from snugfit.io.text import read_json, write_json
from snugfit.spec.errors import InputError, SnugfitError
from snugfit.spec.progress import QUIET, Progress

COMMIT, SHA256 = re.compile(r"[0-9a-f]{40}"), re.compile(r"[0-9a-f]{64}")
NOTES = "snugfit"  # snugfit's own folder, inside the Hub client's cache for the repository
RESUMED_BYTES, RANGE_BYTES = constants.MAX_HTTP_DOWNLOAD_SIZE, 2**30  # a larger file comes in such ranges, and resumes


@dataclass(frozen=True)
class Listed:
    size: int
    digest: str  # SHA-256 for a large file, and git's id for a small one. The client names its copy by it.


@dataclass(frozen=True)
class Repository:
    name: str
    commit: str
    cache: Path  # the client's folder for this repository
    client: Mapping[str, Any] = field(repr=False, compare=False)  # options, such as a token
    branch: str | None = field(default=None, compare=False)  # set while the cache's ref is at an older commit

    @property
    def snapshot(self) -> Path:
        return self.cache / "snapshots" / self.commit

    @property
    def kind(self) -> str:
        return str(self.client.get("repo_type", "model"))

    @property
    def offline(self) -> bool:
        return _is_offline(self.client)

    @cached_property
    def listing(self) -> Mapping[str, Listed] | None:
        """Every file by path, requested once for each commit. None in offline mode, unless it was saved earlier."""
        own = self.cache / NOTES / f"{self.commit}.json"
        for path in (own, self.cache / "trees" / own.name):  # the client saves one when it downloads a snapshot
            with suppress(InputError, OSError, KeyError, TypeError, AttributeError):
                return _listed(read_json(path)["files"])
        if self.offline:
            return None
        try:
            with hub_errors(self.name, self.kind):
                options: dict[str, Any] = {
                    "revision": self.commit,
                    "repo_type": self.kind,
                    "token": self.client.get("token"),
                }
                tree = list_repo_tree(self.name, recursive=True, **options)
                files = {each.path: _described(each) for each in tree if isinstance(each, RepoFile)}
        except OutOfReachError as error:
            raise OutOfReachError(f"{error} Set HF_HUB_OFFLINE=1 to use only the files that are here.") from error
        with suppress(OSError):  # the cache may be read-only
            own.parent.mkdir(parents=True, exist_ok=True)
            write_json(own, {"files": files})
        return _listed(files)

    def cached_commits(self) -> list["Repository"]:
        """The repository's other commits that are in the cache, opened for offline use."""
        commits = sorted({path.name for path in self.snapshot.parent.iterdir() if path.is_dir()} - {self.commit})
        return [replace(self, commit=each, client={**self.client, "local_files_only": True}) for each in commits]

    def lacks(self, path: str) -> bool:
        """Whether the Hub has confirmed that the file is absent. A failed request confirms nothing."""
        if try_to_load_from_cache(self.name, path, self.client.get("cache_dir"), self.commit) is _CACHED_NO_EXIST:
            return True
        return self.listing is not None and path not in self.listing

    def download(self, path: str, progress: Progress) -> None:
        listed = None if self.offline else (self.listing or {}).get(path)
        with hub_errors(self.name, self.kind), download_bar(Path(path).name, progress) as bar:
            if listed and listed.size > RESUMED_BYTES and SHA256.fullmatch(listed.digest):
                self._download_in_ranges(path, listed, progress)
            hf_hub_download(self.name, path, revision=self.commit, tqdm_class=bar, **self.client)

    def _download_in_ranges(self, path: str, listed: Listed, progress: Progress) -> None:
        """Into the client's cache, which then finds it there. The client itself refuses a file of over 50 GB."""
        blob, pending = self.cache / "blobs" / listed.digest, self.cache / NOTES / f"{listed.digest}.partial"
        for folder in (blob.parent, pending.parent):
            folder.mkdir(parents=True, exist_ok=True)
        with FileLock(pending.with_suffix(".lock")):
            if blob.exists():
                return
            with pending.open("ab") as file, progress.task(f"Downloading {Path(path).name}", listed.size) as advance:
                advance(file.tell())
                while (left := listed.size - file.tell()) > 0:
                    for piece in self._stream_range(path, file.tell(), min(left, RANGE_BYTES)):
                        advance(file.write(piece))
            with pending.open("rb") as file:
                whole = hashlib.file_digest(file, "sha256").hexdigest() == listed.digest
            if not whole:
                pending.unlink()
                raise SnugfitError(f"Downloading {self.name} failed: {path} arrived damaged. Try again.")
            pending.replace(blob)

    def read_range(self, path: str, start: int, count: int) -> bytes:
        """A small part of a listed file, without the rest. It is saved, so that it is fetched once."""
        note = self.cache / NOTES / f"{(self.listing or {})[path].digest}-{start}-{count}"
        with suppress(OSError):
            if len(content := note.read_bytes()) == count:
                return content
        if self.offline:
            raise out_of_reach(self.name)
        with hub_errors(self.name):
            content = b"".join(self._stream_range(path, start, count))
        with suppress(OSError):
            _write_atomically(note, content)
        return content

    def advance_branch(self) -> None:
        """Points the cached branch ref at this commit. Call it once the commit can be used offline."""
        if self.branch:
            with suppress(OSError):
                _write_atomically(self.cache / "refs" / self.branch, self.commit.encode())

    def _stream_range(self, path: str, start: int, count: int) -> Iterator[bytes]:
        headers = build_hf_headers(token=self.client.get("token"))
        headers |= {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
        url = hf_hub_url(self.name, path, repo_type=self.kind, revision=self.commit)
        with http_stream_backoff("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as response:
            hf_raise_for_status(response)
            # A server that knows no ranges sends the file from its start.
            skipped = 0 if response.status_code == 206 else start
            if skipped > 4096:
                raise OutOfReachError(f"{self.name} is not downloaded, and its Hub sends no parts of files.")
            for piece in response.iter_bytes():
                yield (wanted := piece[skipped : skipped + count])
                skipped, count = max(skipped - len(piece), 0), count - len(wanted)
                if not count:
                    return
        raise SnugfitError(f"Downloading {self.name} failed: {path} is shorter than the Hub lists it.")


class RemoteFile(OpenFile):
    """A listed file that has not been downloaded. Only `read` works, and it is meant for a header."""

    def __init__(self, repository: Repository, path: str) -> None:
        self._repository, self._remote = repository, path
        self.path, self.size = Path(repository.name, path), (repository.listing or {})[path].size

    def read(self, offset: int, count: int) -> bytearray:
        return bytearray(self._repository.read_range(self._remote, offset, count) if count else b"")


def open_repository(name: str, path: str, revision: str | None, client: Mapping[str, Any]) -> Repository:
    """Downloads the file at `path`, from the newest commit of `revision` that can be had.

    The client would point its cache's branch at a new commit as soon as one file of it has come, and the model would
    then be missing offline. So a new commit is fetched by its hash, and the branch follows with `advance_branch`.
    """
    branch = revision or constants.DEFAULT_REVISION
    with hub_errors(name), download_bar(path, QUIET) as bar:
        cached = try_to_load_from_cache(name, path, client.get("cache_dir"), branch)
        known = _snapshot(cached, path).name if isinstance(cached, str) else None
        asking = known and not COMMIT.fullmatch(branch) and not _is_offline(client)
        wanted = (_newest_commit(name, path, branch, client) if asking else None) or known or branch
        snapshot = _snapshot(hf_hub_download(name, path, revision=wanted, tqdm_class=bar, **client), path)
    behind = asking and snapshot.name != known
    return Repository(name, snapshot.name, snapshot.parents[1], client, branch if behind else None)


def open_listed(name: str, revision: str | None, client: Mapping[str, Any]) -> Repository:
    """Opens it at a branch's newest commit, or at the last one read if the Hub cannot be reached. Fetches no file."""
    kind, branch = str(client.get("repo_type", "model")), revision or constants.DEFAULT_REVISION
    cache = Path(client.get("cache_dir") or constants.HF_HUB_CACHE, f"{kind}s--{name.replace('/', '--')}")
    if COMMIT.fullmatch(branch):
        return Repository(name, branch, cache, client)
    try:
        with hub_errors(name, kind):
            commit = str(repo_info(name, revision=revision, repo_type=kind, expand=["sha"]).sha)  # type: ignore[arg-type]
    except SnugfitError:
        if not (cache / "refs" / branch).is_file():
            raise
        commit = (cache / "refs" / branch).read_text()
    if not COMMIT.fullmatch(commit):
        raise SnugfitError(f"Downloading {name} failed: the Hub names no commit of it.")
    return Repository(name, commit, cache, client, branch)


def _newest_commit(name: str, path: str, branch: str, client: Mapping[str, Any]) -> str | None:
    """None if the Hub does not answer. The cached commit is then used, as the client would."""
    try:
        return get_hf_file_metadata(hf_hub_url(name, path, revision=branch), client.get("token")).commit_hash
    except (errors.RevisionNotFoundError, errors.RemoteEntryNotFoundError):
        raise
    except Exception:
        return None


def _is_offline(client: Mapping[str, Any]) -> bool:
    return bool(client.get("local_files_only")) or constants.is_offline_mode()


def _snapshot(downloaded: str, path: str) -> Path:
    return Path(downloaded).parents[len(Path(path).parts) - 1]


def _described(file: RepoFile) -> dict[str, Any]:
    return {"size": file.size, "blob_id": file.blob_id, "lfs_sha256": file.lfs and file.lfs.sha256}


def _listed(files: Mapping[str, Any]) -> dict[str, Listed]:
    def digest(file: Mapping[str, Any]) -> str:
        """The Hub blanks out the SHA-256 for those who may not read the file."""
        large = file.get("lfs_sha256") or ""
        return large if SHA256.fullmatch(large) else Path(file["blob_id"]).name

    return {path: Listed(int(file["size"]), digest(file)) for path, file in files.items()}


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    pending = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    pending.write_bytes(content)
    pending.replace(path)
