"""PEFT saves a copy of a head that has LoRA, and runs that copy. snugfit runs the model's, so they must agree."""

import re

from torch import Tensor

from snugfit.formats.huggingface.reader import Checkpoint
from snugfit.formats.stored.reader import Store
from snugfit.io.number_formats import Published
from snugfit.io.safetensors import open_safetensors
from snugfit.spec.anatomy import Anatomy, Param
from snugfit.spec.errors import InputError
from snugfit.spec.tuning import Adapter

HEAD_COPY = re.compile(r".+\.lm_head\.base_layer\.(weight|bias)")
ROUNDING = 2**-7  # relative error that bfloat16 stays well within
GRID_STEPS = 12  # a packed row may be off by this many times 2^-bits of its size, which quantizing stays within


def check_head_copy(adapter: Adapter, anatomy: Anatomy, weights: Store | Checkpoint) -> None:
    """`anatomy` has the schemes that `weights` hold. A packed head can be compared only to its own precision."""
    for key, found in open_safetensors(adapter.path).items():
        if not (match := HEAD_COPY.fullmatch(key)):
            continue
        head = (
            p for p in anatomy.params if p.name == f"lm_head.{match[1]}" or (match[1], p.role) == ("weight", "head")
        )
        param = next(head, None)
        if param is None or param.shape != found.shape or not _agrees(Published(found), param, weights):
            raise InputError(
                f"{adapter.path.parent} holds a head that differs from the model's, and snugfit cannot run it. "
                "Merge it with PEFT into a dense model."
            )


def _agrees(copy: Published, param: Param, weights: Store | Checkpoint) -> bool:
    if len(param.shape) == 1:
        own = weights.read(param)
        return _close(copy.read(own.dtype)[None], own[None], ROUNDING)
    tolerance = GRID_STEPS / 2**param.scheme.bits if param.scheme else ROUNDING
    return all(
        _close(copy.stored_rows(0, start, stop), weights.read_rows(param, None, start, stop), tolerance)
        for start, stop in param.runs(range(param.rows))
    )


def _close(found: Tensor, own: Tensor, tolerance: float) -> bool:
    """Row by row, so that a few trained tokens show."""
    sizes = own.float().norm(dim=1)
    return bool(((found.float() - own.float()).norm(dim=1) <= tolerance * sizes.clamp(min=sizes.mean())).all())
