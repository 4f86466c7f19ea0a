"""What a training command asks for."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from snugfit.modeling.source import Source
from snugfit.spec.options import Options
from snugfit.spec.tuning import Schedule, Tuning
from snugfit.training.datasets import Datasets
from snugfit.training.loop import Routine


@dataclass(frozen=True)
class Job:
    name: str  # of the model, as the user gave it
    source: Source
    fit: Options
    tuning: Tuning
    devices: Sequence[torch.device]
    datasets: Datasets
    course: Schedule
    routine: Routine
    tensorboard: bool
    beta: float | None  # for preferences
    has_rate: bool  # the command gave the rate that `course` has
