"""Chooses a kernel and its blocks for each product with weights in the stored layout."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from snugfit.kernels.device import CHANNELS, DeviceWeight
from snugfit.kernels.routing import Routing
from snugfit.kernels.triton import product_kernels as kernels
from snugfit.kernels.triton.launch import has_tensor_cores, launch, power_of_two
from snugfit.quant.packed import level_table
from snugfit.spec.scheme import CHUNK_COLS, ROTATED_COLS, TILE_ROWS, Scheme
from snugfit.spec.sizes import ceil_div, round_up

VECTOR_TOKENS = 2  # up to so many, each token unpacks the weights for itself
WARP_CHUNKS, MOST_WARPS = 8, 8  # a warp takes eight chunks of a tile at a time, and a thread four rows of one
BUSY_PROGRAMS = 512  # the columns are split until there are about so many, which fill a large GPU
BLOCK_ROWS, ROTATED_RUNS = 64, 32
ORDER = "order"
_ROTATED = "_snugfit_rotated"


def multiply(x: Tensor, weights: Sequence[DeviceWeight], biases: Sequence[Tensor | None]) -> Tensor:
    """Contiguous [tokens, cols] by weights of one scheme, with their results side by side."""
    if weights[0].scheme.permuted:
        own = [
            (x.index_select(1, each.parts[ORDER]), [_as_stored(each)], [bias])
            for each, bias in zip(weights, biases, strict=True)
        ]
        return torch.cat([multiply(*each) for each in own], 1)
    if _is_few(x):
        return _by_vectors(x, weights, biases, None)
    parts = [_by_tiles(x, each, None) for each in weights]
    parts = [part if bias is None else part.add_(bias) for part, bias in zip(parts, biases, strict=True)]
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def multiply_experts(x: Tensor, stack: DeviceWeight | Tensor, bias: Tensor | None, routing: Routing) -> Tensor:
    """[pairs, rows], from a row of x for each token or for each pair."""
    if isinstance(stack, DeviceWeight) and stack.scheme.permuted:
        order = stack.parts[ORDER].index_select(0, routing.ids.flatten()).long().view(len(x), -1)
        x, stack = x.gather(1, order).view(routing.pairs, -1), _as_stored(stack)
    if isinstance(stack, DeviceWeight) and routing.pairs <= VECTOR_TOKENS * routing.experts // 2:
        return _by_vectors(x, [stack], [bias], routing.ids)
    return routing.add_bias(_by_tiles(x, stack, routing), bias)


def unpack(weight: DeviceWeight, dtype: torch.dtype, ids: Tensor | None = None) -> Tensor:
    """Every row, or the rows `ids`, in one pass."""
    if weight.scheme.permuted:
        stored = unpack(_as_stored(weight), dtype, ids)
        return torch.empty_like(stored).index_copy_(1, weight.parts[ORDER].long(), stored)
    count, ids = (weight.rows, None) if ids is None else (len(ids), ids.contiguous())
    out = torch.empty(count, weight.cols, dtype=dtype, device=weight.device)
    grid, given = (ceil_div(count, BLOCK_ROWS), ceil_div(weight.cols, 64)), (_parts(weight), count, weight.rows)
    launch(kernels.unpack, grid, out, ids, *given, **_form(weight), cores=has_tensor_cores(out), block_rows=BLOCK_ROWS)
    return out


def promise_rotated(x: Tensor, weights: Sequence[DeviceWeight]) -> tuple[Tensor | None, tuple[Tensor | None, ...]]:
    """A tensor and channel scales with which the kernel that writes `x` must also do the work of `rotated_inputs`.

    The product of `x` and `weights` then needs one launch. The tensor is None where that product rotates nothing.
    """
    if not (weights and weights[0].scheme.rotated and _is_few(x)) or x.shape[1] % ROTATED_COLS:
        return None, (None,)
    rotated = x.new_empty((len(weights), *x.shape), dtype=torch.float32)
    vars(x)[_ROTATED] = {tuple(weights): rotated}
    return rotated, tuple(each.parts.get(CHANNELS) for each in weights)


def _as_stored(weight: DeviceWeight) -> DeviceWeight:
    """For inputs that are in its columns' order."""
    return replace(weight, scheme=replace(weight.scheme, permuted=False))


def _is_few(x: Tensor) -> bool:
    return len(x) <= (VECTOR_TOKENS if has_tensor_cores(x) else 16)


