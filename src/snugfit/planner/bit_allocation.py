"""Bit allocation for mixed-precision quantization: which matrix gets how many bits."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from snugfit.spec.anatomy import Anatomy, Param
from snugfit.spec.scheme import WIDTHS, Scheme
from snugfit.spec.settings import Recipe

OUTER_BITS = 8  # for the embedding and the head: their errors reach the logits undiluted
WIDER = {2: 4, 3: 5, 4: 6, 5: 6, 6: 8, 8: 8}  # the same in the compact layout, by the width of the rest
# In a mixture whose experts are this share of the linears, these are the widths of attention and the shared experts.
EXPERTS_SHARE, SHARED_BITS = 0.8, {2: 4, 3: 5, 4: 5, 5: 6, 6: 8, 8: 8}
TABLE_NOISE = 0.85  # of uneven levels, against as many even ones. It was measured at 2 to 5 bits.
AUTO_FLOOR = 4
# Coarse, so that a little more or less free memory finds the same model in the model cache.
AUTO_STEPS = (8, 7.5, 7, 6.5, 6, 5.75, 5.5, 5.25, 5, 4.75, 4.5, 4.25, 4)


def auto_widths(recipe: Recipe) -> tuple[int, ...]:
    return tuple(bits for bits in recipe.widths or WIDTHS if bits >= AUTO_FLOOR)


def scheme_for(param: Param, bits: int, recipe: Recipe) -> Scheme:
    # HQQ has no calibration data, but the norm before the head shows which of the head's inputs are large.
    scheme = recipe.scheme(bits)
    return replace(scheme, channel_scales=True) if recipe.method == "hqq" and param.role == "head" else scheme


def widths_by_role(params: Sequence[Param], bits: int, recipe: Recipe) -> dict[str, int]:
    """Of each matrix, for `--bits`. What every token depends on, and is small beside the rest, gets more."""
    linears = [param for param in params if param.role == "linear"]
    stacked = sum(param.count for param in linears if param.experts)
    sparse = recipe.compact and stacked >= EXPERTS_SHARE * sum(param.count for param in linears)
    outer, shared = WIDER[bits] if recipe.compact else OUTER_BITS, SHARED_BITS[bits] if sparse else bits
    return {p.name: outer if p.role != "linear" else bits if p.experts else shared for p in params if p.is_matrix}


def uniform(anatomy: Anatomy, bits: int, recipe: Recipe) -> Anatomy:
    widths = widths_by_role(anatomy.params, bits, recipe)
    return anatomy.with_schemes({p.name: scheme_for(p, widths[p.name], recipe) for p in anatomy.matrices})


def size_at(anatomy: Anatomy, bits: float, recipe: Recipe) -> int:
    """Bytes of all the weights when the linears average `bits`, which need not be a width."""
    low = max(width for width in WIDTHS if width <= bits)
    high = min(width for width in WIDTHS if width >= bits)
    smaller, larger = (uniform(anatomy, width, recipe).weight_bytes for width in (low, high))
    return smaller if low == high else smaller + int((larger - smaller) * (bits - low) / (high - low))


def allocate(
    anatomy: Anatomy, sensitivity: Mapping[str, float], size_bytes: int, widths: Sequence[int], recipe: Recipe
) -> Anatomy:
    """The widths that lose least within `size_bytes`, which must hold the narrowest.

    A matrix loses its sensitivity times its scheme's `noise`. Each upgrade gains less per byte than the one before,
    so taking the best one first is optimal up to the last few that no longer fit.
    """

    def nbytes(param: Param, bits: int) -> int:
        return replace(param, scheme=scheme_for(param, bits, recipe)).nbytes

    def upgrade(index: int, bits: int) -> tuple[float, int, int]:
        param = matrices[index]
        gain = sensitivity[param.name] * (noise(recipe.scheme(bits)) - noise(recipe.scheme(wider[bits])))
        cost = nbytes(param, wider[bits]) - nbytes(param, bits)
        return -gain / cost, index, cost

    matrices, wider = anatomy.matrices, dict(pairwise(widths))
    chosen = [widths[0]] * len(matrices)
    spare = size_bytes - smallest_size(anatomy, widths[0], recipe)
    queue = sorted(upgrade(index, widths[0]) for index in range(len(matrices)))
    while queue:
        _, index, cost = heapq.heappop(queue)
        if cost <= spare:
            spare -= cost
            chosen[index] = wider[chosen[index]]
            if chosen[index] in wider:
                heapq.heappush(queue, upgrade(index, chosen[index]))
    return anatomy.with_schemes({p.name: scheme_for(p, b, recipe) for p, b in zip(matrices, chosen, strict=True)})


def smallest_size(anatomy: Anatomy, bits: int, recipe: Recipe) -> int:
    """Bytes of all the weights with every matrix, the embedding and the head too, at `bits`."""
    return anatomy.with_schemes({p.name: scheme_for(p, bits, recipe) for p in anatomy.matrices}).weight_bytes


def noise(scheme: Scheme) -> float:
    """The variance of the rounding error, which goes with the square of the grid's step."""
    return TABLE_NOISE / 4**scheme.bits if scheme.table else 1 / scheme.max_code**2
