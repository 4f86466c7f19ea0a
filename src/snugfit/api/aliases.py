"""The types of keywords that several functions take."""

import os
from collections.abc import Mapping, Sequence

import torch

PathLike = str | os.PathLike[str]
Devices = str | torch.device | Sequence[str | torch.device]
Columns = str | Mapping[str, str] | None
