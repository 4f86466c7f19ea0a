"""Applies tensor and pipeline parallelism, so that one rank's shard of the tensors acts as the whole model."""

from collections.abc import Iterable, Iterator

from torch import Tensor

from snugfit.distributed.groups import Groups
from snugfit.distributed.tensor_parallel import RegionState, TensorParallelMatrix
from snugfit.modeling.pipeline_stage import StageModel
from snugfit.modeling.skeleton import Model
from snugfit.modeling.source import Source
from snugfit.planner.mesh_search import stage_io_form
from snugfit.spec.anatomy import OUTER, Anatomy, Param
from snugfit.spec.plan import Plan
from snugfit.weights.install import as_weight_tensor, weight_tensor
from snugfit.weights.wrapper import OtherStageMatrix


def parallelize(
    tensors: Iterable[tuple[Param, Tensor]], whole: Anatomy, plan: Plan, groups: Groups
) -> Iterator[tuple[Param, Tensor]]:
    """Wraps the rank's `tensors`, and adds placeholders for an embedding or head on another stage."""
    regions, order = RegionState(groups, bool(plan.training)), {p.name: index for index, p in enumerate(whole.params)}
    firsts = {min(region.opening, key=order.__getitem__) for region in whole.regions}
    absent = {p.name: p for p in whole.params if p.unit == OUTER and p.role in ("head", "embedding")}
    for param, tensor in tensors:
        tied = absent.pop(param.name, param).role == "head" and whole.tied_head and groups.mesh.pp > 1
        if param.is_matrix and (param.cut or tied):
            matrix = as_weight_tensor(tensor, param).matrix
            matrix = TensorParallelMatrix(matrix, regions, param.name in firsts) if param.cut else matrix
            matrix = OtherStageMatrix(matrix.param, matrix, looks_up=not groups.place.stage) if tied else matrix
            tensor = weight_tensor(matrix, groups.device).to(tensor.dtype)
        yield param, tensor
    yield from (
        (param, weight_tensor(OtherStageMatrix(param), groups.device))
        for param in absent.values()
        if groups.mesh.pp > 1
    )


def stage_model_for(model: Model, source: Source, plan: Plan) -> StageModel:
    form = stage_io_form(source.trace_training, (plan.training or plan.anatomy).dtype)
    assert form is not None
    return StageModel(model, source.anatomy.blocks, plan.anatomy.blocks, form)
