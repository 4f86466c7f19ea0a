"""Fully sharded data parallelism (FSDP2, as in ZeRO-3) for packed and dense matrices.

FSDP2 manages parameters, but a model's matrices are `WeightTensor`s. So each block gets an FSDP unit of its own,
whose parameters are the matrices' bytes and whose forward runs the block.
"""

from collections.abc import Callable, Iterator, Mapping, Set
from functools import partial
from typing import Any
from zlib import crc32

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from snugfit.backends.registry import backend_for
from snugfit.distributed.groups import Groups
from snugfit.formats.huggingface.reader import Checkpoint
from snugfit.formats.stored.reader import Store
from snugfit.kernels import dispatch
from snugfit.kernels.device import DeviceWeight
from snugfit.kernels.dispatch import Slab
from snugfit.modeling.block_io import detach_carried
from snugfit.modeling.skeleton import Model
from snugfit.planner.memory import slot_bytes
from snugfit.quant.packed import PackedWeight
from snugfit.spec.anatomy import OUTER, Param
from snugfit.spec.mesh import MAX_RANKS
from snugfit.spec.plan import Plan
from snugfit.spec.scheme import COLUMN_PARTS, TILE_ROWS
from snugfit.spec.sizes import ceil_div, round_up
from snugfit.system.host import allocate
from snugfit.weights.trainable import TrainableMatrix, add_at


class _FsdpUnit(nn.Module):
    def forward(self, work: Callable[..., Any], *tensors: Tensor) -> Any:
        return work(*tensors)

    def ensure_gradients(self) -> None:
        """Allocates zero gradients: every replica must reduce the same tensors, whichever its examples used."""
        for parameter in self.parameters(recurse=False):
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)


