"""The steps between a block's products, each as one Triton kernel. Rare variants are left to the reference."""

import torch
from torch import Tensor

from snugfit.kernels.layers import Layers, NormWeights, Tables
from snugfit.kernels.routing import Routing
from snugfit.kernels.triton import layer_kernels as kernels
from snugfit.kernels.triton.launch import has_tensor_cores, launch, power_of_two
from snugfit.kernels.triton.products import promise_rotated
from snugfit.kernels.window import KeysAndValues, Window
from snugfit.spec.blocks import Activation, Attention, Router
from snugfit.spec.scheme import CACHE_SCALE_COLS
from snugfit.spec.sizes import ceil_div

BLOCK = 1024
MOST_HEAD_SIZE, MOST_GROUP = 256, 16
BUSY_PROGRAMS, MOST_SPLITS = 256, 32  # each token's keys are split until attention has about so many programs


class TritonLayers(Layers):
    name = "Triton"

    def normalize(
        self, x: Tensor, norm: NormWeights, added: Tensor | None = None, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        spec, x, added = norm.spec, x.contiguous(), None if added is None else added.contiguous()
        out, summed, block = torch.empty_like(x), x if added is None else torch.empty_like(x), power_of_two(spec.size)
        rotated, channels = promise_rotated(out, norm.feeds)
        launch(
            kernels.normalize,
            (x.numel() // spec.size,),
            *(x, added, summed, out, norm.weight, norm.bias, rotated, channels),
            *(float(scale), float(spec.epsilon), float(spec.offset), spec.size, spec.centred, block),
            num_warps=min(max(block // 256, 1), 16),
        )
        return out, summed

    def activate(self, y: Tensor, activation: Activation, size: int) -> Tensor:
        if activation.function != "swish" or y.shape[1] == size:
            return super().activate(y, activation, size)
        out, numbers = y.new_empty(len(y), size), (activation.linear, activation.cubic, activation.limit)
        given = size, *map(float, (*numbers, activation.up_offset)), activation.interleaved, BLOCK
        launch(kernels.swish_gate, (len(y), ceil_div(size, BLOCK)), y.contiguous(), out, *given)
        return out

    def route(self, logits: Tensor, router: Router, correction: Tensor | None) -> Routing:
        if router.groups[0] != router.groups[1]:
            return super().route(logits, router, correction)
        (tokens, experts), top_k = logits.shape, router.top_k
        ids, weights = (logits.new_empty((tokens, top_k), dtype=dtype) for dtype in (torch.int64, torch.float32))
        launch(
            kernels.route,
            (tokens,),
            *(logits.contiguous(), ids, weights, correction, float(router.epsilon), float(router.factor)),
            *(experts, top_k, router.sigmoid, bool(router.normalized), power_of_two(experts)),
            num_warps=1,
        )
        return Routing(ids, weights, experts)

    def combine(self, results: Tensor, routing: Routing) -> Tensor:
        (tokens, top_k), size = routing.ids.shape, results.shape[1]
        out, grid = results.new_empty(tokens, size), (tokens, ceil_div(size, BLOCK))
        launch(kernels.combine, grid, results.contiguous(), routing.weights.contiguous(), out, size, top_k, BLOCK)
        return out

    def append(
        self,
        qkv: Tensor,
        spec: Attention,
        norms: tuple[NormWeights, ...],
        tables: Tables | None,
        cache: KeysAndValues,
        window: Window,
    ) -> Tensor:
        forms = {(n.spec.size, n.spec.centred, n.weight is None, n.spec.epsilon, n.spec.offset) for n in norms}
        usual = not forms or (len(forms) == 1 and next(iter(forms))[:3] == (spec.head_size, False, False))
        if (
            not (usual and self.attends_in_place(spec, cache[0].dtype == torch.uint8))
            or spec.late_norms
            or spec.clip
            or spec.growth[1]
        ):
            return super().append(qkv, spec, norms, tables, cache, window)
        queries, (_, _, capacity, row_size) = qkv.new_empty(len(qkv), spec.heads, spec.head_size), cache[0].shape
        angles = (tables.cos, tables.sin) if tables else (None, None)
        numbers = (norms[0].spec.epsilon, norms[0].spec.offset) if norms else (0, 0)
        launch(
            kernels.rotate_and_append,
            (len(qkv), spec.heads + spec.kv_heads),
            *(qkv.contiguous(), queries, *cache, window.starts, window.positions, *angles),
            *([norm.weight for norm in norms] or (None, None)),
            *(window.ring, capacity, *map(float, numbers), spec.heads, spec.kv_heads, spec.head_size, row_size),
            pairs=tables.pairs if tables else 0,
            neighbours=spec.rotary in ("interleaved", "repeated"),
            block=_block(spec),
            num_warps=1,
        )
        return queries

    def attend(
        self, queries: Tensor, spec: Attention, cache: KeysAndValues, window: Window, sinks: Tensor | None
    ) -> Tensor:
        if not self.attends_in_place(spec, cache[0].dtype == torch.uint8):
            return super().attend(queries, spec, cache, window, sinks)
        (tokens, heads, size), (_, _, capacity, row_size), block = queries.shape, cache[0].shape, _block(spec)
        cores = has_tensor_cores(queries)
        block_keys = min(8192 // block, 64) if cores else 16
        wanted = min(ceil_div(BUSY_PROGRAMS, tokens * spec.kv_heads), ceil_div(window.width, block_keys), MOST_SPLITS)
        splits, out = power_of_two(wanted), queries.new_empty(tokens, heads * size)
        means, masses = (queries.new_empty((tokens, heads, splits, n), dtype=torch.float32) for n in (size, 1))
        launch(
            kernels.attend_split,
            (tokens, spec.kv_heads, splits),
            *(queries.contiguous(), *cache, window.starts, window.positions, means, masses, window.ring, capacity),
            *(window.width, float(spec.scaling), float(spec.cap), heads // spec.kv_heads, size, row_size),
            *(block, MOST_GROUP if cores else power_of_two(heads // spec.kv_heads), block_keys, cores),
            num_warps=4 if cores else 8,
            num_stages=2,
        )
        launch(kernels.join_splits, (tokens, heads), means, masses, out, sinks, size, splits, block)
        return out

    def attends_in_place(self, spec: Attention, narrow: bool) -> bool:
        plain = spec.head_size <= MOST_HEAD_SIZE and spec.heads <= MOST_GROUP * spec.kv_heads
        return plain and not (narrow and spec.head_size % CACHE_SCALE_COLS)


def _block(spec: Attention) -> int:
    return max(power_of_two(spec.head_size), CACHE_SCALE_COLS)
