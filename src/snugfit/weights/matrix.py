"""The interface to a weight matrix or a stack of experts, and its implementations in host and device memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from snugfit.kernels import dispatch
from snugfit.kernels.cpu import native
from snugfit.kernels.device import DeviceWeight
from snugfit.kernels.dispatch import Slab
from snugfit.quant.packed import PackedWeight, expert_parts
from snugfit.spec.anatomy import Param
from snugfit.spec.scheme import DEVICE_RUN_ROWS
from snugfit.weights.lora import LoraBranch


class CachedStack(NamedTuple):
    operand: native.Operand  # in a file, which only the cache may read
    cache: native.ExpertCache
    layer: int


class Matrix(ABC):
    """W of [rows, cols]. `expert` picks one matrix of a stack, and is None for a plain matrix."""

    operand: native.Operand | None = None  # set if the CPU kernel can multiply by the whole matrix or stack itself
    cached: CachedStack | None = None  # set if it takes the experts through a cache
    adapter: LoraBranch | None = None
    on_use: Callable[[], None] | None = None  # called before each matmul, forward and backward

    def __init__(self, param: Param) -> None:
        self.param = param

    def __deepcopy__(self, memo: object) -> "Matrix":
        return self  # it cannot be changed

    @abstractmethod
    def slabs(self, expert: int | None) -> Iterator[Slab]:
        """Runs of rows, top to bottom. Each is valid only until the next is asked for."""

    @abstractmethod
    def lookup(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """W[ids], for one-dimensional ids."""

    def multiply(self, x: Tensor, bias: Tensor | None, expert: int | None) -> Tensor:
        """x @ W.T + bias."""
        return self._by_slabs(x, bias, expert, dispatch.matmul)

    def multiply_natively(self, x: Tensor, bias: Tensor | None, expert: int | None) -> Tensor:
        """As `multiply` for float32 x, but with the sums of a native program even if W is dense."""
        return (
            self.multiply(x, bias, expert)
            if self.param.scheme
            else self._by_slabs(x, bias, expert, dispatch.native_matmul)
        )

    def _by_slabs(self, x: Tensor, bias: Tensor | None, expert: int | None, matmul: dispatch.Matmul) -> Tensor:
        y, start = x.new_empty((*x.shape[:-1], self.param.rows)), 0
        for slab in self.slabs(expert):
            rows = slice(start, start + slab.shape[0])
            y[..., rows] = matmul(x, slab, None if bias is None else bias[rows])
            start = rows.stop
        return y

    def multiply_reversed(self, x: Tensor, expert: int | None) -> Tensor:
        """x @ W."""
        flat, start = x.reshape(-1, self.param.rows), 0
        total = flat.new_zeros((len(flat), self.param.cols), dtype=torch.float32)
        for slab in self.slabs(expert):
            dispatch.add_reversed(total, flat[:, start : start + slab.shape[0]], slab)
            start += slab.shape[0]
        return total.to(x.dtype).view(*x.shape[:-1], self.param.cols)

    def branch(self, x: Tensor, flipped: bool, expert: int | None) -> Tensor | None:
        """What to add to x @ W.T, or to x @ W if `flipped`. Gradients reach whatever is trained through it."""
        return self.adapter(x, flipped, expert) if self.adapter else None

    def watch(self, x: Tensor, y: Tensor, expert: int | None) -> None:  # noqa: B027
        """Called with each y = x @ W.T that autograd tracks."""

    def dense(self, expert: int | None, dtype: torch.dtype) -> Tensor:
        """W itself, for the operations that nothing else covers."""
        return torch.cat([dispatch.dense(slab, dtype) for slab in self.slabs(expert)])

    def experts_at_once(self, dtype: torch.dtype) -> int:
        """How many of a stack's matrices `dense_experts` may be asked for, on an accelerator."""
        return 1

    def dense_experts(self, experts: slice, dtype: torch.dtype) -> Tensor:
        """[experts, rows, cols]."""
        raise NotImplementedError

    def _gather(self, ids: Tensor, dtype: torch.dtype, step: int, fetch: Callable[[int, int], Slab]) -> Tensor:
        """W[ids], from only those runs of `step` rows that hold them."""
        rows, on_host = torch.empty(len(ids), self.param.cols, dtype=dtype, device=ids.device), ids.cpu()
        runs = on_host // step
        for run in runs.unique().tolist():
            start, (wanted,) = run * step, torch.where(runs == run)
            slab = fetch(start, min(start + step, self.param.rows))
            rows[wanted.to(ids.device)] = dispatch.dense(slab, dtype, (on_host[wanted] - start).to(ids.device))
        return rows


