"""`get_memory_footprint`, which would count a packed or streamed matrix as if it were dense and in memory."""

from functools import partial

from torch import Tensor

from snugfit.modeling.skeleton import Model
from snugfit.spec.plan import Plan
from snugfit.weights.weight_tensor import WeightTensor
from snugfit.weights.wrapper import innermost


def declare_footprint(model: Model, plan: Plan) -> None:
    """With several ranks, `plan` is this one's."""
    vars(model)["get_memory_footprint"] = partial(_footprint, model, plan)


def _footprint(model: Model, plan: Plan, return_buffers: bool = True) -> int:
    """The bytes that the model's tensors take in this process, on the host and on its accelerators."""
    held = {p.name: p.nbytes - plan.away(p, p.nbytes) * (p.name in plan.streamed) for p in plan.anatomy.params}

    def size(tensor: Tensor) -> int:
        if not isinstance(tensor, WeightTensor):
            return 0 if tensor.is_meta else tensor.nbytes
        adapter = innermost(tensor.matrix).adapter
        return held.get(tensor.matrix.param.name, 0) + (adapter.down.nbytes + adapter.up.nbytes if adapter else 0)

    return sum(map(size, [*model.parameters(), *(model.buffers() if return_buffers else ())]))
