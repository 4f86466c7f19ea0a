"""A run's output folder: whose it is, and whether a command may go on in it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from snugfit.files.draft import alone, writing
from snugfit.files.text import read_json, write_json
from snugfit.spec.errors import InputError
from snugfit.spec.tuning import CHECKPOINTS_FOLDER
from snugfit.training.checkpoints import Checkpoints

FORMAT_VERSION = 1
RUN_FILE, LOCK_FILE = "training.json", ".lock"


class RunFolder:
    """`record` has the run's `identity`, which cannot change, its `course`, which can, its `plan` and its `result`."""

    def __init__(self, path: Path) -> None:
        self.path, self.checkpoints = path, Checkpoints(path / CHECKPOINTS_FOLDER)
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


@contextmanager
def open_run(path: Path) -> Iterator[RunFolder]:
    """If nothing comes to be written in a folder that this made, it is removed again."""
    with writing(path):
        made = not path.exists()
        ours = made or (path / RUN_FILE).exists()
        if not ours and not (
            path.is_dir() and all(each.name in (LOCK_FILE, f"{RUN_FILE}.draft") for each in path.iterdir())
        ):
            raise InputError(f"{path} already exists and is not an empty folder. Name a new one.")
        path.mkdir(parents=True, exist_ok=True)
        with alone(path / LOCK_FILE, f"Another process is training in {path}."):
            try:
                yield RunFolder(path)
            finally:
                if made and not (path / RUN_FILE).exists():
                    with suppress(OSError):
                        (path / LOCK_FILE).unlink()
                        path.rmdir()