class ResidentMatrix(Matrix):
    """Packed, in the host's memory."""

    def __init__(self, param: Param, parts: Mapping[str, Tensor]) -> None:
        super().__init__(param)
        assert param.scheme is not None
        self.parts = parts
        self.weight(0 if param.experts else None)  # which checks the parts' shapes
        if parts["codes"].is_cpu and (kernel := dispatch.kernel_for(param.scheme)):
            self.operand = native.packed_stack(param, {name: t.data_ptr() for name, t in parts.items()}, kernel, parts)

    def weight(self, expert: int | None) -> PackedWeight:
        """Made when it is asked for: a large mixture has tens of thousands."""
        assert self.param.scheme is not None
        return PackedWeight(self.param.scheme, self.param.rows, self.param.cols, **expert_parts(self.parts, expert))

    def slabs(self, expert: int | None) -> Iterator[Slab]:
        """Sliced as on disk, so that sums over slabs are identical whether or not the matrix is offloaded."""
        whole = self.weight(expert)
        return (whole.slab(start, stop) for start, stop in self.param.slabs())

    def lookup(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        if self.operand:
            return native.look_up(self.operand, ids).to(dtype)
        return dispatch.dense(self.weight(None), dtype, ids)

    def multiply(self, x: Tensor, bias: Tensor | None, expert: int | None) -> Tensor:
        if self.operand and x.is_cpu:
            return native.multiply(x, self.operand.expert(expert), bias)
        return dispatch.matmul(x, self.weight(expert), bias)


class DeviceMatrix(Matrix):
    """In an accelerator's memory, in runs of DEVICE_RUN_ROWS."""

    def __init__(self, param: Param, runs: Mapping[int | None, list[Slab]], stack: DeviceWeight | None = None) -> None:
        """`stack` is the same bytes as one weight, if they are those of packed experts."""
        super().__init__(param)
        self.runs, self.stack = runs, stack

    def slabs(self, expert: int | None) -> Iterator[Slab]:
        return iter(self.runs[expert])

    def experts_at_once(self, dtype: torch.dtype) -> int:
        return self.stack.experts_at_once if self.stack else 1

    def dense_experts(self, experts: slice, dtype: torch.dtype) -> Tensor:
        assert self.stack is not None
        return self.stack.unpack_experts(experts, dtype)

    def lookup(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """From every run, since asking which are needed would wait for the device."""
        first, *others = self.runs[None]
        rows = dispatch.dense(first, dtype, ids.clamp(max=DEVICE_RUN_ROWS - 1) if others else ids)
        for index, run in enumerate(others, 1):
            own = ids - index * DEVICE_RUN_ROWS
            rows = torch.where(own[:, None] >= 0, dispatch.dense(run, dtype, own.clamp(0, run.shape[0] - 1)), rows)
        return rows

    def multiply(self, x: Tensor, bias: Tensor | None, expert: int | None) -> Tensor:
        runs = self.runs[expert]
        return dispatch.matmul(x, runs[0], bias) if len(runs) == 1 else super().multiply(x, bias, expert)


class DenseMatrix(Matrix):
    """An ordinary tensor, so that it can take an adapter, or inputs of another dtype."""

    def __init__(self, param: Param, tensor: Tensor) -> None:
        super().__init__(param)
        self.values = tensor.detach().mT if param.transposed else tensor.detach()
        kernel = dispatch.vector_kernel()
        self.operand = native.dense(self.values, kernel) if kernel else None

    def slabs(self, expert: int | None) -> Iterator[Slab]:
        return (self._of(expert)[start:stop] for start, stop in self.param.slabs())

    def multiply(self, x: Tensor, bias: Tensor | None, expert: int | None) -> Tensor:
        return linear(x, self._of(expert), bias) if self._suits(x) else super().multiply(x, bias, expert)

    def multiply_reversed(self, x: Tensor, expert: int | None) -> Tensor:
        return x @ self._of(expert) if self._suits(x) else super().multiply_reversed(x, expert)

    def experts_at_once(self, dtype: torch.dtype) -> int:
        return self.param.experts if dtype == self.values.dtype else 1

    def dense_experts(self, experts: slice, dtype: torch.dtype) -> Tensor:
        return self.values[experts]

    def _of(self, expert: int | None) -> Tensor:
        return self.values if expert is None else self.values[expert]

    def _suits(self, x: Tensor) -> bool:
        """Whether one matmul can do it all. The CPU goes by slabs, to match a streamed matrix bit for bit."""
        return not x.is_cpu and x.dtype == self.values.dtype

    def lookup(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        return self.values[ids].to(dtype)
