"""The tensor subclass for a weight that is quantized or offloaded.

The model's modules stay as they are, whatever their class. Matmuls and embedding lookups go straight to the matrix;
any other operation sees a dense copy, so a model that reads `.weight` itself is still right.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from snugfit.backends.graphs import is_capturing
from snugfit.spec.errors import SnugfitError
from snugfit.weights.lora import LoraBranch
from snugfit.weights.matrix import Matrix
from snugfit.weights.wrapper import Wrapper, innermost

aten = torch.ops.aten


class WeightTensor(Tensor):
    matrix: Matrix
    flipped: bool  # this view is W.T
    expert: int | None  # this view is one matrix of a stack

    def __new__(
        cls, matrix: Matrix, dtype: torch.dtype, device: torch.device, flipped: bool, expert: int | None = None
    ) -> "WeightTensor":
        param = matrix.param
        stack = (param.experts,) if param.experts and expert is None else ()
        shape = (*stack, param.cols, param.rows) if flipped else (*stack, param.rows, param.cols)
        self: WeightTensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self.matrix, self.flipped, self.expert = matrix, flipped, expert
        return self

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"WeightTensor({self.matrix.param.name}, shape={tuple(self.shape)}, {self.matrix.param.scheme})"

    def __deepcopy__(self, memo: dict[int, object]) -> "WeightTensor":
        copy = self.view_of(self.flipped, self.expert)
        vars(copy).update(vars(self))
        return copy

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise SnugfitError(f"{self.matrix.param.name} is quantized or on disk, and cannot be pickled.")

    @property
    def stacked(self) -> bool:
        return self.expert is None and self.matrix.param.experts > 0

    def view_of(self, flipped: bool, expert: int | None) -> "WeightTensor":
        return WeightTensor(self.matrix, self.dtype, self.device, flipped, expert)

    def is_same(self, other: object) -> bool:
        """Apart from its dtype."""
        view = self.matrix, self.flipped, self.expert
        return isinstance(other, WeightTensor) and (other.matrix, other.flipped, other.expert) == view

    def refuse_change(self) -> NoReturn:
        raise SnugfitError(
            f"{self.matrix.param.name} is quantized or on disk, and cannot be changed.\n"
            "If you are merging an adapter, save it and pass it to snugfit.export."
        )

    def dequantize(self) -> Tensor:
        """The weights as a plain tensor."""
        if self.stacked:
            values = torch.stack([self.matrix.dense(e, self.dtype) for e in self.matrix.param.each_expert()])
        else:
            values = self.matrix.dense(self.expert, self.dtype)
        if adapter := innermost(self.matrix).adapter:
            values = adapter.merged(values, self.expert).to(self.dtype)
        return values.mT.contiguous() if self.flipped else values

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            handler = _HANDLERS.get(func)
            result = NotImplemented if handler is None else handler(*args, **kwargs or {})
            if result is NotImplemented:
                return func(*args, **kwargs or {})
            if torch.is_grad_enabled():
                _require_frozen(*args, *(kwargs or {}).values())
            return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in (aten.detach.default, aten.alias.default):
            return args[0].view_of(args[0].flipped, args[0].expert)
        written = args[0] if func._schema.is_mutable else None
        if isinstance(written, WeightTensor):
            if func is aten.copy_.default and written.is_same(args[1]):
                return written
            written.refuse_change()
        args, kwargs = tree_map_only(WeightTensor, WeightTensor.dequantize, (args, kwargs or {}))
        return func(*args, **kwargs)


def _require_frozen(*operands: object) -> None:
    """The handlers give a weight no gradient, so one that asks for it would silently stay untrained."""
    for weight in operands:
        if isinstance(weight, WeightTensor) and weight.requires_grad:
            raise SnugfitError(
                f"{weight.matrix.param.name} is quantized or on disk, and cannot be trained. Freeze it, and put LoRA "
                "on it: with PEFT, name it in target_modules and not in modules_to_save."
            )


class _Product(torch.autograd.Function):
    """Keeps a handle on the weight for the backward pass, never its values.

    A `lora` is added in place, in both passes. `added` is then only its `gradient_hook`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        added: Tensor | None,
        matrix: Matrix,
        lora: LoraBranch | None,
        flipped: bool,
        expert: int | None,
    ) -> Tensor:
        ctx.weight = matrix, lora, not flipped, expert
        if matrix.on_use:
            matrix.on_use()
        y = matrix.multiply_reversed(x, expert) if flipped else matrix.multiply(x, None, expert)
        if lora:
            lora.add_to(y := y.contiguous(), x, flipped, expert)
        return y if lora or added is None else y.add_(added)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        for_x, for_added = ctx.needs_input_grad[:2]
        back = _Product.apply(gradient, None, *ctx.weight) if for_x else None
        return back, gradient if for_added else None, None, None, None, None


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if not isinstance(weight, WeightTensor) or weight.stacked or isinstance(input, WeightTensor):
        return NotImplemented
    if input.shape[-1] != weight.shape[-1]:
        raise RuntimeError(f"cannot multiply {tuple(input.shape)} by {weight!r}")
    return _product(weight.flipped, weight.expert, bias, weight.matrix, input)


