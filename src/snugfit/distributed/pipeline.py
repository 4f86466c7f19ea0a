"""Pipeline parallelism for training: runs a step's micro-batches on torch's 1F1B schedule."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.nn.functional import pad

from snugfit.distributed.groups import Groups
from snugfit.spec.errors import SnugfitError

# (micro-batch index, input or None on the first stage) -> hidden states, or the loss on the last stage.
Forward = Callable[[int, Tensor | None], Tensor]


def run_pipeline(forward: Forward, shapes: Sequence[torch.Size], dtype: torch.dtype, groups: Groups) -> None:
    """`shapes` are those of each micro-batch's hidden states. Backward passes run if gradients are enabled.

    The schedule needs one shape, so hidden states are sent flat and padded, and reshaped on arrival.
    """
    index, count, size = groups.place.stage, groups.mesh.pp, max(shape.numel() for shape in shapes)
    first, last = index == 0, index == count - 1
    hidden_spec = torch.empty(size, dtype=dtype, device="meta", requires_grad=True)
    end_specs = torch.empty(1, device="meta"), torch.empty((), device="meta", requires_grad=True)
    module = _Stage(forward, enumerate(shapes), size, first, last)
    stage = PipelineStage(
        module,
        index,
        count,
        groups.device,
        end_specs[0] if first else hidden_spec,
        end_specs[1] if last else hidden_spec,
        group=groups.group("pp"),
    )
    dummy_batch = torch.zeros(len(shapes), device=groups.device)  # the schedule splits it into micro-batches
    try:
        if torch.is_grad_enabled():
            schedule = Schedule1F1B(stage, len(shapes), lambda loss, _: loss, scale_grads=False)
            schedule.step(*[dummy_batch] * first, target=dummy_batch if last else None, return_outputs=False)
        else:
            ScheduleGPipe(stage, len(shapes), scale_grads=False).step(*[dummy_batch] * first, return_outputs=False)
    except RuntimeError as error:  # the stage wraps every error in a long one of its own
        raise error.__cause__ if isinstance(error.__cause__, SnugfitError | RuntimeError) else error from None


class _Stage(nn.Module):
    def __init__(
        self, forward: Forward, shapes: Iterator[tuple[int, torch.Size]], size: int, first: bool, last: bool
    ) -> None:
        super().__init__()
        self._forward, self._shapes, self._size, self._first, self._last = forward, shapes, size, first, last

    def forward(self, flat: Tensor) -> Tensor:
        number, shape = next(self._shapes)
        result = self._forward(number, None if self._first else flat[: shape.numel()].view(shape).clone())
        result = result if self._last else pad(result.flatten(), (0, self._size - result.numel()))
        return result if result.requires_grad else result.requires_grad_(torch.is_grad_enabled())
