"""Runs Llama-shaped blocks in the compiled kernel, and leaves to transformers whatever the kernel does not cover."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from snugfit.kernels.cpu import native
from snugfit.kernels.cpu.block import PROJECTION_STEPS, Block, BlockShape, Call, Step, Workspace
from snugfit.kernels.dispatch import vector_kernel
from snugfit.kernels.verification import disagreement, random_inputs
from snugfit.modeling import compat
from snugfit.modeling.block_spec import ATTENTION_PROJECTIONS, BLOCK_NORMS, HEAD_NORMS, MLP_PROJECTIONS, block_shape
from snugfit.modeling.kv_cache import PreallocatedLayer
from snugfit.modeling.skeleton import Model, find_blocks
from snugfit.spec.errors import SnugfitError, summarize
from snugfit.weights.matrix import Matrix
from snugfit.weights.weight_tensor import WeightTensor
from snugfit.weights.wrapper import innermost

# Keywords that mean nothing to the block. With any other set, transformers runs it.
_IDLE_OPTIONS = frozenset(("position_ids", "use_cache", "output_hidden_states", "num_items_in_batch"))
_CAPTURE = "output_capturing_hook"  # transformers leaves these on attention modules once hidden states were asked for
_END = int(Step.END)

External = list[tuple[int, Callable[[Tensor], Tensor]]]  # projections that Python does, by index


class Compiled(NamedTuple):
    kernel: Block
    external: External
    space: Workspace
    vectors: list[Tensor]  # norms and biases, kept alive since the kernel has their addresses


def fuse(model: Model) -> None:
    """For a quantized model on the host. Each kind of block is first tried against its own forward."""
    kernel, space = vector_kernel(), Workspace()
    blocks = [block for block in find_blocks(model).values() if "forward" not in vars(block)]  # or another stage has it
    faults: dict[object, str | None] = {}
    for block in blocks:
        if kernel and (shape := block_shape(block)):
            fused, kind = FusedBlock(block, shape, kernel, space, block is blocks[-1]), (type(block), shape)
            if kind not in faults and faults.setdefault(kind, fused.trial()):
                warnings.warn(
                    f"The fused block failed, so a slower path takes its place: {faults[kind]}.", stacklevel=1
                )
            if not faults[kind]:
                vars(block)["forward"] = fused.forward


def fused_blocks(model: Model) -> list["FusedBlock | None"]:
    """For each of the model's blocks, what `fuse` put in place of its forward."""
    owners = (getattr(vars(block).get("forward"), "__self__", None) for block in find_blocks(model).values())
    return [owner if isinstance(owner, FusedBlock) else None for owner in owners]


def run_steps(call: Call, external: External, update: Callable[[], None] | None = None) -> None:
    """Runs a block, and stops for each `external` projection and for the cache's `update`."""
    if not (external or update):
        return call.run(0, _END)

    def project(index: int, multiply: Callable[[Tensor], Tensor]) -> None:
        source, target = call.block.shape.columns[index]
        call.columns(target).copy_(multiply(call.columns(source)))

    work: list[tuple[int, Callable[[], None]]] = [(Step.ROTATE, update)] if update else []
    work += [(PROJECTION_STEPS[index], partial(project, index, multiply)) for index, multiply in external]
    done = 0
    for step, task in sorted(work, key=lambda pair: pair[0]):
        call.run(done, step + 1)
        task()
        done = step + 1
    return call.run(done, _END)


