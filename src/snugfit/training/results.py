"""What a run leaves, written from its last checkpoint a piece at a time. It is the same whatever the mesh was."""

from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from snugfit.hf.checkpoint import Checkpoint
from snugfit.hf.saving import copy_companions, write_checkpoint
from snugfit.hf.source import Source
from snugfit.spec.anatomy import Anatomy, Param
from snugfit.spec.progress import QUIET
from snugfit.spec.tuning import Tuning
from snugfit.store.adapter import write_adapter
from snugfit.training.saved import Saved
from snugfit.training.tuned import Box


def write_result(source: Source, anatomy: Anatomy, tuning: Tuning, saved: Saved, folder: Path) -> None:
    origin, trained = source.origin, tuning.trained(anatomy)
    saved.verify()
    copy_companions(origin, folder)
    if tuning.task == "lora":
        write_adapter(
            folder, trained, lambda name, shape: saved.read(name, "weights", Box(0, 0, *shape)), tuning, origin
        )
        return
    model, names = source.skeleton(), {param.name for param in trained}
    original = Checkpoint(origin, model, anatomy, QUIET)

    def read(param: Param, expert: int | None, rows: range) -> Iterator[Tensor]:
        tuned = param.name in names
        if not param.is_matrix:
            whole = saved.read(param.name, "weights", Box(0, 0, param.count, 1)) if tuned else original.read(param)
            yield whole if expert is None else whole.view(param.shape)[expert, rows.start : rows.stop]
            return
        for start, stop in param.runs(rows):
            box = Box((expert or 0) * param.rows + start, 0, stop - start, param.cols)
            yield saved.read(param.name, "weights", box) if tuned else original.read_rows(param, expert, start, stop)

    write_checkpoint(folder, origin, model, anatomy, read)
