"""Solves the matrices of one block on the workers, and writes its file."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from snugfit.formats.huggingface.reader import Checkpoint
from snugfit.formats.stored.manifest import Entry
from snugfit.formats.stored.writer import write_file
from snugfit.kernels.cpu.quantizing import round_stage
from snugfit.planner.memory import solved_whole, solver_workers
from snugfit.quant.hessian import Grams
from snugfit.quant.solver import Read, Shortfall, Solver
from snugfit.quant.statistics import Statistics
from snugfit.quantizing.correction import ErrorCorrection
from snugfit.quantizing.host_products import add_product
from snugfit.quantizing.observed import Backing, dense_pieces
from snugfit.quantizing.sequential_calibration import Key
from snugfit.spec.anatomy import Param
from snugfit.system.host import release_memory
from snugfit.system.workers import CALLER

Pieces = list[tuple[str, Tensor]]


def write_unit(
    path: Path,
    params: list[Param],
    backing: Backing,
    observed: dict[Key, Statistics],
    method: str,
    correction: ErrorCorrection | None = None,
) -> list[Entry]:
    """A small matrix or expert is one job. A large one is a job for each run of its rows. It uses up `observed`."""
    checkpoint, device = backing.checkpoint, backing.device
    workers = backing.workers.at_most(solver_workers(params, method, backing.workers.count))
    grams = Grams(workers, add_product)
    solvers = {p.name: Solver(p, method, device, workers, round_stage, grams) for p in params if p.scheme}
    small = {p.name: p for p in params if solved_whole(p, method)}

    def solve_whole(param: Param, expert: int | None) -> tuple[Solver, Pieces]:
        solver = Solver(param, method, device, CALLER, round_stage, Grams(CALLER, add_product))
        return solver, list(solver.solve(_reader(checkpoint, param, expert), observed.pop((param.name, expert), None)))

    def inputs_of(param: Param, expert: int | None) -> tuple[Statistics | None, Shortfall | None]:
        statistics = observed.pop((param.name, expert), None)
        return correction.observe(param, path) if correction and correction.corrects(param) else (statistics, None)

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
                release_memory()
                read = partial(checkpoint.read_rows, param, expert)
                yield from solvers[param.name].solve(read, *inputs_of(param, expert))

    jobs = (partial(solve_whole, param, expert) for param in small.values() for expert in param.each_expert())
    with torch.no_grad(), closing(workers.results(jobs)) as solved:
        entries = write_file(path, params, pieces)
    return [replace(e, error=solvers[e.param.name].error) if e.param.scheme else e for e in entries]


def _reader(checkpoint: Checkpoint, param: Param, expert: int | None) -> Read:
    """Reads it all at once, since the checkpoint may have to convert it, and keeps only the last such result."""
    matrix = checkpoint.read_rows(param, expert, 0, param.rows)
    return lambda start, stop: matrix[start:stop]
