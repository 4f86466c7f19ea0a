"""Common accelerators by name, with the memory and the peak bandwidth that their makers state."""

import re
from dataclasses import dataclass

from snugfit.spec.errors import InputError
from snugfit.spec.hardware import MAX_DEVICES

REACHED_SHARE = 0.8  # of the peak bandwidth, that a forecast counts on


@dataclass(frozen=True)
class Card:
    kind: str
    gigabytes: int  # taken as powers of 1,000, which leaves what error correction and the driver keep
    gigabytes_per_second: int


# fmt: off
_CUDA = {
    "rtx3060": (12, 360), "rtx3080": (10, 760), "rtx3090": (24, 936), "rtx4060": (8, 272), "rtx4060ti-16": (16, 288),
    "rtx4070": (12, 504), "rtx4080": (16, 717), "rtx4090": (24, 1008), "rtx5070": (12, 672), "rtx5080": (16, 960),
    "rtx5090": (32, 1792), "a6000": (48, 768), "rtx6000ada": (48, 960), "rtxpro6000": (96, 1792),
    "t4": (16, 320), "l4": (24, 300), "a10": (24, 600), "a40": (48, 696), "l40s": (48, 864),
    "v100-16": (16, 900), "v100-32": (32, 900), "a100-40": (40, 1555), "a100-80": (80, 2039),
    "h100": (80, 3350), "h100-pcie": (80, 2000), "h200": (141, 4800),
}
# fmt: on
CARDS = {name: Card("cuda", *figures) for name, figures in _CUDA.items()}
CARDS |= {"910b": Card("npu", 64, 1600), "910b4": Card("npu", 32, 800)}


def is_card(text: str) -> bool:
    """Whether it is meant as one, and not as a size."""
    return _plain(text) in CARDS or bool(re.match(r"[a-z]|\d+[x*]", _plain(text)))


def cards_named(text: str) -> list[Card]:
    """One, as in rtx4090, or several, as in 2xa100-40. Case, spaces and dashes do not matter."""
    count, name = re.fullmatch(r"(?:(\d{1,3})[x*])?(.*)", _plain(text), re.DOTALL).groups()  # type: ignore[union-attr]
    if not (found := [card for own, card in CARDS.items() if _plain(own) == name.removesuffix("gb")]):
        near = [own for own in CARDS if name and _plain(own).startswith(name)] or CARDS
        raise InputError(
            f"{text.strip()[:40]!r} is neither a limit, such as cuda:0=24GB, nor a card. Choose from {', '.join(near)}."
        )
    if not 1 <= int(count or 1) <= MAX_DEVICES:
        raise InputError(f"A machine has from 1 to {MAX_DEVICES} accelerators, not {count}.")
    return found * int(count or 1)


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())
