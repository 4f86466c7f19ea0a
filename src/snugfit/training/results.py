"""What a run leaves, written from its last checkpoint a piece at a time. It is the same whatever the mesh was."""

from collections.abc import Iterator
from pathlib import Path

import torch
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
    copy_companions(origin, folder)
    if tuning.task == "lora":
        write_adapter(
            folder, trained, lambda name, shape: saved.read(name, "weights", Box(0, 0, *shape)), tuning, origin
        )
        return
    model, names = source.skeleton(), {param.name for param in trained}
    original = Checkpoint(origin, model, anatomy, QUIET)

    def read(param: Param, expert: int | None) -> Iterator[Tensor]:
        if not param.is_matrix:
            yield (
                saved.read(param.name, "weights", Box(0, 0, param.count, 1))
                if param.name in names
                else original.read(param)
            )
        for start, stop in param.slabs() if param.is_matrix else ():
            if param.name in names:
                yield saved.read(
                    param.name, "weights", Box((expert or 0) * param.rows + start, 0, stop - start, param.cols)
                )
            else:
                yield original.read_slab(
                    param, expert, start, stop, torch.empty(param.slab_bytes(stop - start), dtype=torch.uint8)
                )

    write_checkpoint(folder, model, anatomy.params, anatomy.dtype, read)
