"""The shard map: which boxes of each trained tensor a rank holds, and which ranks all-reduce their gradient."""

from snugfit.distributed.fsdp import runs
from snugfit.distributed.groups import Axis
from snugfit.planner.shares import holders
from snugfit.spec.anatomy import OUTER, Anatomy, Param
from snugfit.spec.mesh import Place
from snugfit.spec.plan import Plan
from snugfit.spec.training import Training
from snugfit.training.trained_tensor import Box, Shard


class ShardMap:
    def __init__(self, whole: Anatomy, plan: Plan, training: Training) -> None:
        self._whole, self._mesh, self._training = whole, plan.mesh, training
        self._params, self._place = {param.name: param for param in whole.params}, plan.workload.place or Place()
        cut = {param.name for param in plan.anatomy.params if param.cut and param.cut.columns}
        # Each tensor-parallel rank uses these on its own heads only, so it has a partial gradient.
        self._partial = {name for region in whole.regions if region.closing in cut for name in region.shared}

    def matrix(self, param: Param, span: range | None = None) -> Shard:
        """With a `span`, FSDP gives this replica only those rows of the rank's matrix or stack."""
        whole, (top, left) = param.whole(), _corner(param)
        rows = runs(
            range(param.rows * (param.experts or 1)) if span is None else span,
            param.rows,
            self._training.piece_rows(param.cols),
        )
        boxes = [Box(expert * whole.rows + top + start, left, stop - start, param.cols) for expert, start, stop in rows]
        return self._shard(
            param, (whole.rows * (whole.experts or 1), whole.cols), boxes, bool(param.cut), False, span is not None
        )

    def dense(self, param: Param) -> Shard:
        boxes = self._boxes(param.cut.start if param.cut else 0, 0, param.count, 1)
        return self._shard(param, (param.whole().count, 1), boxes, bool(param.cut), param.name in self._partial)

    def adapter(self, param: Param, rank: int) -> tuple[Shard, Shard, Shard]:
        """Of LoRA's A and B, and DoRA's magnitudes. Those that a split does not cut have a partial gradient."""
        whole, (top, left), count = param.whole(), _corner(param), param.experts or 1
        by_columns, by_rows = (bool(param.cut and param.cut.columns is side) for side in (True, False))
        down = self._boxes(0, left, count * rank, param.cols)
        tops, rows = (range(top, count * whole.rows, whole.rows), param.rows) if by_rows else ([0], count * param.rows)
        up = [box for each in tops for box in self._boxes(each, 0, rows, rank)]
        return (
            self._shard(param, (count * rank, whole.cols), down, by_columns, by_rows),
            self._shard(param, (count * whole.rows, rank), up, by_rows, by_columns),
            self._shard(param, (whole.rows, 1), self._boxes(top, 0, param.rows, 1), by_rows, by_columns),
        )

    def _boxes(self, top: int, left: int, rows: int, cols: int) -> list[Box]:
        step = self._training.piece_rows(cols)
        return [Box(top + start, left, min(step, rows - start), cols) for start in range(0, rows, step)]

    def _shard(
        self, param: Param, shape: tuple[int, int], boxes: list[Box], cut: bool, partial: bool, sharded: bool = False
    ) -> Shard:
        mesh, place = self._mesh, self._place
        stages = holders(self._whole, self._params[param.name], mesh.pp) if param.unit == OUTER else [place.stage]
        shared: dict[Axis, bool] = {
            "tp": partial,
            "dp": mesh.dp > 1 and not sharded,
            "pp" if len(stages) == mesh.pp else "ends": len(stages) > 1,
        }
        owned = (cut or not place.part) and (sharded or not place.replica) and place.stage == stages[0]
        return Shard(shape, boxes, tuple(axis for axis in shared if shared[axis]), owned)


def _corner(param: Param) -> tuple[int, int]:
    start = param.cut.start if param.cut else 0
    return (0, start) if param.cut and param.cut.columns else (start, 0)
