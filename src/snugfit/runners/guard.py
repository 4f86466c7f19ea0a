"""Holds a loaded model to its plan, whoever calls it."""

import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, DynamicLayer, GenerationMixin

from snugfit.backends.graphs import is_capturing
from snugfit.backends.survey import explaining_out_of_memory
from snugfit.distributed.groups import ALONE, Groups
from snugfit.distributed.stages import Stages
from snugfit.modeling import compat
from snugfit.modeling.kv_cache import KVMemory, is_plain
from snugfit.modeling.longrope import LongRope
from snugfit.modeling.probe import forward_options, takes_cache
from snugfit.modeling.skeleton import Model, find_blocks
from snugfit.planner.forecast import decode_threads
from snugfit.planner.memory import HEAP_SLACK, SAMPLING_COPIES
from snugfit.runners.compilation import compile_model
from snugfit.runners.graph_choice import GraphChoice
from snugfit.runners.graph_sampler import GraphSampler
from snugfit.runners.module_state import replacement_of
from snugfit.spec.errors import DoesNotFitError, InputError, SnugfitError
from snugfit.spec.hardware import HOST
from snugfit.spec.plan import Memory, Plan
from snugfit.spec.scheme import ITEM_BYTES
from snugfit.spec.sizes import format_size
from snugfit.system.contention import ThreadGovernor
from snugfit.system.forks import ForkSafeLock

GREEDY_COPIES = 3  # float32 rows of logits that are alive while the largest is picked
RECHECK_TOKENS = 256  # while decoding, memory is checked this often

_UNFUSED = "A hook, a wrapper or training mode keeps it off the fused blocks. Remove that, or raise memory."


