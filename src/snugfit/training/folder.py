"""A run's output folder: its lock, its record, and whether a command may resume in it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from snugfit.io.atomic_write import alone, writing
from snugfit.io.checked_json import CHECKSUM_KEY, fails_checksum, with_checksum
from snugfit.io.text import read_json, write_json
from snugfit.spec.errors import InputError
from snugfit.spec.tuning import CHECKPOINTS_FOLDER, RUN_FILE, Earlier
from snugfit.training.checkpoints import Checkpoints
from snugfit.training.defaults import Defaults

FORMAT_VERSION = 2
LOCK_FILE = ".lock"
OPTIONAL = ("objective", "beta", "adapter", "dora", "router_loss")  # in an identity

T = TypeVar("T")


class RunFolder:
    """`record` has the run's fixed `identity`, its `course` (the schedule, which can change), `plan` and `result`."""

    def __init__(self, path: Path) -> None:
        self.path, self.checkpoints = path, Checkpoints(path / CHECKPOINTS_FOLDER)
        self.record: dict[str, Any] = read_json(path / RUN_FILE) if (path / RUN_FILE).exists() else {}
        version = self.record.get("format_version")
        if type(version) is int and version > FORMAT_VERSION:
            raise InputError(f"{path} was written by a newer snugfit, in format {version}. Upgrade to go on with it.")
        whole = all(isinstance(self.record.get(key), dict) for key in ("identity", "course", "plan"))
        if self.record and not (version in (1, FORMAT_VERSION) and whole and not fails_checksum(self.record)):
            raise InputError(f"{path / RUN_FILE} is damaged, or is not snugfit's. Name a new folder.")
        if not self.checkpoints.steps() and not self.record.get("result"):
            self.record = {}  # nothing came of that run, so any other may take its place
        try:
            self.started = datetime.fromisoformat(self.record["started"]) if self.record else datetime.now()
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path / RUN_FILE} is damaged: it has no valid start. Name a new folder.") from error

    @property
    def commit(self) -> str | None:
        """The Hub commit of the model. A record without that key has the commit as its `weights`."""
        commit = self.record.get("commit", self.record.get("identity", {}).get("weights"))
        return commit if isinstance(commit, str) else None

    @property
    def has_first_labels(self) -> bool:
        """Whether snugfit 0.1.0 began it, which labelled some data wrongly. Its records have no checksum."""
        return bool(self.record) and CHECKSUM_KEY not in self.record

    def differences(self, identity: Mapping[str, Any]) -> dict[str, str]:
        """How the run that is here differs from `identity`, in words, by key."""
        earlier = self.record.get("identity", identity)
        return {
            key: f"other {key}" if key in ("weights", "data", "adapter") else f"{key} {earlier.get(key)}, not {value}"
            for key in dict.fromkeys([*identity, *(key for key in OPTIONAL if key in earlier)])
            if earlier.get(key) != (value := identity.get(key))
        }

    def earlier(self) -> Earlier:
        """What the run's plan chose."""
        return self._recorded(Earlier, "plan")

    def defaults(self) -> Defaults | None:
        return self._recorded(Defaults, "defaults") if "defaults" in self.record else None

    def _recorded(self, kind: type[T], key: str) -> T:
        try:
            return kind(**self.record[key])
        except TypeError as error:
            raise InputError(f"The record of the run in {self.path} is damaged.") from error

    def changes(self, course: Mapping[str, Any]) -> list[str]:
        earlier = self.record.get("course", course)
        return [f"{key} from {earlier.get(key)} to {now}" for key, now in course.items() if earlier.get(key) != now]

    def update(self, **entries: Any) -> None:
        start = {"format_version": FORMAT_VERSION, "started": self.started.isoformat()}
        self.record = with_checksum(self.record | start | entries)
        write_json(self.path / RUN_FILE, self.record)


@contextmanager
def open_run(path: Path) -> Iterator[RunFolder]:
    """Locks the run's folder. A folder that this creates is removed again if no run is recorded in it."""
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
