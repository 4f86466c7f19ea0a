"""A decode step on accelerators, from the model's block specs: few kernels, and none of transformers' bookkeeping."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from snugfit.backends.copies import move
from snugfit.distributed.tensor_parallel import TensorParallelMatrix
from snugfit.kernels.device import DeviceWeight, multiply_all
from snugfit.kernels.layers import Layers, NormWeights, Tables
from snugfit.modeling.block_spec import EMBEDDING, LAYERS, ROTARY
from snugfit.modeling.longrope import LongRope
from snugfit.runners.device_experts import DeviceExperts
from snugfit.runners.device_step import ANGLES, TOKEN, DeviceForward, DeviceStep
from snugfit.runners.module_state import tensor_at
from snugfit.spec.blocks import MLP, Attention, BlockSpec, Linear, Mixture, ModelSpec, Norm, Opaque
from snugfit.spec.plan import Plan
from snugfit.weights.matrix import DeviceMatrix
from snugfit.weights.weight_tensor import WeightTensor

TABLE_POSITIONS = 1024  # computed at a time

Function = Callable[[Tensor], Tensor]


class SpecForward(DeviceForward):
    """It holds the weights that the model has now, so make another once those may have changed."""

    def __init__(self, model: Any, spec: ModelSpec, plan: Plan, rope: LongRope, layers: Layers) -> None:
        self.name, self.longest_span = f"fused {layers.name}", 1 + plan.rewind_tokens
        self._spec, self._layers, self._first = spec, layers, torch.device(plan.accelerators[0].name)
        devices = {block: torch.device(stage.name) for stage in plan.accelerators for block in stage.blocks}
        self._blocks = [
            _Block(model.get_submodule(f"{LAYERS}.{index}"), block, devices[f"{LAYERS}.{index}"], layers, plan)
            for index, block in enumerate(spec.blocks)
        ]
        self.any_width = all(layers.attends_in_place(each.attention, plan.footprint.narrow) for each in self._blocks)
        self._embedding, self._norm = model.get_submodule(EMBEDDING), _norm_weights(model, spec.norm)
        self._head = _projection(model, [spec.head])
        forms = [(kind, each.attention.rotary) for kind, each in zip(spec.rotary_kinds, self._blocks, strict=True)]
        self._forms = [form if form[1] else None for form in forms]
        self._angles = {form: _angles(model, *form, plan, rope) for form in dict.fromkeys(filter(None, self._forms))}

    def __call__(self, step: DeviceStep) -> Tensor:
        spec, x = self._spec, self._embedding(step.inputs[TOKEN])
        stream = _Stream(x if spec.embedding_factor == 1 else x * spec.embedding_factor, self._layers)
        angles = {form: table.index_select(1, step.inputs[ANGLES]) for form, (table, _) in self._angles.items()}
        tables: dict[object, Tables] = {}
        for index, (block, form) in enumerate(zip(self._blocks, self._forms, strict=True)):
            stream.move(block.device)
            if form and (form, block.device) not in tables:
                cos, sin = move(angles[form], block.device)
                tables[form, block.device] = Tables(cos, sin, self._angles[form][1])
            block.run(stream, step, index, tables.get((form, block.device)))
        stream.move(self._first)
        logits = self._head(stream.read(self._norm))
        logits = logits if spec.logit_factor == 1 else logits * spec.logit_factor
        return (logits / spec.logit_cap).tanh() * spec.logit_cap if spec.logit_cap else logits


class _Stream:
    """The residual stream. A part's result is added within the next norm's kernel."""

    def __init__(self, x: Tensor, layers: Layers) -> None:
        self._x, self._layers = x, layers
        self._pending: tuple[Tensor, float] | None = None

    def add(self, result: Tensor, scale: float) -> None:
        self.read(None)
        self._pending = result, scale

    def read(self, norm: NormWeights | None) -> Tensor:
        (added, scale), self._pending = self._pending or (None, 1.0), None
        if norm:
            normed, self._x = self._layers.normalize(self._x, norm, added, scale)
            return normed
        self._x = self._x if added is None else torch.add(self._x, added, alpha=scale)
        return self._x

    def move(self, device: torch.device) -> None:
        if device != self._x.device:
            self._x = move(self.read(None), device)


class _Block:
    def __init__(self, root: nn.Module, spec: BlockSpec, device: torch.device, layers: Layers, plan: Plan) -> None:
        mixer = spec.mixer
        assert isinstance(mixer, Attention)
        self.device, self.attention, self._spec, self._layers = device, mixer, spec, layers
        self._norms = [
            _norm_weights(root, norm) if norm else None for norm in (*spec.mixer_norms, *spec.feed_forward_norms)
        ]
        self._head_norms = tuple(_norm_weights(root, norm) for norm in mixer.norms)
        self._inputs, self._output = _projection(root, mixer.inputs), _projection(root, [mixer.output])
        self._sinks = tensor_at(root, f"{mixer.path}.sinks") if mixer.sinks else None
        if isinstance(part := spec.feed_forward, Opaque):
            self._feed_forward: Function = partial(_call_opaque, root.get_submodule(part.path))
        else:
            self._feed_forward = (
                _mlp(root, part, layers) if isinstance(part, MLP) else _mixture(root, part, layers, plan)
            )

    def run(self, stream: _Stream, step: DeviceStep, index: int, tables: Tables | None) -> None:
        layers, spec, cache = self._layers, self.attention, step.caches.tensors[index]
        window, x = step.window(index, self.device), stream.read(self._norms[0])
        queries = layers.append(self._inputs(x), spec, self._head_norms, tables, cache, window)
        self._add(stream, self._output(layers.attend(queries, spec, cache, window, self._sinks)), self._norms[1])
        self._add(stream, self._feed_forward(x if self._spec.parallel else stream.read(self._norms[2])), self._norms[3])

    def _add(self, stream: _Stream, result: Tensor, norm: NormWeights | None) -> None:
        stream.add(self._layers.normalize(result, norm)[0] if norm else result, self._spec.scale)


def _mlp(root: nn.Module, spec: MLP, layers: Layers) -> Function:
    inputs, output = _projection(root, spec.inputs), _projection(root, [spec.output])
    return lambda x: output(layers.activate(inputs(x), spec.activation, spec.output.cols))


def _mixture(root: nn.Module, spec: Mixture, layers: Layers, plan: Plan) -> Function:
    router, experts = spec.router, DeviceExperts(root.get_submodule(spec.experts.path), spec.experts, layers, plan)
    weight, bias = (tensor_at(root, f"{router.linear.path}.{name}") for name in ("weight", "bias"))
    correction = tensor_at(root, router.correction) if router.correction else None
    mlp = _mlp(root, spec.shared, layers) if spec.shared else None
    gate = _projection(root, [spec.shared_gate]) if spec.shared_gate else None
    dtype = torch.float32 if router.sigmoid else weight.dtype  # as those families do

    def shared(x: Tensor) -> Tensor:
        assert mlp is not None
        return mlp(x) * gate(x).sigmoid() if gate else mlp(x)

    def run(x: Tensor) -> Tensor:
        routing = layers.route(linear(x.to(dtype), weight.to(dtype), bias), router, correction)
        return experts.run(x, routing, partial(shared, x) if mlp else None)

    return run


def _call_opaque(module: nn.Module, x: Tensor) -> Tensor:
    y = module(x[:, None])
    return (y[0] if isinstance(y, tuple) else y).view(x.shape)  # type: ignore[no-any-return]


def _projection(root: nn.Module, linears: Sequence[Linear]) -> Function:
    """Their results side by side. Neighbours in one kernel's layout share a launch, and other modules are called."""

    def kind(run: tuple[Any, Tensor | None]) -> object:
        weight, bias = run
        return (weight.kernel, weight.scheme, bias is None) if isinstance(weight, DeviceWeight) else weight

    parts: list[Function] = []
    for key, runs in groupby((run for each in linears for run in _runs(root.get_submodule(each.path))), kind):
        weights, biases = zip(*runs, strict=True)
        parts.append(key if isinstance(key, nn.Module) else partial(multiply_all, weights=weights, biases=biases))
    return parts[0] if len(parts) == 1 else lambda x: torch.cat([part(x) for part in parts], 1)


