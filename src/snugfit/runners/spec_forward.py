"""A decode step on accelerators, from the model's block specs: few kernels, and none of transformers' bookkeeping."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import DynamicCache

from snugfit.backends.copies import move
from snugfit.distributed.stages import Stages
from snugfit.distributed.tensor_parallel import TensorParallelMatrix
from snugfit.kernels.device import DeviceWeight, multiply_all
from snugfit.kernels.layers import Layers, NormWeights, Tables
from snugfit.modeling.block_spec import EMBEDDING, LAYERS, ROTARY
from snugfit.modeling.longrope import LongRope
from snugfit.runners.device_experts import DeviceExperts
from snugfit.runners.device_forward import DeviceForward
from snugfit.runners.device_step import ANGLES, TOKEN, DeviceStep
from snugfit.runners.module_state import tensor_at
from snugfit.runners.recurrent_states import RecurrentStates
from snugfit.spec.blocks import MLP, Attention, BlockSpec, Linear, Mixture, ModelSpec, Norm, Opaque
from snugfit.spec.plan import Plan
from snugfit.weights.matrix import DeviceMatrix
from snugfit.weights.weight_tensor import WeightTensor

TABLE_POSITIONS = 1024  # computed at a time

Function = Callable[[Tensor], Tensor]


class SpecForward(DeviceForward):
    """It holds the weights that the model has now, so make another once those may have changed."""

    def __init__(
        self, model: Any, spec: ModelSpec, plan: Plan, rope: LongRope, stages: Stages | None, layers: Layers
    ) -> None:
        self.name, self.longest_span = f"fused {layers.name}", 1 + plan.rewind_tokens * plan.anatomy.rewinds
        self._spec, self._layers, self._first = spec, layers, torch.device(plan.accelerators[0].name)
        self.states, self._stages, devices = RecurrentStates(model, plan.workload.batch), stages, plan.block_devices
        self._blocks = {
            index: _Block(model.get_submodule(name), block, torch.device(devices[name]), layers, plan)
            for index, block in enumerate(spec.blocks)
            if (name := f"{LAYERS}.{index}") in devices  # or else another pipeline stage has it
        }
        attentions = [block.mixer for block in spec.blocks if isinstance(block.mixer, Attention)]
        self.any_width = all(layers.attends_in_place(each, plan.footprint.narrow) for each in attentions)
        self._embedding, self._head = model.get_submodule(EMBEDDING), _projection(model, [spec.head])
        self._norm = _feeding(_norm_weights(model, spec.norm), model, [spec.head])
        self._forms = [
            (kind, block.mixer.rotary) if isinstance(block.mixer, Attention) and block.mixer.rotary else None
            for kind, block in zip(spec.rotary_kinds, spec.blocks, strict=True)
        ]
        self._angles = {form: _angles(model, *form, plan, rope) for form in dict.fromkeys(filter(None, self._forms))}

    def __call__(self, step: DeviceStep) -> Tensor:
        spec, x = self._spec, self._embedding(step.inputs[TOKEN])
        x = x if spec.embedding_factor == 1 else x * spec.embedding_factor
        stream = _Stream(self._stages.enter(x) if self._stages else x, self._layers)
        angles = {form: table.index_select(1, step.inputs[ANGLES]) for form, (table, _) in self._angles.items()}
        tables: dict[object, Tables] = {}
        cache = DynamicCache()
        cache.layers = [self.states.layer(index, len(x)) for index in range(len(spec.blocks))]
        for index, block in self._blocks.items():
            stream.move(block.device)
            if (form := self._forms[index]) and (form, block.device) not in tables:
                cos, sin = move(angles[form], block.device)
                tables[form, block.device] = Tables(cos, sin, self._angles[form][1])
            block.run(stream, _Place(step, index, tables.get((form, block.device)), cache))
        stream.move(self._first)
        if self._stages:
            self._stages.leave(stream.read(None))
        logits = self._head(stream.read(self._norm))
        logits = self._stages.share(logits) if self._stages else logits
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


class _Place(NamedTuple):
    """What a block's mixer needs in one step."""

    step: DeviceStep
    layer: int
    tables: Tables | None
    recurrent_cache: DynamicCache


