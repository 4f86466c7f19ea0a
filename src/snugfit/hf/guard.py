"""Holds a loaded model to its plan, whoever calls it."""

import warnings
from collections.abc import Callable
from functools import partial, update_wrapper
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from snugfit.backends.survey import explaining_shortage
from snugfit.hf.cache import Arena
from snugfit.hf.probe import takes_cache
from snugfit.hf.skeleton import Model, find_blocks
from snugfit.planner.memory import HEAP_SLACK
from snugfit.planner.speed import decode_threads
from snugfit.spec.errors import DoesNotFitError, InputError, SnugfitError
from snugfit.spec.hardware import HOST
from snugfit.spec.plan import Memory, Plan
from snugfit.spec.scheme import ITEM_BYTES
from snugfit.spec.sizes import format_size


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
    """Makes `generate` use the arena and go through prompts in chunks, and refuses work beyond the limit."""

    def __init__(self, model: Model, plan: Plan) -> None:
        self.model, self.plan = model, plan
        self._stock: Any = type(model)
        self.decode_threads = decode_threads(plan) if plan.streamed else 0  # 0 for all
        caches = plan.footprint.block_caches
        sizes = {stage.name: sum(caches[block][1] for block in stage.blocks) for stage in plan.stages}
        window = plan.workload.context if plan.anatomy.fusable else None
        blocks = find_blocks(model)
        absent = {index for index, name in enumerate(blocks) if name not in plan.anatomy.blocks}  # on other stages
        self.arena = Arena(sizes or {HOST: plan.footprint.full_attention_bytes}, plan.footprint.narrow, window, absent)
        # Attributes of the instance: the class, which other models share, stays as it is.
        vars(model)["_prepare_cache_for_generation"] = self._prepare_cache
        vars(model)["_prepare_generated_length"] = self._prepare_length
        for name in ("forward", "generate") if plan.stages else ():
            vars(model)[name] = update_wrapper(partial(self._explained, getattr(model, name)), getattr(model, name))
        self._inside: set[int] = set()  # threads within a pass of the whole model, whose body needs no second check
        model.register_forward_pre_hook(self._enter, with_kwargs=True)
        model.register_forward_hook(self._leave, always_call=True)
        if model.base_model is not model:
            model.base_model.register_forward_pre_hook(self._enter_body, with_kwargs=True)
        if plan.anatomy.dtype == "float16":
            for name, block in [*((name, blocks[name]) for name in plan.anatomy.blocks), ("the output head", model)]:
                block.register_forward_hook(partial(_check_finite, name))

    def new_cache(self) -> DynamicCache | None:
        if not takes_cache(self.model):
            return None
        cache = DynamicCache(config=self.model.config)
        self.arena.lend(cache, self.plan.workload.context)
        return cache

    def _explained(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with explaining_shortage(self.plan.stage_peaks):
            return method(*args, **kwargs)

    def _prepare_length(self, generation_config: Any, **options: Any) -> Any:
        config = self._stock._prepare_generated_length(self.model, generation_config, **options)
        inputs = options["inputs_tensor"]
        capacity = check_prompt(inputs.shape[1], self.plan, len(inputs) * _copies(config))
        most = capacity - inputs.shape[1] + options["input_ids_length"]  # a prompt of embeddings is not counted
        if config.max_length > most:
            warnings.warn(f"Generation will stop at the planned context of {capacity:,} tokens.", stacklevel=4)
            config.max_length = most
        if config.return_dict_in_generate:
            self._check_outputs(config, len(inputs) * _copies(config), config.max_length - options["input_ids_length"])
        return config

    def _prepare_cache(self, config: Any, model_kwargs: dict[str, Any], mode: Any, batch: int, length: int) -> Any:
        supplied = model_kwargs.get("cache") is not None
        result = self._stock._prepare_cache_for_generation(self.model, config, model_kwargs, mode, batch, length)
        cache, rows, workload = model_kwargs.get("cache"), batch * _copies(config), self.plan.workload
        # The plan has no room for a caller's cache at full width when its own is at 8 bits.
        if type(cache) is DynamicCache and (
            not supplied or (self.plan.footprint.narrow and not cache.get_seq_length())
        ):
            self.arena.lend(cache, min(workload.context, workload.context * workload.batch // rows))
        chunkable = cache is not None and takes_cache(self.model) and model_kwargs.get("inputs_embeds") is None
        if chunkable and config.prefill_chunk_size is None:
            config.prefill_chunk_size = max(self.plan.footprint.chunk * workload.batch // rows, 1)
        return result

    def _check_outputs(self, config: Any, rows: int, steps: int) -> None:
        """What `generate` keeps of every step."""
        kept = 4 * self.plan.anatomy.vocab_size * steps * (bool(config.output_scores) + bool(config.output_logits))
        hidden = self._hidden_bytes * config.max_length * bool(config.output_hidden_states)

        def needed(memory: Memory, home: bool, blocks: int) -> int:
            # They pile up while decoding, which needs far less room than a chunk of prompt.
            return memory.total - memory.activations // 4 + HEAP_SLACK * rows * int(kept * home + hidden * blocks)

        if kept or hidden:
            work = f"Keeping the scores, logits or hidden states of {rows} x {steps:,} new tokens"
            self._require(needed, work, "Ask for fewer, or raise memory.")

    @property
    def _hidden_bytes(self) -> int:
        """Of one token, after one block."""
        anatomy = self.plan.anatomy
        width = max((param.cols for param in anatomy.matrices if param.role == "head"), default=0)
        return width * ITEM_BYTES[anatomy.dtype]

    def _enter(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._check_forward(args, kwargs, with_logits=True)
        self._inside.add(get_ident())

    def _leave(self, *_: Any) -> None:
        self._inside.discard(get_ident())

    def _enter_body(self, body: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if get_ident() not in self._inside:
            self._check_forward(args, kwargs, with_logits=False)

    def _check_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any], with_logits: bool) -> None:
        inputs = next(
            (x for x in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if x is not None), None
        )
        if not isinstance(inputs, Tensor) or inputs.dim() < 2:
            return
        plan, (rows, tokens), cache = self.plan, inputs.shape[:2], kwargs.get("cache")
        if not (backed := self.arena.backs(cache)):
            self.arena.release()  # this pass makes its own cache, in the arena's place
        if tokens == 1 and cache is not None:
            return
        keep = kwargs.get("logits_to_keep")
        positions = with_logits * rows * (min(keep, tokens) if isinstance(keep, int) and keep else tokens)
        workload = plan.workload
        share = rows * tokens / (workload.batch * workload.context) * (kwargs.get("use_cache") is not False)
        # Attention may grow with the square of a length that is past the context.
        chunks = rows * tokens / (workload.batch * plan.footprint.chunk) * max(tokens / workload.context, 1)
        logits = plan.footprint.logit_bytes * positions * (1 if kwargs.get("labels") is None else 2)
        hidden = self._hidden_bytes * rows * tokens * bool(kwargs.get("output_hidden_states"))
        tracked = torch.is_grad_enabled() and any(t.requires_grad for t in (inputs, *self.model.parameters()))

        widening = 1 / plan.footprint.narrow_share if plan.footprint.narrow and not backed else 1

        def needed(memory: Memory, home: bool, blocks: int) -> int:
            cached = int(memory.cache * widening * (1 if cache is not None else share))
            # Autograd keeps every block's activations.
            kept = int(memory.activations * chunks) * (blocks if tracked else 1) + hidden * blocks
            fixed = memory.total - memory.cache - memory.activations - memory.logits
            return fixed + cached + kept + logits * bool(memory.logits)

        remedy = f"Pass fewer tokens or logits_to_keep, or load it with batch={rows}, forward_tokens={tokens}."
        if tracked:
            remedy = "It tracks gradients: use torch.no_grad(), pass fewer tokens, or raise memory."
        if widening > 1 and cache is not None:
            remedy = "Its cache is not the planned 8-bit one. Let generate make it, or load with cache_bits=None."
        self._require(needed, f"A forward pass over {rows} x {tokens:,} tokens", remedy)

    def _require(self, needed: Callable[[Memory, bool, int], int], work: str, remedy: str) -> None:
        """`needed` takes a device's planned memory, whether the outputs end up there, and its count of units."""
        plan = self.plan
        accounts = [(f" on {s.name}", s.memory, s.limit_bytes, len(s.blocks) + 1) for s in plan.stages if s.params]
        accounts = accounts or [("", plan.memory, plan.limit_bytes, len(plan.anatomy.units))]
        for index, (where, memory, limit, units) in enumerate(accounts):
            if (nbytes := needed(memory, index == 0, units)) > limit:
                raise DoesNotFitError(
                    f"{work} needs about {format_size(nbytes)}{where}, over the limit of {format_size(limit)}. {remedy}"
                )


def _copies(generation_config: Any) -> int:
    """Sequences that each prompt becomes."""
    return int(max(generation_config.num_beams or 1, generation_config.num_return_sequences or 1))


def _check_finite(name: str, module: nn.Module, args: Any, output: Any) -> None:
    values = output if isinstance(output, Tensor) else getattr(output, "logits", output[0])
    if isinstance(values, Tensor) and not torch.isfinite(values).all():
        raise SnugfitError(f"The output of {name} overflowed float16. Run it with --dtype bfloat16 or float32.")
