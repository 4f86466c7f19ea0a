"""Native programs in place of modules' forwards, for when transformers runs the model: blocks, experts and the norm.

Each looks at its modules on every call, so adapters, hooks and new weights take effect at once. What the kernel does
not cover goes to the module's own forward.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from snugfit.kernels.cpu import operations as op
from snugfit.kernels.cpu.native import DTYPES
from snugfit.kernels.cpu.program import Batch, KVLayers, Program, Sequences, Workspace
from snugfit.modeling import compat
from snugfit.modeling.kv_cache import PreallocatedLayer
from snugfit.runners.builder import Builder, NotNativeError
from snugfit.runners.lowering import RESIDUAL, Place, lower_block
from snugfit.runners.module_state import Programs, Replacement
from snugfit.spec.blocks import Attention, BlockSpec, Experts, Norm, Opaque

# Keywords that mean nothing to a block. With any other set, transformers runs it.
_IDLE_OPTIONS = frozenset(("position_ids", "use_cache", "output_hidden_states", "num_items_in_batch"))
_RECORDING = ("output_attentions", "output_router_logits")  # a config may ask for these too


class Fused(Replacement):
    def __init__(self, module: nn.Module, instruction_set: str, space: Workspace, called: tuple[str, ...] = ()) -> None:
        self.module, self._instruction_set, self._space = module, instruction_set, space
        self._programs: Programs[Program] = Programs(module, called)

    def forward(self, *args: Any, **options: Any) -> Any:
        hidden = args[0] if args else options.get("hidden_states")
        out = self.run(*args, **options) if self._suits(hidden) and self._programs.refresh() else None
        return type(self.module).forward(self.module, *args, **options) if out is None else out

    def run(self, *args: Any, **options: Any) -> Tensor | None:
        """None leaves the work to the module."""
        raise NotImplementedError

    def _suits(self, hidden: Any) -> bool:
        if type(hidden) is not Tensor or hidden.dtype not in DTYPES or not (hidden.is_cpu and hidden.numel()):
            return False
        tracked = torch.is_grad_enabled() and any(t.requires_grad for t in (hidden, *self.module.parameters()))
        return not (tracked or torch.compiler.is_compiling())

    def _program(self, key: Hashable, floats: int, lower: Callable[[Builder], None]) -> Program | None:
        def build() -> Program | None:
            try:
                lower(builder := Builder(self.module, floats, self._instruction_set))
            except NotNativeError:
                return None
            return builder.finish()

        return self._programs.get(key, build)

    def _batch(self, program: Program, hidden: Tensor) -> Batch:
        shape = (len(hidden), hidden.shape[1]) if hidden.dim() == 3 else (1, hidden.numel() // hidden.shape[-1])
        return Batch(self._space.take(program, shape[0] * shape[1]), shape, hidden.dtype)


class FusedNorm(Fused):
    """The last norm, so that the head gets the very input that it does in the native runner."""

    def __init__(self, module: nn.Module, spec: Norm, instruction_set: str, space: Workspace) -> None:
        super().__init__(module, instruction_set, space)
        self._spec = Norm("", spec.size, spec.epsilon, spec.offset, spec.centred)

    def run(self, hidden_states: Tensor) -> Tensor | None:
        size = self._spec.size
        if hidden_states.shape[-1] != size or not (program := self._program(None, size, self._lower)):
            return None
        out = (batch := self._batch(program, hidden_states)).use_hidden(hidden_states)
        program.run(batch)
        return out

    def _lower(self, builder: Builder) -> None:
        builder.add(op.Load(0, self._spec.size))
        builder.normalize(self._spec, op.Runs(0, self._spec.size), 0)
        builder.add(op.Store(0, self._spec.size))


class FusedExperts(Fused):
    """For a family with a block or a router of its own kind. `spec` has no path."""

    def __init__(self, module: nn.Module, spec: Experts, instruction_set: str, space: Workspace) -> None:
        super().__init__(module, instruction_set, space)
        self._spec = spec

    def run(self, hidden: Tensor, ids: Any = None, weights: Any = None, **options: Any) -> Tensor | None:
        spec = self._spec
        if options or weights is None or weights.requires_grad or ids.shape != weights.shape or ids.dim() != 2:
            return None
        (tokens, top_k), floats = ids.shape, spec.hidden + spec.floats(ids.shape[1])
        if hidden.shape != (tokens, spec.hidden) or not (
            program := self._program(top_k, floats, partial(self._lower, top_k))
        ):
            return None
        out = (batch := self._batch(program, hidden)).use_hidden(hidden)
        batch.columns(spec.hidden, top_k).copy_(ids)
        batch.columns(spec.hidden + top_k, top_k).copy_(weights)
        program.run(batch)
        return out

    def _lower(self, top_k: int, builder: Builder) -> None:
        builder.add(op.Load(0, self._spec.hidden))
        builder.run_experts(self._spec, top_k, 0, self._spec.hidden, 0)
        builder.add(op.Store(0, self._spec.hidden))


class FusedBlock(Fused):
    def __init__(self, module: nn.Module, spec: BlockSpec, instruction_set: str, space: Workspace) -> None:
        called = (spec.feed_forward.path,) if isinstance(spec.feed_forward, Opaque) else ()
        super().__init__(module, instruction_set, space, called)
        assert isinstance(spec.mixer, Attention)
        self._spec, self._mixer = spec, spec.mixer
        self._attention: Any = module.get_submodule(spec.mixer.path)

    def current(self) -> Program | None:
        """What would run now."""
        return self._block_program(2, True) if self._programs.refresh() and self._takes_masks() else None

    def run(
        self,
        hidden_states: Tensor,
        *args: Any,
        position_embeddings: Any = None,
        attention_mask: Any = None,
        cache: Any = None,
        **options: Any,
    ) -> Tensor | None:
        hidden, shape = hidden_states, hidden_states.shape[:2]
        if args or any(_is_set(key, options[key]) for key in options.keys() - _IDLE_OPTIONS) or not self._takes_masks():
            return None
        if hidden.shape != (*shape, self._spec.hidden) or not (tables := _tables(position_embeddings, *shape)):
            return None
        mask, width = None if attention_mask is None else _boolean(attention_mask, *shape), tables[0].shape[-1]
        if (mask is None and attention_mask is not None) or not self._block_program(width, True):
            return None
        held = self._grow(cache, hidden)
        program = self._block_program(width, bool(held))
        assert program is not None
        out = (batch := self._batch(program, hidden)).use_hidden(hidden)
        batch.use_tables([tables], [width])
        batch.cache = cache, mask
        if held:
            self._use_cache(batch, *held, appended=True)
        program.run(batch)
        return out

    def _takes_masks(self) -> bool:
        """Other implementations have masks of other kinds."""
        config = self._attention.config
        recording = any(vars(config).get(name) or vars(config).get(f"_{name}") for name in _RECORDING)
        return compat.attention_implementation(config) in ("sdpa", "eager") and not recording

    def _block_program(self, width: int, appends: bool) -> Program | None:
        def lower(builder: Builder) -> None:
            update = None if appends else lambda key, value: partial(self._update, key, value)
            builder.add(op.Load(RESIDUAL, self._spec.hidden))
            lower_block(builder, self._spec, Place(table_width=width, update=update))
            builder.add(op.Store(RESIDUAL, self._spec.hidden))

        return self._program((width, appends), self._spec.floats, lower)

    def _grow(self, cache: Any, hidden: Tensor) -> tuple[Tensor, Tensor] | None:
        """The cache's buffers, if the kernel can write these tokens' keys and values straight into them."""
        index = self._attention.layer_idx  # which a copy of the block may have changed
        layer = cache.layers[index] if type(cache) is DynamicCache and index < len(cache.layers) else None
        shape = len(hidden), self._mixer.kv_heads, hidden.shape[1], self._mixer.head_size
        return layer.grow(shape, hidden.dtype) if isinstance(layer, PreallocatedLayer) else None

    def _update(self, key: int, value: int, batch: Batch) -> None:
        """Any other cache takes them as it would from transformers."""
        new = (batch.columns(at, value - key).to(batch.dtype, copy=True) for at in (key, value))
        keys, values = (each.unflatten(2, (self._mixer.kv_heads, -1)).transpose(1, 2) for each in new)
        if (cache := batch.cache[0]) is not None:
            keys, values = cache.update(keys, values, self._attention.layer_idx)
        self._use_cache(batch, keys, values, appended=False)

    def _use_cache(self, batch: Batch, keys: Tensor, values: Tensor, appended: bool) -> None:
        (rows, tokens), length, layers = batch.shape, keys.shape[2], KVLayers()
        if length < tokens:
            raise ValueError(f"a cache of {length:,} tokens cannot hold the {tokens:,} new ones")
        layers.add(keys, values, rows, self._mixer.kv_heads, self._mixer.head_size)
        # As in torch, a causal mask that is left out starts at the first key, unless there is one token.
        batch.use_cache(layers, Sequences.of_rows(rows, tokens, (length - tokens) * (appended or tokens == 1), length))
        if (mask := batch.cache[1]) is not None:
            batch.use_mask(mask, length)


def _is_set(option: str, value: object) -> bool:
    return value is not None and value is not (option == "is_causal")


def _tables(given: Any, rows: int, tokens: int) -> tuple[Tensor, Tensor] | None:
    """Cosines and sines of [rows, tokens, width]."""
    cos, sin = given or (None, None)
    if cos is None or sin is None or (cos.shape, cos.dtype) != (sin.shape, sin.dtype) or cos.dtype not in DTYPES:
        return None
    if cos.shape[:-1] not in ((1, tokens), (rows, tokens)) or not (cos.is_cpu and sin.is_cpu):
        return None
    return cos.expand(rows, -1, -1).contiguous(), sin.expand(rows, -1, -1).contiguous()


def _boolean(mask: Any, rows: int, tokens: int) -> Tensor | None:
    """None unless the mask only shows or hides. Eager attention adds 0 or the least number to the scores."""
    if type(mask) is not Tensor or not mask.is_cpu or mask.shape[:-1] not in ((1, 1, tokens), (rows, 1, tokens)):
        return None
    if mask.dtype == torch.bool:
        return mask if mask.stride(-1) == 1 else None
    visible = (mask == 0).contiguous()
    plain = mask.is_floating_point() and (mask <= torch.finfo(mask.dtype).min).logical_or_(visible).all()
    return visible if plain else None
