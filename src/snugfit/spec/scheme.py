"""How one matrix is quantized, and the shapes that follow. See docs/format.md."""

from dataclasses import MISSING, dataclass, fields, replace
from functools import lru_cache
from math import lcm, prod
from typing import Any, Literal, get_args

from snugfit.spec.errors import InputError
from snugfit.spec.levels import EVEN, SCALE_TYPES, TABLES, is_narrow
from snugfit.spec.sizes import ceil_div, round_up

WIDTHS = (2, 3, 4, 5, 6, 8)
TILE_ROWS = 16
CHUNK_COLS = 32
VECTOR_BYTES = 64
HALF_CHUNK = 16  # the smallest group
ROTATED_COLS = 64  # mixed by one Hadamard matrix
COLUMN_PARTS = ("channel_scales", "order")  # of a packed matrix: they have a value for each column, and no rows
WHOLE_ROW = 0  # as the size of a group or a block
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
    """Each group of columns in each row has a scale. An `affine` weight is `(code - zero) * scale`."""

    bits: int
    group_size: int = 64
    float_zeros: bool = False
    channel_scales: bool = False
    # These two only narrow what the solvers may choose, for the sake of other runtimes.
    symmetry: Symmetry = "none"
    short_scales: bool = False  # exact in bfloat16 too
    # Format 2 added the rest.
    levels: str = ""  # EVEN or a table's name: a weight is `levels[code] * scale`
    mins: bool = False  # a weight is `code * scale - min`
    scale_type: str = "float16"  # any other is one byte, times a float16 that a block of groups shares
    block_size: int = WHOLE_ROW
    scale_bits: int = 8  # of an int8 scale or a min, that the solvers may use
    rotated: bool = False  # the columns are mixed, ROTATED_COLS at a time
    permuted: bool = False  # the columns are stored in another order, as with GPTQ's act-order

    def __post_init__(self) -> None:
        if type(self.bits) is not int or self.bits not in WIDTHS:
            raise InputError(f"Cannot quantize to {self.bits!r} bits. Choose 2, 3, 4, 5, 6 or 8.")
        if type(self.group_size) is not int or self.group_size < 0 or not self._suits_kernels():
            raise InputError(
                f"A group size of {self.group_size!r} will not do. "
                f"Use a multiple of {CHUNK_COLS}, or {WHOLE_ROW} for one group per row."
            )
        if self.symmetry not in get_args(Symmetry):
            raise InputError(f"{self.symmetry!r} is not a kind of symmetry.")
        known = self.scale_type in SCALE_TYPES and (self.levels in ("", EVEN) or self.table)
        blocks = not self.block_size or (self.group_size and not self.block_size % max(self.group_size, CHUNK_COLS))
        mins = not self.mins or (self.scale_type == "int8" and not self.levels and not self.channel_scales)
        zeros = self.scale_type == "float16" or self.levels or self.mins
        order = not (self.permuted and (self.channel_scales or self.rotated))
        fractions = not (self.float_zeros and (self.levels or self.mins or self.rotated))
        if not (known and blocks and mins and zeros and order and fractions) or self.block_size < 0:
            raise InputError(f"{self} is not a layout that snugfit knows.")

    def _suits_kernels(self) -> bool:
        """Groups of half a chunk are for Q2_K, Q3_K, Q6_K and NVFP4."""
        if self.group_size != HALF_CHUNK:
            return not self.group_size % CHUNK_COLS
        suited = self.bits == 4 and is_narrow(self.table) if self.table else self.bits in (2, 3, 6)
        return suited and self.scale_type != "float16"

    def to_dict(self) -> dict[str, Any]:
        """Without the fields of format 2 that it does not use, so that a model of format 1 keeps its checksum."""
        names = [field.name for field in fields(self)]
        defaults = {field.name: field.default for field in fields(self)[names.index("levels") :]}
        return {name: value for name, value in vars(self).items() if value != defaults.get(name, MISSING)}

    @property
    def affine(self) -> bool:
        """Whether it is all integer codes and zero-points, as other runtimes' kernels take."""
        return not (self.levels or self.mins or self.rotated or self.permuted)

    @property
    def column_part(self) -> str | None:
        return "order" if self.permuted else "channel_scales" if self.channel_scales else None

    @property
    def table(self) -> tuple[float, ...]:
        """Empty if the levels are evenly spaced."""
        return TABLES.get((self.levels, self.bits), ())

    @property
    def speed_key(self) -> str:
        return f"{'affine' if self.affine else 'compact'} {self.bits}"

    @property
    def max_code(self) -> int:
        return (1 << self.bits) - 1

    @property
    def middle_code(self) -> int:
        return 1 << self.bits - 1

    @property
    def cut_cols(self) -> int:
        """The columns can be split at any multiple of this, unless they are permuted."""
        return lcm(ROTATED_COLS if self.rotated else CHUNK_COLS, self.group_size or 1, self.block_size or 1)

    def group_cols(self, cols: int) -> int:
        """Columns in each group but the last, which may be shorter."""
        padded = round_up(cols, CHUNK_COLS)
        return min(self.group_size or padded, padded)

    def group_count(self, cols: int) -> int:
        """Groups cover whole chunks."""
        return ceil_div(round_up(cols, CHUNK_COLS), self.group_cols(cols))

    def block_cols(self, cols: int) -> int:
        """Likewise for blocks, which hold whole groups."""
        return self.block_size or self.group_count(cols) * self.group_cols(cols)

    def layouts(self, rows: int, cols: int, experts: int = 0) -> dict[str, Layout]:
        """The tensors that hold a packed [rows, cols] matrix, or a stack of `experts` of them."""
        stack = (experts,) if experts else ()
        tiles, groups = ceil_div(rows, TILE_ROWS), self.group_count(cols)
        grid, narrow = (*stack, tiles, groups, TILE_ROWS), self.scale_type != "float16"
        layouts = {
            "codes": Layout((*stack, tiles, ceil_div(cols, CHUNK_COLS), self.bits, VECTOR_BYTES), "uint8"),
            "scales": Layout(grid, "uint8" if narrow else "float16"),
        }
        if not self.levels:
            layouts["zeros"] = Layout(grid, "float16" if self.float_zeros else "uint8")
        if narrow:
            blocks = ceil_div(cols, self.block_cols(cols))
            layouts["block_scales"] = Layout((*stack, tiles, blocks, 1 + self.mins, TILE_ROWS), "float16")
        if self.column_part:
            layouts[self.column_part] = Layout((*stack, cols), "int32" if self.permuted else "float32")
        return layouts

    def device_bytes(self, rows: int, cols: int) -> int:
        """Room for one matrix in any kernel's layout, in runs of at most DEVICE_RUN_ROWS."""
        return _device_bytes(self, rows, cols)


def cache_row_bytes(size: int) -> int:
    """Bytes of one key or value in an 8-bit KV cache: `size` int8 values, and then their scales."""
    return size + 4 * ceil_div(size, CACHE_SCALE_COLS)


@lru_cache(4096)
def _device_bytes(scheme: Scheme, rows: int, cols: int) -> int:
    widest = replace(scheme, float_zeros=True) if scheme.affine and scheme.bits in VENDOR_WIDTHS else scheme
    runs = (widest.layouts(min(rows - start, DEVICE_RUN_ROWS), cols) for start in range(0, rows, DEVICE_RUN_ROWS))
    return sum(round_up(layout.nbytes, DEVICE_ALIGNMENT) for run in runs for layout in run.values())


def compact(bits: int, group_size: int = Scheme.group_size) -> Scheme:
    """The layout that loses least for its bytes: rotated columns, uneven levels up to 4 bits, and one-byte scales."""
    levels = "normal" if ("normal", bits) in TABLES else EVEN
    return Scheme(bits, group_size, channel_scales=True, levels=levels, scale_type="e3m4", rotated=True)
