"""The values that each layer of an adapter starts training with."""

from functools import partial

import torch

from snugfit.backends.registry import CPU
from snugfit.distributed.groups import Groups
from snugfit.formats.peft.tensors import AdapterReader, cut_halves, row_squares
from snugfit.loading.onto_host import Weights
from snugfit.spec.anatomy import Param
from snugfit.spec.tuning import Adapter, Lora
from snugfit.training.state_placement import derived_seed
from snugfit.weights.lora import Dora, LoraBranch, row_norms


class FirstAdapter:
    def __init__(self, base: Weights, continued: Adapter | None, seed: int, groups: Groups) -> None:
        self._base, self._seed, self._groups = base, seed, groups
        self._reader = continued and AdapterReader(continued, base)

    def of(self, param: Param, layer: Lora, device: torch.device) -> LoraBranch:
        """This rank's part. Only what DoRA keeps beside its magnitudes is on `device`."""
        lora = self._reader.read(param, CPU) if self._reader else self._new(param, layer)
        if layer.dora:
            squares = row_squares(self._base, param)
            lora.dora = Dora(lora.dora.magnitudes if lora.dora else row_norms(squares), None, squares.to(device))
            if param.cut and param.cut.columns:
                lora.dora.total = partial(self._groups.all_reduce, axis="tp")
        return lora

    def _new(self, param: Param, layer: Lora) -> LoraBranch:
        """As in PEFT, and the same on any device and mesh."""
        whole, stack = param.whole(), [param.experts] * layer.stacked
        generator, bound = torch.Generator().manual_seed(derived_seed(self._seed, param.name)), whole.cols**-0.5
        down = torch.empty(*stack, layer.rank, whole.cols, dtype=torch.float32)
        up = torch.zeros(*stack, whole.rows, layer.rank, dtype=torch.float32)
        return LoraBranch(*cut_halves(param, down.uniform_(-bound, bound, generator=generator), up), layer.scale)
