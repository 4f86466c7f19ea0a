"""What a captured decode step runs."""

from torch import Tensor

from snugfit.runners.device_step import DeviceStep
from snugfit.runners.recurrent_states import RecurrentStates


class DeviceForward:
    """Computes a step's logits without waiting for the device, other than through backends/graphs.py."""

    name: str
    states: RecurrentStates
    longest_span = 1  # tokens of one sequence in a step
    any_width = False  # a step costs no more for a `width` that is larger than it needs

    def __call__(self, step: DeviceStep) -> Tensor:
        """[tokens, vocabulary]. Calling it again, once the states are loaded again, gives the same."""
        raise NotImplementedError
