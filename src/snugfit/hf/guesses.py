"""Guesses at the next tokens, from a draft model or from the text so far. A wrong one costs only time."""

from array import array
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from snugfit.hf.cache import keep_prefix, record_past, shared_length
from snugfit.hf.guard import Guard
from snugfit.hf.probe import forward_options

# How often the token after an earlier match of this many tokens comes again. Rough, and only for how far to guess.
MATCH_CHANCES = {2: 0.4, 3: 0.55, 4: 0.7, 8: 0.85}
TRUSTED_MATCH = 4  # tokens, from which the text is a better guide than a draft

Perturb = Callable[[int, Tensor], Tensor]  # the logits for the nth next token, to scores whose largest is the sample


def feed(guard: Guard, cache: Any, tokens: list[int], positions: int = 1) -> Tensor:
    """Adds the tokens to the cache, a planned chunk at a time. Returns the logits of the last `positions`."""
    model, chunk = guard.model, guard.plan.footprint.chunk
    for stop in reversed(range(len(tokens), 0, -chunk)):  # so that the last chunk is the whole one
        ids = torch.tensor([tokens[max(stop - chunk, 0) : stop]], device=model.device)
        logits: Tensor = model(
            input_ids=ids, **forward_options(model, cache, positions if stop == len(tokens) else 1)
        ).logits
        if stop < len(tokens):
            cache.crop(0)  # sliding layers forget what is past their window
    return logits[0, -positions:]


def look_up(tokens: list[int], most: int, least_chance: float, least_match: int = 2) -> list[int]:
    """What followed the latest earlier occurrence of the longest ending that has one."""
    text = array("I", tokens)
    data, width = text.tobytes(), text.itemsize
    for length in sorted((n for n in MATCH_CHANCES if least_match <= n < len(tokens)), reverse=True):
        ending, at = data[-length * width :], len(data) - width
        while (at := data.rfind(ending, 0, at)) > 0 and at % width:
            at += len(ending) - 1
        if at < 0:
            continue
        start, chance = at // width + length, 1.0
        for count in range(most):
            chance *= MATCH_CHANCES[max(n for n in MATCH_CHANCES if n <= length + count)]
            if chance < least_chance:
                break
            text.append(text[start + count])  # a match that reaches the end goes on into its own guesses
        return text[len(tokens) :].tolist()
    return []


class Draft:
    """A smaller model with the same tokenizer. Its cache lasts from one answer to the next."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._cache: Any = None
        self._cached: list[int] = []
        self._settled = 0  # a sliding layer cannot take back tokens before this one

    def guess(self, tokens: list[int], most: int, least_chance: float, perturb: Perturb) -> list[int]:
        plan = self._guard.plan
        guesses: list[int] = []
        if len(tokens) + most > plan.workload.context:
            return guesses
        fresh, chance = self._rewind(tokens), 1.0
        while len(guesses) < most and chance >= least_chance:
            cached, self._cached = self._cached, []  # unknown, should the pass be interrupted
            # Vocabularies may be padded to different sizes.
            logits = feed(self._guard, self._cache, [min(token, plan.anatomy.vocab_size - 1) for token in fresh])
            self._cached = cached + fresh
            confidence, token = perturb(len(guesses), logits[0].float()).softmax(-1).max(-1)
            chance *= float(confidence) ** 0.5  # a model's favourite is right more often than the model says
            guesses += (fresh := [int(token)])
        return guesses

    def _rewind(self, tokens: list[int]) -> list[int]:
        """Cuts the cache back to what it shares with `tokens`, and returns the rest of them."""
        shared = shared_length(self._cached, tokens)
        if shared >= max(self._settled, 1):
            self._cache.crop(shared - len(self._cached))
        elif not shared or not keep_prefix(self._cache, shared):
            self._cache, shared = None, 0  # frees the arena for the next one
            self._cache = record_past(self._guard.new_cache())
        self._cached, self._settled = tokens[:shared], len(tokens) - 1
        return tokens[shared:]
