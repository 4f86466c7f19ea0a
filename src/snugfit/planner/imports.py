"""The forms in which a checkpoint that is quantized already can be stored. Each takes the checkpoint's own anatomy."""

from collections import Counter
from dataclasses import replace

from snugfit.planner.bit_allocation import OUTER_BITS
from snugfit.spec.anatomy import Anatomy, Param
from snugfit.spec.scheme import Scheme
from snugfit.spec.settings import KEEP, KEEP_8, Bits


def stored_form(imported: Anatomy, kept: str) -> Anatomy:
    def stored(param: Param) -> Param:
        if kept == KEEP:
            return replace(param, role="dense", transposed=False, reason="dense in the checkpoint")
        return replace(param, scheme=Scheme(OUTER_BITS), reason="floats")

    return replace(imported, params=tuple(stored(p) if p.is_matrix and not p.scheme else p for p in imported.params))


def forms_for(imported: Anatomy, bits: Bits) -> tuple[str, ...]:
    """Those that `--bits` allows, the most precise first. None if it asks for another precision."""
    narrow = KEEP_8 if any(not param.scheme for param in imported.matrices) else KEEP
    forms = {"auto": (KEEP, narrow), KEEP: (KEEP,), KEEP_8: (narrow,), usual_width(imported): (narrow,)}
    return tuple(dict.fromkeys(forms.get(bits, ())))


def usual_width(imported: Anatomy) -> int:
    """The one that most of its weights have."""
    counts = Counter[int]()
    for param in imported.params:
        if param.scheme:
            counts[param.scheme.bits] += param.count * (param.role == "linear")
    return counts.most_common(1)[0][0]


def kept_bits(imported: Anatomy) -> float:
    """The mean width of the checkpoint's quantized linear layers."""
    return imported.bits or usual_width(imported)
