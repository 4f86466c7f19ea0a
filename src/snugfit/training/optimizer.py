"""AdamW on state that may be anywhere, a piece at a time.

Clipping needs the whole gradient, so nothing can be updated during the backward pass. A matrix is updated in the next
forward pass instead, just before it is used. By then its state has been read ahead, and an accelerator is still busy
with the blocks before it.
"""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, compress, pairwise, takewhile
from operator import attrgetter

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from snugfit.backends.registry import CPU, backend_for
from snugfit.distributed.groups import Axis, Groups
from snugfit.offload.staging import StagingBuffers
from snugfit.training.trained_tensor import TrainedTensor

BETAS, EPSILON = (0.9, 0.999), 1e-8
AXES: tuple[Axis, ...] = ("tp", "dp", "pp", "ends")
HOST_BUCKET_WEIGHTS = 2**20
AHEAD_WEIGHTS = 2**24  # whose state is on its way from disk


class Optimizer:
    """`matrices` are in order of use. Nothing sees the use of the `others` coming, so they are updated at once."""

    def __init__(
        self,
        matrices: Sequence[TrainedTensor],
        others: Sequence[TrainedTensor],
        conveyors: Sequence[StagingBuffers],
        groups: Groups,
    ) -> None:
        self.tensors = [tuned for tuned in (*others, *matrices) if tuned.gradient is not None]
        self.by_name = {tuned.name: tuned for tuned in self.tensors}
        self._others, self._conveyors, self._groups = others, conveyors, groups
        self._unread: deque[tuple[TrainedTensor, slice]] = deque()
        self._lead = 0  # weights asked for and not yet updated

    def combine(self) -> float:
        """Adds up the shares of gradient that ranks have of the same tensors. Returns the norm of it all."""
        self._drain()
        for axis in AXES:
            shared = sorted((tuned for tuned in self.tensors if axis in tuned.holding.sums), key=attrgetter("name"))
            if not shared:
                continue
            used = self._groups.add_up(torch.tensor([float(bool(tuned.summed)) for tuned in shared]), axis).tolist()
            self._add_up([(tuned, piece) for tuned in compress(shared, used) for piece in tuned.pieces], axis)
        squares: dict[torch.device, list[Tensor]] = defaultdict(list)
        for tuned in self.tensors:
            for square in tuned.squares() if tuned.holding.owned else ():
                squares[square.device].append(square)
        values = [value for each in squares.values() for value in torch.stack(each).tolist()]
        (summed,) = self._groups.totals([math.fsum(values) if all(map(math.isfinite, values)) else math.inf])
        return math.sqrt(summed)

    def _add_up(self, pieces: list[tuple[TrainedTensor, slice]], axis: Axis) -> None:
        """Small pieces go together, since each collective has a price. A bucket fits in the update's scratch."""
        while pieces:
            room = max(2 * len(pieces[0][0].buffers.gradient), HOST_BUCKET_WEIGHTS * (self._groups.device == CPU))
            ends = [*takewhile(room.__ge__, accumulate((piece.stop - piece.start for _, piece in pieces), initial=0))]
            bucket = torch.empty(ends[-1], dtype=torch.float32, device=self._groups.device)
            parts, pieces = [*zip(pieces, pairwise(ends), strict=False)], pieces[len(ends) - 1 :]
            for (tuned, piece), (start, stop) in parts:
                bucket[start:stop].copy_(tuned.read_gradient(piece))
            self._groups.add_up(bucket, axis)
            for (tuned, piece), (start, stop) in parts:
                with tuned.summing(piece) as total:
                    total.copy_(bucket[start:stop])

    def step(self, rate: float, weight_decay: float, factor: float) -> None:
        """With the gradient times `factor`. As in torch, a tensor that got none is left alone."""
        self._drain()
        due = [tuned for tuned in self.tensors if tuned.summed]
        self._unread, self._lead = deque((tuned, piece) for tuned in due for piece in tuned.pieces), 0
        for tuned in due:
            tuned.update = partial(self._update, tuned, rate, weight_decay * tuned.decays, factor)
        for tuned in self._others:
            tuned.settle()
        self._read_ahead(0)

    def settle(self) -> None:
        """Does the updates that are still due."""
        for tuned in self.tensors:
            tuned.settle()

    def discard(self) -> None:
        """Forgets the gradients since the last step."""
        self._drain()
        self.settle()
        for tuned in self.tensors:
            tuned.summed.clear()

    def _drain(self) -> None:
        for staging in self._conveyors:
            staging.drain()

    def _read_ahead(self, done: int) -> None:
        self._lead -= done
        while self._unread and self._lead < AHEAD_WEIGHTS:
            tuned, piece = self._unread.popleft()
            self._lead += piece.stop - piece.start
            for values in (tuned.weights, tuned.gradient, *tuned.moments):
                assert values is not None
                values.expect(piece)

    @torch.no_grad()
    def _update(self, tuned: TrainedTensor, rate: float, weight_decay: float, factor: float) -> None:
        """Where the weights are."""
        buffers, device = tuned.buffers, CPU if tuned.weights.tensor is None else tuned.weights.tensor.device
        fused = backend_for(device).fuses_adamw
        for piece in tuned.pieces:
            self._read_ahead(piece.stop - piece.start)
            weights, gradient = tuned.weights.read(piece, buffers.weights), tuned.read_gradient(piece).to(device)
            spare = zip(tuned.moments, (buffers.mean, buffers.variance), strict=True)
            mean, variance = (values.read(piece, buffer).to(device) for values, buffer in spare)
            steps = torch.full((), tuned.steps, dtype=torch.float32, device=device if fused else CPU)
            adamw(
                *([weights], [gradient if factor == 1 else gradient.mul_(factor)], [mean], [variance], [], [steps]),
                foreach=False,
                fused=fused,
                amsgrad=False,
                beta1=BETAS[0],
                beta2=BETAS[1],
                lr=rate,
                weight_decay=weight_decay,
                eps=EPSILON,
                maximize=False,
            )
            tuned.set_weights(piece, weights)
            for values, moment in zip(tuned.moments, (mean, variance), strict=True):
                values.write(piece, moment)
        tuned.steps += 1
        tuned.summed.clear()
