"""Solves the matrices of one block on the workers, and writes its file."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from snugfit.formats.huggingface.reader import Checkpoint
from snugfit.formats.stored.manifest import Entry
from snugfit.formats.stored.writer import write_file
from snugfit.kernels.cpu.quantizing import round_groups
from snugfit.planner.memory import solved_whole, solver_workers
from snugfit.quant.solver import Read, Solver
from snugfit.quant.statistics import Statistics
from snugfit.quantizing.observed import Backing, dense_pieces
from snugfit.quantizing.sequential_calibration import Key
from snugfit.spec.anatomy import Param
from snugfit.system.workers import CALLER

Pieces = list[tuple[str, Tensor]]


def write_unit(
    path: Path, params: list[Param], backing: Backing, observed: Mapping[Key, Statistics], method: str
) -> list[Entry]:
    """A small matrix or expert is one job. A large one is a job for each run of its rows."""
    checkpoint, device = backing.checkpoint, backing.device
    workers = backing.workers.at_most(solver_workers(params, method, backing.workers.count))
    solvers = {p.name: Solver(p, method, device, workers, round_groups) for p in params if p.scheme}
    small = {p.name: p for p in params if solved_whole(p)}

    def solve_whole(param: Param, expert: int | None) -> tuple[Solver, Pieces]:
        solver, read = Solver(param, method, device, CALLER, round_groups), _reader(checkpoint, param, expert)
        return solver, list(solver.solve(read, observed.get((param.name, expert))))

    def pieces(param: Param) -> Iterator[tuple[str, Tensor]]:
        if param.scheme is None:
            yield from (("values", piece) for piece in dense_pieces(checkpoint, param))
            return
        for expert in param.each_expert():
            if param.name in small:
                solver, found = next(solved)
                solvers[param.name].include(solver)
                yield from found
            else:
                read = partial(checkpoint.read_rows, param, expert)
                yield from solvers[param.name].solve(read, observed.get((param.name, expert)))

    jobs = (partial(solve_whole, param, expert) for param in small.values() for expert in param.each_expert())
    with torch.no_grad(), closing(workers.results(jobs)) as solved:
        entries = write_file(path, params, pieces)
    return [replace(e, error=solvers[e.param.name].error) if e.param.scheme else e for e in entries]


def _reader(checkpoint: Checkpoint, param: Param, expert: int | None) -> Read:
    """Reads it all at once, since the checkpoint may have to convert it, and keeps only the last such result."""
    matrix = checkpoint.read_rows(param, expert, 0, param.rows)
    return lambda start, stop: matrix[start:stop]
