"""Sharded checkpoint tensors: each rank writes its own boxes (rectangles), and any rank can read any box.

torch's distributed checkpoint is not used. Its writer keeps all of a rank's tensors in memory until its file is
closed, which state on disk has no room for, and its metadata is a pickle.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from snugfit.io.safetensors import SafetensorsWriter, open_safetensors
from snugfit.io.tensors import FileTensor
from snugfit.offload.values import Values
from snugfit.spec.errors import InputError
from snugfit.spec.scheme import Layout
from snugfit.training.step import NotFiniteError
from snugfit.training.trained_tensor import Box, TrainedTensor

PARTS = ("weights", "mean", "variance")
READ_VALUES = 2**19  # at a time, of a box that is wider than the one wanted
Entry = dict[str, Any]  # of one tensor: its shape, its count of updates, and for each file its boxes and checksums


def _parts(trained: TrainedTensor) -> Iterator[tuple[str, Values]]:
    return zip(PARTS, (trained.weights, *trained.moments), strict=True)


def write_share(path: Path, tensors: Sequence[TrainedTensor]) -> dict[str, Entry]:
    owned = [trained for trained in tensors if trained.shard.owned and trained.pieces]
    layouts = {f"{t.name}.{part}": Layout((t.pieces[-1].stop,), "float32") for t in owned for part in PARTS}
    if not owned:
        return {}
    with SafetensorsWriter(path, layouts) as writer:
        for trained in owned:
            for part, values in _parts(trained):
                for piece in trained.pieces:
                    found = values.read(piece, trained.buffers.weights)
                    if not all(bound.isfinite() for bound in found.aminmax()):
                        raise NotFiniteError(f"{trained.name} is not finite")
                    writer.append(f"{trained.name}.{part}", found)
        checksums = writer.finish()

    def entry(trained: TrainedTensor) -> Entry:
        share = {"boxes": _joined(trained.shard.boxes), "checksums": [checksums[f"{trained.name}.{p}"] for p in PARTS]}
        return {"shape": list(trained.shard.shape), "updates": trained.steps, "files": {path.name: share}}

    return {trained.name: entry(trained) for trained in owned}


def _joined(boxes: Sequence[Box]) -> list[list[int]]:
    runs: list[list[int]] = []
    for box in boxes:
        if runs and runs[-1][0] + runs[-1][2] == box.top:
            runs[-1][2] += box.rows
        else:
            runs.append(list(box))
    return runs


class CheckpointReader:
    """Reads a checkpoint's tensors, for any mesh. An error's message starts with `damaged` and ends with `remedy`."""

    def __init__(self, folder: Path, entries: Mapping[str, Entry], damaged: str, remedy: str) -> None:
        self._entries, self._damaged, self._remedy = entries, damaged, remedy
        names = sorted({name for entry in entries.values() for name in entry["files"]})
        try:
            self._files = {name: open_safetensors(folder / Path(name).name) for name in names}
        except InputError as error:
            raise self._fault(str(error).rstrip(".")) from error

    def verify(self, share: int = 0, shares: int = 1) -> None:
        """Verifies the checksums of one in every `shares` tensors, so that ranks divide the work."""
        for name, entry in [*self._entries.items()][share::shares]:
            for file, held in entry["files"].items():
                for part, checksum in zip(PARTS, held["checksums"], strict=True):
                    if self._find(file, name, part).checksum() != checksum:
                        raise self._fault(f"{name}.{part} fails its checksum")

    def restore(self, trained: TrainedTensor) -> None:
        if tuple(self._entries.get(trained.name, {}).get("shape", ())) != trained.shard.shape:
            raise self._fault(f"it has no {trained.name} of shape {trained.shard.shape}")
        for part, values in _parts(trained):
            for piece, box in zip(trained.pieces, trained.shard.boxes, strict=True):
                found = self.read(trained.name, part, box, trained.buffers.weights).flatten()
                (trained.set_weights if values is trained.weights else values.write)(piece, found)
        trained.steps = self._entries[trained.name]["updates"]

    def read(self, name: str, part: str, box: Box, buffer: Tensor | None = None) -> Tensor:
        """[rows, cols], at the start of `buffer` if there is one."""
        count, filled = box.rows * box.cols, 0
        out = (torch.empty(count, dtype=torch.float32) if buffer is None else buffer[:count]).view(box.rows, box.cols)
        for file, held in self._entries[name]["files"].items():
            offset = 0
            for stored in map(Box._make, held["boxes"]):
                filled += _copy(self._find(file, name, part), offset, stored, box, out)
                offset += stored.rows * stored.cols
        if filled != count:
            raise self._fault(f"it lacks a part of {name}")
        return out

    def _find(self, file: str, name: str, part: str) -> FileTensor:
        found = self._files[file].get(f"{name}.{part}")
        if found is None or found.dtype != "float32":
            raise self._fault(f"{file} has no {name}.{part}")
        return found

    def _fault(self, cause: str) -> InputError:
        return InputError(f"{self._damaged}: {cause}. {self._remedy}")


def _copy(found: FileTensor, offset: int, stored: Box, wanted: Box, out: Tensor) -> int:
    """Copies the intersection of the two boxes into `out`, and returns its count of values."""
    top, bottom = max(stored.top, wanted.top), min(stored.top + stored.rows, wanted.top + wanted.rows)
    left, right = max(stored.left, wanted.left), min(stored.left + stored.cols, wanted.left + wanted.cols)
    if top >= bottom or left >= right:
        return 0
    step = max(READ_VALUES // stored.cols, 1)
    for start in range(top, bottom, step):
        target = out[
            start - wanted.top : min(start + step, bottom) - wanted.top, left - wanted.left : right - wanted.left
        ]
        rows = found.read(offset + (start - stored.top) * stored.cols, len(target) * stored.cols).view(-1, stored.cols)
        target.copy_(rows[:, left - stored.left : right - stored.left])
    return (bottom - top) * (right - left)
