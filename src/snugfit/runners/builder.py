"""Builds a native program, one operation after another, from the weights that a module has now."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.distributed.tensor_parallel import TensorParallelMatrix
from snugfit.kernels.cpu import native
from snugfit.kernels.cpu import operations as op
from snugfit.kernels.cpu.native import Operand
from snugfit.kernels.cpu.program import Batch, Program, Step
from snugfit.runners.expert_steps import Multiply, run_experts, run_split_experts, with_adapter
from snugfit.runners.module_state import is_intercepted, tensor_at
from snugfit.spec.anatomy import OUTER, Param
from snugfit.spec.blocks import STACKS, Experts, Linear, Norm, workspace_stride
from snugfit.weights.lora import Dora
from snugfit.weights.matrix import DenseMatrix, Matrix
from snugfit.weights.weight_tensor import WeightTensor
from snugfit.weights.wrapper import Wrapper


class NotNativeError(Exception):
    """A tensor is not as the kernel needs it."""


class Builder:
    """What the kernel cannot do itself becomes a step in Python.

    `floats` are the columns that the operations use. With `torch_dense`, torch multiplies by the unquantized matrices.
    """

    def __init__(self, root: nn.Module, floats: int, instruction_set: str, torch_dense: bool = False) -> None:
        self.root, self.torch_dense = root, torch_dense
        self.selected = False  # the operations from now on come after Select
        self.calls_modules = False
        self.prefetched: nn.Module | None = None  # the last block whose experts were guessed
        self._floats, self._rank, self._least_rows, self._instruction_set = floats, 0, 1, instruction_set
        self._steps: list[list[bytes] | Callable[[Batch], None]] = []
        self._held: list[object] = []

    def finish(self) -> Program:
        steps: list[Step] = [b"".join(step) if isinstance(step, list) else step for step in self._steps]
        stride = workspace_stride(self._floats + self._rank)
        return Program(steps, stride, self._least_rows, self._instruction_set, self._held, self.calls_modules)

    def add(self, *operations: Any) -> None:
        if not (self._steps and isinstance(run := self._steps[-1], list)):
            self._steps.append(run := [])
        run += (op.encode(operation, self.selected) for operation in operations)

    def call(self, step: Callable[[Batch], None]) -> None:
        self._steps.append(step)

    def call_module(self, path: str, source: int, width: int, to: int, rows: int) -> None:
        """It gets the dtype that it expects."""
        module, selected, self.calls_modules = self.root.get_submodule(path), self.selected, True

        def step(batch: Batch) -> None:
            y = module(batch.columns(source, width, selected).to(batch.dtype, copy=True).contiguous())
            target = batch.columns(to, rows, selected)
            target.copy_((y[0] if isinstance(y, tuple) else y).view(target.shape))

        self.call(step)

    def tensor(self, path: str) -> Any:
        return tensor_at(self.root, path)

    def vector(self, path: str, length: int) -> op.Vector:
        if (found := native.vector(values := self.tensor(path), length)) is None:
            raise NotNativeError(path)
        self._held.append(None if values is None else values.detach())
        return found

    def normalize(self, norm: Norm, source: op.Runs, to: int) -> None:
        weight, bias = (self.vector(f"{norm.path}.{name}", norm.size) for name in ("weight", "bias"))
        self.add(op.Normalize(source, to, weight, bias, norm.epsilon, norm.offset, norm.centred))

    def is_plain(self, linear: Linear) -> bool:
        """Whether calling its module would only multiply by its matrix."""
        module = self.root.get_submodule(linear.path)
        return (
            type(module) is nn.Linear
            and not is_intercepted(module)
            and self.matrix(f"{linear.path}.weight") is not None
        )

    def matrix(self, path: str, transposed: bool = False) -> Matrix | None:
        weight = self.tensor(path)
        if isinstance(weight, WeightTensor):
            matrix = weight.matrix
            matrix = (
                matrix.inner if isinstance(matrix, TensorParallelMatrix) and (matrix.opens or matrix.closes) else matrix
            )
            return matrix if weight.flipped == transposed and not isinstance(matrix, Wrapper) else None
        if type(weight) not in (Tensor, nn.Parameter) or not weight.is_cpu:
            return None
        dtype = str(weight.dtype).removeprefix("torch.")
        return DenseMatrix(Param(path, tuple(weight.shape), dtype, OUTER, "linear", transposed=transposed), weight)

    def project(self, source: int, *targets: tuple[Linear, int], router: tuple[Linear, int] | None = None) -> None:
        """Each linear's result goes to its column. A router is one whose module does more than multiply."""
        products, updates, sums, rank = [], [], list[Callable[[Batch], None]](), 0
        for linear, to in (*targets, *[router] * bool(router)):  # type: ignore[misc]
            routes = router is not None and linear is router[0]
            if not (routes or self.is_plain(linear)):
                self.call_module(linear.path, source, linear.cols, to, linear.rows)
                continue
            matrix = self.matrix(f"{linear.path}.weight")
            if matrix is None or (matrix.param.rows, matrix.param.cols) != (linear.rows, linear.cols):
                raise NotNativeError(linear.path)
            added = self.tensor(f"{linear.path}.bias")
            bias, split = self.vector(f"{linear.path}.bias", linear.rows), self._closing(linear)
            dora = matrix.adapter.dora if matrix.adapter else None
            if split or dora:  # the bias is added last, and once
                sums.append(partial(_finish, dora, split, added, (to, linear.rows), self.selected))
                added, bias = None, op.NO_VECTOR
            if matrix.operand and (routes or not self._for_torch(matrix)):
                products.append(op.Projection(self._hold(matrix.operand), bias, source, to))
            else:
                multiply = partial(self._multiplier(matrix), bias=added, expert=None)
                self.call(partial(_project, multiply, (source, linear.cols), (to, linear.rows), self.selected))
            if lora := matrix.adapter:
                down, up, at = self._dense(lora.down), self._dense(lora.up), self._floats + rank
                products.append(op.Projection(down, op.NO_VECTOR, source, at))
                updates.append(op.Projection(up, op.NO_VECTOR, at, to, True, lora.scale))
                rank += len(lora.down)
        self._rank = max(self._rank, rank)
        self.add(*(op.Project(len(group), tuple(group)) for group in (products, updates) if group))
        for step in sums:
            self.call(step)

    def _closing(self, linear: Linear) -> TensorParallelMatrix | None:
        matrix = getattr(self.tensor(f"{linear.path}.weight"), "matrix", None)
        return matrix if isinstance(matrix, TensorParallelMatrix) and matrix.closes else None

    def run_experts(self, spec: Experts, top_k: int, source: int, choice: int, to: int) -> None:
        """`choice` has the experts and their weights, and after those the rest of `spec.floats` is free."""
        results, names = choice + 2 * top_k, [f"{spec.path}.{name}_bias" for name in STACKS]
        if split := self._split_stacks(spec):
            shares = list(zip(split, map(self.tensor, names), strict=True))
            self.call(partial(run_split_experts, spec, shares, self._gate(spec), top_k, source, choice, self.selected))
        else:
            self._run_whole_experts(spec, names, top_k, source, choice, results)
        self.add(op.Combine(results, choice, top_k, spec.count, to, spec.hidden))

    def _run_whole_experts(
        self, spec: Experts, names: list[str], top_k: int, source: int, choice: int, results: int
    ) -> None:
        first, second = stacks = self._stacks(spec)
        cached = self.cached_experts(spec)
        plain = not any(stack.adapter or self._for_torch(stack) for stack in stacks)
        if not cached and (first.operand and second.operand) and plain:
            cached = self._addresses(first.operand, second.operand), (0, 0)
        if cached:
            biases = self.vector(names[0], spec.count * 2 * spec.inner), self.vector(names[1], spec.count * spec.hidden)
            columns = source, choice, top_k, spec.count, results, results + top_k * spec.hidden
            self.add(op.Experts(*columns, cached[0], biases, spec.activation, cached[1]))
            self._least_rows = max(self._least_rows, top_k)
        else:
            adapted = (partial(with_adapter, stack, self._multiplier(stack)) for stack in stacks)
            products: list[tuple[Multiply, Any]] = [*zip(adapted, map(self.tensor, names), strict=True)]
            self.call(partial(run_experts, spec, products, self._gate(spec), top_k, source, choice, self.selected))

    def cached_experts(self, spec: Experts) -> tuple[tuple[int, int], tuple[int, int]] | None:
        """Their `weights` and `cache` as the operations take them, if they come through an expert cache."""
        if self._split_stacks(spec) or any(stack.adapter for stack in self._stacks(spec)):
            return None
        first, second = (stack.cached for stack in self._stacks(spec))
        if not (first and second and first[1:] == second[1:]):
            return None
        self._held.append(first.cache)
        return self._addresses(first.operand, second.operand), (first.cache.address, first.layer)

    def _split_stacks(self, spec: Experts) -> list[TensorParallelMatrix] | None:
        """If each rank has some rows of every expert."""
        weights = (self.tensor(f"{spec.path}.{name}") for name in STACKS)
        found = [each.matrix for each in weights if isinstance(each, WeightTensor) and each.flipped == spec.transposed]
        split = [each for each in found if isinstance(each, TensorParallelMatrix)]
        return split if len(split) == len(STACKS) else None

    def _stacks(self, spec: Experts) -> tuple[Matrix, Matrix]:
        first, second = (self.matrix(f"{spec.path}.{name}", spec.transposed) for name in STACKS)
        shapes = [(spec.count, 2 * spec.inner, spec.hidden), (spec.count, spec.hidden, spec.inner)]
        if not (first and second):
            raise NotNativeError(spec.path)
        if [(each.param.experts, each.param.rows, each.param.cols) for each in (first, second)] != shapes:
            raise NotNativeError(spec.path)
        return first, second

    def _addresses(self, first: Operand, second: Operand) -> tuple[int, int]:
        return _address(self._hold(first)), _address(self._hold(second))

    def _gate(self, spec: Experts) -> Program:
        up = 1 if spec.activation.interleaved else spec.inner
        activate = op.encode(op.Activate(op.Runs(0, spec.inner), up, 0, spec.activation))
        return Program([activate], 2 * spec.inner, 1, self._instruction_set)

    def _for_torch(self, matrix: Matrix) -> bool:
        return self.torch_dense and not matrix.param.scheme and not self.selected

    def _multiplier(self, matrix: Matrix) -> Multiply:
        return partial(_in_torch, matrix) if self._for_torch(matrix) else matrix.multiply_natively

    def _dense(self, values: Tensor) -> bytes:
        if not (operand := native.dense(values, self._instruction_set)):
            raise NotNativeError("an adapter")
        return self._hold(operand)

    def _hold(self, operand: Operand) -> bytes:
        self._held.append(operand)
        return operand.description

    def embed(self, matrix: Matrix | None, to: int) -> bool:
        """False unless the matrix is in memory."""
        if not (matrix and matrix.operand and matrix.operand.path is None):
            return False
        self.add(op.Embed(self._hold(matrix.operand), to))
        return True


def _address(data: bytes) -> int:
    return ctypes.cast(data, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def _in_torch(matrix: Matrix, x: Tensor, bias: Tensor | None, expert: int | None) -> Tensor:
    return matrix.multiply(x.to(getattr(torch, matrix.param.dtype)), bias, expert).float()


def _project(multiply: Multiply, source: tuple[int, int], to: tuple[int, int], selected: bool, batch: Batch) -> None:
    batch.columns(*to, selected).copy_(multiply(batch.columns(*source, selected)))


def _finish(
    dora: Dora | None,
    split: TensorParallelMatrix | None,
    bias: Tensor | None,
    at: tuple[int, int],
    selected: bool,
    batch: Batch,
) -> None:
    """Scales a projection's result by DoRA's factors, and sums it over the ranks."""
    columns = batch.columns(*at, selected)
    total = columns.contiguous() if dora is None or dora.norms is None else columns * (dora.magnitudes / dora.norms)
    if split:
        split.sum_in_place(total := total.contiguous())
    columns.copy_(total if bias is None else total + bias)
