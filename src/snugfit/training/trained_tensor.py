"""One trained tensor's master weights, gradient and optimizer state, and the matrix that computes from them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from snugfit.distributed.groups import Axis
from snugfit.kernels.dispatch import Slab
from snugfit.offload.staging import StagingBuffers
from snugfit.offload.values import Values
from snugfit.spec.anatomy import Param
from snugfit.spec.training import STATE_BYTES
from snugfit.system.host import allocate, multiplies_fast
from snugfit.weights.trainable import TrainableMatrix, add_at


class Buffers:
    """Host buffers for one piece of each kind of state that is read from disk. Unused ones take no pages."""

    def __init__(self, count: int) -> None:
        self.weights, self.gradient, self.mean, self.variance = (
            allocate(count * STATE_BYTES).view(torch.float32) for _ in range(4)
        )


class Box(NamedTuple):
    """Part of a tensor seen as a matrix: a stack's experts lie one above another, and anything else is a column."""

    top: int
    left: int
    rows: int
    cols: int


@dataclass(frozen=True)
class Shard:
    """What this rank has of a tensor."""

    shape: tuple[int, int]  # of the whole, seen as a matrix
    boxes: list[Box]  # one for each piece, in the order that they are held
    reduce_axes: tuple[Axis, ...] = ()  # the mesh axes along which its gradient is all-reduced
    owned: bool = True  # of the ranks that hold this shard, this one counts it in the norm and saves it


@dataclass(eq=False)
class TrainedTensor:
    """Everything is flat. A matrix is laid out as [experts, rows, cols], whichever way the model holds it."""

    name: str
    shard: Shard
    buffers: Buffers
    weights: Values
    gradient: Values | None  # None if it is frozen
    moments: tuple[Values, ...]  # the running mean and variance
    copy: Tensor | None = None  # of the weights, in the dtype that is computed in
    staging: StagingBuffers | None = None  # to its accelerator, if any of its state is offloaded
    decays: bool = False
    steps: int = 0
    # By the start of each piece that has a gradient in this step: its sum of squares, if that is known.
    summed: dict[int, Tensor | None] = field(default_factory=dict)
    in_flight: bool = False  # its gradient is being all-reduced
    update: Callable[[], None] | None = None  # the deferred optimizer step, to run before the weights are used

    def apply_deferred(self) -> None:
        if self.update:
            update, self.update = self.update, None
            update()

    @cached_property
    def pieces(self) -> list[slice]:
        ends = accumulate((box.rows * box.cols for box in self.shard.boxes), initial=0)
        return [slice(start, stop) for start, stop in pairwise(ends)]

    def set_weights(self, piece: slice, values: Tensor) -> None:
        self.weights.write(piece, values)
        if self.copy is not None:
            # A plain copy from the host would wait for the device's work, and leave it idle during the next update.
            sent = self.staging.upload(values, self.copy.dtype) if self.staging and values.is_cpu else values
            self.copy[piece].copy_(sent.to(self.copy.dtype))

    def read_gradient(self, piece: slice) -> Tensor:
        assert self.gradient is not None
        if piece.start in self.summed:
            return self.gradient.read(piece, self.buffers.gradient)
        held = self.gradient.tensor
        return (self.buffers.gradient[: piece.stop - piece.start] if held is None else held[piece]).zero_()

    @contextmanager
    def summing(self, piece: slice) -> Iterator[Tensor]:
        """Yields that piece of the gradient, to add to in place."""
        assert self.gradient is not None
        assert not self.in_flight, "a gradient was sent before it was complete"
        total = self.read_gradient(piece)
        yield total
        self.gradient.write(piece, total)
        # Computed now, to avoid reading the piece from disk again for the norm.
        self.summed[piece.start] = torch.dot(total, total) if self.gradient.tensor is None else None

    def add_gradient(self, piece: slice, addend: Tensor) -> None:
        with self.summing(piece) as total:
            total += addend.flatten().to(total.device)

    def squares(self) -> list[Tensor]:
        found = []
        for piece in self.pieces:
            if piece.start in self.summed:
                known = self.summed[piece.start]
                found.append(torch.dot(values := self.read_gradient(piece), values) if known is None else known)
        return found

    def add_all(self, gradient: Tensor) -> None:
        flat = gradient.flatten()
        for piece in self.pieces:
            self.add_gradient(piece, flat[piece])

    def collect(self, leaf: Tensor) -> None:
        """Takes over the gradient that autograd has left on an ordinary tensor."""
        assert leaf.grad is not None
        self.add_all(leaf.grad)
        leaf.grad = None