def check_prompt(tokens: int, plan: Plan, rows: int = 1) -> int:
    """Returns how long each of `rows` sequences may grow."""
    context, batch = plan.workload.context, plan.workload.batch
    capacity = min(context, context * batch // rows)
    if tokens < capacity:
        return capacity
    most = plan.anatomy.max_context
    if capacity < context:
        raise InputError(
            f"{rows} sequences of {tokens:,} tokens are more than the planned {batch} of {context:,}. "
            f"Load the model with batch={rows}."
        )
    remedy = f"This model takes at most {most:,}." if most and tokens >= most else "Give a larger context."
    raise InputError(
        f"The prompt is {tokens:,} tokens or more, which leaves no room to answer in a context of {context:,}. {remedy}"
    )


class Guard:
    """Makes `generate` use the planned KV memory and chunked prefill, and refuses work beyond the limit."""

    def __init__(self, model: Model, plan: Plan, groups: Groups = ALONE, stages: Stages | None = None) -> None:
        self.model, self.plan, self.stages, self.compiled = model, plan, stages, compile_model(model, plan)
        stock: Any = type(model)
        self.decode_threads = decode_threads(plan) if plan.streamed else 0  # 0 for all threads
        self.governor = ThreadGovernor()
        caches = plan.footprint.block_caches
        sizes = {stage.name: sum(caches[block][1] for block in stage.blocks) for stage in plan.accelerators}
        window = self._full_window = plan.workload.context if plan.anatomy.pools_windows else None
        blocks = find_blocks(model)
        absent = {index for index, name in enumerate(blocks) if name not in plan.anatomy.blocks}  # on other stages
        self.kv_memory = KVMemory(
            sizes or {HOST: plan.footprint.full_attention_bytes}, plan.footprint.narrow, window, absent
        )
        # Attributes of the instance: the class, which other models share, stays as it is.
        vars(model)[compat.PREPARE_CACHE] = self._prepare_cache
        vars(model)[compat.PREPARE_LENGTH] = self._prepare_length
        self.rope, self._mutex = LongRope(model, plan.workload.context), ForkSafeLock()
        if self.rope.switch:
            prepare = update_wrapper(partial(self._prepare_inputs), stock.prepare_inputs_for_generation)
            vars(model)[compat.PREFILL] = self._prefill
            vars(model)["prepare_inputs_for_generation"] = MethodType(prepare, model)
        self._caches: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # batch size of each seen
        self._layers = DynamicCache(config=model.config).layers if takes_cache(model) else []
        self._depth = 0  # of nested forward calls. Only the outermost is checked.
        generate: Any = model.generate
        vars(model)["generate"] = update_wrapper(partial(self._in_turn, generate), generate)
        for part in dict.fromkeys((model, model.base_model)):
            vars(part)["forward"] = update_wrapper(partial(self._forward, part.forward, part is model), part.forward)
        if plan.anatomy.dtype == "float16":
            for name, block in [*((name, blocks[name]) for name in plan.anatomy.blocks), ("the output head", model)]:
                block.register_forward_hook(partial(_check_finite, name))
        self.graphs = GraphChoice(model, plan, self.rope, groups, stages) if plan.captured else None
        self.sampler = GraphSampler(plan.workload.context) if plan.captured else None

    def new_cache(self) -> DynamicCache | None:
        if not takes_cache(self.model):
            return None
        cache = DynamicCache(config=self.model.config)
        self.kv_memory.lend(cache, self.plan.workload.context)
        return cache

    @property
    def sliding_window(self) -> int | None:
        """The smallest sliding window among the layers that are outside the KV pool."""
        partial_layers = (layer for layer in self._layers if not is_plain(layer, self._full_window))
        return min((layer.sliding_window for layer in partial_layers if hasattr(layer, "sliding_window")), default=None)

    @property
    def lock(self) -> "threading.RLock":
        """Held during every forward pass and engine step."""
        return self._mutex.lock

    @contextmanager
    def planned_forward(self, tokens: int, length: int) -> Iterator[None]:
        """Around a forward pass of the engine, over `tokens` tokens of sequences of up to `length`."""
        if (tokens > 1 or not length % RECHECK_TOKENS) and (unfused := self._unfused_bytes(length)):
            work = f"A forward pass at {length:,} tokens"
            self._require(lambda memory, *_: memory.total - memory.activations + unfused, work, _UNFUSED)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def wraps_alone(self, module: nn.Module) -> bool:
        """Whether the module's `forward` is its class's own, within nothing but this guard's checks."""
        forward = vars(module).get("forward")
        return (
            isinstance(forward, partial) and forward.func == self._forward and isinstance(forward.args[0], MethodType)
        )

    def _in_turn(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The plan has room for one caller's work, so threads take turns."""
        with self._mutex.lock, explaining_out_of_memory(self.plan.accelerator_peaks):
            was_lent = self.kv_memory.borrowed
            try:
                return method(*args, **kwargs)
            except BaseException:
                # The traceback may live on, and with it the cache that `generate` made.
                if not (was_lent or any(isinstance(value, Cache) for value in kwargs.values())):
                    self.kv_memory.take_back()
                raise

    def _forward(self, forward: Callable[..., Any], with_logits: bool, /, *args: Any, **kwargs: Any) -> Any:
        with self._mutex.lock, explaining_out_of_memory(self.plan.accelerator_peaks):
            rows = 0 if self._depth else self._check_forward(args, kwargs, with_logits)
            self._depth += 1
            try:
                output = forward(*args, **kwargs)
            finally:
                self._depth -= 1
                self.compiled.trim()
            values = output.values() if isinstance(output, dict) else output if isinstance(output, tuple) else ()
            self._caches.update({value: rows for value in values if rows and isinstance(value, Cache)})
            return output

    def _prefill(self, input_ids: Tensor, config: Any, model_kwargs: dict[str, Any], **options: Any) -> Any:
        cache, mask = model_kwargs.get("cache"), model_kwargs.get("attention_mask")
        length = max(input_ids.shape[1], compat.mask_length(config, mask))
        past = cache.get_seq_length() if type(cache) is DynamicCache else 0
        if past and length == input_ids.shape[1] and not self.rope.alike(past, length):
            self._empty(cache, len(input_ids))
        with self.rope.within(length):
            return compat.stock_method(self.model, compat.PREFILL)(input_ids, config, model_kwargs, **options)

    def _prepare_inputs(self, model: Model, input_ids: Tensor, **options: Any) -> Any:
        """When a sequence grows past LongRoPE's switch, its cache is computed again, in chunks."""
        cache, (rows, length) = options.get("cache"), input_ids.shape
        if type(cache) is not DynamicCache or not cache.get_seq_length() == self.rope.switch == length - 1:
            return compat.stock_method(model, "prepare_inputs_for_generation")(input_ids, **options)
        self._empty(cache, rows)
        mask, positions, chunk = options.get("attention_mask"), options.get("position_ids"), self._chunk(rows)
        with self.rope.within(length):
            for start in range(0, length - 1, chunk):
                stop = min(start + chunk, length - 1)
                masked = {} if mask is None else {"attention_mask": mask[:, :stop]}
                placed = {} if positions is None else {"position_ids": positions[..., start:stop]}
                model(input_ids=input_ids[:, start:stop], **masked, **placed, **forward_options(model, cache, 1))
        return GenerationMixin.prepare_inputs_for_generation(model, input_ids, **options)

    def _empty(self, cache: Any, rows: int) -> None:
        cache.layers[:] = DynamicCache(config=self.model.config).layers
        self.kv_memory.lend(cache, self._capacity(rows))

    def _capacity(self, rows: int) -> int:
        workload = self.plan.workload
        return min(workload.context, workload.context * workload.batch // rows)

    def _chunk(self, rows: int) -> int:
        return max(self.plan.footprint.chunk * self.plan.workload.batch // rows, 1)

    def _prepare_length(self, generation_config: Any, **options: Any) -> Any:
        config = compat.stock_method(self.model, compat.PREPARE_LENGTH)(generation_config, **options)
        inputs = options["inputs_tensor"]
        capacity = check_prompt(inputs.shape[1], self.plan, len(inputs) * _copies(config))
        most = capacity - inputs.shape[1] + options["input_ids_length"]  # a prompt of embeddings is not counted
        if config.max_length > most:
            warnings.warn(f"Generation will stop at the planned context of {capacity:,} tokens.", stacklevel=4)
            config.max_length = most
        self._check_generation(config, len(inputs) * _copies(config), config.max_length - options["input_ids_length"])
        return config

    def _prepare_cache(self, config: Any, model_kwargs: dict[str, Any], mode: Any, batch: int, length: int) -> Any:
        supplied = model_kwargs.get("cache") is not None
        result = compat.stock_method(self.model, compat.PREPARE_CACHE)(config, model_kwargs, mode, batch, length)
        cache, rows = model_kwargs.get("cache"), batch * _copies(config)
        # The plan has no room for a caller's cache at full width when its own is at 8 bits.
        if type(cache) is DynamicCache and (
            not supplied or (self.plan.footprint.narrow and not cache.get_seq_length())
        ):
            self.kv_memory.lend(cache, self._capacity(rows))
        chunkable = cache is not None and takes_cache(self.model) and model_kwargs.get("inputs_embeds") is None
        if chunkable and config.prefill_chunk_size is None:
            config.prefill_chunk_size = self._chunk(rows)
        return result

    def _check_generation(self, config: Any, rows: int, steps: int) -> None:
        """What `generate` needs to pick each sequence's token, and what it keeps of every step."""
        plan, keeping = self.plan, bool(config.return_dict_in_generate)
        row_bytes = 4 * plan.anatomy.vocab_size
        kept = keeping * row_bytes * steps * (bool(config.output_scores) + bool(config.output_logits))
        hidden = keeping * self._hidden_bytes * config.max_length * bool(config.output_hidden_states)
        copies = SAMPLING_COPIES if config.do_sample or (config.num_beams or 1) > 1 else GREEDY_COPIES
        picking = max(rows * (copies * row_bytes + plan.footprint.logit_bytes) - self._planned_logits, 0)

        def needed(memory: Memory, home: bool, blocks: int) -> int:
            # Kept outputs pile up while decoding, which needs far fewer activations than prefill.
            outputs = HEAP_SLACK * rows * int(kept * home + hidden * blocks)
            return memory.total - memory.activations // 4 + outputs + picking * home

        if kept or hidden:
            work = f"Keeping the scores, logits or hidden states of {rows} x {steps:,} new tokens"
            self._require(needed, work, "Ask for fewer, or raise memory.")
        elif rows > plan.workload.batch:
            self._require(needed, f"Generating {rows} sequences at once", f"Load the model with batch={rows}.")

    @property
    def _planned_logits(self) -> int:
        return max(memory.logits for memory in (self.plan.memory, *(stage.memory for stage in self.plan.accelerators)))

    @property
    def _hidden_bytes(self) -> int:
        """The size of one token's hidden state."""
        anatomy = self.plan.anatomy
        width = max((param.cols for param in anatomy.matrices if param.role == "head"), default=0)
        return width * ITEM_BYTES[anatomy.dtype]

    def _check_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any], with_logits: bool) -> int:
        """Raises if the forward pass would break the limit. Returns its batch size."""
        inputs = next(
            (x for x in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if x is not None), None
        )
        if not isinstance(inputs, Tensor) or inputs.dim() < 2:
            return 0
        plan, (rows, tokens) = self.plan, inputs.shape[:2]
        cache = next((value for value in (*args, *kwargs.values()) if isinstance(value, Cache)), None)
        length = max(tokens + _length(cache), _allocated(cache))
        held = self.kv_memory.holds(cache, rows, length)
        if held and tokens == 1 and length > 2 and length % RECHECK_TOKENS:
            return rows
        if not (backed := self.kv_memory.backs(cache)):
            self.kv_memory.release()  # this pass makes its own cache, in place of the planned one
        keep = kwargs.get("logits_to_keep")
        positions = with_logits * rows * (min(keep, tokens) if isinstance(keep, int) and keep else tokens)
        workload = plan.workload
        # Attention may grow with the square of a length that is past the context.
        chunks = rows * tokens / (workload.batch * plan.footprint.chunk) * max(tokens / workload.context, 1)
        logits = plan.footprint.logit_bytes * positions * (1 if kwargs.get("labels") is None else 2)
        hidden = self._hidden_bytes * rows * tokens * bool(kwargs.get("output_hidden_states"))
        tracked = torch.is_grad_enabled() and any(t.requires_grad for t in (inputs, *self.model.parameters()))

        unfused = self._unfused_bytes(length, tracked or bool(kwargs.get("output_attentions")))
        caching = cache is not None or kwargs.get("use_cache") is not False

        def needed(memory: Memory, home: bool, blocks: int) -> int:
            others = [(n, max(_length(c), _allocated(c)), c) for c, n in self._caches.items() if c is not cache]
            shares = sum(self._cache_share(*each) for each in [*others, *[(rows, length, cache)] * caching])
            cached = int(memory.cache * (shares + self.kv_memory.is_lent * self._pooled_share))
            # Autograd keeps every block's activations.
            kept = int((unfused or memory.activations) * chunks) * (blocks if tracked else 1) + hidden * blocks
            fixed = memory.total - memory.cache - memory.activations - memory.logits
            return fixed + cached + kept + logits * bool(memory.logits)

        remedy = f"Pass fewer tokens or logits_to_keep, or load it with batch={rows}, forward_tokens={tokens}."
        if unfused:
            remedy = _UNFUSED
        if tracked:
            remedy = "It tracks gradients: use torch.no_grad(), pass fewer tokens, or raise memory."
        if plan.footprint.narrow and not backed and cache is not None:
            remedy = "Its cache is not the planned 8-bit one. Let generate make it, or load with cache_bits=None."
        if cache is not None and length > workload.context:
            remedy = f"Its cache would hold {length:,} tokens. Load the model with a larger context."
        elif any(other is not cache for other in self._caches):
            remedy = (
                f"The KV cache of an earlier call is still alive: delete what that call returned. Or else: {remedy}"
            )
        try:
            self._require(needed, work := f"A forward pass over {rows} x {tokens:,} tokens", remedy)
        except DoesNotFitError:
            gc.collect()  # a cache may be garbage already
            self._require(needed, work, remedy)
        return rows

    def _unfused_bytes(self, length: int, forced: bool = False) -> int:
        """Activations of a whole chunk if the plan counts on fused blocks and some will not run. Otherwise 0."""
        plan, (first, last) = self.plan, self.plan.footprint.traced_bytes
        if not plan.fused:
            return 0
        programs = [block.current() for block in self.compiled.blocks if replacement_of(block.module) is block]
        usable = sum(
            bool(each and (not each.calls_modules or plan.workload.adapter or plan.slots)) for each in programs
        )
        if usable == len(plan.anatomy.blocks) and not (forced or self.model.training):
            return 0
        widened = plan.footprint.narrow * plan.footprint.largest_layer_bytes
        return int(HEAP_SLACK * (first + (last - first + widened) * min(length / plan.workload.context, 1)))

    @property
    def _pooled_share(self) -> float:
        """The share of the planned KV cache that is preallocated."""
        return self.plan.footprint.full_attention_bytes / max(self.plan.footprint.cache_bytes, 1)

    def _cache_share(self, rows: int, length: int, cache: Any) -> float:
        """What one cache takes outside the preallocated memory, as a share of the planned cache."""
        footprint, workload = self.plan.footprint, self.plan.workload
        # A sliding window fills up, and recurrent state is whole at once.
        windows = [getattr(layer, "sliding_window", 0) for layer in self._layers if type(layer) is not DynamicLayer]
        filled = min(length / min(*windows, workload.context), 1) if windows and all(windows) else 1
        state = (1 - self._pooled_share) * filled
        widening = 1 / footprint.narrow_share if footprint.narrow else 1
        growing = 0 if self.kv_memory.holds(cache, rows, length) else widening * length / workload.context
        return rows / workload.batch * (state + self._pooled_share * growing)

    def _require(self, needed: Callable[[Memory, bool, int], int], work: str, remedy: str) -> None:
        """`needed` takes a device's planned memory, whether the outputs end up there, and its count of blocks."""
        plan = self.plan
        accounts = [
            (f" on {s.name}", s.memory, s.limit_bytes, len(s.blocks) + 1) for s in plan.accelerators if s.params
        ]
        accounts = accounts or [("", plan.memory, plan.limit_bytes, len(plan.anatomy.units))]
        for index, (where, memory, limit, units) in enumerate(accounts):
            if (nbytes := needed(memory, index == 0, units)) > limit:
                raise DoesNotFitError(
                    f"{work} needs about {format_size(nbytes)}{where}, over the limit of {format_size(limit)}. {remedy}"
                )


def _length(cache: Any) -> int:
    """Tokens in a cache. 0 if it has only recurrent state."""
    return max(
        (int(layer.get_seq_length()) for layer in getattr(cache, "layers", ()) if hasattr(layer, "get_seq_length")),
        default=0,
    )


def _allocated(cache: Any) -> int:
    """Tokens that a static cache takes room for at once."""
    return max((getattr(layer, "max_cache_len", 0) for layer in getattr(cache, "layers", ())), default=0)


def _copies(generation_config: Any) -> int:
    """Sequences that each prompt becomes."""
    return int(max(generation_config.num_beams or 1, generation_config.num_return_sequences or 1))


def _check_finite(name: str, module: nn.Module, args: Any, output: Any) -> None:
    values = output if isinstance(output, Tensor) else getattr(output, "logits", output[0])
    # In a graph it cannot wait to look, and the sampler finds the NaN that follows.
    if isinstance(values, Tensor) and not is_capturing() and not torch.isfinite(values).all():
        raise float16_overflow(name)


def float16_overflow(name: str) -> SnugfitError:
    return SnugfitError(f"The output of {name} overflowed float16. Run it with --dtype bfloat16 or float32.")
