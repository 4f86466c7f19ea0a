"""Traces training's activation memory: runs each kind of block forward and backward on the meta device."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from snugfit.kernels.dispatch import Slab
from snugfit.modeling.balancing_loss import BalancingLoss
from snugfit.modeling.block_io import carried, hidden_of
from snugfit.modeling.chunked_loss import Objective
from snugfit.modeling.dry_run import FusedAttention, LiveBytes
from snugfit.modeling.grouped_experts import group_experts
from snugfit.modeling.probe import find_representatives
from snugfit.modeling.skeleton import Model, find_blocks, quiet
from snugfit.spec.anatomy import OUTER, Anatomy, Fusion, Param
from snugfit.spec.errors import InputError, SnugfitError, summarize
from snugfit.spec.sizes import ceil_div
from snugfit.spec.training import LEAST_LOSS_TOKENS, StageIO, TrainingTrace
from snugfit.spec.tuning import Lora, Tuning
from snugfit.weights.install import aliases, install, matrices_of
from snugfit.weights.lora import Dora, LoraBranch
from snugfit.weights.trainable import TrainableMatrix
from snugfit.weights.weight_tensor import WeightTensor

META = torch.device("meta")


def trace_training(
    skeleton: Callable[[], Model], anatomy: Anatomy, tuning: Tuning, context: int, fusion: Fusion
) -> TrainingTrace:
    packs = tuning.packs(anatomy)

    def trace(alone: bool) -> TrainingTrace:
        model, owners = _on_meta(skeleton(), anatomy, tuning), torch.empty(context, dtype=torch.int64, device=META)
        balancing = BalancingLoss(model, anatomy.active_experts) if tuning.router_loss else None
        with balancing.including(owners, 1, 1.0) if balancing else nullcontext():
            return _Tracer(model, anatomy, packs, alone).run(context, fusion)

    with torch.inference_mode(False), torch.enable_grad(), quiet():
        try:
            try:
                return trace(alone=True)
            except SnugfitError:
                raise
            except Exception:  # blocks that hand state to each other must all run, and keep their graphs
                return trace(alone=False)
        except SnugfitError:
            raise
        except Exception as error:
            raise InputError(
                f"snugfit cannot work out the memory to train a {anatomy.model_type} model, "
                f"because its passes do not run on shapes alone: {summarize(error)}"
            ) from error


class _MetaMatrix(TrainableMatrix):
    def __init__(self, param: Param, learns: bool, dtype: torch.dtype) -> None:
        super().__init__(param, learns)
        self._values = torch.empty(param.rows, param.cols, dtype=dtype, device=META)

    def slabs(self, expert: int | None) -> Iterator[Slab]:
        yield self._values

    def rows(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.empty(len(ids), self.param.cols, device=META).to(dtype, copy=True)

    def add_outer(self, left: Tensor, right: Tensor, expert: int | None) -> None:
        """The gradient goes a piece at a time, which the plan counts as scratch."""
        _widened = right.float(), left.float()

    def add_rows(self, ids: Tensor, rows: Tensor) -> None:
        _chosen = rows.clone().float()


def _on_meta(model: Model, anatomy: Anatomy, tuning: Tuning) -> Model:
    names, tensors, full = aliases(model), model.state_dict(keep_vars=True), tuning.task == "full"
    trained, layers = {param.name for param in tuning.trained(anatomy)}, tuning.layers(anatomy)
    for param in anatomy.params:
        tensor = tensors[param.name]
        if not param.is_matrix:
            if param.name in trained:
                tensor.requires_grad_().register_post_accumulate_grad_hook(_drop_gradient)
            continue
        matrix = _MetaMatrix(param, full and param.name in trained, tensor.dtype)
        matrix.adapter = _meta_adapter(param, layers[param.name], tuning.dropout) if param.name in layers else None
        install(model, names[param.name], WeightTensor(matrix, tensor.dtype, META, param.transposed))
    if not full:
        group_experts(model)
    model.train()
    return model


def _meta_adapter(param: Param, layer: Lora, dropout: float) -> LoraBranch:
    stack = [param.experts] * layer.stacked
    shapes = (*stack, layer.rank, param.cols), (*stack, param.rows, layer.rank), (param.rows,)
    down, up, magnitudes = leaves = [torch.empty(shape, device=META, requires_grad=True) for shape in shapes]
    for leaf in leaves:
        leaf.register_post_accumulate_grad_hook(_drop_gradient)
    dora = Dora(magnitudes, magnitudes.detach()) if layer.dora else None
    return LoraBranch(down, up, 2.0, dropout, dora)


def _drop_gradient(leaf: Tensor) -> None:
    leaf.grad = None


class _Tracer:
    """Runs each block backward right after its forward. If they are `alone`, identical blocks are traced once."""

    def __init__(self, model: Model, anatomy: Anatomy, packs: bool, alone: bool) -> None:
        self._objective, self._anatomy, self._alone = Objective(model, packs), anatomy, alone
        blocks = find_blocks(model)
        self._first_alike = find_representatives(blocks, model) if alone else {}
        self._live = LiveBytes(every_route=True)
        self._results: dict[str, Any] = {}
        self._last: Any = None  # result of a block
        self._stage_ios: set[StageIO | None] = set() if alone else {None}
        self._inputs, self._saved = dict.fromkeys(anatomy.blocks, 0), dict.fromkeys(anatomy.blocks, 0)
        self._working = self._carry = self._burst = self._allocated = 0
        for matrix in matrices_of(model):
            matrix.on_use = self._on_matmul
        for name, block in blocks.items():
            vars(block)["forward"] = partial(self._block, name, block.forward)

    def run(self, context: int, fusion: Fusion) -> TrainingTrace:
        live, tokens = self._live, min(context, LEAST_LOSS_TOKENS)
        with FusedAttention(fusion), live:
            hidden = self._objective.hidden(torch.empty(1, context, dtype=torch.int64, device=META), [context])
            self._on_matmul()
            start, mark, burst = live.now, len(live.series), self._burst
            self._objective.chunk(hidden.detach()[0, :tokens], hidden.new_empty(tokens, dtype=torch.int64), 1.0)
            loss = max(live.series[mark:]) - start
            del live.series[mark:]
            if hidden.requires_grad:
                hidden.backward(torch.empty_like(hidden))
        # A table of positions gets its gradient whole, and labels and their places come with the tokens.
        table = max((4 * p.count for p in self._anatomy.params if p.unit == OUTER and not p.is_matrix), default=0)
        outer = max(live.series) - self._carry + hidden.nbytes + table + 32 * context
        stage_io = next(iter(self._stage_ios)) if len(self._stage_ios) == 1 and hidden.dim() == 3 else None
        return TrainingTrace(
            self._carry,
            outer,
            self._working,
            min(burst, self._working),
            self._inputs,
            self._saved,
            ceil_div(loss, tokens),
            stage_io,
        )

    def _on_matmul(self) -> None:
        self._burst, self._allocated = max(self._burst, self._live.total - self._allocated), self._live.total

    def _block(self, name: str, block_forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Records whether the block's only activation input is the previous block's hidden states."""
        given = tree_leaves([dict(v) if isinstance(v, Mapping) else v for v in (*args, *kwargs.values())])
        tracked = [leaf for leaf in given if isinstance(leaf, Tensor) and leaf.requires_grad]
        handed = self._last is None or (len(tracked) == 1 and tracked[0] is hidden_of(self._last))
        alone = handed and len(tracked) == 1 and tracked[0] is carried(args, kwargs)[0] and not self._inputs[name]
        self._last = self._measured(name, block_forward, args, kwargs)
        hidden, length = hidden_of(self._last), len(self._last) if isinstance(self._last, tuple | list) else 0
        plain = alone and hidden.shape == tracked[0].shape and hidden.dim() == 3 and hidden.shape[0] == 1
        self._stage_ios.add(
            StageIO(hidden.shape[2], str(hidden.dtype).removeprefix("torch."), length) if plain else None
        )
        return self._last

    def _measured(
        self, name: str, block_forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        live, first_alike = self._live, self._first_alike.get(name, name)
        own = carried(args, kwargs)
        self._inputs[name] += sum(tensor.nbytes for tensor in own)
        self._carry = max(self._carry, live.now)
        if first_alike != name and first_alike in self._results:
            self._saved[name] += self._results[first_alike][1]
            return self._results[first_alike][0]
        start, mark = live.now, len(live.series)
        # Copies, since some blocks change their input in place.
        fresh = {id(t): t.detach().requires_grad_(t.is_floating_point()).clone() for t in own}
        result = block_forward(
            *(fresh.get(id(a), a) for a in args), **{k: fresh.get(id(v), v) for k, v in kwargs.items()}
        )
        del fresh
        saved = live.now - start
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and leaf.requires_grad]
        torch.autograd.backward(outputs, [torch.empty_like(each) for each in outputs], retain_graph=not self._alone)
        self._working = max(self._working, max(live.series[mark:]) - start + sum(tensor.nbytes for tensor in own))
        self._saved[name] += saved
        del live.series[mark:]
        result = tree_map_only(Tensor, lambda t: t.detach().requires_grad_(t.requires_grad).clone(), result)
        if name in self._first_alike.values():
            self._results[name] = result, saved
        return result
