"""Memory estimation: runs a forward pass on the meta device, and counts the bytes that a real one would hold."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from snugfit.spec.anatomy import Fusion

aten = torch.ops.aten


class LiveBytes(TorchDispatchMode):
    """Tracks every storage made under it. Operations that need values get the costliest plausible answer."""

    def __init__(self, every_route: bool = False) -> None:
        """With `every_route` one expert takes each token as often as it is routed, since a graph keeps them all."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._stubs = _STUBS | ({aten.nonzero.default: _every_nonzero} if every_route else {})
        self.now = self.total = 0  # bytes alive, and ever allocated
        self.series: list[int] = []  # after each operation that allocates
        self._known: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        result: Any = NotImplemented
        if any(tensor.is_meta for tensor in inputs):
            if func in self._stubs:
                result = self._stubs[func](*args, **kwargs)
            if not all(tensor.is_meta for tensor in inputs):
                args, kwargs = tree_map_only(Tensor, lambda t: t.to("meta") if t.dim() else t, (args, kwargs))
        if result is NotImplemented:
            result = func(*args, **kwargs)
        if not func.is_view and not func._schema.is_mutable and func is not aten._unsafe_view.default:
            for tensor in tree_leaves(result):
                if type(tensor) is Tensor:
                    self._track(tensor.untyped_storage())
        if func is aten._safe_softmax.default:  # inside, it holds a plain softmax and a mask too
            self.series.append(self.now + result.nbytes + result.numel())
        return result

    def _track(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._known:
            self._known.add(id(storage))
            self.now, self.total = self.now + storage.nbytes(), self.total + storage.nbytes()
            self.series.append(self.now)
            weakref.finalize(storage, self._forget, id(storage), storage.nbytes())

    def _forget(self, key: int, nbytes: int) -> None:
        self._known.discard(key)
        self.now -= nbytes


class FusedAttention(TorchFunctionMode):
    """On the meta device, attention builds its whole score matrix. A fused kernel does not."""

    def __init__(self, fusion: Fusion) -> None:
        super().__init__()
        self._fusion = fusion

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention and self._fusion != "none":
            result = _fused_attention(self._fusion, *args, **kwargs or {})
            if result is not None:
                return result
        return func(*args, **kwargs or {})


def _fused_attention(
    fusion: Fusion,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    *_: Any,
    **__: Any,
) -> Tensor | None:
    alike = query.dim() == 4 and query.shape[-1] == value.shape[-1] and len(query) == len(key)
    if not alike or any(tensor.stride(-1) != 1 for tensor in (query, key, value)):
        return None
    odd_heads = query.shape[-1] % 8 or query.shape[-1] > 256
    if fusion == "boolean" and (odd_heads or (attn_mask is not None and attn_mask.dtype != torch.bool)):
        return None
    if (dropout_p and fusion == "any") or (attn_mask is not None and attn_mask.requires_grad):
        return None
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = query.new_empty(attn_mask.shape)  # the kernel takes it in floats
    result: Tensor = _Attention.apply(query, key, value, attn_mask)
    return result


class _Attention(torch.autograd.Function):
    """Allocates what a fused kernel does."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        _repacked, result = [torch.empty_like(key), torch.empty_like(value)], torch.empty_like(query)
        ctx.save_for_backward(query, key, value, mask, result, query.new_empty(query.shape[:-1], dtype=torch.float32))
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, value, *_ = ctx.saved_tensors
        _summed = [torch.empty_like(query, dtype=torch.float32), torch.empty_like(query), torch.empty_like(query)]
        return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value), None


def _scalar(tensor: Tensor) -> bool | int | float:
    return False if tensor.dtype == torch.bool else 0.0 if tensor.is_floating_point() else 0


def _nonzero(mask: Tensor) -> Tensor:
    # As routers use it: one expert is hit, and it takes every token.
    return mask.new_empty((max(mask.shape) if mask.dim() > 1 else 1, mask.dim()), dtype=torch.int64)


def _every_nonzero(mask: Tensor) -> Tensor:
    return mask.new_empty((mask.numel() if mask.dim() > 1 else 1, mask.dim()), dtype=torch.int64)


def _index(tensor: Tensor, indices: list[Tensor | None]) -> Any:
    if not any(index is not None and index.dtype == torch.bool for index in indices):
        return NotImplemented
    positions: list[Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype == torch.bool:
            positions += [tensor.new_empty(index.numel(), dtype=torch.int64)] * index.dim()
        else:
            positions.append(index)
    return aten.index.Tensor(tensor, positions)


def _to_copy(tensor: Tensor, **options: Any) -> Any:
    if options.get("device") != torch.device("cpu"):
        return NotImplemented
    return torch.zeros(tensor.shape, dtype=options.get("dtype") or tensor.dtype)


_STUBS: dict[Any, Callable[..., Any]] = {
    aten._local_scalar_dense.default: _scalar,
    aten.equal.default: lambda *_: False,
    aten.nonzero.default: _nonzero,
    aten.index.Tensor: _index,
    aten.masked_select.default: lambda tensor, mask: tensor.new_empty(tensor.numel()),
    aten._to_copy.default: _to_copy,
}
