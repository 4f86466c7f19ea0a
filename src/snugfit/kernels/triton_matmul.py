"""A Triton kernel that multiplies a few tokens straight from the stored layout, at every width.

Import it only where Triton is installed. docs/format.md describes the layout.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels.device import CHANNELS, DeviceWeight
from snugfit.quant.rotation import rotate
from snugfit.spec.sizes import ceil_div

BLOCK_TOKENS, BLOCK_ROWS, BLOCK_CHUNKS = 16, 32, 4  # a chunk is 32 columns


@triton.jit
def _plane(words: tl.tensor, present: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """[chunks, 32, rows] fields of `width` bits. `words` points at each chunk's and row's first word of the plane."""
    col = tl.arange(0, 32)[None, :, None]
    quad, fields = col // 4, 8 // width
    word = tl.load(words + quad // fields * 16, mask=present, other=0)
    return (word >> (col % 4 * 8 + quad % fields * width)) & ((1 << width) - 1)


@triton.jit
def packed_matmul(
    x: tl.tensor,
    y: tl.tensor,
    codes: tl.tensor,  # int32 [tiles, chunks, bits, 16]
    scales: tl.tensor,  # [tiles, groups, 16], like zeros
    zeros: tl.tensor,  # if `compact`, the scales of the rows: [tiles, 16]
    levels: tl.tensor,
    channels: tl.tensor,
    tokens: int,
    rows: int,
    cols: tl.constexpr,
    group_chunks: tl.constexpr,
    bits: tl.constexpr,
    low_bits: tl.constexpr,  # in the first plane; the rest are in a second
    scaled_channels: tl.constexpr,
    rescaled: tl.constexpr,  # x has its channel scales already, but for one factor, which is in `channels`
    compact: tl.constexpr,  # scales are E3M4, and there are no zero-points
    tabled: tl.constexpr,
    block_tokens: tl.constexpr,
    block_rows: tl.constexpr,
    block_chunks: tl.constexpr,
) -> None:
    chunks: tl.constexpr = (cols + 31) // 32
    groups: tl.constexpr = (chunks + group_chunks - 1) // group_chunks
    row = tl.program_id(0) * block_rows + tl.arange(0, block_rows)
    token = tl.program_id(1) * block_tokens + tl.arange(0, block_tokens)
    tile, lane = (row // 16).to(tl.int64)[None, None, :], (row % 16)[None, None, :]
    total = tl.zeros((block_tokens, block_rows), tl.float32)
    for first in range(0, chunks, block_chunks):
        chunk = (first + tl.arange(0, block_chunks))[:, None, None]
        present = (chunk < chunks) & (row < rows)[None, None, :]
        words = codes + (tile * chunks + chunk) * (bits * 16) + lane
        code = _plane(words, present, low_bits)
        if bits > low_bits:
            code |= _plane(words + low_bits * 16, present, bits - low_bits) << low_bits
        group = (tile * groups + chunk // group_chunks) * 16 + lane
        if compact:
            byte = tl.load(scales + group, mask=present, other=0).to(tl.int32)
            half = ((byte & 0x80) << 8 | (byte & 0x7F) << 6).to(tl.uint16).to(tl.float16, bitcast=True)
            unit = tl.load(zeros + tile * 16 + lane, mask=(row < rows)[None, None, :], other=0).to(tl.float32)
            scale = half.to(tl.float32) * (unit * 4096)
            level = tl.load(levels + code) if tabled else (code - (1 << bits - 1)).to(tl.float32)
        else:
            scale = tl.load(scales + group, mask=present, other=0).to(tl.float32)
            level = code.to(tl.float32) - tl.load(zeros + group, mask=present, other=0).to(tl.float32)
        weight = tl.reshape(level * scale, (block_chunks * 32, block_rows))
        col = first * 32 + tl.arange(0, block_chunks * 32)
        if scaled_channels:
            weight *= tl.load(channels + col, mask=col < cols, other=0)[:, None]
        inside = (token < tokens)[:, None] & (col < cols)[None, :]
        inputs = tl.load(x + token[:, None] * cols + col[None, :], mask=inside, other=0)
        total = tl.dot(inputs, weight.to(inputs.dtype), total, input_precision="ieee")
    if rescaled:
        total *= tl.load(channels)
    inside = (token < tokens)[:, None] & (row < rows)[None, :]
    tl.store(y + token[:, None] * rows + row[None, :], total.to(y.dtype.element_ty), mask=inside)


def constants(weight: DeviceWeight) -> dict[str, int]:
    """What the kernel is compiled for."""
    bits = weight.scheme.bits
    return {
        "cols": weight.cols,
        "group_chunks": weight.scheme.group_cols(weight.cols) // 32,
        "bits": bits,
        "low_bits": 1 << bits.bit_length() - 1,
        "scaled_channels": CHANNELS in weight.parts and not weight.scheme.rotated,
        "rescaled": CHANNELS in weight.parts and weight.scheme.rotated,
        "compact": not weight.scheme.affine,
        "tabled": bool(weight.scheme.table),
        "block_tokens": BLOCK_TOKENS,
        "block_rows": BLOCK_ROWS,
        "block_chunks": BLOCK_CHUNKS,
    }


def matmul(x: Tensor, weight: DeviceWeight) -> Tensor:
    """Contiguous [tokens, cols] to [tokens, rows], on the current device."""
    parts, y = weight.parts, x.new_empty(len(x), weight.rows)
    scheme, scales, size = weight.scheme, parts["scales"], None
    if scheme.table and "levels" not in weight.operands:
        weight.operands["levels"] = torch.tensor(scheme.table, dtype=torch.float32, device=x.device)
    if scheme.rotated:  # channel scales of at most 1, so that float16 neither overflows nor runs out of digits
        size = parts[CHANNELS].abs().max() if CHANNELS in parts else None
        x = rotate(x.float() if size is None else x * (parts[CHANNELS] / size)).to(x.dtype)
    grids = scales, parts["zeros" if scheme.affine else "block_scales"], weight.operands.get("levels", scales)
    operands = parts["codes"].view(torch.int32), *grids, parts.get(CHANNELS, scales) if size is None else size
    grid = ceil_div(weight.rows, BLOCK_ROWS), ceil_div(len(x), BLOCK_TOKENS)
    # Pipelined loads would take over 80 KiB of shared memory, which leaves room for one block on most chips.
    packed_matmul[grid](x, y, *operands, len(x), weight.rows, **constants(weight), num_stages=1)
    return y
