"""One stage of a pipeline as a whole model: the blocks of other stages only pass their input on."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from snugfit.modeling.block_io import carried
from snugfit.modeling.skeleton import Model
from snugfit.spec.training import StageIO


class StageModel:
    """Set `receive` and `send` to say where hidden states come from and go."""

    receive: Callable[[Tensor], Tensor]  # takes a tensor like the one wanted
    send: Callable[[Tensor], None]

    def __init__(self, model: Model, blocks: Sequence[str], own: Sequence[str], form: StageIO) -> None:
        self.form, first, stop = form, blocks.index(own[0]), blocks.index(own[-1]) + 1
        for index, name in enumerate(blocks):
            if name not in own:
                forward = partial(self._forward, index, index == first - 1, index == stop)
                vars(model.get_submodule(name))["forward"] = forward

    def _forward(self, index: int, receives: bool, sends: bool, /, *args: Any, **kwargs: Any) -> Any:
        hidden = carried(args, kwargs)[0]
        cache = next((value for value in (*args, *kwargs.values()) if hasattr(value, "get_seq_length")), None)
        if cache is not None:
            # Positions and masks come from the first layer of each kind, so it must count the tokens.
            tally = hidden.new_zeros(len(hidden), 1, hidden.shape[1], 1)
            cache.update(tally, tally, index)
        if sends:
            self.send(hidden)
        hidden = self.receive(hidden.to(getattr(torch, self.form.dtype))) if receives else hidden
        return (hidden, *[None] * (self.form.length - 1)) if self.form.length else hidden
