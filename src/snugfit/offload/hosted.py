"""An offloaded matrix that the host multiplies by itself: its memory is faster than the bus to the accelerator."""

from functools import partial

import torch
from torch import Tensor

from snugfit.backends.graphs import between
from snugfit.offload.device_prefetch import DevicePrefetcher
from snugfit.offload.streamed import StreamedMatrix
from snugfit.weights.matrix import Matrix


class HostedMatrix(StreamedMatrix):
    """With more than `most_tokens` it is streamed to the device after all, as it is for gradients."""

    def __init__(self, host: Matrix, prefetcher: DevicePrefetcher, most_tokens: int) -> None:
        super().__init__(host.param, prefetcher, host.operand)
        self._host, self.most_tokens = host, most_tokens

    def multiply(self, x: Tensor, bias: Tensor | None, expert: int | None) -> Tensor:
        if x.numel() > self.most_tokens * self.param.cols:
            return self._streamed(x, bias, expert)
        work = partial(self._multiply_on_host, x, expert)
        y = between(work, (*x.shape[:-1], self.param.rows), x.dtype, x.device)
        return y if bias is None else y + bias

    def lookup(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        return between(lambda: self._host.lookup(ids.cpu(), dtype), (len(ids), self.param.cols), dtype, ids.device)

    def _multiply_on_host(self, x: Tensor, expert: int | None) -> Tensor:
        return self._host.multiply_natively(x.cpu().float(), None, expert)