class TrainedMatrix(TrainableMatrix):
    def __init__(self, param: Param, trained: TrainedTensor, dtype: torch.dtype) -> None:
        super().__init__(param, learns=trained.gradient is not None)
        self.trained, self._dtype, self._staging = trained, dtype, trained.staging

    def slabs(self, expert: int | None) -> Iterator[Slab]:
        trained, pieces = self.trained, [piece for piece, _ in self._pieces(expert)]
        trained.apply_deferred()
        for piece, following in zip(pieces, [*pieces[1:], None], strict=True):
            if trained.copy is not None:
                yield trained.copy[piece].view(-1, self.param.cols)
                continue
            if following:
                trained.weights.prefetch(following)
            values = trained.weights.read(piece, trained.buffers.weights)
            if self._staging and values.is_cpu:
                values = self._staging.upload(values, self._dtype)
            yield values.view(-1, self.param.cols)

    def rows(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        trained, cols = self.trained, self.param.cols
        trained.apply_deferred()
        held = trained.weights.tensor if trained.copy is None else trained.copy
        if held is not None:
            return held.view(-1, cols)[ids.to(held.device)].to(dtype).to(ids.device)
        distinct, places = ids.cpu().unique(return_inverse=True)
        found = torch.empty(len(distinct), cols, dtype=torch.float32)
        for row, target in zip(distinct.tolist(), found, strict=True):
            trained.weights.read(slice(row * cols, (row + 1) * cols), target)
        return found.to(dtype)[places].to(ids.device)

    def add_outer(self, left: Tensor, right: Tensor, expert: int | None) -> None:
        trained = self.trained
        assert trained.gradient is not None
        remote = not left.is_cpu and (trained.gradient.tensor is None or trained.gradient.tensor.is_cpu)
        dtype = torch.float32 if left.is_cpu and not multiplies_fast(left.dtype) else left.dtype
        right = right.to(dtype)
        for piece, rows in self._pieces(expert):
            part = left[:, rows].T.to(dtype)
            if remote:
                assert self._staging is not None
                self._staging.download(part @ right, partial(trained.add_gradient, piece))
            elif dtype == torch.float32:
                with trained.summing(piece) as total:
                    total.view(-1, self.param.cols).addmm_(part, right)
            else:
                trained.add_gradient(piece, part @ right)

    def add_rows(self, ids: Tensor, rows: Tensor) -> None:
        assert self.trained.gradient is not None
        held, ids = self.trained.gradient.tensor, ids.cpu()
        rows = rows.to("cpu" if held is None else held.device)
        for piece, span in self._pieces(None):
            (places,) = torch.where((span.start <= ids) & (ids < span.stop))
            if not len(places):
                continue
            index, addend = (ids[places] - span.start).to(rows.device), rows[places.to(rows.device)].float()
            with self.trained.summing(piece) as total:
                add_at(total.view(-1, self.param.cols), index, addend)

    def _pieces(self, expert: int | None) -> Iterator[tuple[slice, slice]]:
        """The pieces of one matrix, each with its rows."""
        param, count = self.param, len(self.trained.pieces) // (self.param.experts or 1)
        first, top = (expert or 0) * count, (expert or 0) * param.rows
        for piece in self.trained.pieces[first : first + count]:
            yield piece, slice(piece.start // param.cols - top, piece.stop // param.cols - top)
