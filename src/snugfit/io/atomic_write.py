"""Writes a file or folder so that it appears whole or not at all, and so that a killed run can resume."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from snugfit.io.checked_json import CHECKSUM_KEY, fails_checksum, with_checksum
from snugfit.io.text import read_json, sync, write_json
from snugfit.spec.errors import InputError, WriteError
from snugfit.spec.progress import Progress
from snugfit.spec.sizes import format_size

JOB_FILE, _LOCK_FILE = "job.json", "lock"
_FINISHED = "finished-"  # the prefix of notes that make a partial folder worth keeping


def partial_folder(output: Path) -> Path:
    """Where the work in progress goes. It is beside the output, so that renaming is atomic."""
    return output.with_name(f".{output.name}.partial")


def partial_lock(output: Path) -> FileLock:
    return FileLock(partial_folder(output) / _LOCK_FILE)


def require_vacant(output: Path) -> None:
    """Raises unless a finished folder can be renamed to `output`."""
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{output} already exists and is not an empty folder. Name a new one.")
    if output.is_mount() or output == Path.cwd():
        raise InputError(f"{output} cannot be replaced in one step. Name a folder inside it.")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns the system's errors into ones that name the path."""
    try:
        yield
    except OSError as error:
        kind = InputError if isinstance(error, NotADirectoryError | FileExistsError) else WriteError
        raise kind(f"Cannot write {path}: {error.strerror or error}.") from error


@contextmanager
def alone(lock_file: Path, refusal: str) -> Iterator[None]:
    """Holds a file lock, and raises at once if another process has it."""
    try:
        held = FileLock(lock_file).acquire(timeout=0)
    except Timeout as error:
        raise InputError(refusal) from error
    with held:
        yield


class AtomicWrite:
    """Write into `folder`. It and the progress notes survive a crash, until a different `job` replaces them."""

    def __init__(self, output: Path, job: Mapping[str, Any]) -> None:
        self.output, self._work = output, partial_folder(output)
        self.folder, self.committed = self._work / "model", False
        if self._read(self._work / JOB_FILE) != job or not self.folder.exists():
            for stale in sorted(self._work.glob("*.json"), key=lambda path: path.name != JOB_FILE):
                stale.unlink()
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder.mkdir()
            write_json(self._work / JOB_FILE, dict(job))

    def remember(self, note: str, content: dict[str, Any], finished: bool = True) -> None:
        """Saves a progress note. Only notes of `finished` work keep the partial folder after an error."""
        write_json(self._work / f"{_FINISHED * finished}{note}.json", with_checksum(content))

    def recall(self, note: str) -> dict[str, Any] | None:
        return self._read(self._work / f"{_FINISHED}{note}.json") or self._read(self._work / f"{note}.json")

    def require_room(self, what: str, nbytes: int) -> None:
        free = shutil.disk_usage(self.folder).free + sum(path.stat().st_size for path in self.folder.iterdir())
        if free < nbytes:
            raise WriteError(
                f"{what} needs {format_size(nbytes)} in {self.output.parent}, which has {format_size(free)} free."
            )

    def commit(self, filename: str = "") -> None:
        """Renames `folder`, or the file `filename` in it, to the output."""
        for path in (*self.folder.rglob("*"), self.folder):
            sync(path)
        if filename and self.output.exists():  # renaming refuses only to replace a folder that holds something
            raise InputError(f"{self.output} has appeared meanwhile. Move it away, and run this again.")
        (self.folder / filename).rename(self.output)
        self.committed = True
        sync(self.output.parent)

    @staticmethod
    def _read(path: Path) -> dict[str, Any] | None:
        with suppress(InputError):  # work whose note is lost or damaged is done again
            if not fails_checksum(note := read_json(path)):
                return {key: value for key, value in note.items() if key != CHECKSUM_KEY}
        return None


@contextmanager
def atomic_write(
    output: Path, job: Mapping[str, Any], is_finished: Callable[[], bool], progress: Progress
) -> Iterator[AtomicWrite | None]:
    """Yields None if the output is there already, perhaps because another process has just written it."""
    if is_finished() and not (partial_folder(output).exists() and os.access(output.parent, os.W_OK)):
        yield None
        return
    with writing(output), _locked(output, progress):
        pending = None
        try:
            yield (pending := None if is_finished() else AtomicWrite(output, job))
        finally:
            if pending is not None and not pending.committed and any(partial_folder(output).glob(f"{_FINISHED}*.json")):
                progress.note(f"Finished work is kept in {partial_folder(output)}. The same command goes on from it.")
            else:
                shutil.rmtree(partial_folder(output), ignore_errors=True)


@contextmanager
def _locked(output: Path, progress: Progress) -> Iterator[None]:
    lock, waiting = partial_lock(output), False
    while not lock.is_locked:
        # The holder deletes the lock's folder when it is done, so the folder is made anew for each try.
        try:
            partial_folder(output).mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=1 if waiting else 0)
        except (Timeout, FileNotFoundError):
            if not waiting:
                progress.note(f"Waiting for another process that is writing {output}.")
            waiting = True
    try:
        yield
    finally:
        lock.release()


def publish(folder: Path, write: Callable[[Path], None], key_file: str, stale: str = "") -> None:
    """Adds files to a folder that holds others, in place of those that match `stale`.

    Nothing loads without `key_file`. It is removed first and put back last, so old and new files never load mixed.
    """
    pending = folder / ".partial"
    shutil.rmtree(pending, ignore_errors=True)
    pending.mkdir()
    try:
        write(pending)
        files = sorted((path for path in pending.rglob("*") if path.is_file()), key=lambda path: path.name == key_file)
        for path in (folder / key_file, *(folder.glob(stale) if stale else ())):
            path.unlink(missing_ok=True)
        for file in files:
            sync(file)
            (folder / file.relative_to(pending)).parent.mkdir(exist_ok=True)
            file.replace(folder / file.relative_to(pending))
    finally:
        shutil.rmtree(pending, ignore_errors=True)
    sync(folder)
