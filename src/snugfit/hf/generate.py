"""Answers from `model.generate`, streamed as text and timed."""

import inspect
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from snugfit.files.text import read_json
from snugfit.hf.probe import takes_cache
from snugfit.hf.skeleton import Model, quiet
from snugfit.hf.tokenizer import Tokenizer
from snugfit.spec.errors import InputError, summarize
from snugfit.spec.settings import Sampling

GREEDY_BELOW = 1e-4  # a smaller temperature would overflow the logits


@dataclass(frozen=True)
class Answer:
    text: str
    token_ids: list[int]
    prompt_tokens: int
    prefill_tokens_per_second: float
    decode_tokens_per_second: float  # 0 for an answer of one token
    stop_reason: str  # eos, length or context
    guessed_tokens: int = 0  # by a draft or by look-up
    accepted_tokens: int = 0  # of those


def adopt_generation_config(model: Model, path: Path | None) -> None:
    if path is not None:
        settings = read_json(path)
        settings.pop("cache_implementation", None)  # the plan decides that
        try:
            with quiet():
                model.generation_config = GenerationConfig.from_dict(settings)
        except (TypeError, ValueError) as error:
            raise InputError(f"{path} is not valid: {summarize(error)}") from error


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
) -> list[Answer]:
    """`room` is how many tokens the context has left after the longest prompt. `cache` may hold a prefix."""
    stops, longest = [] if sampling.ignore_eos else stop_tokens(model, tokenizer), max(map(len, prompts))
    options = _sampling_options(model, sampling) | ({} if cache is None else {"cache": cache})
    cached = 0 if cache is None else int(cache.get_seq_length())
    # Padding repeats a prompt's first token, which a repetition penalty would count anyway.
    ids = torch.tensor([prompt[:1] * (longest - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    stream = _Stream([_Row(tokenizer, stops, on_text) for _ in prompts])
    with torch.inference_mode(), quiet():
        model.generate(  # type: ignore[operator]
            ids,
            attention_mask=mask,
            max_new_tokens=min(sampling.max_new_tokens or room, room),
            eos_token_id=stops or None,
            pad_token_id=stops[0] if stops else None,
            streamer=stream,
            **options,
        )
    start, first, *_ = stream.times
    return [
        Answer(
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
            min_length=length if stop else 0,
            max_length=length,
            max_new_tokens=None,
            **_sampling_options(model, Sampling(temperature=1, top_p=1)) | {"top_k": 0},
        )
    return list(rows.tolist())


def stop_tokens(model: Model, tokenizer: Tokenizer) -> list[int]:
    configured = model.generation_config.eos_token_id
    stops = [*(configured if isinstance(configured, list) else [configured]), tokenizer.eos_token_id]
    return [token for token in dict.fromkeys(stops) if isinstance(token, int)]


def _sampling_options(model: Model, sampling: Sampling) -> dict[str, Any]:
    config = model.generation_config
    options: dict[str, Any] = {"num_beams": 1, "num_return_sequences": 1, "use_cache": True}
    options["prompt_lookup_num_tokens"] = None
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


class _Row:
    """Takes one sequence's tokens up to its stop token, and passes on text once it is final."""

    def __init__(self, tokenizer: Tokenizer, stops: list[int], on_text: Callable[[str], None]) -> None:
        self.tokenizer, self.stops, self.on_text = tokenizer, stops, on_text
        self.ids: list[int] = []
        self.text, self.stopped = "", False
        self._context = self._shown = 0  # tokens before `_shown` are out; decoding from `_context` keeps spaces right

    def add(self, token: int) -> None:
        if not self.stopped:
            self.ids.append(token)
            self.stopped = token in self.stops
            self.flush(final=False)

    def flush(self, final: bool) -> None:
        before, after = (self._decode(self.ids[self._context : stop]) for stop in (self._shown, None))
        # A trailing U+FFFD is the first bytes of a character that the next token completes.
        if len(after) > len(before) and (final or not after.endswith("\ufffd")):
            self._context, self._shown = self._shown, len(self.ids)
            self.text += after[len(before) :]
            self.on_text(after[len(before) :])

    def _decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))


class _Stream:
    """A streamer, as `generate` calls it: first with the prompts, and then with a token for each row."""

    def __init__(self, rows: list[_Row]) -> None:
        self.rows = rows
        self.times: list[float] = []  # of each call

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) > 1:
            for row, token in zip(self.rows, tokens.tolist(), strict=True):
                row.add(token)

    def end(self) -> None:
        for row in self.rows:
            row.flush(final=True)
