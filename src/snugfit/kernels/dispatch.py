"""Kernel dispatch: picks the matmul for a slab (a run of a matrix's rows), packed or dense."""

import warnings
from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor

from snugfit.kernels import reference
from snugfit.kernels.cpu import native
from snugfit.kernels.device import DeviceWeight
from snugfit.kernels.verification import disagreement, random_inputs, random_weight
from snugfit.quant.packed import PackedWeight
from snugfit.spec.errors import summarize
from snugfit.spec.scheme import Scheme
from snugfit.system.host import has_matrix_unit, multiplies_fast

Slab = PackedWeight | DeviceWeight | Tensor  # [rows, cols]
Matmul = Callable[[Tensor, Slab, Tensor | None], Tensor]
REVERSED_WEIGHTS, REVERSED_ROWS = 2**21, 4096  # at a time: unpacked for torch, or multiplied by the kernel itself


def vector_kernel() -> str | None:
    """The compiled kernel's SIMD instruction set. Its scalar version is slower than torch, so it does not count."""
    return native.INSTRUCTION_SETS[0] if len(native.INSTRUCTION_SETS) > 1 else None


def kernel_for(scheme: Scheme) -> str | None:
    """As `vector_kernel`, if the kernel matches the reference on weights of this scheme."""
    kernel = vector_kernel()
    return kernel if kernel and _trusted(kernel, scheme) else None


def slow_path_notice() -> str | None:
    if vector_kernel():
        return None
    if native.INSTRUCTION_SETS:
        return "snugfit has no kernel for this processor, so quantized models run on a much slower torch path."
    return (
        "snugfit's CPU kernel was not built, so quantized models run on a much slower torch path. "
        "Install a C++ compiler, then install snugfit again."
    )


def matmul(x: Tensor, slab: Slab, bias: Tensor | None = None) -> Tensor:
    """x @ slab.T + bias."""
    if isinstance(slab, Tensor):
        return reference.dense_matmul(x, slab, bias)
    if isinstance(slab, DeviceWeight):
        return slab.matmul(x, bias)
    if x.is_cpu and (kernel := kernel_for(slab.scheme)):
        return native.matmul(x, slab, bias, kernel)
    return reference.matmul(x, slab, bias)


def native_matmul(x: Tensor, slab: Slab, bias: Tensor | None) -> Tensor:
    """As `matmul` for float32 x, with the CPU kernel for a dense slab too."""
    operand = native.dense(slab, kernel) if isinstance(slab, Tensor) and (kernel := vector_kernel()) else None
    return native.multiply(x, operand, bias) if operand else matmul(x, slab, bias)


def add_reversed(total: Tensor, x: Tensor, slab: Slab) -> None:
    """total += x @ slab, for float32 `total` of [tokens, cols] and x of [tokens, rows]."""
    if isinstance(slab, Tensor):
        _add_product(total, x, slab)
        return
    start, kernel = 0, kernel_for(slab.scheme) if x.is_cpu else None
    if not (isinstance(slab, PackedWeight) and kernel):
        for run in _unpacked(slab, x.dtype):
            _add_product(total, x[:, start : (start := start + len(run))], run)
            del run
        return
    whole = not (x.dtype == torch.bfloat16 and has_matrix_unit())
    for part in reference.pieces(slab, REVERSED_ROWS * slab.cols if whole else REVERSED_WEIGHTS):
        columns, start = x[:, start : start + part.rows], start + part.rows
        if whole:
            native.add_reversed(total, columns, part, kernel)
        else:
            _add_product(total, columns, native.dequantize(part))


def _add_product(total: Tensor, x: Tensor, weight: Tensor) -> None:
    if x.dtype == torch.float32 or (x.is_cpu and not multiplies_fast(x.dtype)):
        total.addmm_(x.float(), weight.float())
    else:
        total += x @ weight.to(x.dtype)


def dense(slab: Slab, dtype: torch.dtype, ids: Tensor | None = None) -> Tensor:
    """A copy of every row, or of the rows `ids`."""
    if isinstance(slab, Tensor):
        return slab.to(dtype, copy=True) if ids is None else slab[ids].to(dtype)
    if ids is not None and isinstance(slab, PackedWeight) and ids.is_cpu and (kernel := kernel_for(slab.scheme)):
        rows = native.look_up(native.in_memory(slab, kernel), ids)  # rounded as a resident matrix's rows are
        return (rows if slab.order is None else slab.by_input(rows)).to(dtype)
    if ids is not None:
        return slab.look_up(ids, dtype) if isinstance(slab, DeviceWeight) else slab.dequantize(ids).to(dtype)
    return torch.cat([run.to(dtype) for run in _unpacked(slab, dtype)])


def _unpacked(slab: PackedWeight | DeviceWeight, dtype: torch.dtype) -> Iterator[Tensor]:
    """Runs of rows: in `dtype` on an accelerator, and in float32 on the host."""
    if isinstance(slab, DeviceWeight):
        return slab.unpacked(dtype)
    return (piece.dequantize() for piece in reference.pieces(slab))


@cache
def _trusted(instruction_set: str, scheme: Scheme) -> bool:
    weight, x = random_weight(scheme, 40, 256), random_inputs(7, 256)
    try:
        found = torch.cat([native.matmul(part, weight, None, instruction_set) for part in (x[:1], x[1:])])
        fault = disagreement(found, reference.matmul(x, weight, None))  # one token and many take different paths
        fault = fault or disagreement(native.dequantize(weight), weight.dequantize())
        total = torch.zeros(7, 256, dtype=torch.float32, device="cpu")
        native.add_reversed(total, x[:, :40], weight, instruction_set)
        fault = fault or disagreement(total, x[:, :40] @ weight.dequantize())
    except Exception as error:
        fault = f"it raised {type(error).__name__}: {summarize(error)}"
    if fault:
        warnings.warn(f"The {instruction_set} kernel failed, so a slower path takes its place: {fault}.", stacklevel=1)
    return not fault
