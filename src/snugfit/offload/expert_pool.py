"""An expert cache for mixture-of-experts (MoE) layers on disk: the most used experts stay in memory.

It serves training, unquantized experts and families with experts of their own kind. Native experts have their cache in
the kernel.
"""

import threading
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from snugfit.formats.stored.reader import buffer_bytes
from snugfit.kernels import dispatch
from snugfit.kernels.dispatch import Slab
from snugfit.offload.streamed import StreamedMatrix
from snugfit.quant.packed import PackedWeight, carve, expert_parts
from snugfit.system.forks import ForkAware
from snugfit.system.host import allocate
from snugfit.weights.matrix import Matrix

HALF_LIFE = 64  # routed tokens per expert, after which the counts are halved
MARGIN = 1.25  # how much busier an expert must be to evict another, which prevents thrashing


class ExpertPool(Matrix, ForkAware):
    """Keeps the `count` experts that the most tokens were recently routed to."""

    def __init__(self, stack: StreamedMatrix, count: int) -> None:
        super().__init__(param := stack.param)
        self._stack, self._lock = stack, threading.RLock()
        pool = replace(param, shape=(count, param.rows, param.cols), transposed=False)
        parts = carve(allocate(buffer_bytes(pool)).zero_(), pool.layouts())
        slots = [expert_parts(parts, index) for index in range(count)]
        self._free: list[PackedWeight | Tensor] = [
            PackedWeight(param.scheme, param.rows, param.cols, **slot) if param.scheme else slot["values"]
            for slot in slots
        ]
        self._kept: dict[int, PackedWeight | Tensor] = {}
        self._tokens = [0.0] * param.experts
        self.watch_forks()

    def in_child(self) -> None:
        self._lock = threading.RLock()  # a slot that was being filled is still among the free ones

    def slabs(self, expert: int | None) -> Iterator[Slab]:
        return self._stack.slabs(expert)

    def lookup(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        return self._stack.lookup(ids, dtype)

    def multiply_reversed(self, x: Tensor, expert: int | None) -> Tensor:
        return self._stack.multiply_reversed(x, expert)

    def dense(self, expert: int | None, dtype: torch.dtype) -> Tensor:
        return self._stack.dense(expert, dtype)

    def multiply(self, x: Tensor, bias: Tensor | None, expert: int | None) -> Tensor:
        kept = self._with_kept(x, bias, expert, dispatch.matmul)
        return self._stack.multiply(x, bias, expert) if kept is None else kept

    def multiply_natively(self, x: Tensor, bias: Tensor | None, expert: int | None) -> Tensor:
        kept = self._with_kept(x, bias, expert, dispatch.native_matmul)
        return self._stack.multiply_natively(x, bias, expert) if kept is None else kept

    def _with_kept(self, x: Tensor, bias: Tensor | None, expert: int | None, matmul: dispatch.Matmul) -> Tensor | None:
        assert expert is not None
        with self._lock:
            self._count(expert, x.numel() // self.param.cols)
            return matmul(x, self._kept[expert], bias) if expert in self._kept or self._admit(expert) else None

    def _count(self, expert: int, tokens: int) -> None:
        self._tokens[expert] += tokens
        if sum(self._tokens) > 2 * HALF_LIFE * self.param.experts:
            self._tokens = [count / 2 for count in self._tokens]

    def _admit(self, expert: int) -> bool:
        if not self._free:
            idlest = min(self._kept, key=self._tokens.__getitem__)
            if self._tokens[expert] <= MARGIN * self._tokens[idlest]:
                return False
            self._free.append(self._kept.pop(idlest))
        slot, start = self._free[-1], 0
        with self._stack.lock:
            for slab in self._stack.slabs(expert):
                _copy(slot, start, slab)
                start += slab.shape[0]
        self._kept[expert] = self._free.pop()
        return True


def _copy(slot: PackedWeight | Tensor, start: int, slab: Slab) -> None:
    if isinstance(slot, Tensor):
        assert isinstance(slab, Tensor)
        slot[start : start + len(slab)] = slab
        return
    assert isinstance(slab, PackedWeight)
    for name, part in slot.slab(start, start + slab.rows).parts().items():
        part.copy_(slab.parts()[name])
