"""Answers from `model.generate`, streamed as text and timed."""

import inspect
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from snugfit.data.chat_template import tokenizer_stops
from snugfit.engine.detokenizer import Completion
from snugfit.modeling.probe import takes_cache
from snugfit.modeling.skeleton import Model, quiet
from snugfit.modeling.tokenizer import Tokenizer
from snugfit.spec.settings import Sampling

# Settings of a generation config that change the model's distribution, with the values that do not.
_UNSKEWED = {
    "top_k": 0,
    "min_p": None,
    "top_h": None,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "bad_words_ids": None,
    "sequence_bias": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
}
GREEDY_BELOW = 1e-4  # a smaller temperature would overflow the logits


@dataclass(frozen=True)
class Reply:
    text: str
    token_ids: list[int]
    prompt_tokens: int
    prefill_tokens_per_second: float
    decode_tokens_per_second: float  # 0 for an answer of one token
    stop_reason: str  # eos, length or context
    guessed_tokens: int = 0  # by a draft or by look-up
    accepted_tokens: int = 0  # of those


def seed_sampling(sampling: Sampling) -> None:
    if sampling.seed is None:
        torch.seed()
    else:
        torch.manual_seed(sampling.seed)


def takes_padding(model: Model) -> bool:
    """Whether a shorter prompt in a batch gets the answer that it would alone."""
    named = inspect.signature(model.forward).parameters
    return "attention_mask" in named and "position_ids" in named and takes_cache(model)


def generate(
    model: Model,
    tokenizer: Tokenizer,
    prompts: list[list[int]],
    sampling: Sampling,
    room: int,
    on_text: Callable[[str], None] = lambda text: None,
    cache: Any = None,
) -> list[Reply]:
    """`room` is how many tokens the context has left after the longest prompt. `cache` may hold a prefix."""
    stops, longest = [] if sampling.ignore_eos else stop_tokens(model, tokenizer), max(map(len, prompts))
    options = _sampling_options(model, sampling) | ({} if cache is None else {"cache": cache})
    cached = 0 if cache is None else int(cache.get_seq_length())
    # Padding repeats a prompt's first token, which a repetition penalty would count anyway.
    ids = torch.tensor([prompt[:1] * (longest - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    strings = [] if sampling.ignore_eos else stop_strings(model)
    hidden = {*stop_tokens(model, tokenizer), tokenizer.bos_token_id, tokenizer.pad_token_id}
    stream = _Stream([Completion(tokenizer, stops, strings, hidden, on_text) for _ in prompts])
    with torch.inference_mode(), quiet():
        model.generate(  # type: ignore[operator]
            ids,
            attention_mask=mask,
            max_new_tokens=min(sampling.max_new_tokens or room, room),
            eos_token_id=stops or None,
            pad_token_id=stops[0] if stops else None,
            streamer=stream,
            stopping_criteria=StoppingCriteriaList([stream.stopped] * bool(strings)),
            **options,
        )
    start, first, *_ = stream.times
    return [
        Reply(
            text=row.text,
            token_ids=row.ids,
            prompt_tokens=len(prompt),
            prefill_tokens_per_second=(len(prompt) - cached) / (first - start),
            decode_tokens_per_second=(count - 1) / (stream.times[count] - first) if count > 1 else 0.0,
            stop_reason="eos" if row.stopped else "length" if count == sampling.max_new_tokens else "context",
        )
        for prompt, row in zip(prompts, stream.rows, strict=True)
        if (count := len(row.ids))
    ]


def continue_freely(model: Model, openings: Tensor, length: int) -> list[list[int]]:
    """Samples from the model's own distribution until each row is `length` tokens long."""
    stop = model.generation_config.eos_token_id
    with torch.inference_mode(), quiet():
        rows = model.generate(  # type: ignore[operator]
            openings,
            attention_mask=torch.ones_like(openings),
            min_length=0 if stop is None else length,
            min_new_tokens=None,
            max_length=length,
            max_new_tokens=None,
            **_sampling_options(model, Sampling(temperature=1, top_p=1)) | _UNSKEWED,
        )
    return list(rows.tolist())


def stop_tokens(model: Model, tokenizer: Tokenizer) -> list[int]:
    configured = model.generation_config.eos_token_id
    stops = [*(configured if isinstance(configured, list) else [configured]), *tokenizer_stops(tokenizer)]
    return [token for token in dict.fromkeys(stops) if isinstance(token, int)]


def stop_strings(model: Model) -> list[str]:
    configured = model.generation_config.stop_strings or []
    return [text for text in ([configured] if isinstance(configured, str) else configured) if text]


def _sampling_options(model: Model, sampling: Sampling) -> dict[str, Any]:
    config = model.generation_config
    options: dict[str, Any] = {"num_beams": 1, "num_return_sequences": 1, "use_cache": True}
    options |= {"prompt_lookup_num_tokens": None, "stop_strings": None}
    if sampling.temperature is None:
        sample = bool(config.do_sample) or sampling.top_p is not None
    else:
        sample = sampling.temperature >= GREEDY_BELOW
    if not sample:
        return options | {"do_sample": False}
    chosen = {"temperature": sampling.temperature, "top_p": sampling.top_p}
    # transformers would otherwise add a top-k of 50 that nobody asked for.
    options |= {"do_sample": True, "top_k": config.top_k or 0}
    return options | {name: float(value) for name, value in chosen.items() if value is not None}


class _Stream:
    """A streamer, as `generate` calls it: first with the prompts, and then with a token for each row."""

    def __init__(self, rows: list[Completion]) -> None:
        self.rows = rows
        self.times: list[float] = []  # of each call

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) > 1:
            for row, token in zip(self.rows, tokens.tolist(), strict=True):
                row.add(token)

    def stopped(self, ids: Tensor, scores: object, **_: object) -> Tensor:
        return torch.tensor([row.stopped for row in self.rows], device=ids.device)

    def end(self) -> None:
        for row in self.rows:
            row.finish()