def _by_vectors(
    x: Tensor, weights: Sequence[DeviceWeight], biases: Sequence[Tensor | None], ids: Tensor | None
) -> Tensor:
    first, pairs = weights[0], len(x) if ids is None else ids.numel()
    parts = [*zip(*map(_parts, weights), strict=True)]
    rows, pairs_each = tuple(each.rows for each in weights), pairs // len(x)
    *tiles, tile_count = accumulate((ceil_div(count, TILE_ROWS) for count in rows), initial=0)
    *outputs, width = accumulate(rows, initial=0)
    y = x.new_empty(pairs, width)
    if (ready := vars(x).get(_ROTATED, {}).get(tuple(weights))) is not None:
        x = ready
    elif first.scheme.rotated:
        rotated = x.new_empty((len(weights), pairs, first.cols), dtype=torch.float32)
        grid = ceil_div(first.cols, ROTATED_RUNS * ROTATED_COLS), pairs, len(weights)
        launch(kernels.rotated_inputs, grid, x, rotated, ids, parts[3], pairs_each, first.cols, ROTATED_RUNS)
        x = rotated
    warps = _warps(ceil_div(first.cols, CHUNK_COLS))
    launch(
        kernels.vector_product,
        (tile_count, pairs),
        *(x, y, ids, *parts, tuple(biases), rows, tuple(tiles), tuple(outputs), width),
        pairs_each=pairs_each,
        **_form(first),
        block_chunks=warps * WARP_CHUNKS,
        num_warps=warps,
    )
    return y


def _warps(chunks: int) -> int:
    """The most that leave under an eighth of their work empty."""
    counts = (1 << bit for bit in reversed(range(MOST_WARPS.bit_length())))
    return next((count for count in counts if round_up(chunks, count * WARP_CHUNKS) <= chunks * 9 // 8), 1)


def _by_tiles(x: Tensor, weight: DeviceWeight | Tensor, routing: Routing | None) -> Tensor:
    (rows, cols), pairs, cores = weight.shape[-2:], routing.pairs if routing else len(x), has_tensor_cores(x)
    usual = ceil_div(pairs, routing.experts) if routing else pairs
    form = _form(weight)
    least, most = (
        (32, 32) if form["compact"] or form["foreign"] else (16, 64)
    )  # at other sizes, its table's look-ups spill registers
    block_rows, block_pairs = (BLOCK_ROWS, min(max(power_of_two(usual), least), most)) if cores else (16, 16)
    grid = ceil_div(rows, block_rows), routing.experts if routing else ceil_div(pairs, block_pairs)
    splits = 1 if routing else max(min(BUSY_PROGRAMS // grid[0], cols // 512), 1)
    y = x.new_empty((splits, pairs, rows), dtype=torch.float32 if splits > 1 else x.dtype)
    parts = (weight,) if isinstance(weight, Tensor) else _parts(weight)
    launch(
        kernels.tiled_product,
        (*grid, splits),
        *(x, y, *(routing.by_expert if routing else (None, None)), parts, pairs, rows),
        pairs_each=pairs // len(x),
        **form,
        cores=cores,
        split_cols=round_up(ceil_div(cols, splits), 64),
        block_rows=block_rows,
        block_pairs=block_pairs,
        num_warps=4 if cores else 8,
        num_stages=3 if cores else 1,
    )
    return y[0] if splits == 1 else y.sum(0).to(x.dtype)


def _parts(weight: DeviceWeight) -> tuple[Tensor | None, ...]:
    parts, scheme = weight.parts, weight.scheme
    third, blocks = (
        parts.get("block_scales" if scheme.rotated else "zeros"),
        None if scheme.rotated else parts.get("block_scales"),
    )
    levels = level_table(scheme.table, weight.device) if scheme.table and not scheme.rotated else None
    return parts["codes"].view(torch.int32), parts["scales"], third, parts.get(CHANNELS), blocks, levels


def _form(weight: DeviceWeight | Tensor) -> dict[str, Any]:
    """What a kernel is compiled for."""
    if isinstance(weight, Tensor):
        return {"cols": weight.shape[-1], "foreign": None} | dict.fromkeys(
            ("group_chunks", "bits", "compact", "table", "middle"), 0
        )
    return _packed_form(weight.scheme, weight.cols)


@cache
def _packed_form(scheme: Scheme, cols: int) -> dict[str, Any]:
    bends = [int(level) - code * (64 >> scheme.bits) for code, level in enumerate(scheme.table * scheme.rotated)]
    assert not bends or max(bends) - min(bends) < 16
    block = scheme.block_cols(cols)
    foreign = scheme.group_cols(cols), block, scheme.group_count(cols), ceil_div(cols, block), scheme.scale_type
    return {
        "cols": cols,
        "foreign": None if scheme.affine or scheme.rotated else foreign,
        "group_chunks": scheme.group_cols(cols) // CHUNK_COLS,
        "bits": scheme.bits,
        "compact": scheme.rotated,
        "table": sum(bend - min(bends) << 4 * code for code, bend in enumerate(bends)),
        "middle": -min(bends, default=-scheme.middle_code),
    }
