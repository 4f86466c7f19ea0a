"""llama.cpp's quantized types as schemes, and its mixes of them. The mixes follow its llama-quant.cpp."""

from snugfit.spec.anatomy import Anatomy, Param
from snugfit.spec.levels import EVEN
from snugfit.spec.scheme import HALF_CHUNK, Scheme

BLOCK_COLS = 256


def _blocked(bits: int, group_size: int, scale_bits: int, levels: str = "") -> Scheme:
    mins = not levels
    return Scheme(
        bits, group_size, levels=levels, mins=mins, scale_type="int8", block_size=BLOCK_COLS, scale_bits=scale_bits
    )


MXFP4 = Scheme(4, 32, levels="e2m1", scale_type="e4m3")
TYPES = {
    **{f"Q{bits}_0": Scheme(bits, 32, symmetry="signed") for bits in (4, 5, 8)},
    "Q3_K": _blocked(3, HALF_CHUNK, 6, EVEN),
    "Q4_K": _blocked(4, 32, 6),
    "Q5_K": _blocked(5, 32, 6),
    "Q6_K": _blocked(6, HALF_CHUNK, 8, EVEN),
    "IQ4_XS": _blocked(4, 32, 6, "iq4"),
    "IQ4_NL": Scheme(4, 32, levels="iq4"),
    "MXFP4": MXFP4,
}
# Those that snugfit reads as they are. With scales and mins of 1, a block's two scales are Q4_1's scale and offset.
READ_TYPES = TYPES | {
    **{f"Q{bits}_1": Scheme(bits, 32, mins=True, scale_type="int8", block_size=32) for bits in (4, 5)},
    "Q2_K": _blocked(2, HALF_CHUNK, 4),
    "NVFP4": Scheme(4, HALF_CHUNK, levels="e2m1", scale_type="e4m3"),
}
# For the others, a width that has room for the levels that a group of 32 has, or that loses little.
REFIT_BITS = {"TQ1_0": 2, "TQ2_0": 2, "IQ1_S": 2, "IQ1_M": 3, "IQ2_XXS": 3} | dict.fromkeys(
    ("IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"), 4
)
MIXES = {"Q3_K_M": "Q3_K", "IQ4_XS": "IQ4_XS", "Q4_K_M": "Q4_K", "Q5_K_M": "Q5_K", "Q6_K": "Q6_K"}  # and usual types
_UNBLOCKED = {"Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_0", "Q6_K": "Q8_0", "IQ4_XS": "IQ4_NL"}  # for other rows


def mixed_types(mix: str, anatomy: Anatomy) -> dict[str, str]:
    """The type of each matrix whose rows are whole groups."""
    wanted = ((p, _wanted(mix, p, anatomy)) for p in anatomy.matrices if not p.cols % 32)
    return {p.name: kind if _takes_blocks(p) else _UNBLOCKED.get(kind, kind) for p, kind in wanted}


def _takes_blocks(param: Param) -> bool:
    """A file has the heads of a gated DeltaNet in another order, which would cut the blocks of its output matrix."""
    return not param.cols % BLOCK_COLS and not param.name.endswith("linear_attn.out_proj.weight")


def _wanted(mix: str, param: Param, anatomy: Anatomy) -> str:
    if param.role != "linear":
        return "Q6_K" if param.role == "head" else MIXES[mix]
    name, layer, layers = param.name.removesuffix(".weight"), anatomy.units.index(param.unit), len(anatomy.blocks)
    values, down = name.endswith(("v_proj", "c_attn")), name.endswith(("down_proj", "mlp.c_proj"))
    output = name.endswith(("o_proj", "attn.c_proj"))
    if any(other.experts == 8 for other in anatomy.matrices):  # Mixtral's attention is a small share of it
        if values or name.endswith("k_proj"):
            return "Q8_0"
        if output and mix != "Q6_K":
            return "Q5_K"
    if mix == "Q3_K_M" and (values or down or output):
        return "Q5_K" if (values and layer < 2) or (down and layer < layers // 16) else "Q4_K"
    if mix == "IQ4_XS" and values:
        queries = (other.rows for other in anatomy.matrices if other.name == param.name.replace("v_proj", "q_proj"))
        return "Q5_K" if next(queries, 0) >= 4 * param.rows else "IQ4_XS"
    favoured = not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2
    return "Q6_K" if mix in ("Q4_K_M", "Q5_K_M") and (values or down) and favoured else MIXES[mix]
