"""A module of experts on an accelerator: grouped products with the routing on the device, or the host's kernel."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from snugfit.backends.graphs import between, outside
from snugfit.backends.registry import backend_for
from snugfit.kernels.cpu.program import Workspace
from snugfit.kernels.device import DeviceWeight, Kernel
from snugfit.kernels.dispatch import vector_kernel
from snugfit.kernels.layers import Layers
from snugfit.kernels.routing import Routing
from snugfit.kernels.verification import disagreement, random_inputs
from snugfit.offload.hosted import HostedMatrix
from snugfit.runners.fused import FusedExperts
from snugfit.runners.module_state import Replacement
from snugfit.spec.blocks import STACKS, Experts
from snugfit.spec.plan import Plan
from snugfit.weights.matrix import DenseMatrix, DeviceMatrix, Matrix
from snugfit.weights.weight_tensor import WeightTensor
from snugfit.weights.wrapper import Wrapper, innermost

Stack = DeviceWeight | Tensor  # a tensor is [experts, rows, cols]

_HOST_SPACE = Workspace()  # one for all layers


class DeviceExperts(Replacement):
    def __init__(self, module: Any, spec: Experts, layers: Layers, plan: Plan) -> None:
        self.module, self._spec, self._layers, self._most_tokens = (
            module,
            replace(spec, path=""),
            layers,
            plan.step_tokens,
        )
        self._host: tuple[list[object], FusedExperts] | None = None

    def forward(self, *args: Any, **options: Any) -> Any:
        """In place of the module's own, which loops over the experts and waits for the device at each."""
        if options or len(args) != 3 or not self._suits(*args):
            return type(self.module).forward(self.module, *args, **options)
        hidden, ids, weights = args
        count = self._spec.count  # as an id it stands for no expert
        parts = (each.split(self._most_tokens) for each in (hidden, ids.clamp(max=count - 1), weights * (ids < count)))
        found = [self.run(x, Routing(i.long().contiguous(), w, count)) for x, i, w in zip(*parts, strict=True)]
        return torch.cat(found) if len(found) > 1 else found[0]

    def run(self, x: Tensor, routing: Routing, beside: Callable[[], Tensor] | None = None) -> Tensor:
        """Plus the result of `beside`, which the device works on meanwhile if the host computes the experts."""
        spec, (first, second) = self._spec, map(self._stack, STACKS)
        hosted = isinstance(first, HostedMatrix) and isinstance(second, HostedMatrix)
        if hosted and routing.pairs <= first.most_tokens * spec.count:  # type: ignore[union-attr]
            return self._on_host(x, routing, beside)
        biases = self._biases()
        inner = self._layers.activate(_product(first, x.contiguous(), biases[0], routing), spec.activation, spec.inner)
        y = self._layers.combine(_product(second, inner, biases[1], routing), routing)
        return y.add_(beside()) if beside else y

    def _on_host(self, x: Tensor, routing: Routing, beside: Callable[[], Tensor] | None) -> Tensor:
        """Only activations cross the bus, in one copy each way."""
        sent, top_k = torch.cat([x.float(), routing.ids.float(), routing.weights.float()], 1), routing.ids.shape[1]
        fused, arrived = self._host_experts(), list[Tensor]()

        def compute() -> Tensor:
            y = fused.run(*(arrived.pop() if beside else sent.cpu()).split([x.shape[1], top_k, top_k], 1))
            assert y is not None
            return y

        if beside:
            outside(lambda: arrived.append(sent.cpu()))
        added = beside() if beside else None
        y = between(compute, x.shape, x.dtype, x.device)
        return y if added is None else y + added

    def _host_experts(self) -> FusedExperts:
        """On a twin of the module, whose biases are on the host too."""
        stacks, biases = [getattr(self.module, name) for name in STACKS], self._biases()
        state: list[object] = [
            *map(id, stacks),
            *(b is not None and (b.data_ptr(), b.is_inference() or b._version) for b in biases),
        ]
        if self._host is None or self._host[0] != state:
            twin = nn.Module()
            for name, stack, bias in zip(STACKS, stacks, biases, strict=True):
                vars(twin).update({name: stack, f"{name}_bias": None if bias is None else bias.cpu()})
            self._host = state, FusedExperts(twin, self._spec, vector_kernel() or "", _HOST_SPACE)
        return self._host[1]

    def _biases(self) -> list[Tensor | None]:
        return [getattr(self.module, f"{name}_bias", None) for name in STACKS]

    def _stack(self, name: str) -> Matrix | Tensor:
        weight: Tensor = getattr(self.module, name)
        return weight.matrix if isinstance(weight, WeightTensor) else weight.mT if self._spec.transposed else weight

    def _suits(self, hidden: Tensor, ids: Tensor, weights: Tensor) -> bool:
        shaped = ids.dim() == 2 and ids.shape == weights.shape and hidden.shape == (len(ids), self._spec.hidden)
        tracked = torch.is_grad_enabled() and any(t.requires_grad for t in (hidden, weights, *self.module.parameters()))
        adapted = any(isinstance(each, Matrix) and innermost(each).adapter for each in map(self._stack, STACKS))
        return shaped and len(ids) > 0 and not (tracked or adapted or torch.compiler.is_compiling())


