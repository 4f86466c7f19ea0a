"""A training run's checkpoints, each written atomically. docs/format.md describes them."""

import re
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from snugfit.io.checked_json import CHECKSUM_KEY, fails_checksum, with_checksum
from snugfit.io.text import read_json, sync, write_json
from snugfit.spec.errors import InputError, SnugfitError
from snugfit.spec.sizes import format_size
from snugfit.spec.training import STATE_BYTES
from snugfit.training.checkpoint_tensors import PARTS, CheckpointReader, Entry
from snugfit.training.step import Scale

STATE_FILE = "state.json"


@dataclass
class Position:
    """How far a run has come. With its seed, this determines the next examples and random numbers."""

    step: int = 0
    examples: int = 0
    scale: Scale = field(default_factory=Scale)
    loss: float | None = None  # of the last step
    held_out: str | None = None  # a digest of the examples that the next two are for
    initial_eval_loss: float | None = None
    eval_loss: float | None = None  # the latest
    best: tuple[int, float] | None = None  # the step with the least such loss, and that, if the run keeps it
    first_answer: list[int] | None = None  # to the sample prompt, before the first step


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.best_step: int | None = None  # whose checkpoint stays too

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d{1,10})", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(match[1]) for match in names if match)

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def position(self) -> Position:
        """The position of the latest checkpoint."""
        if not (steps := self.steps()):
            return Position()
        try:
            saved = self._state(steps[-1])["position"]
            return Position(
                **saved | {"scale": Scale(**saved["scale"]), "best": tuple(saved.get("best") or ()) or None}
            )
        except (KeyError, TypeError) as error:
            raise self._damaged(steps[-1], f"{STATE_FILE} is incomplete") from error

    def check_room(self, count: int, other_bytes: int, keeps_best: bool) -> None:
        """Requires room for two checkpoints of `count` parameters, since one stays until the next has proved good."""
        held = sum(path.stat().st_size for path in self.folder.glob("*/*"))
        needed = (2 + keeps_best) * len(PARTS) * STATE_BYTES * count + other_bytes - held
        free = shutil.disk_usage(self.folder.parent).free
        if needed > free:
            raise SnugfitError(
                f"Checkpoints, the result and offloaded state need {format_size(needed)} in {self.folder.parent}, "
                f"but {format_size(free)} is free."
            )

    def save(self, position: Position, write: Callable[[Path], list[dict[str, Entry]]]) -> None:
        """`write` makes every rank write its shard into the given folder."""
        temporary, entries = self.folder / ".partial", dict[str, Entry]()
        shutil.rmtree(temporary, ignore_errors=True)
        temporary.mkdir(parents=True)
        try:
            for share in write(temporary):
                for name, entry in share.items():
                    entries.setdefault(name, entry)["files"] |= entry["files"]
            content = {"position": asdict(position), "tensors": entries}
            write_json(temporary / STATE_FILE, with_checksum(content))
            sync(temporary)
            temporary.rename(self.path(position.step))
        finally:
            shutil.rmtree(temporary, ignore_errors=True)
        sync(self.folder)
        self.best_step = position.best and position.best[0]

    def update(self, position: Position) -> None:
        """Of a step that is saved already."""
        content = {"position": asdict(position), "tensors": self._state(position.step)["tensors"]}
        write_json(self.path(position.step) / STATE_FILE, with_checksum(content))
        self.best_step = position.best and position.best[0]

    def open(self, step: int) -> CheckpointReader:
        return CheckpointReader(self.path(step), self._state(step)["tensors"], *self._damage(step))

    def prune(self) -> None:
        """Keeps only the latest and the best. Call it once a step from there has gone well."""
        for step in {*self.steps()[:-1]} - {self.best_step}:
            self.remove(step)
        shutil.rmtree(self.folder / ".removed", ignore_errors=True)  # what a kill left

    def remove(self, step: int) -> None:
        shutil.rmtree(self.folder / ".removed", ignore_errors=True)
        shutil.rmtree(self.path(step).rename(self.folder / ".removed"))

    def _state(self, step: int) -> dict[str, Any]:
        state = read_json(self.path(step) / STATE_FILE)
        if CHECKSUM_KEY not in state or fails_checksum(state):
            raise self._damaged(step, f"{STATE_FILE} fails its checksum")
        return state

    def _damaged(self, step: int, cause: str) -> InputError:
        return InputError(f": {cause}. ".join(self._damage(step)))

    def _damage(self, step: int) -> tuple[str, str]:
        back = "the one before" if len(self.steps()) > 1 else "the start"
        return f"The checkpoint {self.path(step)} is damaged", f"Delete it to go on from {back}."
