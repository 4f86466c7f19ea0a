"""Kernels that multiply by packed weights, or unpack them. unpacking.py says how a weight is given."""

import triton
import triton.language as tl

from snugfit.kernels.triton.unpacking import rotate_runs, steps_and_scales, values_at


@triton.jit
def _choose(parts: tl.tuple, index: tl.tensor) -> tl.tensor:
    """parts[index], for an index that is known only as the kernel runs."""
    chosen = parts[0]
    if chosen is not None:
        for other in tl.static_range(1, len(parts)):
            chosen = tl.where(index == other, parts[other], chosen)
    return chosen


@triton.jit
def vector_product(
    x: tl.tensor,  # [tokens, cols], or if the weights are compact what `rotated_inputs` made of that
    y: tl.tensor,  # [pairs, width]
    ids: tl.tensor,  # each pair's expert, or None
    codes: tl.tuple,  # this and the next nine are tuples, with an item for each matrix
    scales: tl.tuple,
    zeros: tl.tuple,
    channels: tl.tuple,
    block_scales: tl.tuple,
    levels: tl.tuple,
    biases: tl.tuple,
    row_counts: tl.tuple,
    first_tiles: tl.tuple,
    first_outputs: tl.tuple,
    width: int,
    pairs_each: tl.constexpr,  # that share a row of x
    cols: tl.constexpr,
    group_chunks: tl.constexpr,
    bits: tl.constexpr,
    compact: tl.constexpr,
    table: tl.constexpr,
    middle: tl.constexpr,
    foreign: tl.constexpr,
    block_chunks: tl.constexpr,
) -> None:
    """A program makes 16 outputs of one token. Its warps split the columns, so sums are in a fixed order."""
    tile, pair, matrix = tl.program_id(0), tl.program_id(1), 0
    for index in tl.static_range(1, len(codes)):
        matrix += (tile >= first_tiles[index]).to(tl.int32)
    tile, rows = tile - _choose(first_tiles, matrix), _choose(row_counts, matrix)
    expert = 0 if ids is None else tl.load(ids + pair)
    stacked = (expert * tl.cdiv(rows, 16) + tile).to(tl.int64)
    weight = (
        _choose(codes, matrix),
        _choose(scales, matrix),
        _choose(zeros, matrix),
        None,
        _choose(block_scales, matrix),
        levels[0],
    )
    x += (matrix * tl.num_programs(1) + pair if compact else pair // pairs_each) * cols
    lane, total = tl.arange(0, 16), tl.zeros((block_chunks, 16), tl.float32)
    for first in range(0, (cols + 31) // 32, block_chunks):
        chunk = (first + tl.arange(0, block_chunks))[:, None]
        col = chunk * 32 + tl.arange(0, 32)[None, :]
        inputs = tl.load(x + col, mask=col < cols, other=0).to(tl.float32)
        if channels[0] is not None and not compact:
            inputs *= tl.load(_choose(channels, matrix) + expert * cols + col, mask=col < cols, other=0)
        steps, sizes = steps_and_scales(
            weight,
            stacked,
            lane[None, :],
            chunk,
            chunk * 32 < cols,
            cols,
            group_chunks,
            bits,
            compact,
            table,
            middle,
            foreign,
        )
        total += tl.sum(steps * inputs[:, None, :], 2) * sizes
    row, sums = tile * 16 + lane, tl.sum(total, 0)
    if biases[0] is not None:
        sums += tl.load(_choose(biases, matrix) + expert * rows + row, mask=row < rows, other=0).to(tl.float32)
    tl.store(y + pair * width + _choose(first_outputs, matrix) + row, sums.to(y.dtype.element_ty), mask=row < rows)


@triton.jit
def rotated_inputs(
    x: tl.tensor,
    out: tl.tensor,  # float32 [matrices, pairs, cols]
    ids: tl.tensor,
    channels: tl.tuple,  # a tuple
    pairs_each: tl.constexpr,
    cols: tl.constexpr,
    block_runs: tl.constexpr,
) -> None:
    """Gives the inputs a compact weight's channel scales and rotation, which costs less than undoing them there."""
    pair, matrix = tl.program_id(1), tl.program_id(2)
    first = (tl.program_id(0) * block_runs + tl.arange(0, block_runs))[:, None] * 64
    col = first + tl.arange(0, 64)[None, :]
    values = tl.load(x + pair // pairs_each * cols + col, mask=col < cols, other=0).to(tl.float32)
    if channels[0] is not None:
        expert = 0 if ids is None else tl.load(ids + pair)
        values *= tl.load(_choose(channels, matrix) + expert * cols + col, mask=col < cols, other=0)
    values = tl.where(first + 64 <= cols, rotate_runs(values), values)
    tl.store(out + (matrix * tl.num_programs(1) + pair) * cols + col, values, mask=col < cols)


@triton.jit(do_not_specialize=["pairs"])
def tiled_product(
    x: tl.tensor,  # [tokens, cols]
    y: tl.tensor,  # [splits, pairs, rows]
    order: tl.tensor,  # the pairs, sorted by expert; or None for a plain matrix
    starts: tl.tensor,  # where each expert's pairs are in `order`, and then their end
    weight: tl.tuple,
    pairs: int,
    rows: int,
    pairs_each: tl.constexpr,
    cols: tl.constexpr,
    group_chunks: tl.constexpr,
    bits: tl.constexpr,
    compact: tl.constexpr,
    table: tl.constexpr,
    middle: tl.constexpr,
    foreign: tl.constexpr,
    cores: tl.constexpr,
    split_cols: tl.constexpr,
    block_rows: tl.constexpr,
    block_pairs: tl.constexpr,
) -> None:
    """On the tensor cores. A program makes some rows of one expert's outputs, from one split of the columns."""
    row, split = tl.program_id(0) * block_rows + tl.arange(0, block_rows), tl.program_id(2)
    if order is None:
        expert, start = 0, tl.program_id(1) * block_pairs
        stop = tl.minimum(start + block_pairs, pairs)
    else:
        expert = tl.program_id(1).to(tl.int64)
        start, stop = tl.load(starts + expert), tl.load(starts + expert + 1)
    while start < stop:
        place = start + tl.arange(0, block_pairs)
        pair = place.to(tl.int64) if order is None else tl.load(order + place, mask=place < stop, other=0)
        total = tl.zeros((block_rows, block_pairs), tl.float32)
        for step in range(0, split_cols, 64):
            first = split * split_cols + step
            values = values_at(
                weight,
                expert,
                row,
                row < rows,
                first,
                rows,
                cols,
                group_chunks,
                bits,
                compact,
                table,
                middle,
                foreign,
                cores,
            )
            col = (first + tl.arange(0, 64))[:, None]
            inside = (place < stop)[None, :] & (col < cols)
            inputs = tl.load(x + (pair // pairs_each)[None, :] * cols + col, mask=inside, other=0)
            total = tl.dot(values.to(inputs.dtype), inputs, total, input_precision="ieee")
        at = (split * pairs + pair)[None, :] * rows + row[:, None]
        tl.store(y + at, total.to(y.dtype.element_ty), mask=(place < stop)[None, :] & (row < rows)[:, None])
        start += block_pairs


@triton.jit(do_not_specialize=["count", "rows"])
def unpack(
    out: tl.tensor,  # [count, cols]
    ids: tl.tensor,  # the rows that are wanted, or None for all
    weight: tl.tuple,
    count: int,
    rows: int,
    cols: tl.constexpr,
    group_chunks: tl.constexpr,
    bits: tl.constexpr,
    compact: tl.constexpr,
    table: tl.constexpr,
    middle: tl.constexpr,
    foreign: tl.constexpr,
    cores: tl.constexpr,
    block_rows: tl.constexpr,
) -> None:
    place, first = tl.program_id(0) * block_rows + tl.arange(0, block_rows), tl.program_id(1) * 64
    row = place if ids is None else tl.load(ids + place, mask=place < count, other=0)
    values = values_at(
        weight, 0, row, place < count, first, rows, cols, group_chunks, bits, compact, table, middle, foreign, cores
    )
    col = (first + tl.arange(0, 64))[None, :]
    inside = (place < count)[:, None] & (col < cols)
    tl.store(out + place.to(tl.int64)[:, None] * cols + col, values.to(out.dtype.element_ty), mask=inside)