def _runs(module: Any) -> list[tuple[Any, Tensor | None]]:
    """Its runs of rows, each with its bias; or the module itself, if it does more than multiply by those."""
    plain = type(module) is nn.Linear and isinstance(module.weight, WeightTensor) and not module.weight.flipped
    matrix = module.weight.matrix if plain else None
    matrix = matrix.inner if isinstance(matrix, TensorParallelMatrix) and matrix.opens else matrix
    if not isinstance(matrix, DeviceMatrix) or matrix.adapter or not matrix.param.scheme:
        return [(module, None)]
    runs = matrix.runs[None]
    biases = [None] * len(runs) if module.bias is None else module.bias.detach().split([run.shape[0] for run in runs])
    return list(zip(runs, biases, strict=True))


def _angles(model: Any, kind: str | None, form: str | None, plan: Plan, rope: LongRope) -> tuple[Tensor, bool]:
    """[2, rows, pairs] cosines and sines, in the rows that `angle_row` gives, and whether they are within 1."""
    rotary, like = model.get_submodule(ROTARY), torch.empty(0, dtype=model.dtype, device=plan.accelerators[0].name)
    lengths, table, row, largest = [*filter(None, [rope.switch]), plan.workload.context], None, 0, 0.0
    for length in lengths:
        for positions in torch.arange(length).split(TABLE_POSITIONS):
            with rope.within(length):
                both = torch.cat(rotary(like, positions[None].to(like.device), *[kind] * bool(kind)))
            both = both if form == "short" else both[..., ::2] if form == "repeated" else both.chunk(2, -1)[0]
            table = both.new_empty(2, sum(lengths), both.shape[-1]) if table is None else table
            table[:, row : (row := row + len(positions))] = both
            largest = max(largest, float(both.abs().max()))
    assert table is not None
    return table, largest <= 1


def _norm_weights(root: nn.Module, spec: Norm) -> NormWeights:
    return NormWeights(spec, tensor_at(root, f"{spec.path}.weight"), tensor_at(root, f"{spec.path}.bias"))
