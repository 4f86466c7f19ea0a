"""Kernels for the steps between a block's products. kernels/layers.py has each one's reference."""

import triton
import triton.language as tl

from snugfit.kernels.triton.unpacking import rotate_runs


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def normalize(
    x: tl.tensor,
    added: tl.tensor,  # or None. Times `scale`, it is added to x first, and `summed` gets the result.
    summed: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rotated: tl.tensor,  # or None. It gets what `rotated_inputs` would make of `out`, with those `channels`.
    channels: tl.tuple,
    scale: float,
    epsilon: float,
    offset: float,
    size: tl.constexpr,
    centred: tl.constexpr,
    block: tl.constexpr,
) -> None:
    col = tl.arange(0, block)
    at, inside = tl.program_id(0) * size + col, col < size
    values = tl.load(x + at, mask=inside, other=0)
    if added is not None:
        values = (values.to(tl.float32) + scale * tl.load(added + at, mask=inside, other=0)).to(values.dtype)
        tl.store(summed + at, values, mask=inside)
    values = values.to(tl.float32)
    if centred:
        values = tl.where(inside, values - tl.sum(values) / size, 0)
    values *= tl.rsqrt(tl.sum(values * values) / size + epsilon)
    values *= offset if weight is None else offset + tl.load(weight + col, mask=inside, other=0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + col, mask=inside, other=0).to(tl.float32)
    values = values.to(out.dtype.element_ty)
    tl.store(out + at, values, mask=inside)
    if rotated is not None:
        for matrix in tl.static_range(len(channels)):
            scaled = values.to(tl.float32)
            if channels[0] is not None:
                scaled *= tl.load(channels[matrix] + col, mask=inside, other=0)
            turned = tl.reshape(rotate_runs(tl.reshape(scaled, (block // 64, 64))), (block,))
            tl.store(rotated + matrix * tl.num_programs(0) * size + at, turned, mask=inside)


@triton.jit
def swish_gate(
    y: tl.tensor,  # [tokens, 2 * size]
    out: tl.tensor,
    size: tl.constexpr,
    linear: tl.constexpr,
    cubic: tl.constexpr,
    limit: tl.constexpr,
    up_offset: tl.constexpr,
    interleaved: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token, col = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    at = y + token * 2 * size + (2 * col if interleaved else col)
    gate = tl.load(at, mask=col < size, other=0).to(tl.float32)
    up = tl.load(at + (1 if interleaved else size), mask=col < size, other=0).to(tl.float32)
    if limit != 0:
        gate = tl.minimum(gate, limit, tl.PropagateNan.ALL)
        up = tl.clamp(up, -limit, limit, tl.PropagateNan.ALL)
    values = gate * tl.sigmoid(gate * (linear + cubic * gate * gate)) * (up + up_offset)
    tl.store(out + token * size + col, values.to(out.dtype.element_ty), mask=col < size)


@triton.jit
def route(
    logits: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    correction: tl.tensor,
    epsilon: float,
    factor: float,
    experts: tl.constexpr,
    top_k: tl.constexpr,
    sigmoid: tl.constexpr,
    normalized: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token, expert = tl.program_id(0), tl.arange(0, block)
    scores = tl.load(logits + token * experts + expert, mask=expert < experts, other=-float("inf")).to(tl.float32)
    if sigmoid:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    merits = scores
    if correction is not None:
        merits += tl.load(correction + expert, mask=expert < experts, other=0).to(tl.float32)
    # NaN gets a place too, so that every id is an expert's.
    merits = tl.where(expert < experts, tl.where(merits == merits, merits, 0), -float("inf"))
    places = tl.full((block,), top_k, tl.int32)
    for place in range(top_k):
        best = expert == tl.argmax(merits, 0)
        places, merits = tl.where(best, place, places), tl.where(best, -float("inf"), merits)
    chosen = places < top_k
    if normalized:
        scores /= tl.sum(tl.where(chosen, scores, 0)) + epsilon
    tl.store(ids + token * top_k + places, expert.to(tl.int64), mask=chosen)
    tl.store(weights + token * top_k + places, scores * factor, mask=chosen)


@triton.jit
def combine(
    results: tl.tensor, weights: tl.tensor, out: tl.tensor, size: tl.constexpr, top_k: tl.constexpr, block: tl.constexpr
) -> None:
    token, col = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    total = tl.zeros((block,), tl.float32)
    for place in tl.static_range(top_k):
        values = tl.load(results + (token * top_k + place) * size + col, mask=col < size, other=0)
        total += values.to(tl.float32) * tl.load(weights + token * top_k + place).to(tl.float32)
    tl.store(out + token * size + col, total.to(out.dtype.element_ty), mask=col < size)


@triton.jit
def _store_row(row: tl.tensor, values: tl.tensor, size: tl.constexpr) -> None:
    """Into the KV cache. One of bytes takes int8 values and then their scales, as in quant/cache_rows.py."""
    block: tl.constexpr = values.shape[0]
    if row.dtype.element_ty == tl.uint8:
        groups = tl.reshape(values.to(tl.float32), (block // 32, 32))
        scales, group = tl.max(tl.abs(groups), 1) / 127, tl.arange(0, block // 32)
        codes = tl.floor(groups / tl.maximum(scales, 1e-30)[:, None] + 0.5).to(tl.int8)
        col = group[:, None] * 32 + tl.arange(0, 32)[None, :]
        tl.store(row + col, codes.to(tl.uint8, bitcast=True), mask=col < size)
        tl.store((row + size).to(tl.pointer_type(tl.float32)) + group, scales, mask=group * 32 < size)
    else:
        tl.store(row + tl.arange(0, block), values, mask=tl.arange(0, block) < size)


@triton.jit
def _load_rows(
    rows: tl.tensor, present: tl.tensor, size: tl.constexpr, block: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    col = tl.arange(0, block)[None, :]
    values = tl.load(rows[:, None] + col, mask=present[:, None] & (col < size), other=0)
    if values.dtype == tl.uint8:
        group = tl.arange(0, block // 32)[None, :]
        places = (rows + size).to(tl.pointer_type(tl.float32))[:, None] + group
        scales = tl.load(places, mask=present[:, None] & (group * 32 < size), other=0)
        groups = tl.reshape(values.to(tl.int8, bitcast=True).to(tl.float32), (rows.shape[0], block // 32, 32))
        values = tl.reshape(groups * scales[:, :, None], (rows.shape[0], block)).to(dtype)
    return values


@triton.jit
def rotate_and_append(
    qkv: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,  # [kv_heads, capacity, row_size], like values
    values: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    cos: tl.tensor,  # [tokens, pairs], like sin; or None
    sin: tl.tensor,
    query_norm: tl.tensor,  # a weight of [size], or None
    key_norm: tl.tensor,
    ring: int,
    capacity: int,
    epsilon: float,
    offset: float,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    size: tl.constexpr,
    row_size: tl.constexpr,
    pairs: tl.constexpr,
    neighbours: tl.constexpr,  # they are rotated together, and not columns that are `pairs` apart
    block: tl.constexpr,
) -> None:
    """A program takes one token's query head, or its key and value of one head."""
    token, head, col = tl.program_id(0), tl.program_id(1), tl.arange(0, block)
    source, inside = qkv + (token * (heads + 2 * kv_heads) + head) * size, col < size
    partner = tl.where(col < 2 * pairs, col ^ 1 if neighbours else tl.where(col < pairs, col + pairs, col - pairs), col)
    own = tl.load(source + col, mask=inside, other=0).to(tl.float32)
    other = tl.load(source + partner, mask=inside, other=0).to(tl.float32)
    if query_norm is not None:
        weight, factor = tl.where(head < heads, query_norm, key_norm), tl.rsqrt(tl.sum(own * own) / size + epsilon)
        own *= factor * (offset + tl.load(weight + col, mask=inside, other=0).to(tl.float32))
        other *= factor * (offset + tl.load(weight + partner, mask=inside, other=0).to(tl.float32))
    if cos is not None:
        angle = token * pairs + (col // 2 if neighbours else col % pairs)
        own *= tl.load(cos + angle, mask=col < 2 * pairs, other=1).to(tl.float32)
        own += tl.where(col < partner, -other, other) * tl.load(sin + angle, mask=col < 2 * pairs, other=0)
    rotated = own.to(qkv.dtype.element_ty)
    if head < heads:
        tl.store(queries + (token * heads + head) * size + col, rotated, mask=inside)
    else:
        place = tl.load(starts + token) + tl.load(positions + token) % ring
        row = ((head - heads).to(tl.int64) * capacity + place) * row_size
        _store_row(keys + row, rotated, size)
        _store_row(values + row, tl.load(source + kv_heads * size + col, mask=inside, other=0), size)


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, cores: tl.constexpr) -> tl.tensor:
    """In float32. Without tensor cores, Triton's own product needs more registers than there are."""
    if cores:
        result = tl.dot(a.to(b.dtype), b)
    else:
        result = tl.sum(a.to(tl.float32)[:, :, None] * b.to(tl.float32)[None, :, :], 1)
    return result


@triton.jit
def attend_split(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    means: tl.tensor,  # [tokens, heads, splits, size]: the values, weighted within each split
    masses: tl.tensor,  # [tokens, heads, splits]: the log of the sum of its exponentiated scores
    ring: int,
    capacity: int,
    window: int,
    scaling: float,
    cap: tl.constexpr,
    group: tl.constexpr,  # of query heads, for each head of keys
    size: tl.constexpr,
    row_size: tl.constexpr,
    block: tl.constexpr,
    block_heads: tl.constexpr,
    block_keys: tl.constexpr,
    cores: tl.constexpr,
) -> None:
    """Flash decoding: a program takes one split of one token's keys. Lengths are read here, so a graph suits any."""
    token, kv_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    length = tl.load(positions + token).to(tl.int32) + 1
    oldest = tl.maximum(length - window, 0)
    each = tl.cdiv(length - oldest, splits * block_keys) * block_keys
    first = oldest + split * each
    stop, start = tl.minimum(first + each, length), kv_head.to(tl.int64) * capacity + tl.load(starts + token)
    member, col = tl.arange(0, block_heads), tl.arange(0, block)[None, :]
    head, inside = (token * tl.num_programs(1) + kv_head) * group + member, (member < group)[:, None] & (col < size)
    query = tl.load(queries + head[:, None] * size + col, mask=inside, other=0)
    top = tl.full((block_heads,), -float("inf"), tl.float32)
    mass, total = tl.zeros((block_heads,), tl.float32), tl.zeros((block_heads, block), tl.float32)
    for begin in range(first, stop, block_keys):
        position = begin + tl.arange(0, block_keys)
        rows, present = (start + position % ring) * row_size, position < stop
        key = _load_rows(keys + rows, present, size, block, query.dtype)
        scores = _product(query, tl.trans(key), cores) * scaling
        if cap != 0:
            scores = cap * _tanh(scores / cap)
        scores = tl.where(present[None, :], scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        shares, kept = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        value = _load_rows(values + rows, present, size, block, query.dtype)
        total = total * kept[:, None] + _product(shares, value, cores)
        top, mass = higher, mass * kept + tl.sum(shares, 1)
    mass = tl.where(mass == 0, 1, mass)  # of an empty split, whose top is minus infinity
    tl.store(means + (head * splits + split)[:, None] * size + col, total / mass[:, None], mask=inside)
    tl.store(masses + head * splits + split, top + tl.log(mass), mask=member < group)


@triton.jit
def join_splits(
    means: tl.tensor,
    masses: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    size: tl.constexpr,
    splits: tl.constexpr,
    block: tl.constexpr,
) -> None:
    head = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    split, col = head * splits + tl.arange(0, splits), tl.arange(0, block)
    mass = tl.load(masses + split)
    top = tl.max(mass)
    shares = tl.exp(mass - top)
    whole = tl.sum(shares)
    if sinks is not None:
        whole += tl.exp(tl.load(sinks + tl.program_id(1)).to(tl.float32) - top)
    parts = tl.load(means + split[:, None] * size + col[None, :], mask=(col < size)[None, :], other=0)
    tl.store(out + head * size + col, (tl.sum(parts * shares[:, None], 0) / whole).to(out.dtype.element_ty), col < size)
