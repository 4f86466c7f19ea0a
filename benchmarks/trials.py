"""Timed runs of `model.generate`. Each has a new prompt and a new KV cache, so that no prefix can be reused."""

import time
from collections.abc import Iterator
from itertools import cycle
from pydoc_data.topics import topics
from typing import Any

import torch
from decode import Clock
from transformers import AutoTokenizer

from snugfit.spec.anatomy import Anatomy

SHORT, PROMPT, NEW_TOKENS = 16, 256, 32
CONTEXT = 512
PROMPT_COUNT = 32


def prose(name: str) -> list[int]:
    """Enough tokens of English for `prompts`, from Python's language reference."""
    tokenizer, words = AutoTokenizer.from_pretrained(name), " ".join(topics.values()).split()
    runs = (" ".join(words[start : start + PROMPT]) for start in range(0, PROMPT_COUNT * PROMPT, PROMPT))
    return [token for run in runs for token in tokenizer(run, add_special_tokens=False).input_ids]


def prompts(ids: list[int], length: int) -> Iterator[list[int]]:
    """Every call gives the same ones, in the same order."""
    return cycle(ids[start : start + length] for start in range(0, PROMPT_COUNT * PROMPT, PROMPT))


class Ours:
    """Both trials give tokens/s. `answer` is the last one that was decoded."""

    def __init__(self, model: Any, ids: list[int]) -> None:
        self.model, self._short, self._long = model, prompts(ids, SHORT), prompts(ids, PROMPT)
        self.anatomy: Anatomy = model.snugfit_plan.anatomy
        self.answer: list[int] = []
        if model.snugfit_plan.streamed:
            raise MemoryError(f"There is too little free memory to keep {model.name_or_path} resident.")

    @property
    def token_bytes(self) -> int:
        """Of weights, read to decode one token."""
        return sum(map(self.anatomy.bytes_per_token, self.anatomy.params))

    def decode(self) -> float:
        (_, first, *_, last), self.answer = self._generate(next(self._short), 1 + NEW_TOKENS)
        return NEW_TOKENS / (last - first)

    def prompt(self) -> float:
        (start, first), _ = self._generate(next(self._long), 1)
        return PROMPT / (first - start)

    def _generate(self, ids: list[int], tokens: int) -> tuple[list[float], list[int]]:
        """The times of the start and of each token, and the tokens."""
        clock, prompt = Clock(), torch.tensor([ids])
        options = {"do_sample": False, "eos_token_id": None, "attention_mask": torch.ones_like(prompt)}
        start = time.perf_counter()
        with torch.inference_mode():
            output = self.model.generate(prompt, max_new_tokens=tokens, streamer=clock, **options)
        assert len(clock.times) == 1 + tokens
        return [start, *clock.times[1:]], output[0, len(ids) :].tolist()
