"""AdamW with offloaded optimizer state (as in ZeRO-Offload), updated a piece at a time.

Clipping needs the whole gradient, so nothing can be updated during the backward pass. A matrix's update is
deferred to the next forward pass, just before its use. By then its state has been prefetched, and an accelerator is
still busy with the blocks before it.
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
AHEAD_WEIGHTS = 2**24  # whose state is being prefetched from disk


class Optimizer:
    """`matrices` are in order of use. No hook precedes the use of the `others`, so their update is not deferred."""

    def __init__(
        self,
        matrices: Sequence[TrainedTensor],
        others: Sequence[TrainedTensor],
        staging_buffers: Sequence[StagingBuffers],
        groups: Groups,
        overlapped: Sequence[TrainedTensor] = (),
    ) -> None:
        """The `overlapped` tensors' gradients are summed over the replicas already when the backward pass ends."""
        self._reduced = {(trained, "dp") for trained in overlapped}
        self.tensors = [trained for trained in (*others, *matrices) if trained.gradient is not None]
        self.by_name = {trained.name: trained for trained in self.tensors}
        self._others, self._staging_buffers, self._groups = others, staging_buffers, groups
        self._unread: deque[tuple[TrainedTensor, slice]] = deque()
        self._prefetched = 0  # weights prefetched and not yet updated

    def reduce_gradients(self) -> float:
        """All-reduces the gradients that several ranks hold parts of. Returns the global gradient norm."""
        self._drain()
        for axis in AXES:
            due = (t for t in self.tensors if axis in t.shard.reduce_axes and (t, axis) not in self._reduced)
            shared = sorted(due, key=attrgetter("name"))
            if not shared:
                continue
            used = self._groups.all_reduce(torch.tensor([float(bool(t.summed)) for t in shared]), axis).tolist()
            self._all_reduce_buckets([(t, piece) for t in compress(shared, used) for piece in t.pieces], axis)
        squares: dict[torch.device, list[Tensor]] = defaultdict(list)
        for trained in self.tensors:
            for square in trained.squares() if trained.shard.owned else ():
                squares[square.device].append(square)
        values = [value for each in squares.values() for value in torch.stack(each).tolist()]
        (summed,) = self._groups.totals([math.fsum(values) if all(map(math.isfinite, values)) else math.inf])
        return math.sqrt(summed)

    def _all_reduce_buckets(self, pieces: list[tuple[TrainedTensor, slice]], axis: Axis) -> None:
        """Buckets small pieces, since each collective has a fixed cost. A bucket fits in the update's scratch."""
        while pieces:
            room = max(2 * len(pieces[0][0].buffers.gradient), HOST_BUCKET_WEIGHTS * (self._groups.device == CPU))
            ends = [*takewhile(room.__ge__, accumulate((piece.stop - piece.start for _, piece in pieces), initial=0))]
            bucket = torch.empty(ends[-1], dtype=torch.float32, device=self._groups.device)
            parts, pieces = [*zip(pieces, pairwise(ends), strict=False)], pieces[len(ends) - 1 :]
            for (trained, piece), (start, stop) in parts:
                bucket[start:stop].copy_(trained.read_gradient(piece))
            self._groups.all_reduce(bucket, axis)
            for (trained, piece), (start, stop) in parts:
                with trained.summing(piece) as total:
                    total.copy_(bucket[start:stop])

    def step(self, rate: float, weight_decay: float, factor: float) -> None:
        """Schedules an update with the gradient times `factor`. As in torch, a tensor without one is skipped."""
        self._drain()
        due = [trained for trained in self.tensors if trained.summed]
        self._unread, self._prefetched = deque((trained, piece) for trained in due for piece in trained.pieces), 0
        for trained in due:
            trained.update = partial(self._update, trained, rate, weight_decay * trained.decays, factor)
        for trained in self._others:
            trained.apply_deferred()
        self._prefetch(0)

    def apply_deferred(self) -> None:
        """Runs the updates that are still deferred."""
        for trained in self.tensors:
            trained.apply_deferred()

    def discard(self) -> None:
        """Drops the gradients accumulated since the last step."""
        self._drain()
        self.apply_deferred()
        for trained in self.tensors:
            trained.summed.clear()

    def _drain(self) -> None:
        for staging in self._staging_buffers:
            staging.drain()

    def _prefetch(self, done: int) -> None:
        self._prefetched -= done
        while self._unread and self._prefetched < AHEAD_WEIGHTS:
            trained, piece = self._unread.popleft()
            self._prefetched += piece.stop - piece.start
            for values in (trained.weights, trained.gradient, *trained.moments):
                assert values is not None
                values.prefetch(piece)

    @torch.no_grad()
    def _update(self, trained: TrainedTensor, rate: float, weight_decay: float, factor: float) -> None:
        """Runs AdamW on the device that holds the master weights."""
        buffers, device = trained.buffers, CPU if trained.weights.tensor is None else trained.weights.tensor.device
        fused = backend_for(device).fuses_adamw
        for piece in trained.pieces:
            self._prefetch(piece.stop - piece.start)
            weights, gradient = trained.weights.read(piece, buffers.weights), trained.read_gradient(piece).to(device)
            spare = zip(trained.moments, (buffers.mean, buffers.variance), strict=True)
            mean, variance = (values.read(piece, buffer).to(device) for values, buffer in spare)
            steps = torch.full((), trained.steps, dtype=torch.float32, device=device if fused else CPU)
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
            trained.set_weights(piece, weights)
            for values, moment in zip(trained.moments, (mean, variance), strict=True):
                values.write(piece, moment)
        trained.steps += 1
        trained.summed.clear()
