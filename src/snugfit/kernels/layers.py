"""The steps between a block's products, on an accelerator, for a few tokens.

This is plain torch that never waits for the device, so it can be captured. It is the reference for the fused forms.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from snugfit.kernels.device import DeviceWeight
from snugfit.kernels.routing import Routing
from snugfit.kernels.window import KeysAndValues, Window
from snugfit.spec.blocks import Activation, Attention, Norm, Router

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "sigmoid": torch.sigmoid,
    "gelu": functional.gelu,
    "relu": torch.relu,
    "squared_relu": lambda x: x.relu().square(),
}


@dataclass(frozen=True, eq=False)
class NormWeights:
    spec: Norm
    weight: Tensor | None
    bias: Tensor | None
    feeds: tuple[DeviceWeight, ...] = ()  # that its result is multiplied by. A kernel may prepare their inputs too.


@dataclass(frozen=True, eq=False)
class Tables:
    """Of a step's rotary angles."""

    cos: Tensor  # [tokens, pairs], like sin
    sin: Tensor
    bounded: bool = False  # by 1, which YaRN's are not

    @property
    def pairs(self) -> int:
        return self.cos.shape[-1]

    @cached_property
    def doubled(self) -> tuple[Tensor, Tensor]:
        return self.cos.repeat(1, 2), self.sin.repeat(1, 2)


class Layers:
    """Results have their input's dtype. Tensors are [tokens, size] unless that says otherwise."""

    name = "torch"

    def normalize(
        self, x: Tensor, norm: NormWeights, added: Tensor | None = None, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Returns the norm of `x + scale * added`, and that sum. x may be any number of runs of the norm's size."""
        spec, x = norm.spec, x if added is None else torch.add(x, added, alpha=scale)
        runs = x.float().reshape(-1, spec.size)
        runs = runs - runs.mean(-1, keepdim=True) if spec.centred else runs
        runs = runs * (runs.square().mean(-1, keepdim=True) + spec.epsilon).rsqrt()
        runs = runs * (spec.offset if norm.weight is None else norm.weight.float() + spec.offset)
        return (runs if norm.bias is None else runs + norm.bias).to(x.dtype).view(x.shape), x

    def activate(self, y: Tensor, activation: Activation, size: int) -> Tensor:
        """`y` has gates and ups, or only `size` values."""
        gate, up = y.float(), None
        if y.shape[1] > size:
            gate, up = (gate[:, ::2], gate[:, 1::2]) if activation.interleaved else gate.chunk(2, 1)
        if limit := activation.limit:
            gate, up = gate.clamp(max=limit), None if up is None else up.clamp(-limit, limit)
        if activation.function == "swish":
            gate = gate * torch.sigmoid(gate * (activation.linear + activation.cubic * gate * gate))
        else:
            gate = _FUNCTIONS[activation.function](gate)
        return (gate if up is None else gate * (up + activation.up_offset)).to(y.dtype)

    def route(self, logits: Tensor, router: Router, correction: Tensor | None) -> Routing:
        scores = logits.float().sigmoid() if router.sigmoid else logits.float().softmax(-1)
        merits, (groups, kept) = scores if correction is None else scores + correction, router.groups
        if kept < groups:
            grouped = merits.unflatten(1, (groups, -1))
            totals = grouped.topk(2).values.sum(-1)
            chosen = torch.zeros_like(totals).scatter_(1, totals.topk(kept).indices, 1.0)
            merits = grouped.masked_fill(chosen[..., None] == 0, -torch.inf).flatten(1)
        weights = scores.gather(1, ids := merits.topk(router.top_k).indices)
        if router.normalized:
            weights = weights / (weights.sum(-1, keepdim=True) + router.epsilon)
        return Routing(ids, weights * router.factor, logits.shape[1])

    def combine(self, results: Tensor, routing: Routing) -> Tensor:
        """Each token's weighted sum of its pairs' `results`."""
        weighted: Tensor = results.unflatten(0, routing.ids.shape) * routing.weights.to(results.dtype)[..., None]
        return weighted.sum(1)

    def rotate(self, heads: Tensor, tables: Tables, neighbours: bool) -> Tensor:
        """[tokens, heads, head size]. Column i pairs with its neighbour, or else with i + pairs."""
        cos, sin, pairs = tables.cos[:, None].float(), tables.sin[:, None].float(), tables.pairs
        turned = heads[..., : 2 * pairs].float()
        first, second = (turned[..., ::2], turned[..., 1::2]) if neighbours else turned.chunk(2, -1)
        turned = torch.stack([first * cos - second * sin, second * cos + first * sin], -1 if neighbours else -2)
        return torch.cat([turned.flatten(-2).to(heads.dtype), heads[..., 2 * pairs :]], -1)

    def append(
        self,
        qkv: Tensor,
        spec: Attention,
        norms: tuple[NormWeights, ...],
        tables: Tables | None,
        cache: KeysAndValues,
        window: Window,
    ) -> Tensor:
        """Puts the keys and values in the cache, and returns the queries as [tokens, heads, head size]."""
        counts = spec.heads, spec.kv_heads
        both, values = qkv.unflatten(1, (-1, spec.head_size)).split([sum(counts), spec.kv_heads], 1)

        def normalized(heads: Tensor) -> Tensor:
            return torch.cat([self.normalize(x, n)[0] for x, n in zip(heads.split(counts, 1), norms, strict=True)], 1)

        both = normalized(both) if norms and not spec.late_norms else both
        if spec.clip:
            both, values = both.clamp(-spec.clip, spec.clip), values.clamp(-spec.clip, spec.clip)
        both = self.rotate(both, tables, spec.rotary in ("interleaved", "repeated")) if tables else both
        queries, keys = (normalized(both) if spec.late_norms else both).split(counts, 1)
        window.store(cache, keys, values)
        rate, period = spec.growth
        if period:
            queries = queries * (1 + rate * (window.positions // period).float().log1p()).to(qkv.dtype)[:, None, None]
        return cast(Tensor, queries)

    def attend(
        self, queries: Tensor, spec: Attention, cache: KeysAndValues, window: Window, sinks: Tensor | None
    ) -> Tensor:
        """It gathers each token's keys, and never more at once than the cache itself holds."""
        step = max(cache[0].shape[2] // window.width, 1)
        if len(queries) > step:
            parts = (slice(start, start + step) for start in range(0, len(queries), step))
            return torch.cat([self.attend(queries[part], spec, cache, window.part(part), sinks) for part in parts])
        grouped = torch.unflatten(queries, 1, (spec.kv_heads, -1))
        keys, values = (window.gather(held, queries) for held in cache)
        mask = window.visible[:, None, None].expand(-1, 1, grouped.shape[2], -1)
        if sinks is None and not spec.cap:
            return functional.scaled_dot_product_attention(grouped, keys, values, mask, scale=spec.scaling).flatten(1)
        scores = (grouped @ keys.mT).float() * spec.scaling
        scores = (spec.cap * (scores / spec.cap).tanh() if spec.cap else scores).masked_fill(~mask, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float().view(spec.kv_heads, -1, 1).expand(len(scores), -1, -1, 1)], -1)
        return (scores.softmax(-1)[..., : window.width].to(values.dtype) @ values).flatten(1)

    def attends_in_place(self, spec: Attention, narrow: bool) -> bool:
        """Whether `attend` costs no more for a window that is wider than its tokens need."""
        return False
