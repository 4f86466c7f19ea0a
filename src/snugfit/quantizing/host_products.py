"""Products with a checkpoint's matrix on the host, split into jobs for single-threaded workers.

The split follows from the matrix's shape alone, so the result is the same for any number of workers.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from snugfit.kernels.cpu.quantizing import Int16Inputs
from snugfit.kernels.dispatch import vector_kernel
from snugfit.quant import hessian
from snugfit.quant.solver import Read
from snugfit.spec.anatomy import Param
from snugfit.system.host import multiplies_fast
from snugfit.system.workers import Workers

JOB_WEIGHTS = 2**19  # a job's share of a matrix, unless that would leave few jobs
FEWEST_JOBS, FEWEST_WEIGHTS = 4, 2**16
JOB_STEP = 48  # outputs, as the kernel takes them
MOST_WORKERS = 16  # each holds its share in float32, and the work between products is on one thread

Job = Callable[[], object]


def multiply(x: Tensor, param: Param, read: Read, workers: Workers, beside: list[Job]) -> Tensor:
    """x @ W.T. The jobs `beside` are done meanwhile."""
    inputs, y = _inputs(x.reshape(-1, param.cols)), x.new_empty((*x.shape[:-1], param.rows))
    flat, workers = y.view(-1, param.rows), workers.at_most(MOST_WORKERS)

    def read_and_multiply(rows: slice) -> None:
        inputs.multiply(read(rows.start, rows.stop), flat[:, rows])

    workers.run([*beside, *(partial(read_and_multiply, rows) for rows in _shares(param.rows, param.cols))])
    return y


def multiply_reversed(x: Tensor, param: Param, read: Read, workers: Workers, beside: list[Job]) -> Tensor:
    """x @ W. Each job takes some columns of a slab, while one more reads the next slab."""
    flat, ranges, slabs = x.reshape(-1, param.rows), param.slabs(), list[Tensor]()
    total, workers = flat.new_zeros((len(flat), param.cols), dtype=torch.float32), workers.at_most(MOST_WORKERS)

    def fetch(index: int) -> None:
        if index < len(ranges):
            slabs.append(read(*ranges[index]))

    def jobs_on(slab: Tensor, rows: slice) -> list[Job]:
        inputs = _inputs(flat[:, rows])
        return [partial(inputs.add_reversed, slab[:, own], total[:, own]) for own in _shares(param.cols, len(slab))]

    workers.run([partial(fetch, 0), *beside])
    for index, rows in enumerate(ranges):
        workers.run([partial(fetch, index + 1), *jobs_on(slabs.pop(), slice(*rows))])
    return total.to(x.dtype).view(*x.shape[:-1], param.cols)


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += a.T @ b, as one job."""
    if uses_int16():
        Int16Inputs(a.T).add_reversed(b, total)
    else:
        hessian.add_product(total, a, b)


class _FloatInputs:
    """As `Int16Inputs`, in torch. It goes through float32 where the CPU would emulate x's dtype."""

    def __init__(self, x: Tensor) -> None:
        self._x = x if multiplies_fast(x.dtype) else x.float()

    def multiply(self, weight: Tensor, out: Tensor) -> None:
        out.copy_(linear(self._x, weight.to(self._x.dtype)))

    def add_reversed(self, weight: Tensor, total: Tensor) -> None:
        total += self._x @ weight.to(self._x.dtype)


def uses_int16() -> bool:
    """With AVX-512, torch's own product is as fast as the kernel's for AVX2."""
    return vector_kernel() == "avx2"


def _inputs(x: Tensor) -> Int16Inputs | _FloatInputs:
    return Int16Inputs(x.detach()) if uses_int16() else _FloatInputs(x.detach())


def _shares(outputs: int, depth: int) -> list[slice]:
    weights = max(min(JOB_WEIGHTS, outputs * depth // FEWEST_JOBS), FEWEST_WEIGHTS)
    step = max(weights // depth // JOB_STEP, 1) * JOB_STEP
    return [slice(start, min(start + step, outputs)) for start in range(0, outputs, step)]
