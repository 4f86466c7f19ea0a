"""How one matrix is quantized, and the shapes that follow. See docs/format.md."""

from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from typing import Literal, get_args

from snugfit.spec.errors import InputError
from snugfit.spec.sizes import ceil_div, round_up

WIDTHS = (2, 3, 4, 5, 6, 8)
TILE_ROWS = 16
CHUNK_COLS = 32
VECTOR_BYTES = 64
WHOLE_ROW = 0  # as a group size
DEVICE_ALIGNMENT = 512  # bytes, as accelerators' allocators give and their kernels expect
DEVICE_RUN_ROWS = 65520  # the most whole tiles that every vendor's kernel takes in one call
CACHE_SCALE_COLS = 32  # values of an 8-bit KV cache that share a float32 scale
VENDOR_WIDTHS = (4, 8)  # vendors' kernels take these, with zero-points of two bytes

# What zero-points may be. none: any code. strict: the middle one, 2^(bits - 1). signed: that or the one below, which is
# the same grid mirrored, as with a negative scale.
Symmetry = Literal["none", "signed", "strict"]

ITEM_BYTES = {
    "bool": 1,
    "uint8": 1,
    "int8": 1,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "int16": 2,
    "float16": 2,
    "bfloat16": 2,
    "int32": 4,
    "float32": 4,
    "int64": 8,
    "float64": 8,
}


@dataclass(frozen=True)
class Layout:
    """The shape and dtype of one tensor."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class Scheme:
    """`(code - zero) * scale`, with one scale and zero-point per group of columns in each row."""

    bits: int
    group_size: int = 64
    float_zeros: bool = False
    channel_scales: bool = False
    # These two only narrow what the solvers may choose, for the sake of other runtimes.
    symmetry: Symmetry = "none"
    short_scales: bool = False  # exact in bfloat16 too

    def __post_init__(self) -> None:
        if type(self.bits) is not int or self.bits not in WIDTHS:
            raise InputError(f"Cannot quantize to {self.bits!r} bits. Choose 2, 3, 4, 5, 6 or 8.")
        if type(self.group_size) is not int or self.group_size < 0 or self.group_size % CHUNK_COLS:
            raise InputError(
                f"A group size of {self.group_size!r} will not do. "
                f"Use a multiple of {CHUNK_COLS}, or {WHOLE_ROW} for one group per row."
            )
        if self.symmetry not in get_args(Symmetry):
            raise InputError(f"{self.symmetry!r} is not a kind of symmetry.")

    @property
    def max_code(self) -> int:
        return (1 << self.bits) - 1

    @property
    def middle_code(self) -> int:
        return 1 << self.bits - 1

    def group_cols(self, cols: int) -> int:
        """Columns in each group but the last, which may be shorter."""
        padded = round_up(cols, CHUNK_COLS)
        return min(self.group_size or padded, padded)

    def layouts(self, rows: int, cols: int, experts: int = 0) -> dict[str, Layout]:
        """The tensors that hold a packed [rows, cols] matrix, or a stack of `experts` of them."""
        stack = (experts,) if experts else ()
        tiles, groups = ceil_div(rows, TILE_ROWS), ceil_div(cols, self.group_cols(cols))
        layouts = {
            "codes": Layout((*stack, tiles, ceil_div(cols, CHUNK_COLS), self.bits, VECTOR_BYTES), "uint8"),
            "scales": Layout((*stack, tiles, groups, TILE_ROWS), "float16"),
            "zeros": Layout((*stack, tiles, groups, TILE_ROWS), "float16" if self.float_zeros else "uint8"),
        }
        if self.channel_scales:
            layouts["channel_scales"] = Layout((*stack, cols), "float32")
        return layouts

    def device_bytes(self, rows: int, cols: int) -> int:
        """Room for one matrix in any kernel's layout, in runs of at most DEVICE_RUN_ROWS."""
        return _device_bytes(self, rows, cols)


def cache_row_bytes(size: int) -> int:
    """Bytes of one key or value in an 8-bit KV cache: `size` int8 values, and then their scales."""
    return size + 4 * ceil_div(size, CACHE_SCALE_COLS)


@lru_cache(4096)
def _device_bytes(scheme: Scheme, rows: int, cols: int) -> int:
    widest = replace(scheme, float_zeros=scheme.float_zeros or scheme.bits in VENDOR_WIDTHS)
    runs = (widest.layouts(min(rows - start, DEVICE_RUN_ROWS), cols) for start in range(0, rows, DEVICE_RUN_ROWS))
    return sum(round_up(layout.nbytes, DEVICE_ALIGNMENT) for run in runs for layout in run.values())
