"""Holds a loaded model to its plan, whoever calls it."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from snugfit.hf.cache import Arena
from snugfit.hf.probe import takes_cache
from snugfit.hf.skeleton import Model, find_blocks
from snugfit.planner.memory import forward_bytes
from snugfit.spec.errors import DoesNotFitError, InputError, SnugfitError
from snugfit.spec.plan import Plan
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
    remedy = f"This model takes at most {most:,}." if most and tokens >= most else f"Raise --context past {tokens:,}."
    raise InputError(
        f"The prompt is {tokens:,} tokens, which leaves no room to answer in a context of {context:,}. {remedy}"
    )


class Guard:
    """Makes `generate` use the arena and go through prompts in chunks, and refuses work beyond the limit."""

    def __init__(self, model: Model, plan: Plan) -> None:
        self.model, self.plan = model, plan
        self._stock: Any = type(model)
        self.arena = Arena(plan.footprint.full_attention_bytes)
        # Attributes of the instance: the class, which other models share, stays as it is.
        vars(model)["_prepare_cache_for_generation"] = self._prepare_cache
        vars(model)["_prepare_generated_length"] = self._prepare_length
        model.register_forward_pre_hook(self._check_forward, with_kwargs=True)
        if plan.anatomy.dtype == "float16":
            for name, block in [*find_blocks(model).items(), ("the output head", model)]:
                block.register_forward_hook(partial(_check_finite, name))

    def new_cache(self) -> DynamicCache | None:
        if not takes_cache(self.model):
            return None
        cache = DynamicCache(config=self.model.config)
        self.arena.lend(cache, self.plan.workload.context)
        return cache

    def _prepare_length(self, generation_config: Any, **options: Any) -> Any:
        config = self._stock._prepare_generated_length(self.model, generation_config, **options)
        inputs = options["inputs_tensor"]
        capacity = check_prompt(inputs.shape[1], self.plan, len(inputs) * _copies(config))
        most = capacity - inputs.shape[1] + options["input_ids_length"]  # a prompt of embeddings is not counted
        if config.max_length > most:
            warnings.warn(f"Generation will stop at the planned context of {capacity:,} tokens.", stacklevel=4)
            config.max_length = most
        return config

    def _prepare_cache(self, config: Any, model_kwargs: dict[str, Any], mode: Any, batch: int, length: int) -> Any:
        supplied = model_kwargs.get("cache") is not None
        result = self._stock._prepare_cache_for_generation(self.model, config, model_kwargs, mode, batch, length)
        cache, rows, workload = model_kwargs.get("cache"), batch * _copies(config), self.plan.workload
        if type(cache) is DynamicCache and not supplied:
            self.arena.lend(cache, min(workload.context, workload.context * workload.batch // rows))
        chunkable = cache is not None and takes_cache(self.model) and model_kwargs.get("inputs_embeds") is None
        if chunkable and config.prefill_chunk_size is None:
            config.prefill_chunk_size = max(self.plan.footprint.chunk * workload.batch // rows, 1)
        return result

    def _check_forward(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = next(
            (x for x in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if x is not None), None
        )
        if not isinstance(inputs, Tensor) or inputs.dim() < 2:
            return
        plan, (rows, tokens), cache = self.plan, inputs.shape[:2], kwargs.get("cache")
        if not self.arena.backs(cache):
            self.arena.release()  # this pass makes its own cache, in the arena's place
        if tokens == 1 and cache is not None:
            return
        keep = kwargs.get("logits_to_keep")
        positions = rows * (min(keep, tokens) if isinstance(keep, int) and keep else tokens)
        memory, workload = plan.memory, plan.workload
        share = rows * tokens / (workload.batch * workload.context)
        cached = (
            memory.cache if cache is not None else int(memory.cache * share) * (kwargs.get("use_cache") is not False)
        )
        # Attention may grow with the square of a length that is past the context.
        work = forward_bytes(plan.footprint, rows * tokens / workload.batch * max(tokens / workload.context, 1), 0)
        work += plan.footprint.logit_bytes * positions * (1 if kwargs.get("labels") is None else 2)
        needed = memory.total - memory.cache - memory.activations - memory.logits + cached + work
        if needed > plan.limit_bytes:
            raise DoesNotFitError(
                f"A forward pass over {rows} x {tokens:,} tokens needs about {format_size(needed)}, over the limit of "
                f"{format_size(plan.limit_bytes)}. Pass fewer tokens or logits_to_keep, or load the model with "
                f"batch={rows}, forward_tokens={tokens} so that the plan makes room."
            )


def _copies(generation_config: Any) -> int:
    """Sequences that each prompt becomes."""
    return int(max(generation_config.num_beams or 1, generation_config.num_return_sequences or 1))


def _check_finite(name: str, module: nn.Module, args: Any, output: Any) -> None:
    values = output if isinstance(output, Tensor) else getattr(output, "logits", output[0])
    if isinstance(values, Tensor) and not torch.isfinite(values).all():
        raise SnugfitError(f"The output of {name} overflowed float16. Run it with --dtype bfloat16 or float32.")
