"""Answers a file of prompts several at a time, so that one pass over the weights serves them all."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, islice

from snugfit.devices.cpu import release_memory
from snugfit.files.examples import Data, Example
from snugfit.hf.generate import Answer, seed_sampling, takes_padding
from snugfit.hf.guard import check_prompt
from snugfit.hf.tokenizer import Tokenizer
from snugfit.planner.request import CACHED_BITS_SLACK
from snugfit.planner.search import search
from snugfit.runtime.build import Loaded, prepare
from snugfit.runtime.chat import encode_prompt, require_tokenizer
from snugfit.runtime.planning import Planned, plan_on, request_for
from snugfit.spec.errors import InputError
from snugfit.spec.plan import Plan
from snugfit.spec.progress import Progress
from snugfit.spec.settings import Sampling

BATCHES = (32, 16, 8, 4, 2)  # to choose from. Past these the host's arithmetic is the limit, not its memory.
FIXED_BITS = 16  # stands for a model that is not quantized


class Prompts:
    """Data whose every example has been seen to hold a prompt."""

    def __init__(self, data: Data) -> None:
        self.data, self.count = data, sum(bool(example.prompt()) for example in data)
        if not self.count:
            raise InputError(f"{data.name} holds no prompts.")


def plan_batches(single: Planned, prompts: Prompts, sampling: Sampling, raw: bool, batch: int | None) -> Planned:
    """Checks every prompt against the plan for one, and then picks the context and the batch that were left out."""
    source, fit, plan = single.source, single.fit, single.plan
    tokenizer = require_tokenizer(source)
    longest = max(len(_encode(tokenizer, prompt, raw, plan)) for prompt in prompts.data)
    del tokenizer  # the plan counts one, and calibration loads its own
    release_memory(collect=True)
    if fit.context is None and sampling.max_new_tokens:
        fit = replace(fit, context=min(longest + sampling.max_new_tokens, plan.workload.context))
    if batch is None and not plan.workload.guesses:
        best = 0.0
        for size in dict.fromkeys(min(size, prompts.count) for size in (*BATCHES, 1)):
            other = search(request_for(source, replace(fit, batch=size), plan.hardware))
            # A batch may cost memory and so speed, but not precision.
            precise = (other.bits or FIXED_BITS) >= (plan.bits or FIXED_BITS) - CACHED_BITS_SLACK
            if other.fits and precise and size * other.tokens_per_second > best:
                batch, best = size, size * other.tokens_per_second
            elif best:
                break
    draft = single.draft.source if single.draft else None
    return plan_on(source, draft, replace(fit, batch=min(batch or 1, prompts.count)), plan.hardware)


class Batches:
    def __init__(self, planned: Planned, sampling: Sampling, raw: bool, progress: Progress) -> None:
        finish = prepare(planned, progress)
        self._tokenizer, self._sampling, self._raw = require_tokenizer(planned.source), sampling, raw
        self.loaded: Loaded = finish()

    def answers(self, prompts: Prompts) -> Iterator[list[Answer]]:
        """A batch at a time, in the file's order."""
        plan, padded = self.loaded.plan, takes_padding(self.loaded.model)
        encoded = (_encode(self._tokenizer, prompt, self._raw, plan) for prompt in prompts.data)
        seed_sampling(self._sampling)
        for _, alike in groupby(encoded, lambda ids: padded or len(ids)):
            while batch := list(islice(alike, plan.workload.batch)):
                room = plan.workload.context - max(map(len, batch))
                yield self.loaded.answer(self._tokenizer, batch, self._sampling, room)


def _encode(tokenizer: Tokenizer, prompt: Example, raw: bool, plan: Plan) -> list[int]:
    messages = prompt.prompt()
    try:
        ids = encode_prompt(tokenizer, messages, raw, plan, whole=True)
        check_prompt(len(ids), plan)
    except InputError as error:
        raise InputError(f"{prompt.place}: {error}") from error
    return ids
