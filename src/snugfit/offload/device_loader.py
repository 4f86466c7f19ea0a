"""Loads weights onto one accelerator: picks each matrix's kernel, and repacks it into that kernel's layout."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from snugfit.backends.registry import backend_for
from snugfit.kernels.device import DeviceWeight, Kernel
from snugfit.kernels.dispatch import Slab
from snugfit.kernels.verification import disagreement, random_weight
from snugfit.quant.packed import PackedWeight, carve
from snugfit.spec.anatomy import Param
from snugfit.spec.errors import SnugfitError
from snugfit.spec.scheme import DEVICE_ALIGNMENT, DEVICE_RUN_ROWS, Layout, Scheme
from snugfit.weights.matrix import DeviceMatrix

TRIAL_ROWS, TRIAL_TOKENS = 40, (1, 19)  # neither fills whole tiles

Read = Callable[[int | None, int, int], Slab]  # one matrix's rows from start to stop, as stored


class DeviceLoader:
    def __init__(self, device: torch.device, tile_weights: int) -> None:
        self.device, self.backend, self._tile_weights = device, backend_for(device), tile_weights
        self._kernels: dict[tuple[Scheme, int, torch.dtype, bool], Kernel] = {}

    def allocate(self, nbytes: int) -> Tensor:
        with torch.inference_mode(False):
            return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def kernel(self, param: Param) -> Kernel:
        """The fastest kernel that accepts the matrix and passes `trial`."""
        assert param.scheme is not None
        case = param.scheme, param.cols, getattr(torch, param.dtype)
        key = *case, param.role == "embedding"  # which is only looked up, and that is simplest as it is stored
        if key not in self._kernels:
            if fault := self.trial(self.backend.portable, *case):
                raise SnugfitError(f"{self.device} gets plain torch operations wrong: {fault}. Check its driver.")
            fast = (k for k in self.backend.fast_kernels(self.device) if not (key[-1] and k.repacks))
            suited = [k for k in fast if k.accepts(*case)]
            passed = (k for k in suited if k.trusted(case, self.device, partial(self.trial, k, *case)))
            self._kernels[key] = next(passed, self.backend.portable)
        return self._kernels[key]

    def trial(self, kernel: Kernel, scheme: Scheme, cols: int, dtype: torch.dtype) -> str | None:
        """Checks the kernel's layout against the CPU's unpacking, and its matmul. Returns the fault, if any."""
        stored, ids = random_weight(scheme, TRIAL_ROWS, cols), torch.tensor([TRIAL_ROWS - 1, 2, 17])
        weight = self.copy_of(stored, kernel, dtype)
        unpacked = torch.cat([piece.dequantize().cpu() for piece in weight.pieces()])
        return (
            disagreement(unpacked, stored.dequantize())
            or disagreement(weight.dequantize(ids.to(self.device)).cpu(), stored.dequantize(ids))
            or next(filter(None, map(weight.check, TRIAL_TOKENS)), None)
        )

    def copy_of(self, stored: PackedWeight, kernel: Kernel, dtype: torch.dtype) -> DeviceWeight:
        # At an offset into its allocation, as a model's weights are.
        buffer = self.allocate(DEVICE_ALIGNMENT + stored.scheme.device_bytes(*stored.shape))[DEVICE_ALIGNMENT:]
        weight = self.packed(kernel, stored.scheme, *stored.shape, dtype, buffer)
        weight.fill(0, stored)
        return weight

    def view(self, param: Param, rows: int, buffer: Tensor) -> Slab:
        """`rows` rows of one matrix in their kernel's layout, in the bytes of `buffer`."""
        dtype = getattr(torch, param.dtype)
        if param.scheme is None:
            return buffer[: param.slab_bytes(rows)].view(dtype).view(rows, param.cols)
        return self.packed(self.kernel(param), param.scheme, rows, param.cols, dtype, buffer)

    def view_stored(self, param: Param, rows: int, buffer: Tensor) -> Slab:
        """As `view`, for bytes in the stored layout. A PackedWeight result still has to be repacked."""
        if param.scheme is None:
            return self.view(param, rows, buffer)
        parts, kernel = carve(buffer, param.scheme.layouts(rows, param.cols)), self.kernel(param)
        if kernel.repacks:
            return PackedWeight(param.scheme, rows, param.cols, **parts)
        dtype = getattr(torch, param.dtype)
        return DeviceWeight(kernel, param.scheme, rows, param.cols, dtype, parts, self._tile_weights)

    def load(self, param: Param, expert: int | None, start: int, stop: int, read: Read, buffer: Tensor) -> Slab:
        """Rows `start` to `stop` of one matrix, in the bytes of `buffer`."""
        target, step = self.view(param, stop - start, buffer), param.slab_rows()
        for first in range(start, stop, step):
            fill(target, first - start, read(expert, first, min(first + step, stop)))
        return target

    def resident(self, param: Param, read: Read, buffer: Tensor) -> DeviceMatrix:
        """The whole matrix or stack, in `param.device_bytes()` bytes."""
        if param.experts and param.scheme and param.rows <= DEVICE_RUN_ROWS:
            return self._stack(param, read, buffer)
        runs: dict[int | None, list[Slab]] = {expert: [] for expert in param.each_expert()}
        for expert in runs:
            for start, stop in param.slabs(DEVICE_RUN_ROWS):
                runs[expert].append(self.load(param, expert, start, stop, read, buffer))
                buffer = buffer[param.device_bytes(stop - start) :]
        return DeviceMatrix(param, runs)

    def plain(self, param: Param, read: Read, buffer: Tensor) -> Tensor:
        """An unquantized matrix or stack as an ordinary tensor, in the model's own shape."""
        stack = buffer[: param.nbytes].view(getattr(torch, param.dtype)).view(-1, param.rows, param.cols)
        for expert in param.each_expert():
            for start, stop in param.slabs():
                fill(stack[expert or 0], start, read(expert, start, stop))
        tensor = stack if param.experts else stack[0]
        return tensor.mT if param.transposed else tensor

    def _stack(self, param: Param, read: Read, buffer: Tensor) -> DeviceMatrix:
        """Each part of all the experts is one tensor, as grouped kernels take it."""
        assert param.scheme is not None
        kernel, form = self.kernel(param), (param.scheme, param.rows, param.cols, getattr(torch, param.dtype))
        layouts = {name: Layout((param.experts, *one.shape), one.dtype) for name, one in kernel.layouts(*form).items()}
        stack = DeviceWeight(kernel, *form, carve(buffer, layouts, DEVICE_ALIGNMENT), self._tile_weights)
        experts = [stack.expert(index) for index in range(param.experts)]
        for index, expert in enumerate(experts):
            for start, stop in param.slabs():
                fill(expert, start, read(index, start, stop))
        return DeviceMatrix(param, {index: [expert] for index, expert in enumerate(experts)}, stack)

    def packed(
        self, kernel: Kernel, scheme: Scheme, rows: int, cols: int, dtype: torch.dtype, buffer: Tensor
    ) -> DeviceWeight:
        parts = carve(buffer, kernel.layouts(scheme, rows, cols, dtype), DEVICE_ALIGNMENT)
        return DeviceWeight(kernel, scheme, rows, cols, dtype, parts, self._tile_weights)


def fill(target: Slab, start: int, source: Slab) -> None:
    """Sets the rows of `target` from `start` on."""
    if isinstance(target, DeviceWeight) and isinstance(source, PackedWeight):
        target.fill(start, source)
    else:
        assert isinstance(target, Tensor)
        assert isinstance(source, Tensor)
        target[start : start + len(source)].copy_(source)
