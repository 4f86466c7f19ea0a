"""A mixture's experts while LoRA trains: the tokens are sorted once, and each stack is one grouped product."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from snugfit.modeling import compat
from snugfit.modeling.block_spec import expert_specs
from snugfit.modeling.skeleton import Model
from snugfit.spec.blocks import STACKS
from snugfit.weights.grouped import grouped_product
from snugfit.weights.weight_tensor import WeightTensor


def group_experts(model: Model) -> None:
    """Modules of an unknown kind keep transformers' loop."""
    for spec in expert_specs(model):
        module = model.get_submodule(spec.path)
        stacks = (getattr(module, name) for name in STACKS)
        usual = all(isinstance(each, WeightTensor) and each.flipped == spec.transposed for each in stacks)
        if usual and hasattr(module, compat.APPLY_GATE):
            vars(module)["forward"] = partial(_forward, module, spec.count)


def _forward(module: Any, count: int, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Only permutations index the rows, so that no gradient is summed in an order that may vary."""
    (tokens, top_k), device = ids.shape, hidden.device
    if ids.is_meta:  # no expert can get more than every token
        order, counts = ids.flatten().long(), [tokens]
    else:
        on_host = ids.flatten().cpu()
        order, counts = on_host.argsort(stable=True), on_host.bincount(minlength=count).tolist()
    order, back = order.to(device), order.argsort().to(device)

    def product(name: str, x: Tensor) -> Tensor:
        stack, bias = getattr(module, name).matrix, getattr(module, f"{name}_bias", None)
        y = grouped_product(stack, x, counts, tokens)
        return y if bias is None else y + bias.index_select(0, ids.flatten().index_select(0, order))

    x = hidden[:, None].expand(-1, top_k, -1).flatten(0, 1).index_select(0, order)
    y = product(STACKS[1], getattr(module, compat.APPLY_GATE)(product(STACKS[0], x)))
    weighted = y.index_select(0, back).view(tokens, top_k, -1) * weights.to(y.dtype)[..., None]
    return torch.sum(weighted, 1)
