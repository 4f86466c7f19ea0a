"""What a code or a one-byte scale stands for. docs/format.md describes both."""

EVEN = "even"  # the levels of any width: each code less the middle one

# By name and width.
TABLES: dict[tuple[str, int], tuple[float, ...]] = {
    # Lloyd's algorithm on groups of 64 bell-shaped weights, each with a signed scale of its own. They are whole
    # numbers within 32, so that the CPU kernel sums their products in 16 bits.
    ("normal", 2): (-32, -11, 4, 22),
    ("normal", 3): (-32, -19, -11, -5, 1, 8, 15, 25),
    ("normal", 4): (-32, -26, -21, -16, -12, -9, -6, -3, 0, 3, 6, 9, 13, 17, 22, 28),
    # llama.cpp's IQ4_NL and IQ4_XS.
    ("iq4", 4): (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
    # Twice the 4-bit floats of MXFP4 and NVFP4.
    ("e2m1", 4): (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),
    # bitsandbytes' NF4.
    ("nf4", 4): (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
        -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
        0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ),
}  # fmt: skip
NARROW_LEVEL = 32

SCALE_TYPES = ("float16", "int8", "e3m4", "e4m3")
MANTISSA_BITS = {"e3m4": 4, "e4m3": 3}  # of the 8-bit floats, which have a sign, subnormals and no infinity or NaN


def is_narrow(table: tuple[float, ...]) -> bool:
    return all(abs(level) <= NARROW_LEVEL and level == int(level) for level in table)
