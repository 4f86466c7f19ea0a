"""Finds the attention and MLP modules that tensor parallelism can split, from transformers' `base_model_tp_plan`."""

from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase

from snugfit.modeling.skeleton import Model
from snugfit.spec.anatomy import Param
from snugfit.spec.mesh import Region

OPENS, CLOSES, SHARED = "colwise", "rowwise", "replicated_with_grad_allreduce"


def find_regions(model: Model, params: Sequence[Param]) -> tuple[Region, ...]:
    styles = getattr(model.config, "base_model_tp_plan", None) or {}
    members: dict[str, dict[str, str]] = defaultdict(dict)
    for name, _ in model.named_modules():
        inner = name.removeprefix(f"{model.base_model_prefix}.")
        alike = (
            s for pattern, s in styles.items() if pattern.count(".") == inner.count(".") and fnmatchcase(inner, pattern)
        )
        if style := next(alike, None):
            members[name.rpartition(".")[0]][name] = style
    by_name = {param.name: param for param in params}
    regions = [*filter(None, (_region(model, parent, found, by_name) for parent, found in members.items()))]
    # Attention without its own key and value shares another block's KV cache, and cannot be split to match it.
    borrowing = any(region.attention and len(region.opening) < 3 for region in regions)
    return tuple(region for region in regions if not (borrowing and region.attention))


def _region(model: Model, parent: str, styles: dict[str, str], params: dict[str, Param]) -> Region | None:
    """None unless every tensor in the module is accounted for."""
    module = model.get_submodule(parent)
    opening, closing = ([params.get(f"{n}.weight") for n in styles if styles[n] == style] for style in (OPENS, CLOSES))
    matrices = [param for param in (*opening, *closing) if param and param.role == "linear" and not param.experts]
    if not opening or len(closing) != 1 or len(matrices) != len(opening) + 1:
        return None
    owners = {f"{parent}.{name}": styles.get(f"{parent}.{name}".rpartition(".")[0]) for name in module.state_dict()}
    # Gemma 3n's sparsity takes its threshold from all the channels.
    if not set(owners.values()) <= {OPENS, CLOSES, SHARED} or vars(module).get("activation_sparsity"):
        return None
    *first, last = matrices
    size = getattr(module, "head_dim", None)
    attention, units = isinstance(size, int), min(param.rows for param in first) // (size or 1)
    sizes = [*(param.rows for param in first), last.cols]
    if not units or any(each % units if attention else each != units for each in sizes):
        return None
    shared = tuple(name for name, style in owners.items() if style == SHARED)
    if any(params[name].shape != (size,) for name in shared):
        return None
    return Region(tuple(param.name for param in first), last.name, units, attention, shared)
