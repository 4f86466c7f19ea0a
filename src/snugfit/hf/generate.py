"""One answer from `model.generate`, streamed as text and timed."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicLayer, GenerationConfig

from snugfit.files.text import read_json
from snugfit.hf.cache import ArenaLayer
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


def adopt_generation_config(model: Model, path: Path | None) -> None:
    if path is not None:
        settings = read_json(path)
        settings.pop("cache_implementation", None)  # the plan decides that
        try:
            with quiet():
                model.generation_config = GenerationConfig.from_dict(settings)
        except (TypeError, ValueError) as error:
            raise InputError(f"{path} is not valid: {summarize(error)}") from error


def generate(
    model: Model,
    tokenizer: Tokenizer,
    prompt: list[int],
    sampling: Sampling,
    room: int,
    on_text: Callable[[str], None],
    cache: Any = None,
) -> Answer:
    """`room` is how many tokens the context has left. `cache` may hold a prefix of the prompt."""
    stops = _stop_tokens(model, tokenizer)
    limit = min(sampling.max_new_tokens or room, room)
    options = _sampling_options(model, sampling) | ({} if cache is None else {"cache": cache})
    fresh = len(prompt) - (0 if cache is None else int(cache.get_seq_length()))
    if sampling.seed is None:
        torch.seed()
    else:
        torch.manual_seed(sampling.seed)
    ids, stream = torch.tensor([prompt], device=model.device), _Stream(tokenizer, on_text)
    with torch.inference_mode(), quiet():
        model.generate(  # type: ignore[operator]
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=limit,
            eos_token_id=None if sampling.ignore_eos else stops or None,
            streamer=stream,
            **options,
        )
    count, (start, first, *_), last = len(stream.ids), stream.times, stream.times[-1]
    stopped = stream.ids[-1] in stops and not sampling.ignore_eos
    return Answer(
        text=stream.text,
        token_ids=stream.ids,
        prompt_tokens=len(prompt),
        prefill_tokens_per_second=fresh / (first - start),
        decode_tokens_per_second=(count - 1) / (last - first) if count > 1 else 0.0,
        stop_reason="eos" if stopped else "length" if count == sampling.max_new_tokens else "context",
    )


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


def keep_prefix(cache: Any, tokens: int) -> bool:
    """Cuts the cache back to its first `tokens` tokens, if it is a kind that can be."""
    extra = int(cache.get_seq_length()) - tokens
    if extra > 0 and all(type(layer) in (DynamicLayer, ArenaLayer) for layer in cache.layers):
        with torch.inference_mode():
            cache.crop(-extra)
        return True
    return extra == 0


def _stop_tokens(model: Model, tokenizer: Tokenizer) -> list[int]:
    configured = model.generation_config.eos_token_id
    stops = [*(configured if isinstance(configured, list) else [configured]), tokenizer.eos_token_id]
    return [token for token in dict.fromkeys(stops) if isinstance(token, int)]


def _sampling_options(model: Model, sampling: Sampling) -> dict[str, Any]:
    config = model.generation_config
    options: dict[str, Any] = {"num_beams": 1, "num_return_sequences": 1, "use_cache": True}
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
    """Takes tokens as `generate` makes them, and passes on text once it is final."""

    def __init__(self, tokenizer: Tokenizer, on_text: Callable[[str], None]) -> None:
        self.tokenizer, self.on_text = tokenizer, on_text
        self.ids: list[int] = []
        self.times: list[float] = []  # of the prompt, then of each token
        self.text = ""
        self._context = self._shown = 0  # tokens before `_shown` are out; decoding from `_context` keeps spaces right

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) > 1:
            self.ids += tokens.flatten().tolist()
            self._flush(final=False)

    def end(self) -> None:
        self._flush(final=True)

    def _flush(self, final: bool) -> None:
        before, after = (self._decode(self.ids[self._context : stop]) for stop in (self._shown, None))
        # A trailing U+FFFD is the first bytes of a character that the next token completes.
        if len(after) > len(before) and (final or not after.endswith("\ufffd")):
            self._context, self._shown = self._shown, len(self.ids)
            self.text += after[len(before) :]
            self.on_text(after[len(before) :])

    def _decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))
