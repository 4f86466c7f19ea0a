"""Byte counts as people write and read them."""

import re
from fractions import Fraction

from snugfit.spec.errors import InputError

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40
MAX_BYTES = 2**60
PAGE_BYTES = 4 * KIB  # reads that bypass the page cache start and end on multiples of this

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgt])(i?))?(b?)", re.IGNORECASE | re.ASCII)


def parse_size(size: str | int) -> int:
    """Bytes in `8GB`, `8G` (powers of 1000) or `1.5 GiB` (powers of 1024), in any letter case."""
    match = _SIZE.fullmatch(" ".join(str(size).split()))
    if match is None:
        raise InputError(f"{str(size)[:40]!r} is not a size. Write it like 2GiB, 1.5GB or 900MiB.")
    number, prefix, binary, _ = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    count = Fraction(number) * (1024 if binary else 1000) ** power
    if not prefix and count.denominator != 1:
        raise InputError(f"{size!r} needs a unit, as in {number}GiB.")
    if count > MAX_BYTES:
        raise InputError(f"{size!r} is more than the largest size snugfit accepts, 2^60 bytes.")
    return int(count)


def format_size(count: float) -> str:
    """Binary units with three or four significant digits."""
    if count >= 10 * TIB:
        return f"{count / TIB:,.1f} TiB"
    if count >= GIB:
        return f"{count / GIB:,.2f} GiB" if count < 100 * GIB else f"{count / GIB:,.0f} GiB"
    if count >= MIB:
        return f"{count / MIB:.1f} MiB" if count < 100 * MIB else f"{count / MIB:.0f} MiB"
    return f"{count / KIB:.0f} KiB" if count >= KIB else f"{count:.0f} B"


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step
