"""A model that runs from its checkpoint on disk, with an observer on every matrix."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from snugfit.backends.registry import CPU, backend_for
from snugfit.formats.huggingface.reader import Checkpoint
from snugfit.modeling.skeleton import Model, compute_buffers
from snugfit.modeling.source import Source
from snugfit.offload.disk_prefetch import DiskPrefetcher
from snugfit.offload.streamed import StreamedMatrix
from snugfit.quant.solver import Read
from snugfit.quantizing import host_products
from snugfit.spec.anatomy import Param
from snugfit.spec.errors import InputError
from snugfit.system.workers import Workers
from snugfit.weights.install import aliases, install
from snugfit.weights.matrix import Matrix
from snugfit.weights.weight_tensor import WeightTensor


@dataclass(frozen=True)
class Backing:
    """Where an observed model's matrices come from, and what multiplies by them."""

    checkpoint: Checkpoint
    device: torch.device
    workers: Workers


class ObservedMatrix(StreamedMatrix):
    """Multiplies on the workers, or on an accelerator a slab at a time. Everything else stays on the host."""

    def __init__(self, param: Param, prefetcher: DiskPrefetcher, backing: Backing) -> None:
        super().__init__(param, prefetcher)
        self.device, self.workers, self._checkpoint = backing.device, backing.workers, backing.checkpoint
        self._dtype = None if "bfloat16" in backend_for(self.device).dtypes(self.device) else torch.float32

    def reader(self, expert: int | None) -> Read:
        return partial(self._checkpoint.read_rows, self.param, expert)

    def slabs(self, expert: int | None) -> Iterator[Tensor]:
        for slab in super().slabs(expert):
            assert isinstance(slab, Tensor)
            yield slab.to(self.device)

    def multiply(self, x: Tensor, bias: Tensor | None, expert: int | None) -> Tensor:
        return self.multiply_beside(x, bias, expert, [])

    def multiply_beside(
        self, x: Tensor, bias: Tensor | None, expert: int | None, jobs: list[Callable[[], object]]
    ) -> Tensor:
        """Has the workers do `jobs` too."""
        if self.device == CPU:
            y = self._host_product(x, expert, False, jobs)
            return y if bias is None else y.add_(bias)
        self.workers.run(jobs)
        return super().multiply(self._sent(x), None if bias is None else self._sent(bias), expert).cpu().to(x.dtype)

    def multiply_reversed(self, x: Tensor, expert: int | None) -> Tensor:
        if self.device == CPU:
            return self._host_product(x, expert, True, [])
        return super().multiply_reversed(self._sent(x), expert).cpu().to(x.dtype)

    def dense(self, expert: int | None, dtype: torch.dtype) -> Tensor:
        return super().dense(expert, self._dtype or dtype).cpu().to(dtype)

    def _host_product(self, x: Tensor, expert: int | None, reverse: bool, jobs: list[Callable[[], object]]) -> Tensor:
        """It always reads along the file's rows: x @ W.T is the reversed product with the transpose."""
        param = self.param
        if self._checkpoint.reads_across(param):
            param, reverse = replace(param, transposed=not param.transposed), not reverse
        product = host_products.multiply_reversed if reverse else host_products.multiply
        return product(x, param, partial(self._checkpoint.read_rows, param, expert), self.workers, jobs)

    def _sent(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._dtype or tensor.dtype).to(self.device)


def observed_model(
    source: Source, checkpoint: Checkpoint, observer: Callable[[Param, DiskPrefetcher], Matrix]
) -> Model:
    # float16 overflows on some models, and bfloat16 is precise enough for statistics.
    model = source.skeleton("bfloat16" if source.anatomy.dtype == "float16" else None)
    compute_buffers(model)
    names, wanted = aliases(model), model.state_dict()
    prefetcher = DiskPrefetcher(checkpoint, source.anatomy.matrices, slots=1)
    for param in source.anatomy.params:
        dtype = wanted[param.name].dtype
        if param.is_matrix:
            tensor: Tensor = WeightTensor(observer(param, prefetcher), dtype, torch.device("cpu"), param.transposed)
        else:
            tensor = read_dense(checkpoint, param).to(dtype)
        install(model, names[param.name], tensor)
    return model


def read_dense(checkpoint: Checkpoint, param: Param) -> Tensor:
    return _checked(param, checkpoint.read(param))


def dense_pieces(checkpoint: Checkpoint, param: Param) -> Iterator[Tensor]:
    """As `read_dense`, but in runs of rows: a matrix that is left dense may be the model's largest."""
    if len(param.shape) not in (2, 3) or not param.count:
        yield read_dense(checkpoint, param)
        return
    for expert in param.each_expert():
        for start, stop in param.runs(range(param.rows)):
            yield _checked(param, checkpoint.read_rows(param, expert, start, stop))


def _checked(param: Param, values: Tensor) -> Tensor:
    if values.is_floating_point() and values.isnan().any():
        raise InputError(f"{param.name} holds NaN in the checkpoint.")
    return values
