"""A scheme of each kind that format 2 holds."""

from snugfit.spec.gguf_types import TYPES
from snugfit.spec.scheme import WIDTHS, Scheme, compact

MXFP4 = Scheme(4, 32, levels="e2m1", scale_type="e4m3")
LAYOUTS = {
    **{f"compact-{bits}": compact(bits) for bits in WIDTHS},
    **{f"compact-groups-of-{size}": compact(4, size) for size in (32, 96, 0)},
    **{name: scheme for name, scheme in TYPES.items() if not scheme.affine},
    "Q2_K": Scheme(2, 16, mins=True, scale_type="int8", block_size=256, scale_bits=4),
    "nf4": Scheme(4, 64, levels="nf4"),
    "mxfp4": MXFP4,
    "nvfp4": Scheme(4, 16, channel_scales=True, levels="e2m1", scale_type="e4m3"),
}