def _product(flipped: bool, expert: int | None, bias: Tensor | None, matrix: Matrix, x: Tensor) -> Tensor:
    if isinstance(matrix, Wrapper):
        y: Tensor = matrix.delegate(x, partial(_product, flipped, expert, None))
        return y if bias is None else y + bias
    if not (matrix.adapter and matrix.adapter.dora):
        return _low_rank_product(flipped, expert, bias, matrix, x)
    # They are near 1, where 16 bits would round away what is learned.
    factors = matrix.adapter.factors(lambda down: matrix.multiply(down.to(x.dtype), None, None))
    y = _low_rank_product(flipped, expert, None, matrix, (x * factors).to(x.dtype) if flipped else x)
    y = y if flipped else (y * factors).to(x.dtype)
    return y if bias is None else y + bias


def _low_rank_product(flipped: bool, expert: int | None, bias: Tensor | None, matrix: Matrix, x: Tensor) -> Tensor:
    tracked = torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))
    # Before the matmul: recomputation stops at a block's last saved tensor, and so skips its last matmul.
    lora = matrix.adapter if matrix.adapter and not matrix.adapter.dropout else None
    added = lora.gradient_hook(x, flipped, expert) if lora else matrix.branch(x, flipped, expert)
    plain = not (tracked or flipped or matrix.on_use or lora) and added is None
    if plain and (bias is None or bias.shape == (matrix.param.rows,)):
        return matrix.multiply(x, bias, expert)
    y: Tensor = _Product.apply(x, added, matrix, lora, flipped, expert)
    if tracked and y.requires_grad and not flipped:
        matrix.watch(x, y, expert)
    return y if bias is None else y + bias


def _matmul(input: Tensor, other: Tensor, **options: Any) -> Any:
    if options or not isinstance(other, WeightTensor) or isinstance(input, WeightTensor):
        return NotImplemented
    if not other.stacked:
        return _linear(input, _transposed(other))
    if input.dim() != 3 or len(input) != len(other):
        return NotImplemented
    return torch.stack([_linear(x, other.view_of(not other.flipped, e)) for e, x in enumerate(input)])


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **options: Any) -> Any:
    if options or not isinstance(mat2, WeightTensor):
        return NotImplemented
    return _linear(mat1, _transposed(mat2), input)


def _embedding(
    input: Tensor, weight: WeightTensor, padding_idx: Any = None, max_norm: Any = None, *_: Any, **__: Any
) -> Any:
    if max_norm is not None or weight.flipped or weight.matrix.param.experts:
        return NotImplemented
    checked = not (input.is_meta or is_capturing())  # whoever replays a graph checks its tokens
    if checked and input.numel() and not 0 <= input.min() <= input.max() < len(weight):
        raise IndexError(f"an index is outside {weight.matrix.param.name}, which has {len(weight):,} rows")
    rows = weight.matrix.lookup(input.flatten().long(), weight.dtype).view(*input.shape, weight.shape[1])
    if padding_idx is None or not rows.requires_grad:
        return rows
    return torch.where((input == padding_idx % len(weight))[..., None], rows.detach(), rows)  # its row does not learn


def _getitem(weight: Tensor, index: Any) -> Any:
    scalar = type(index) is int or (isinstance(index, Tensor) and index.dim() == 0 and index.dtype == torch.int64)
    if not (isinstance(weight, WeightTensor) and weight.stacked and scalar):
        return NotImplemented
    return weight.view_of(weight.flipped, range(len(weight))[int(index)])


def _transposed(weight: WeightTensor) -> WeightTensor:
    return weight.view_of(not weight.flipped, weight.expert)


def _transpose(weight: WeightTensor, dim0: int = 0, dim1: int = 1) -> Any:
    last_two = {dim0 % weight.dim(), dim1 % weight.dim()} == {weight.dim() - 2, weight.dim() - 1}
    return _transposed(weight) if last_two else NotImplemented


def _to(weight: Tensor, *args: Any, **options: Any) -> Any:
    if not isinstance(weight, WeightTensor):
        return NotImplemented
    wanted = torch.empty(0, dtype=weight.dtype, device=weight.device).to(*args, **options)
    if wanted.device != weight.device:
        raise SnugfitError(f"{weight.matrix.param.name} stays where snugfit put it, on {weight.device}.")
    if wanted.dtype == weight.dtype:
        return weight
    if not wanted.dtype.is_floating_point:
        return NotImplemented
    return WeightTensor(weight.matrix, wanted.dtype, weight.device, weight.flipped, weight.expert)


def _set_data(weight: Tensor, data: Tensor) -> Any:
    """Only the dtype may change through `.data`. torch would take the new values' shape, but keep our matrix."""
    if isinstance(weight, WeightTensor) and not weight.is_same(data):
        weight.refuse_change()
    return NotImplemented


_HANDLERS: dict[Any, Callable[..., Any]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    **dict.fromkeys((torch.matmul, torch.mm, torch.bmm), _matmul),
    **dict.fromkeys((Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm), _matmul),
    torch.addmm: _addmm,
    Tensor.__getitem__: _getitem,
    **dict.fromkeys((Tensor.t, Tensor.T.__get__, Tensor.transpose, torch.transpose), _transpose),  # type: ignore[attr-defined]
    Tensor.mT.__get__: _transposed,  # type: ignore[attr-defined]
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    Tensor.to: _to,
    Tensor.float: lambda weight: _to(weight, torch.float32),
    Tensor.half: lambda weight: _to(weight, torch.float16),
    Tensor.bfloat16: lambda weight: _to(weight, torch.bfloat16),
    Tensor.contiguous: lambda weight, **_: weight,
}
