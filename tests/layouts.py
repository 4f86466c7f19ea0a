"""A scheme of each kind that format 2 holds."""

from snugfit.spec.gguf_types import READ_TYPES
from snugfit.spec.scheme import WIDTHS, Scheme, compact

LAYOUTS = {
    **{f"compact-{bits}": compact(bits) for bits in WIDTHS},
    **{f"compact-groups-of-{size}": compact(4, size) for size in (32, 96, 0)},
    **{name: scheme for name, scheme in READ_TYPES.items() if not scheme.affine},
    "nf4": Scheme(4, 64, levels="nf4"),
    "act-order": Scheme(4, 32, permuted=True),
    "nvfp4": Scheme(4, 16, channel_scales=True, levels="e2m1", scale_type="e4m3"),
}