class FusedBlock:
    """Looks at the block's modules on every call, so adapters, hooks and new weights take effect at once."""

    def __init__(self, block: Any, shape: BlockShape, instruction_set: str, space: Workspace, last: bool) -> None:
        self._block, self._shape, self._instruction_set, self.space = block, shape, instruction_set, space
        attention, mlp = block.self_attn, block.mlp
        self._last, self._attention, self._config = last, attention, attention.config
        self._norms = [(block, name) for name in BLOCK_NORMS]
        self._norms += [(attention, name) for name in HEAD_NORMS if name in attention._modules]
        self._projections = [(attention, name) for name in ATTENTION_PROJECTIONS]
        self._projections += [(mlp, name) for name in MLP_PROJECTIONS]
        # The kernel replaces these, so it may run only while they are as they were.
        parts = [(block, "self_attn"), (block, "mlp"), (mlp, "act_fn"), *self._norms]
        self._replaced = [(owner._modules, name, owner._modules[name]) for owner, name in parts]
        self._state: list[object] = []
        self._compiled: Compiled | None = None

    def forward(self, hidden_states: Tensor, *args: Any, **options: Any) -> Any:
        out = None if args else self._fused(hidden_states, **options)
        if self._last:
            self.space.trim()
        return type(self._block).forward(self._block, hidden_states, *args, **options) if out is None else out

    def trial(self) -> str | None:
        """What is wrong with the kernel's result. In float32 both paths give the products the same inputs."""
        shape, stock = self._shape, partial(type(self._block).forward, self._block)
        hidden, angles = random_inputs(3, shape.hidden)[None], random_inputs(3, shape.head_size // 2).repeat(1, 1, 2)
        options: dict[str, Any] = {"position_embeddings": (angles.cos(), angles.sin()), "attention_mask": None}
        try:
            with torch.no_grad():
                found = self._fused(hidden, **options)
                return None if found is None else disagreement(found - hidden, stock(hidden, **options) - hidden)
        except SnugfitError:
            raise
        except Exception as error:
            return f"it raised {type(error).__name__}: {summarize(error)}"

    def alone(self) -> Compiled | None:
        """The kernel's block, if that is all that calling this one would run."""
        return None if self._block.training or is_hooked(self._block) else self.current()

    def _fused(
        self,
        hidden: Tensor,
        position_embeddings: Any = None,
        attention_mask: Any = None,
        cache: DynamicCache | None = None,
        **options: Any,
    ) -> Tensor | None:
        block = self._block
        if block.training or (torch.is_grad_enabled() and self._tracked(hidden)) or torch.compiler.is_compiling():
            return None
        if any(_is_set(key, options[key]) for key in options.keys() - _IDLE_OPTIONS):
            return None
        cos, sin = position_embeddings or (None, None)
        if cos is None or sin is None or not Call.suits(self._shape, hidden, cos, sin, attention_mask):
            return None
        if (compiled := self.current()) is None:
            return None
        call = Call(compiled.kernel, hidden, cos, sin, attention_mask, self.space)
        appended = self._append(call, cache)
        run_steps(call, compiled.external, None if appended else partial(self._update, call, cache))
        return call.out

    def _tracked(self, hidden: Tensor) -> bool:
        return hidden.requires_grad or any(parameter.requires_grad for parameter in self._block.parameters())

    def _append(self, call: Call, cache: Any) -> bool:
        """Whether the kernel can write these tokens' keys and values straight into the cache's buffers."""
        index = self._attention.layer_idx  # which a copy of the block may have changed
        layer = cache.layers[index] if type(cache) is DynamicCache and index < len(cache.layers) else None
        shape = call.rows, self._shape.kv_heads, call.tokens, self._shape.head_size
        held = layer.grow(shape, call.out.dtype) if isinstance(layer, PreallocatedLayer) else None
        if held:
            call.use_cache(*held, append=True)
        return bool(held)

    def _update(self, call: Call, cache: Any) -> None:
        """Any other cache takes them as it would from transformers."""
        new = (call.columns(target).to(call.out.dtype, copy=True) for _, target in self._shape.columns[1:3])
        keys, values = (each.unflatten(2, (self._shape.kv_heads, -1)).transpose(1, 2) for each in new)
        if cache is not None:
            keys, values = cache.update(keys, values, self._attention.layer_idx)
        call.use_cache(keys, values, append=False)

    def current(self) -> Compiled | None:
        """The kernel's block, and the projections that it leaves to Python. Made again when the modules change."""
        for siblings, name, module in self._replaced:
            if siblings.get(name) is not module or _is_intercepted(module):
                return None
        state: list[object] = [compat.attention_implementation(self._config)]
        for owner, name in self._norms:
            weight = owner._modules[name]._parameters["weight"]
            state += weight.data_ptr(), weight.dtype
        for owner, name in self._projections:
            module = owner._modules[name]
            bias = module._parameters.get("bias")
            state += module, _plain_matrix(module), None if bias is None else (bias.data_ptr(), bias.dtype)
        if state != self._state:
            self._compiled, self._state = self._compile(), state
        return self._compiled

    def _compile(self) -> Compiled | None:
        if compat.attention_implementation(self._config) != "sdpa":  # others take other masks, or return their weights
            return None
        shape, norms = self._shape, []
        for owner, name in self._norms:
            norm = owner._modules[name]
            weight = native.vector(norm.weight, shape.head_size if name in HEAD_NORMS else shape.hidden)
            if weight is None:
                return None
            norms.append((weight, norm.variance_epsilon))
        weights, biases = [], []
        external: External = []
        for index, (owner, name) in enumerate(self._projections):
            module = owner._modules[name]
            matrix = _plain_matrix(module)
            bias = native.vector(module.bias, matrix.param.rows) if matrix else None
            weights.append(matrix.operand if matrix and bias else None)
            biases.append(bias or (0, 0))
            if not weights[-1]:
                external.append((index, partial(self._project, module)))
        parts = [owner._modules[name] for owner, name in (*self._norms, *self._projections)]
        vectors = [each.detach() for part in parts for each in part.parameters() if each.dim() == 1]
        norms += [((0, 0), 0.0)] * (4 - len(norms))
        return Compiled(Block(shape, weights, biases, norms, self._instruction_set), external, self.space, vectors)

    def _project(self, module: nn.Module, x: Tensor) -> Tensor:
        """A plain one takes float32, as in the kernel. Adapters and hooks get the dtype that they expect."""
        y: Tensor = module(x if _plain_matrix(module) else x.to(self._block.input_layernorm.weight.dtype, copy=True))
        return y


def _is_set(option: str, value: object) -> bool:
    return value is not None and value is not (option == "is_causal")


def is_hooked(module: nn.Module) -> bool:
    """Whether it has hooks that could change or observe its result."""
    if not (module._forward_pre_hooks or module._forward_hooks):
        return False
    hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    return any(getattr(hook, "__name__", "") != _CAPTURE for hook in hooks)


def _is_intercepted(module: nn.Module) -> bool:
    return "forward" in module.__dict__ or is_hooked(module)


def _plain_matrix(module: nn.Module) -> Matrix | None:
    """The matrix of a linear layer that only multiplies by it."""
    weight: Any = module._parameters.get("weight")
    plain = (
        type(module) is nn.Linear
        and type(weight) is WeightTensor
        and not weight.flipped
        and not _is_intercepted(module)
    )
    return weight.matrix if plain and not innermost(weight.matrix).adapter else None
