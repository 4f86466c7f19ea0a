"""Writes a block of a checkpoint that is quantized already, with the codes that it has wherever a scheme holds them."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from snugfit.formats.huggingface.reader import Checkpoint
from snugfit.formats.quantized.kept import KeptMatrix
from snugfit.formats.stored.manifest import Entry
from snugfit.formats.stored.writer import write_file
from snugfit.quant.lattice import fit_lattice
from snugfit.quant.packed import PackedWeight, pack
from snugfit.quant.rtn import round_to_nearest
from snugfit.quantizing.observed import dense_pieces
from snugfit.spec.anatomy import Param
from snugfit.spec.errors import InputError, ResultWarning
from snugfit.spec.scheme import COLUMN_PARTS, TILE_ROWS
from snugfit.system.workers import Workers

RUN_WEIGHTS, MOST_WORKERS = 2**18, 2  # they fit in what the plan has for rtn
ROUNDING = 2e-3  # the most that float16 scales move a matrix's values, unless they are too small for it


def write_imported(path: Path, params: list[Param], checkpoint: Checkpoint, workers: Workers) -> list[Entry]:
    """A matrix with a `reason` is quantized again. Each one's error is measured on the first rows of each expert."""
    squares = {param.name: torch.zeros(2, dtype=torch.float64) for param in params}

    def convert(param: Param, expert: int | None, kept: KeptMatrix | None, rows: range) -> tuple[PackedWeight, Tensor]:
        assert param.scheme is not None
        read = partial(checkpoint.read_rows, replace(param, dtype="float32"), expert, rows.start)
        if kept:
            weight = pack(kept.grid(rows.start, rows.stop), param.scheme, kept.columns)
        else:
            weight = pack(
                (fit_lattice if param.scheme.float_zeros else round_to_nearest)(read(rows.stop), param.scheme),
                param.scheme,
            )
        if not all(part.isfinite().all() for part in weight.parts().values() if part.is_floating_point()):
            raise InputError(f"{param.name} has scales that are not finite in float16, so the checkpoint is damaged.")
        if rows.start:
            return weight, torch.zeros(2)
        values = read(count := min(rows.stop, 2 * TILE_ROWS))
        return weight, torch.stack([weight.slab(0, count).dequantize() - values, values]).square().sum((1, 2))

    def pieces(param: Param) -> Iterator[tuple[str, Tensor]]:
        if param.scheme is None:
            yield from (("values", piece) for piece in dense_pieces(checkpoint, param))
            return
        step = max(RUN_WEIGHTS // param.cols // TILE_ROWS, 1) * TILE_ROWS
        runs = [range(start, min(start + step, param.rows)) for start in range(0, param.rows, step)]
        for expert in param.each_expert():
            kept = None if param.reason else KeptMatrix(param, checkpoint.matched, expert)
            jobs = (partial(convert, param, expert, kept, rows) for rows in runs)
            with closing(workers.at_most(MOST_WORKERS).results(jobs)) as results:
                for rows, (weight, sums) in zip(runs, results, strict=True):
                    squares[param.name] += sums
                    yield from (
                        each for each in weight.parts().items() if each[0] not in COLUMN_PARTS or not rows.start
                    )

    entries = write_file(path, params, pieces)
    errors = {name: float((lost / whole.clamp(min=1e-300)).sqrt()) for name, (lost, whole) in squares.items()}
    return [replace(entry, error=errors[entry.param.name]) if entry.param.scheme else entry for entry in entries]


def warn_of_changes(entries: Iterable[Entry]) -> None:
    """Says which matrices do not have the checkpoint's very values, and by how much."""
    errors = defaultdict[str, list[float]](list)
    for entry in entries:
        if (scheme := entry.param.scheme) and entry.error and (entry.param.reason or entry.error > ROUNDING):
            again = f"were quantized from {entry.param.reason} to {scheme.bits} bits"
            errors[again if entry.param.reason else "had their scales rounded to float16"].append(entry.error)
    for what, each in errors.items():
        moved = f"{sum(each) / len(each):.2%}, and at most {max(each):.2%}"
        warnings.warn(f"{len(each):,} matrices {what}. Their values moved by {moved}.", ResultWarning, stacklevel=1)
