"""A run's output folder: whose it is, whether a command may go on in it, and how results appear."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from snugfit.files.text import read_json, sync, write_json
from snugfit.spec.errors import InputError, SnugfitError
from snugfit.training.checkpoints import Checkpoints

FORMAT_VERSION = 1
RUN_FILE, LOCK_FILE = "training.json", ".lock"


class RunFolder:
    """`record` has the run's `identity`, which cannot change, its `course`, which can, its `plan` and its `result`."""

    def __init__(self, path: Path) -> None:
        self.path, self.checkpoints = path, Checkpoints(path / "checkpoints")
        self.record: dict[str, Any] = read_json(path / RUN_FILE) if (path / RUN_FILE).exists() else {}
        version = self.record.get("format_version")
        if type(version) is int and version > FORMAT_VERSION:
            raise InputError(f"{path} was written by a newer snugfit, in format {version}. Upgrade to go on with it.")
        whole = all(isinstance(self.record.get(key), dict) for key in ("identity", "course", "plan"))
        if self.record and not (version == FORMAT_VERSION and whole):
            raise InputError(f"{path / RUN_FILE} is damaged, or is not snugfit's. Name a new folder.")
        if not self.checkpoints.steps() and not self.record.get("result"):
            self.record = {}  # nothing came of that run, so any other may take its place
        try:
            self.started = datetime.fromisoformat(self.record["started"]) if self.record else datetime.now()
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path / RUN_FILE} is damaged: it has no valid start. Name a new folder.") from error

    def check(self, identity: Mapping[str, Any]) -> None:
        earlier = self.record.get("identity", identity)
        if changed := [key for key in identity if earlier.get(key) != identity[key]]:
            key = changed[0]
            detail = f"other {key}" if key in ("weights", "data") else f"{key} {earlier.get(key)}, not {identity[key]}"
            raise InputError(f"{self.path} holds a run with {detail}. Name a new folder, or give the same options.")

    def changes(self, course: Mapping[str, Any]) -> list[str]:
        earlier = self.record.get("course", course)
        return [f"{key} from {earlier.get(key)} to {now}" for key, now in course.items() if earlier.get(key) != now]

    def update(self, **entries: Any) -> None:
        self.record = {"format_version": FORMAT_VERSION, "started": self.started.isoformat()} | self.record | entries
        write_json(self.path / RUN_FILE, self.record)

    def publish(self, write: Callable[[Path], None], key_file: str) -> None:
        """Nothing loads without `key_file`, so it goes first and comes last, and no mixture ever loads."""
        draft = self.path / ".partial"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        try:
            write(draft)
            files = sorted(
                (path for path in draft.rglob("*") if path.is_file()), key=lambda path: path.name == key_file
            )
            for stale in (self.path / key_file, *self.path.glob("model*.safetensors*")):
                stale.unlink(missing_ok=True)
            for file in files:
                sync(file)
                (self.path / file.relative_to(draft)).parent.mkdir(exist_ok=True)
                file.replace(self.path / file.relative_to(draft))
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        sync(self.path)


@contextmanager
def open_run(path: Path) -> Iterator[RunFolder]:
    """If nothing comes to be written in a folder that this made, it is removed again."""
    try:
        made = not path.exists()
        ours = made or (path / RUN_FILE).exists()
        if not ours and not (
            path.is_dir() and all(each.name in (LOCK_FILE, f"{RUN_FILE}.draft") for each in path.iterdir())
        ):
            raise InputError(f"{path} already exists and is not an empty folder. Name a new one.")
        path.mkdir(parents=True, exist_ok=True)
        with FileLock(path / LOCK_FILE, timeout=0):
            try:
                yield RunFolder(path)
            finally:
                if made and not (path / RUN_FILE).exists():
                    with suppress(OSError):
                        (path / LOCK_FILE).unlink()
                        path.rmdir()
    except Timeout as error:
        raise InputError(f"Another process is training in {path}.") from error
    except OSError as error:
        kind = InputError if isinstance(error, NotADirectoryError | FileExistsError) else SnugfitError
        raise kind(f"Cannot write {path}: {error.strerror or error}.") from error