Mixer = Callable[[Tensor, _Place], Tensor]


class _Block:
    def __init__(self, root: nn.Module, spec: BlockSpec, device: torch.device, layers: Layers, plan: Plan) -> None:
        self.device, self._spec, self._layers = device, spec, layers
        norms = [_norm_weights(root, norm) if norm else None for norm in (*spec.mixer_norms, *spec.feed_forward_norms)]
        if isinstance(mixer := spec.mixer, Attention):
            self._mixer, norms[0] = _attention(root, mixer, layers), _feeding(norms[0], root, mixer.inputs)
        else:
            self._mixer = partial(_call_recurrent, root.get_submodule(mixer.path))
        if isinstance(part := spec.feed_forward, Opaque):
            self._feed_forward: Function = partial(_call_opaque, root.get_submodule(part.path))
        elif isinstance(part, MLP):
            self._feed_forward, norms[2] = _mlp(root, part, layers), _feeding(norms[2], root, part.inputs)
        else:
            self._feed_forward = _mixture(root, part, layers, plan)
        self._norms = norms

    def run(self, stream: _Stream, place: _Place) -> None:
        x = stream.read(self._norms[0])
        self._add(stream, self._mixer(x, place), self._norms[1])
        self._add(stream, self._feed_forward(x if self._spec.parallel else stream.read(self._norms[2])), self._norms[3])

    def _add(self, stream: _Stream, result: Tensor, norm: NormWeights | None) -> None:
        stream.add(self._layers.normalize(result, norm)[0] if norm else result, self._spec.scale)


def _attention(root: nn.Module, spec: Attention, layers: Layers) -> Mixer:
    norms = tuple(_norm_weights(root, norm) for norm in spec.norms)
    inputs, output = _projection(root, spec.inputs), _projection(root, [spec.output])
    sinks = tensor_at(root, f"{spec.path}.sinks") if spec.sinks else None

    def run(x: Tensor, place: _Place) -> Tensor:
        cache, window = place.step.caches.tensors[place.layer], place.step.window(place.layer, x.device)
        qkv, gates = inputs(x), None
        if spec.gated:
            queries, gates = qkv[:, : 2 * spec.output.cols].unflatten(1, (spec.heads, 2, -1)).unbind(2)
            qkv = torch.cat([queries, qkv[:, 2 * spec.output.cols :].unflatten(1, (-1, spec.head_size))], 1).flatten(1)
        mixed = layers.attend(layers.append(qkv, spec, norms, place.tables, cache, window), spec, cache, window, sinks)
        return output(mixed if gates is None else mixed * gates.sigmoid().flatten(1))

    return run


def _call_recurrent(module: nn.Module, x: Tensor, place: _Place) -> Tensor:
    y: Tensor = module(hidden_states=x[:, None], cache=place.recurrent_cache, attention_mask=None)
    return y.view(x.shape)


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
    parts: list[Function] = [
        weights[0] if isinstance(weights[0], nn.Module) else partial(multiply_all, weights=weights, biases=biases)
        for weights, biases in _launches(root, linears)
    ]
    return parts[0] if len(parts) == 1 else lambda x: torch.cat([part(x) for part in parts], 1)


def _feeding(norm: NormWeights | None, root: nn.Module, linears: Sequence[Linear]) -> NormWeights | None:
    """The norm, told of the first product that reads its result."""
    weights = _launches(root, linears)[0][0]
    return replace(norm, feeds=weights) if norm and isinstance(weights[0], DeviceWeight) else norm


def _launches(root: nn.Module, linears: Sequence[Linear]) -> list[tuple[Any, ...]]:
    """The weights and the biases of each."""

    def kind(run: tuple[Any, Tensor | None]) -> object:
        weight, bias = run
        return (weight.kernel, weight.scheme, bias is None) if isinstance(weight, DeviceWeight) else weight

    runs = (run for each in linears for run in _runs(root.get_submodule(each.path)))
    return [tuple(zip(*alike, strict=True)) for _, alike in groupby(runs, kind)]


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
