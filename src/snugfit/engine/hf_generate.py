"""Lets transformers' `model.generate` decode one sequence with the engine's native runner and speculative decoding.

`generate` still prepares the cache, the logits processors and the stopping criteria, and torch's own random state
picks the same tokens as its loop would.
"""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EosTokenCriteria, MaxLengthCriteria

from snugfit.engine.core import EngineCore
from snugfit.engine.sampler import Sampler
from snugfit.engine.sequence import Sequence
from snugfit.engine.speculative import Speculator
from snugfit.modeling import compat
from snugfit.runners.cache_runner import CacheRunner
from snugfit.runners.guard import Guard

# With any of these, transformers decodes in a way of its own.
_OTHER_METHODS = ("custom_generate", "assistant_model", "tokenizer", "inputs_embeds", "position_ids", "synced_gpus")
_KNOWN_INPUTS = {"cache", "attention_mask", "position_ids", "logits_to_keep", "use_cache"}


def route_generate(guard: Guard, speculator: Speculator | None) -> None:
    stock: Any = guard.model.generate
    vars(guard.model)["generate"] = update_wrapper(partial(_generate, guard, speculator, stock), stock)


def _generate(
    guard: Guard, speculator: Speculator | None, stock: Callable[..., Any], /, *args: Any, **options: Any
) -> Any:
    """The engine takes over when `generate` samples or decodes greedily, and returns only the tokens."""
    # PEFT's prompt tuning adds its tokens in a method that the engine does not call.
    adapted = getattr(guard.model.prepare_inputs_for_generation, "__self__", None) is not guard.model
    if adapted or len(args) > 1 or any(options.get(name) is not None for name in _OTHER_METHODS):
        return stock(*args, **options)
    named = {name: value for name, value in options.items() if name != "generation_config"}
    config = compat.merged_generation_config(guard.model, options.get("generation_config"), **named)
    if config.get_generation_mode() not in ("greedy_search", "sample") or config.return_dict_in_generate:
        return stock(*args, **options)
    return stock(*args, **options | {"custom_generate": partial(_decode, guard, speculator, options.get("streamer"))})


def _decode(
    guard: Guard,
    speculator: Speculator | None,
    streamer: Any,
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **inputs: Any,
) -> Any:
    cache, mask, config = inputs.get("cache"), inputs.get("attention_mask"), generation_config
    plain = len(input_ids) == 1 and _KNOWN_INPUTS.issuperset(inputs) and (mask is None or bool(mask.all()))
    # A mask that is longer than the tokens means that they continue the cache, and do not repeat it.
    plain = plain and compat.mask_length(config, mask) == input_ids.shape[1] and inputs.get("use_cache", False)
    plain = plain and not guard.rope.is_long(config.max_length)
    if not (plain and type(cache) is DynamicCache and (past := cache.get_seq_length()) < input_ids.shape[1]):
        return compat.stock_sample(
            model, input_ids, logits_processor, stopping_criteria, config, streamer=streamer, **inputs
        )

    def on_token(token: int) -> bool:
        if streamer is not None:
            streamer.put(torch.tensor([token], device="cpu"))
        if usual_stops is not None:  # which need no wait for the device
            return token in usual_stops
        return bool(stopping_criteria(sampler.ids(sequence.tokens), None).item())

    graphs = guard.sampler if input_ids.device == model.device else None  # the processors work where the ids are
    sampler = Sampler(config, logits_processor, guard.plan.anatomy.vocab_size, input_ids.device, None, graphs)
    usual_stops = _stop_tokens(stopping_criteria, config.max_length)
    sequence = Sequence(input_ids[0].tolist(), config.max_length, sampler, on_token)
    runner = CacheRunner(guard, cache)
    core = EngineCore(guard, runner, speculator)
    slot = core.scheduler.resume(sequence, past)
    try:
        core.run_until(sequence)
    finally:
        runner.close(len(slot.tokens), core.pool.moves)
    if sequence.error:
        raise sequence.error
    if streamer is not None:
        streamer.end()
    return input_ids.new_tensor([sequence.tokens])


def _stop_tokens(criteria: Any, max_length: int) -> set[int] | None:
    """None if there is more to the criteria than those tokens and `max_length`."""
    others = (each for each in criteria if type(each) is not EosTokenCriteria)
    if any(type(each) is not MaxLengthCriteria or each.max_length != max_length for each in others):
        return None
    return {
        token for each in criteria if type(each) is EosTokenCriteria for token in each.eos_token_id.flatten().tolist()
    }
