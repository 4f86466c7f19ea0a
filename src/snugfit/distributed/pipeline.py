"""A step's passes through the stages, on torch's 1F1B schedule."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.nn.functional import pad

from snugfit.distributed.groups import Groups
from snugfit.spec.errors import SnugfitError

# Of a pass's number and its input, which the first stage has none of: its hidden states, or on the last its loss.
Forward = Callable[[int, Tensor | None], Tensor]


def run_pipeline(forward: Forward, shapes: Sequence[torch.Size], dtype: torch.dtype, groups: Groups) -> None:
    """`shapes` are those of each pass's hidden states. The backward passes run if gradients are enabled.

    The schedule wants one shape, so hidden states travel flat and padded. They are computed in their own.
    """
    index, count, size = groups.place.stage, groups.mesh.pp, max(shape.numel() for shape in shapes)
    first, last = index == 0, index == count - 1
    carried = torch.empty(size, dtype=dtype, device="meta", requires_grad=True)
    ends = torch.empty(1, device="meta"), torch.empty((), device="meta", requires_grad=True)
    module = _Stage(forward, enumerate(shapes), size, first, last)
    stage = PipelineStage(
        module,
        index,
        count,
        groups.device,
        ends[0] if first else carried,
        ends[1] if last else carried,
        group=groups.group("pp"),
    )
    tickets = torch.zeros(len(shapes), device=groups.device)  # one for each pass, which the schedule deals out
    try:
        if torch.is_grad_enabled():
            schedule = Schedule1F1B(stage, len(shapes), lambda loss, _: loss, scale_grads=False)
            schedule.step(*[tickets] * first, target=tickets if last else None, return_outputs=False)
        else:
            ScheduleGPipe(stage, len(shapes), scale_grads=False).step(*[tickets] * first, return_outputs=False)
    except RuntimeError as error:  # the stage wraps every error in a long one of its own
        raise error.__cause__ if isinstance(error.__cause__, SnugfitError | RuntimeError) else error from None


class _Stage(nn.Module):
    def __init__(
        self, forward: Forward, passes: Iterator[tuple[int, torch.Size]], size: int, first: bool, last: bool
    ) -> None:
        super().__init__()
        self._forward, self._passes, self._size, self._first, self._last = forward, passes, size, first, last

    def forward(self, flat: Tensor) -> Tensor:
        number, shape = next(self._passes)
        result = self._forward(number, None if self._first else flat[: shape.numel()].view(shape).clone())
        result = result if self._last else pad(result.flatten(), (0, self._size - result.numel()))
        return result if result.requires_grad else result.requires_grad_(torch.is_grad_enabled())
