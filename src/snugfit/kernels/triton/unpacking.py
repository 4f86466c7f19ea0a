"""Reads the stored layout within a kernel, at every width. docs/format.md describes the layout.

A weight is given as a tuple of its parts: `codes` as int32 [tiles, chunks, bits, 16], `scales` [tiles, groups, 16],
`zeros` like those, or if it is compact the scales of its rows [tiles, 16], and `channels` [cols] or None. A weight
that keeps another format's codes has a `foreign` form, and also `block_scales` and a table of `levels`, or None.

A compact weight's level is its code less `middle`. With a `table` it is `code * (64 >> bits)`, plus the code's four
bits of `table`, less `middle`: reading levels from memory would be far slower. `cores` says to use the tensor cores.
"""

import triton
import triton.language as tl


@triton.jit
def _quad(words: tl.tensor, present: tl.tensor, quad: tl.constexpr, bits: tl.constexpr) -> tl.tensor:
    """The codes of four neighbouring columns, one in each byte. `words` points at a row's first word of a chunk."""
    low: tl.constexpr = 8 if bits == 8 else 4 if bits >= 4 else 2
    four = tl.load(words + quad // (8 // low) * 16, mask=present, other=0)
    if low < 8:
        four = (four >> quad % (8 // low) * low) & ((1 << low) - 1) * 0x01010101
    if bits > low:
        high: tl.constexpr = bits - low
        more = tl.load(words + (low + quad // (8 // high)) * 16, mask=present, other=0)
        four |= ((more >> quad % (8 // high) * high) & ((1 << high) - 1) * 0x01010101) << low
    return four


@triton.jit
def _quads(words: tl.tensor, present: tl.tensor, first: tl.constexpr, bits: tl.constexpr) -> tl.tensor:
    """Every other one, from `first` on."""
    return tl.join(
        tl.join(_quad(words, present, first, bits), _quad(words, present, first + 4, bits)),
        tl.join(_quad(words, present, first + 2, bits), _quad(words, present, first + 6, bits)),
    )


@triton.jit
def _foreign_values(
    weight: tl.tuple,
    codes: tl.tensor,  # [a, b, 2, 16]
    tile: tl.tensor,  # [a, b, 1], like the next three
    lane: tl.tensor,
    chunk: tl.tensor,
    present: tl.tensor,
    bits: tl.constexpr,
    foreign: tl.constexpr,  # the columns of a group and of a block, their counts in a row, and the scales' type
) -> tl.tensor:
    """The weights of GGUF's K and IQ4 types, NF4, MXFP4 and NVFP4, whose groups may be half a chunk."""
    col = chunk * 32 + tl.arange(0, 2)[None, None, :] * 16
    present = present & (col >= 0)
    group = (tile * foreign[2] + col // foreign[0]) * 16 + lane
    stored = tl.load(weight[1] + group, mask=present, other=0)
    if foreign[4] == "e4m3":  # a float16 in other places
        byte = stored.to(tl.int32)
        scales = ((byte & 0x80) << 8 | (byte & 0x7F) << 7).to(tl.uint16).to(tl.float16, bitcast=True).to(
            tl.float32
        ) * 256
    elif foreign[4] == "int8":
        scales = stored.to(tl.int8, bitcast=True).to(tl.float32)
    else:
        scales = stored.to(tl.float32)
    if weight[4] is not None:
        block = weight[4] + (tile * foreign[3] + col // foreign[1]) * (16 if weight[2] is None else 32) + lane
        scales *= tl.load(block, mask=present, other=0).to(tl.float32)
    if weight[5] is not None:
        values = tl.load(weight[5] + codes) * scales[:, :, :, None]
    elif weight[2] is None:
        values = (codes - (1 << bits - 1)).to(tl.float32) * scales[:, :, :, None]
    else:
        mins = tl.load(weight[2] + group, mask=present, other=0).to(tl.float32)
        mins *= tl.load(block + 16, mask=present, other=0).to(tl.float32)
        values = codes.to(tl.float32) * scales[:, :, :, None] - mins[:, :, :, None]
    return values


@triton.jit
def steps_and_scales(
    weight: tl.tuple,
    tile: tl.tensor,
    lane: tl.tensor,
    chunk: tl.tensor,
    present: tl.tensor,
    cols: tl.constexpr,
    group_chunks: tl.constexpr,
    bits: tl.constexpr,
    compact: tl.constexpr,
    table: tl.constexpr,
    middle: tl.constexpr,
    foreign: tl.constexpr,
) -> tl.tensor:
    """Of the chunks at those [a, b] places: [a, b, 32] levels less their zero-points, and [a, b] scales."""
    chunks: tl.constexpr = (cols + 31) // 32
    words = weight[0] + (tile * chunks + chunk) * (bits * 16) + lane
    quads = tl.join(_quads(words, present, 0, bits), _quads(words, present, 1, bits))
    quads = tl.reshape(quads, (words.shape[0], words.shape[1], 8, 1))
    if foreign is None:
        group = (tile * ((chunks + group_chunks - 1) // group_chunks) + chunk // group_chunks) * 16 + lane
        steps, scales = _own_steps(
            weight, quads, group, tile * 16 + lane + 0 * chunk, present, bits, compact, table, middle
        )
    else:
        codes = (quads >> tl.arange(0, 4)[None, None, None, :] * 8) & 255
        codes, grid = tl.reshape(codes, (words.shape[0], words.shape[1], 2, 16)), tl.zeros(words.shape, tl.int32)
        places = (tile + grid)[:, :, None], (lane + grid)[:, :, None], (chunk + grid)[:, :, None]
        steps = _foreign_values(
            weight, codes, places[0], places[1], places[2], (present & (grid == 0))[:, :, None], bits, foreign
        )
        steps, scales = tl.reshape(steps, (words.shape[0], words.shape[1], 32)), tl.full(words.shape, 1, tl.float32)
    return steps, scales


@triton.jit
def _own_steps(
    weight: tl.tuple,
    quads: tl.tensor,
    group: tl.tensor,
    row: tl.tensor,
    present: tl.tensor,
    bits: tl.constexpr,
    compact: tl.constexpr,
    table: tl.constexpr,
    middle: tl.constexpr,
) -> tl.tensor:
    """In the affine and the compact layout."""
    shape: tl.constexpr = (quads.shape[0], quads.shape[1], 32)
    scales = tl.load(weight[1] + group, mask=present, other=0)
    if compact:
        byte = scales.to(tl.int32)  # E3M4, which is a float16 in other places
        half = ((byte & 0x80) << 8 | (byte & 0x7F) << 6).to(tl.uint16).to(tl.float16, bitcast=True)
        unit = tl.load(weight[2] + row, mask=present, other=0).to(tl.float32)
        scales, zeros = half.to(tl.float32) * (unit * 4096), tl.full(group.shape, middle, tl.uint8)
    else:
        zeros = tl.load(weight[2] + group, mask=present, other=0)
    # Converting an integer is slow. As the low bits of the float 2^23, or from bit 8 of 2^15, a code just adds to it.
    if table != 0:
        codes = tl.reshape((quads >> tl.arange(0, 4)[None, None, None, :] * 8) & 15, shape)
        bends = (tl.full((1, 1, 1), table, tl.uint64) >> (4 * codes).to(tl.uint64)).to(tl.int32) & 15
        steps = (codes * (64 >> bits) + bends + 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + middle)
    else:
        halves = tl.reshape(quads >> tl.arange(0, 2)[None, None, None, :] * 16, (shape[0], shape[1], 16, 1))
        second = tl.arange(0, 2)[None, None, None, :] == 1
        bases, zeros = tl.where(second, 32768.0, 8388608.0), zeros[:, :, None, None]
        # Adding the address's low bits, which are 0, keeps the compiler from splitting one instruction into three.
        masks = tl.where(second, 0xFF00, 0xFF) + (weight[0].to(tl.int64) & 3).to(tl.int32)
        biased = (halves & masks | bases.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
        if zeros.dtype == tl.uint8:
            steps = tl.reshape(biased - (bases + zeros.to(tl.float32)), shape)
        else:
            steps = tl.reshape((biased - bases) - zeros.to(tl.float32), shape)
    return steps, scales.to(tl.float32)


@triton.jit
def _hadamard() -> tl.tensor:
    """[64, 64], as in quant/rotation.py."""
    shared = tl.arange(0, 64)[:, None] & tl.arange(0, 64)[None, :]
    shared ^= shared >> 4
    shared ^= shared >> 2
    return tl.where(((shared ^ shared >> 1) & 1) == 0, 0.125, -0.125)


@triton.jit
def rotate_runs(values: tl.tensor) -> tl.tensor:
    """[runs, 64] times the Hadamard matrix, by six rounds of sums and differences."""
    runs: tl.constexpr = values.shape[0]
    for _ in tl.static_range(6):
        even, odd = tl.split(tl.reshape(values, (runs, 32, 2)))
        values = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (runs, 64))
    return values * 0.125


@triton.jit
def values_at(
    weight: tl.tuple,
    expert: tl.tensor,
    row: tl.tensor,
    present: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    cols: tl.constexpr,
    group_chunks: tl.constexpr,
    bits: tl.constexpr,
    compact: tl.constexpr,
    table: tl.constexpr,
    middle: tl.constexpr,
    foreign: tl.constexpr,
    cores: tl.constexpr,
) -> tl.tensor:
    """The weights themselves, in those rows and the 64 columns from `first` on. With 0 `bits` they are not packed."""
    col = first + tl.arange(0, 64)
    if bits == 0:
        at = (expert * rows + row.to(tl.int64))[:, None] * cols + col[None, :]
        values = tl.load(weight[0] + at, mask=present[:, None] & (col < cols)[None, :], other=0)
    else:
        tile, chunk = expert * tl.cdiv(rows, 16) + row.to(tl.int64) // 16, (first // 32 + tl.arange(0, 2))[None, :]
        inside = present[:, None] & (chunk * 32 < cols)
        steps, scales = steps_and_scales(
            weight,
            tile[:, None],
            (row % 16)[:, None],
            chunk,
            inside,
            cols,
            group_chunks,
            bits,
            compact,
            table,
            middle,
            foreign,
        )
        values = tl.reshape(steps * scales[:, :, None], (row.shape[0], 64))
        if compact:
            turned = tl.dot(values.to(tl.float16), _hadamard().to(tl.float16)) if cores else rotate_runs(values)
            values = turned if cols % 64 == 0 else tl.where(first + 64 <= cols, turned, values)
        if weight[3] is not None:
            values *= tl.load(weight[3] + expert * cols + col, mask=col < cols, other=0)[None, :]
    return values
