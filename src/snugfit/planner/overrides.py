"""The precision of the tensors to which an adapter gives other values."""

from dataclasses import replace

from snugfit.planner.bit_allocation import OUTER_BITS
from snugfit.spec.anatomy import Anatomy, Param
from snugfit.spec.scheme import Scheme
from snugfit.spec.tuning import Adapter

SCHEME = Scheme(OUTER_BITS)  # they are quantized as the model loads, without calibration


def with_base_schemes(anatomy: Anatomy, base: Anatomy, adapter: Adapter) -> Anatomy:
    """`anatomy` is the adapted model's. An overridden matrix is quantized if that of `base` is."""
    stored = {param.name: param for param in base.params}

    def held(param: Param) -> Param:
        override = adapter.overrides.get(param.name)
        old = stored.get(param.name) or stored[override.base if override else ""]
        if not old.is_matrix or (override and not param.is_matrix):
            return replace(param, role="dense", transposed=False, reason=old.reason)
        role = param.role if param.is_matrix else old.role
        if override:
            return replace(param, role=role, scheme=old.scheme and SCHEME)
        return replace(old, role=role)

    return replace(anatomy, params=tuple(map(held, anatomy.params)))