def _product(matrix: Matrix | Tensor, x: Tensor, bias: Tensor | None, routing: Routing) -> Tensor:
    """[pairs, rows], from a row of x for each token or for each pair."""
    if isinstance(matrix, Wrapper):
        return routing.add_bias(matrix.delegate(x, lambda inner, x: _product(inner, x, None, routing)), bias)
    stack = (
        matrix.stack
        if isinstance(matrix, DeviceMatrix)
        else matrix.values
        if isinstance(matrix, DenseMatrix)
        else matrix
    )
    if isinstance(stack, DeviceWeight | Tensor):
        if (y := _grouped(stack, x, bias, routing)) is not None:
            return y
        if routing.pairs <= routing.experts:
            return _pair_by_pair(stack, x, bias, routing)
    rows = matrix.param.rows if isinstance(matrix, Matrix) else matrix.shape[1]
    work = partial(_expert_by_expert, matrix, x, routing.ids, rows)
    return routing.add_bias(between(work, (routing.pairs, rows), x.dtype, x.device), bias)


def _grouped(stack: Stack, x: Tensor, bias: Tensor | None, routing: Routing) -> Tensor | None:
    if isinstance(stack, DeviceWeight):
        kernels, form = [stack.kernel] * (stack.dtype == x.dtype), (stack.scheme, stack.shape)
    else:
        usable = stack.is_contiguous() and stack.dtype == x.dtype
        kernels, form = backend_for(x.device).fast_kernels(x.device) * usable, (stack.shape,)  # type: ignore[assignment]
    for kernel in (each for each in kernels if each.groups_experts(stack)):
        few = routing.pairs <= routing.experts
        check = partial(_check_grouped, kernel, stack, x.dtype, bias, routing.experts, few)
        work = partial(kernel.multiply_experts, x, stack, bias, routing)
        return kernel.attempt(("experts", *form, x.dtype, few), x.device, check, work)
    return None


def _check_grouped(
    kernel: Kernel, stack: Stack, dtype: torch.dtype, bias: Tensor | None, experts: int, few: bool
) -> str | None:
    """Two tokens, or enough for a kernel that takes many, each go to the last expert and to the first."""
    tokens = 2 if few else experts
    ids, x = torch.tensor([[experts - 1, 0]] * tokens, device=stack.device), random_inputs(tokens, stack.shape[-1])
    routing, x = Routing(ids, ids, experts), x.to(dtype).to(stack.device)
    each = [
        linear(x, stack[index]) if isinstance(stack, Tensor) else stack.expert(index).portable_matmul(x)
        for index in (experts - 1, 0)
    ]
    expected = routing.add_bias(torch.stack(each, 1).flatten(0, 1), bias).cpu()
    return disagreement(kernel.multiply_experts(x, stack, bias, routing).cpu(), expected)


def _pair_by_pair(stack: Stack, x: Tensor, bias: Tensor | None, routing: Routing) -> Tensor:
    """With no grouped kernel, the device copies out each pair's expert, which spares a wait."""
    found = [
        linear(row, stack.index_select(0, index)[0])
        if isinstance(stack, Tensor)
        else stack.expert(index).matmul(row, None)
        for row, index in zip(routing.for_each_pair(x).split(1), routing.ids.flatten().split(1), strict=True)
    ]
    return routing.add_bias(torch.cat(found), bias)


def _expert_by_expert(matrix: Matrix | Tensor, x: Tensor, ids: Tensor, rows: int) -> Tensor:
    """It waits once, to learn the routing."""
    on_host = ids.cpu().flatten()
    order, starts = on_host.argsort(stable=True), on_host.bincount().cumsum(0).tolist()
    inputs, y = x.index_select(0, (order // (len(order) // len(x))).to(x.device)), x.new_empty(len(order), rows)
    for expert, (start, stop) in enumerate(pairwise([0, *starts])):
        if len(own := inputs[start:stop]):
            y[start:stop] = (
                linear(own, matrix[expert]) if isinstance(matrix, Tensor) else matrix.multiply(own, None, expert)
            )
    return y.index_select(0, order.argsort().to(x.device))
