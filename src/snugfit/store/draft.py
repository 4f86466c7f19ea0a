"""Writes a stored model so that it appears whole or not at all, and so that a killed run can go on."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from snugfit.files.text import read_json, sync, write_json
from snugfit.hf.hub import CONFIG_FILE, Origin
from snugfit.hf.saving import copy_companions
from snugfit.spec.errors import InputError, SnugfitError
from snugfit.spec.progress import Progress
from snugfit.store.manifest import FORMAT_VERSION, MANIFEST_FILE, Entry, Manifest, read_manifest, write_manifest

_LOCK_FILE = "lock"


def draft_folder(output: Path) -> Path:
    """Beside the output, so that renaming is atomic."""
    return output.with_name(f".{output.name}.partial")


def draft_lock(output: Path) -> FileLock:
    return FileLock(draft_folder(output) / _LOCK_FILE)


def is_finished(output: Path, source: Mapping[str, Any], settings: Mapping[str, Any]) -> bool:
    """Whether `output` is this very model. Raises if it is something else that writing would destroy."""
    if (output / MANIFEST_FILE).exists():
        manifest = read_manifest(output)
        if (manifest.source, manifest.settings) == (source, settings):
            return True
        raise InputError(
            f"{output} holds a model quantized from another source or with other settings. Name a new folder."
        )
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{output} already exists and is not an empty folder. Name a new one.")
    if output.is_mount() or output == Path.cwd():
        raise InputError(f"{output} cannot be replaced in one step. Name a folder inside it.")
    return False


class Draft:
    """A model being written. Finished files, and notes about them, outlive the process."""

    def __init__(self, output: Path, source: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        self.output, self._source, self._settings = output, source, settings
        self._work = draft_folder(output)
        self.folder = self._work / "model"
        job = {"format_version": FORMAT_VERSION, "source": dict(source), "settings": dict(settings)}
        if self.recall("job") != job:
            for stale in self._work.glob("*.json"):
                stale.unlink()
            shutil.rmtree(self.folder, ignore_errors=True)
            self.remember("job", job)
        self.folder.mkdir(exist_ok=True)

    def remember(self, note: str, content: dict[str, Any]) -> None:
        write_json(self._work / f"{note}.json", content)

    def recall(self, note: str) -> dict[str, Any] | None:
        path = self._work / f"{note}.json"
        return read_json(path) if path.exists() else None

    def finish_file(self, filename: str, entries: list[Entry]) -> None:
        self.remember(filename, {entry.param.name: entry.to_dict() for entry in entries})

    def finished_entries(self, filename: str) -> list[Entry] | None:
        note = self.recall(filename)
        if note is None or not (self.folder / filename).exists():
            return None
        return [Entry.from_dict(name, entry) for name, entry in note.items()]

    def free_bytes(self) -> int:
        """On the disk, counting what the draft holds already."""
        return shutil.disk_usage(self.folder).free + sum(path.stat().st_size for path in self.folder.iterdir())

    def commit(self, origin: Origin, entries: list[Entry]) -> None:
        for path in copy_companions(origin, self.folder):
            sync(path)
        marker = {"quant_method": "snugfit", "format_version": FORMAT_VERSION, "dtype": self._settings["dtype"]}
        write_json(self.folder / CONFIG_FILE, read_json(origin.folder / CONFIG_FILE) | {"quantization_config": marker})
        write_manifest(self.folder, Manifest(self._source, self._settings, {e.param.name: e for e in entries}))
        sync(self.folder)
        self.folder.rename(self.output)
        sync(self.output.parent)


@contextmanager
def drafting(
    output: Path, source: Mapping[str, Any], settings: Mapping[str, Any], progress: Progress
) -> Iterator[Draft | None]:
    """Yields None if the model is there already, perhaps because another process has just written it."""
    if is_finished(output, source, settings):
        yield None
        return
    lock = draft_lock(output)
    try:
        _acquire(lock, output, progress)
        try:
            yield None if is_finished(output, source, settings) else Draft(output, source, settings)
        finally:
            if (output / MANIFEST_FILE).exists() or not any(draft_folder(output).glob("*.safetensors.json")):
                shutil.rmtree(draft_folder(output), ignore_errors=True)
            else:
                progress.note(
                    f"Finished blocks are kept in {draft_folder(output)}. The same command goes on from them."
                )
            lock.release()
    except OSError as error:
        kind = InputError if isinstance(error, NotADirectoryError | FileExistsError) else SnugfitError
        raise kind(f"Cannot write {output}: {error.strerror or error}.") from error


def _acquire(lock: FileLock, output: Path, progress: Progress) -> None:
    waiting = False
    while True:
        # The holder deletes the lock's folder when it is done, so the folder is made anew for each try.
        with suppress(Timeout, FileNotFoundError):
            draft_folder(output).mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=1 if waiting else 0)
            return
        if not waiting:
            progress.note(f"Waiting for another process that is writing {output}.")
        waiting = True