class Shards:
    """All FSDP units of a model. A matrix is sharded by rows, or by tiles if it is packed, across its experts."""

    def __init__(self, plan: Plan, groups: Groups, dtype: torch.dtype | None, trained: Set[str]) -> None:
        """With a `dtype`, matrices are held in it and not as they are stored."""
        assert groups.devices is not None
        self._groups, self._tile_weights = groups, plan.accelerators[0].tile_weights if plan.accelerators else 0
        self._root: Any = _FsdpUnit()
        self._units: dict[str, Any] = {OUTER: self._root}
        self.matrices: dict[str, ShardedMatrix] = {}
        for index, param in enumerate(plan.anatomy.matrices):
            if param.unit not in self._units:
                self._root.add_module(f"unit{index}", self._units.setdefault(param.unit, _FsdpUnit()))
            unit, keys = self._units[param.unit], dict[str, str]()
            for part, (shape, kind) in self._shapes(param, dtype).items():
                values = torch.empty(shape, dtype=kind, device="meta")
                unit.register_parameter(
                    keys.setdefault(part, f"{part}{index}"), nn.Parameter(values, param.name in trained)
                )
            self.matrices[param.name] = ShardedMatrix(param, param.name in trained, unit, keys, self._tile_weights)
        policy = MixedPrecisionPolicy(reduce_dtype=torch.float32, cast_forward_inputs=False)
        for unit in reversed(self._units.values()):
            fully_shard(unit, mesh=groups.devices["dp"], reshard_after_forward=unit is not self._root, mp_policy=policy)
            unit.set_gradient_divide_factor(1.0)  # the loss is a mean already
            unit.set_force_sum_reduction_for_comms(True)
        self._root.to_empty(device=groups.device)
        self._sharded = {
            name: {part: getattr(m.unit, key) for part, key in m.keys.items()} for name, m in self.matrices.items()
        }

    def _shapes(self, param: Param, dtype: torch.dtype | None) -> dict[str, tuple[tuple[int, int], torch.dtype]]:
        """Packed bytes are viewed as float32, which every collective supports. They are only ever copied."""
        count = round_up(_dim0(param) * (param.experts or 1), self._groups.mesh.dp)
        if param.scheme is None:
            return {"values": ((count, param.cols), dtype or getattr(torch, param.dtype))}
        tile = param.scheme.layouts(TILE_ROWS, param.cols)
        return {
            part: ((count, layout.nbytes // 4), torch.float32)
            for part, layout in tile.items()
            if part not in COLUMN_PARTS
        }

    def local_shard(self, param: Param) -> tuple[range, dict[str, Tensor]]:
        """The rows or tiles in this replica's shard, and its local tensors for them."""
        local = {part: tensor.detach().to_local() for part, tensor in self._sharded[param.name].items()}
        count = len(next(iter(local.values())))
        start = self._groups.place.replica * count
        return range(start, max(min(start + count, _dim0(param) * (param.experts or 1)), start)), local

    def load(self, param: Param, weights: Store | Checkpoint) -> None:
        """Loads a frozen matrix. Each replica reads its own shard."""
        (span, local), units, rows = (self.local_shard(param), _dim0(param), TILE_ROWS if param.scheme else 1)
        staging, step = allocate(slot_bytes([param])), ceil_div(param.slab_rows(), rows)
        replicas = self._groups.mesh.dp  # a checksum covers a whole matrix, so they take turns to verify
        if (
            isinstance(weights, Store)
            and crc32(param.name.encode()) // MAX_RANKS % replicas == self._groups.place.replica
        ):
            weights.verify(param)
        for expert, start, stop in runs(span, units, step):
            slab = weights.read_slab(
                param, expert if param.experts else None, start * rows, min(stop * rows, param.rows), staging
            )
            parts = slab.parts() if isinstance(slab, PackedWeight) else {"values": slab}
            at = expert * units + start - span.start
            for part, target in local.items():
                target[at : at + stop - start].copy_(parts[part].flatten(1).view(target.dtype))
        for each in param.each_expert() if param.scheme and param.scheme.column_part else ():
            first = weights.read_slab(param, each, 0, min(TILE_ROWS, param.rows), staging)
            assert isinstance(first, PackedWeight)
            self.matrices[param.name].channels[each] = first.parts()[first.scheme.column_part or ""].to(
                self._groups.device, copy=True
            )

    def wrap(self, model: Model) -> None:
        for name, unit in self._units.items():
            if name != OUTER:
                block = model.get_submodule(name)
                vars(block)["forward"] = partial(_forward_in_unit, unit, block.forward)

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        """Runs a forward pass. The embedding and the head stay gathered until its backward pass, or `reshard`."""
        result: Tensor = self._root(work)
        if torch.is_grad_enabled():
            self._root.ensure_gradients()
        return result

    def reshard(self) -> None:
        self._root.reshard()

    def gradients(self) -> Iterator[tuple[str, Tensor]]:
        """Yields and clears the gradient shards that backward passes have left."""
        for name, parts in self._sharded.items():
            for parameter in parts.values():
                if parameter.grad is not None:
                    gradient, parameter.grad = parameter.grad.to_local(), None
                    yield name, gradient


def _dim0(param: Param) -> int:
    """The size of the sharded dimension for one matrix: its rows, or its tiles if it is packed."""
    return ceil_div(param.rows, TILE_ROWS) if param.scheme else param.rows


def runs(span: range, rows: int, step: int) -> Iterator[tuple[int, int, int]]:
    """Splits a `span` of stacked matrices, of `rows` each, into (expert, start, stop) runs of at most `step`."""
    at = span.start
    while at < span.stop:
        expert, start = divmod(at, rows)
        count = min(step, rows - start, span.stop - at)
        yield expert, start, start + count
        at += count


def _forward_in_unit(unit: nn.Module, block_forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    own, run = detach_carried(block_forward, args, kwargs)
    return unit(run, *own)


class ShardedMatrix(TrainableMatrix):
    """Usable only while its FSDP unit is all-gathered."""

    def __init__(self, param: Param, learns: bool, unit: _FsdpUnit, keys: Mapping[str, str], tile_weights: int) -> None:
        super().__init__(param, learns)
        self.unit, self.keys, self._tile_weights = unit, keys, tile_weights
        self.channels: dict[int | None, Tensor] = {}

    def slabs(self, expert: int | None) -> Iterator[Slab]:
        whole = self._gathered(expert)
        for start, stop in self.param.slabs():
            yield whole[start:stop] if isinstance(whole, Tensor) else whole.slab(start, stop)

    def rows(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        return dispatch.dense(self._gathered(None), dtype, ids)

    def add_outer(self, left: Tensor, right: Tensor, expert: int | None) -> None:
        total = self._gradient(expert)
        total.addmm_(left.T.to(total.dtype), right.to(total.dtype))

    def add_rows(self, ids: Tensor, rows: Tensor) -> None:
        add_at(self._gradient(None), ids, rows)

    def _span(self, expert: int | None) -> slice:
        return slice((expert or 0) * _dim0(self.param), ((expert or 0) + 1) * _dim0(self.param))

    def _gradient(self, expert: int | None) -> Tensor:
        self.unit.ensure_gradients()
        gradient: Tensor = getattr(self.unit, self.keys["values"]).grad[self._span(expert)]
        return gradient

    def _gathered(self, expert: int | None) -> Slab:
        param = self.param
        held = {part: getattr(self.unit, key).detach()[self._span(expert)] for part, key in self.keys.items()}
        if param.scheme is None:
            values: Tensor = held["values"]
            return values
        layouts = param.scheme.layouts(param.rows, param.cols)
        parts = {
            part: each.view(getattr(torch, layouts[part].dtype)).view(layouts[part].shape)
            for part, each in held.items()
        }
        parts |= {param.scheme.column_part: self.channels[expert]} if param.scheme.column_part else {}
        if parts["codes"].is_cpu:
            return PackedWeight(param.scheme, param.rows, param.cols, **parts)
        device, dtype = parts["codes"].device, getattr(torch, param.dtype)
        backend = backend_for(device)
        fast = (k for k in backend.fast_kernels(device) if not k.repacks and k.accepts(param.scheme, param.cols, dtype))
        kernel = next(fast, backend.portable)
        return DeviceWeight(kernel, param.scheme, param.rows, param.cols, dtype, parts, self._tile_weights)
