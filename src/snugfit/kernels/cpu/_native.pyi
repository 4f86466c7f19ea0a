from typing import Any

def instruction_sets() -> list[str]: ...
def weight(
    codes: int,
    scales: int,
    zeros: int,
    channel_scales: int,
    rows: int,
    cols: int,
    group_cols: int,
    bits: int,
    float_zeros: bool,
    file: int,
    /,
) -> bytes: ...
def stream(ranges: list[tuple[int, int, int]], slots: int, /) -> object: ...
def streamed(weight: bytes, stream: object, first_slab: int, slab_tiles: int, /) -> bytes: ...
def matmul(
    instruction_set: str, weight: bytes, bias: tuple[int, int], x: int, y: int, tokens: int, dtype: int, threads: int, /
) -> None: ...
def look_up(weight: bytes, ids: int, count: int, out: int, /) -> None: ...
def add_reversed(weight: bytes, x: int, x_stride: int, y: int, tokens: int, dtype: int, threads: int, /) -> None: ...
def dequantize(weight: bytes, out: int, stride: int, threads: int, /) -> None: ...
def block(
    projections: list[tuple[bytes | None, tuple[int, int], int, int]],
    norms: list[tuple[tuple[int, int], float]],
    hidden: int,
    inner: int,
    stride: int,
    heads: int,
    kv_heads: int,
    head_size: int,
    scaling: float,
    /,
) -> bytes: ...
def run_block(
    instruction_set: str,
    block: bytes,
    first: int,
    stop: int,
    hidden: int,
    out: int,
    tokens: tuple[int, ...],
    cache: tuple[Any, ...],
    /,
) -> None: ...
