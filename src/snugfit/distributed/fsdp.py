"""Matrices sharded among replicas by FSDP2, packed or not.

FSDP2 manages parameters, and a model's matrices are stand-ins. So each block has a holder beside it, whose parameters
are the matrices' bytes and whose forward runs the block.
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
from snugfit.kernels.device import CHANNELS, DeviceWeight
from snugfit.kernels.dispatch import Slab
from snugfit.modeling.block_io import detach_carried
from snugfit.modeling.skeleton import Model
from snugfit.planner.memory import slot_bytes
from snugfit.quant.packed import PackedWeight
from snugfit.spec.anatomy import OUTER, Param
from snugfit.spec.mesh import MAX_RANKS
from snugfit.spec.plan import Plan
from snugfit.spec.scheme import TILE_ROWS
from snugfit.spec.sizes import ceil_div, round_up
from snugfit.system.host import allocate
from snugfit.weights.trainable import TrainableMatrix, add_at


class _Holder(nn.Module):
    def forward(self, work: Callable[..., Any], *tensors: Tensor) -> Any:
        return work(*tensors)

    def open_gradients(self) -> None:
        """Every replica must reduce the same tensors, whatever its examples used."""
        for parameter in self.parameters(recurse=False):
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)


class Shards:
    """A matrix is sharded by rows, or if it is packed by tiles, through all its experts."""

    def __init__(self, plan: Plan, groups: Groups, dtype: torch.dtype | None, trained: Set[str]) -> None:
        """With a `dtype`, matrices are held in it and not as they are stored."""
        assert groups.devices is not None
        self._groups, self._tile_weights = groups, plan.accelerators[0].tile_weights if plan.accelerators else 0
        self._root: Any = _Holder()
        self._holders: dict[str, Any] = {OUTER: self._root}
        self.matrices: dict[str, ShardedMatrix] = {}
        for index, param in enumerate(plan.anatomy.matrices):
            if param.unit not in self._holders:
                self._root.add_module(f"unit{index}", self._holders.setdefault(param.unit, _Holder()))
            holder, keys = self._holders[param.unit], dict[str, str]()
            for part, (shape, kind) in self._shapes(param, dtype).items():
                values = torch.empty(shape, dtype=kind, device="meta")
                holder.register_parameter(
                    keys.setdefault(part, f"{part}{index}"), nn.Parameter(values, param.name in trained)
                )
            self.matrices[param.name] = ShardedMatrix(param, param.name in trained, holder, keys, self._tile_weights)
        policy = MixedPrecisionPolicy(reduce_dtype=torch.float32, cast_forward_inputs=False)
        for holder in reversed(self._holders.values()):
            fully_shard(
                holder, mesh=groups.devices["dp"], reshard_after_forward=holder is not self._root, mp_policy=policy
            )
            holder.set_gradient_divide_factor(1.0)  # the loss is a mean already
            holder.set_force_sum_reduction_for_comms(True)
        self._root.to_empty(device=groups.device)
        self._sharded = {
            name: {part: getattr(m.holder, key) for part, key in m.keys.items()} for name, m in self.matrices.items()
        }

    def _shapes(self, param: Param, dtype: torch.dtype | None) -> dict[str, tuple[tuple[int, int], torch.dtype]]:
        """Packed bytes go as float32, which every collective takes. They are only ever copied."""
        count = round_up(_units(param) * (param.experts or 1), self._groups.mesh.dp)
        if param.scheme is None:
            return {"values": ((count, param.cols), dtype or getattr(torch, param.dtype))}
        tile = param.scheme.layouts(TILE_ROWS, param.cols)
        return {part: ((count, layout.nbytes // 4), torch.float32) for part, layout in tile.items() if part != CHANNELS}

    def own(self, param: Param) -> tuple[range, dict[str, Tensor]]:
        """Which rows or tiles this replica has, and its tensors for them."""
        local = {part: tensor.detach().to_local() for part, tensor in self._sharded[param.name].items()}
        count = len(next(iter(local.values())))
        start = self._groups.place.replica * count
        return range(start, max(min(start + count, _units(param) * (param.experts or 1)), start)), local

    def load(self, param: Param, weights: Store | Checkpoint) -> None:
        """A frozen matrix. Each replica reads its own shard."""
        (span, local), units, rows = self.own(param), _units(param), TILE_ROWS if param.scheme else 1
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
        for each in param.each_expert() if param.scheme and param.scheme.channel_scales else ():
            first = weights.read_slab(param, each, 0, min(TILE_ROWS, param.rows), staging)
            assert isinstance(first, PackedWeight)
            self.matrices[param.name].channels[each] = first.parts()[CHANNELS].to(self._groups.device, copy=True)

    def wrap(self, model: Model) -> None:
        for name, holder in self._holders.items():
            if name != OUTER:
                block = model.get_submodule(name)
                vars(block)["forward"] = partial(_through, holder, block.forward)

    def around(self, work: Callable[[], Tensor]) -> Tensor:
        """Runs a forward pass. The embedding and the head stay whole until its backward pass, or until `release`."""
        result: Tensor = self._root(work)
        if torch.is_grad_enabled():
            self._root.open_gradients()
        return result

    def release(self) -> None:
        self._root.reshard()

    def gradients(self) -> Iterator[tuple[str, Tensor]]:
        """Takes away the shards of gradient that backward passes have left."""
        for name, parts in self._sharded.items():
            for parameter in parts.values():
                if parameter.grad is not None:
                    gradient, parameter.grad = parameter.grad.to_local(), None
                    yield name, gradient


def _units(param: Param) -> int:
    return ceil_div(param.rows, TILE_ROWS) if param.scheme else param.rows


def runs(span: range, rows: int, step: int) -> Iterator[tuple[int, int, int]]:
    """A `span` of a stack of matrices with `rows` each, as the expert, start and stop of runs within one."""
    at = span.start
    while at < span.stop:
        expert, start = divmod(at, rows)
        count = min(step, rows - start, span.stop - at)
        yield expert, start, start + count
        at += count


def _through(holder: nn.Module, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    own, run = detach_carried(real, args, kwargs)
    return holder(run, *own)


class ShardedMatrix(TrainableMatrix):
    """Usable while its holder is whole."""

    def __init__(self, param: Param, learns: bool, holder: _Holder, keys: Mapping[str, str], tile_weights: int) -> None:
        super().__init__(param, learns)
        self.holder, self.keys, self._tile_weights = holder, keys, tile_weights
        self.channels: dict[int | None, Tensor] = {}

    def slabs(self, expert: int | None) -> Iterator[Slab]:
        whole = self._whole(expert)
        for start, stop in self.param.slabs():
            yield whole[start:stop] if isinstance(whole, Tensor) else whole.slab(start, stop)

    def rows(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        return dispatch.dense(self._whole(None), dtype, ids)

    def add_outer(self, left: Tensor, right: Tensor, expert: int | None) -> None:
        total = self._gradient(expert)
        total.addmm_(left.T.to(total.dtype), right.to(total.dtype))

    def add_rows(self, ids: Tensor, rows: Tensor) -> None:
        add_at(self._gradient(None), ids, rows)

    def _span(self, expert: int | None) -> slice:
        return slice((expert or 0) * _units(self.param), ((expert or 0) + 1) * _units(self.param))

    def _gradient(self, expert: int | None) -> Tensor:
        self.holder.open_gradients()
        gradient: Tensor = getattr(self.holder, self.keys["values"]).grad[self._span(expert)]
        return gradient

    def _whole(self, expert: int | None) -> Slab:
        param = self.param
        held = {part: getattr(self.holder, key).detach()[self._span(expert)] for part, key in self.keys.items()}
        if param.scheme is None:
            values: Tensor = held["values"]
            return values
        layouts = param.scheme.layouts(param.rows, param.cols)
        parts = {
            part: each.view(getattr(torch, layouts[part].dtype)).view(layouts[part].shape)
            for part, each in held.items()
        }
        parts |= {CHANNELS: self.channels[expert]} if self.channels else {}
        if parts["codes"].is_cpu:
            return PackedWeight(param.scheme, param.rows, param.cols, **parts)
        kernel = backend_for(parts["codes"].device).portable
        return DeviceWeight(
            kernel, param.scheme, param.rows, param.cols, getattr(torch, param.dtype), parts, self._tile_weights
        )
