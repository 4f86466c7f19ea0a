"""One trained tensor's state, and the matrix that computes from it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from snugfit.devices.cpu import allocate, multiplies_fast
from snugfit.kernels.dispatch import Slab
from snugfit.layers.learning import LearningMatrix
from snugfit.offload.conveyor import Conveyor
from snugfit.offload.values import Values
from snugfit.spec.anatomy import Param
from snugfit.spec.training import STATE_BYTES


class Buffers:
    """On the host, one piece of each kind for what is read from disk. Pages are taken only if they are used."""

    def __init__(self, count: int) -> None:
        self.weights, self.gradient, self.mean, self.variance = (
            allocate(count * STATE_BYTES).view(torch.float32) for _ in range(4)
        )


@dataclass(eq=False)
class Tuned:
    """Everything is flat. A matrix is laid out as [experts, rows, cols], whichever way the model holds it."""

    name: str
    shape: tuple[int, ...]
    pieces: list[slice]
    buffers: Buffers
    weights: Values
    gradient: Values | None  # None if it is frozen
    moments: tuple[Values, ...]  # the running mean and variance
    copy: Tensor | None = None  # of the weights, in the dtype that is computed in
    conveyor: Conveyor | None = None  # to its accelerator, if any of it is elsewhere
    decays: bool = False
    steps: int = 0
    # By the start of each piece that has a gradient in this step: its sum of squares, if that is known.
    summed: dict[int, Tensor | None] = field(default_factory=dict)
    update: Callable[[], None] | None = None  # that is due, and must come before the weights are used

    def settle(self) -> None:
        if self.update:
            update, self.update = self.update, None
            update()

    def pieces_of(self, expert: int | None) -> list[slice]:
        if expert is None:
            return self.pieces
        count = len(self.pieces) // self.shape[0]
        return self.pieces[expert * count : (expert + 1) * count]

    def set_weights(self, piece: slice, values: Tensor) -> None:
        self.weights.write(piece, values)
        if self.copy is not None:
            # A plain copy from the host would wait for the device's work, and leave it idle during the next update.
            sent = self.conveyor.upload(values, self.copy.dtype) if self.conveyor and values.is_cpu else values
            self.copy[piece].copy_(sent.to(self.copy.dtype))

    def read_gradient(self, piece: slice) -> Tensor:
        assert self.gradient is not None
        if piece.start in self.summed:
            return self.gradient.read(piece, self.buffers.gradient)
        held = self.gradient.tensor
        return (self.buffers.gradient[: piece.stop - piece.start] if held is None else held[piece]).zero_()

    @contextmanager
    def summing(self, piece: slice) -> Iterator[Tensor]:
        """That piece of the gradient, to add to."""
        assert self.gradient is not None
        total = self.read_gradient(piece)
        yield total
        self.gradient.write(piece, total)
        # While it is at hand, which spares reading it from disk again for the norm.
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

    def collect(self, leaf: Tensor) -> None:
        """Takes over the gradient that autograd has left on an ordinary tensor."""
        assert leaf.grad is not None
        flat, leaf.grad = leaf.grad.flatten(), None
        for piece in self.pieces:
            self.add_gradient(piece, flat[piece])


def matrix_pieces(param: Param, rows: int) -> list[slice]:
    starts = (expert * param.rows for expert in range(param.experts or 1))
    return [slice((at + a) * param.cols, (at + b) * param.cols) for at in starts for a, b in param.slabs(rows)]


class TunedMatrix(LearningMatrix):
    def __init__(self, param: Param, tuned: Tuned, dtype: torch.dtype) -> None:
        super().__init__(param, learns=tuned.gradient is not None)
        self.tuned, self._dtype, self._conveyor = tuned, dtype, tuned.conveyor

    def slabs(self, expert: int | None) -> Iterator[Slab]:
        tuned, pieces = self.tuned, self.tuned.pieces_of(expert)
        tuned.settle()
        for piece, following in zip(pieces, [*pieces[1:], None], strict=True):
            if tuned.copy is not None:
                yield tuned.copy[piece].view(-1, self.param.cols)
                continue
            if following:
                tuned.weights.expect(following)
            values = tuned.weights.read(piece, tuned.buffers.weights)
            if self._conveyor and values.is_cpu:
                values = self._conveyor.upload(values, self._dtype)
            yield values.view(-1, self.param.cols)

    def rows(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        tuned, cols = self.tuned, self.param.cols
        tuned.settle()
        held = tuned.weights.tensor if tuned.copy is None else tuned.copy
        if held is not None:
            return held.view(-1, cols)[ids.to(held.device)].to(dtype).to(ids.device)
        distinct, places = ids.cpu().unique(return_inverse=True)
        found = torch.empty(len(distinct), cols, dtype=torch.float32)
        for row, target in zip(distinct.tolist(), found, strict=True):
            tuned.weights.read(slice(row * cols, (row + 1) * cols), target)
        return found.to(dtype)[places].to(ids.device)

    def add_outer(self, left: Tensor, right: Tensor, expert: int | None) -> None:
        tuned = self.tuned
        assert tuned.gradient is not None
        remote = not left.is_cpu and (tuned.gradient.tensor is None or tuned.gradient.tensor.is_cpu)
        dtype = torch.float32 if left.is_cpu and not multiplies_fast(left.dtype) else left.dtype
        right = right.to(dtype)
        for piece, rows in self._pieces(expert):
            part = left[:, rows].T.to(dtype)
            if remote:
                assert self._conveyor is not None
                self._conveyor.download(part @ right, partial(tuned.add_gradient, piece))
            elif dtype == torch.float32:
                with tuned.summing(piece) as total:
                    total.view(-1, self.param.cols).addmm_(part, right)
            else:
                tuned.add_gradient(piece, part @ right)

    def add_rows(self, ids: Tensor, rows: Tensor) -> None:
        assert self.tuned.gradient is not None
        held, ids = self.tuned.gradient.tensor, ids.cpu()
        rows = rows.to("cpu" if held is None else held.device)
        for piece, span in self._pieces(None):
            (places,) = torch.where((span.start <= ids) & (ids < span.stop))
            if not len(places):
                continue
            index, addend = (ids[places] - span.start).to(rows.device), rows[places.to(rows.device)].float()
            with self.tuned.summing(piece) as total:
                # Each of these adds in a fixed order only on its own kind of device.
                if total.is_cpu:
                    total.view(-1, self.param.cols).index_add_(0, index, addend)
                else:
                    total.view(-1, self.param.cols).index_put_((index,), addend, accumulate=True)

    def _pieces(self, expert: int | None) -> Iterator[tuple[slice, slice]]:
        """Those of one matrix, each with its rows."""
        param, top = self.param, (expert or 0) * self.param.rows
        for piece in self.tuned.pieces_of(expert):
            yield piece, slice(piece.start // param.cols - top, piece.stop // param.cols - top)
