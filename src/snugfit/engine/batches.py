"""Answers a file of prompts several at a time, so that one pass over the weights serves them all."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, islice

from snugfit.data.chat_template import ChatTemplate
from snugfit.data.examples import Data, Example
from snugfit.distributed.controller import Controller, Worker
from snugfit.distributed.remote_calls import remote
from snugfit.engine.chat import alike, encode_prompt
from snugfit.engine.generate import Reply, seed_sampling, takes_padding
from snugfit.loading.assembly import prepare
from snugfit.loading.launch import start_ranks
from snugfit.loading.planning import Planned, plan_on, request_for
from snugfit.planner.mesh_search import search_meshes
from snugfit.planner.request import CACHED_BITS_SLACK
from snugfit.runners.guard import check_prompt
from snugfit.spec.errors import InputError
from snugfit.spec.plan import Plan
from snugfit.spec.settings import Sampling
from snugfit.spec.sizes import ceil_div
from snugfit.system.host import release_memory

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
    template = ChatTemplate(source.require_tokenizer(plan.workload.adapter))
    longest = max(len(_encode(template, prompt, raw, plan)) for prompt in prompts.data)
    del template  # the plan counts one tokenizer, and calibration loads its own
    release_memory(collect=True)
    if fit.context is None and sampling.max_new_tokens:
        fit = replace(fit, context=min(longest + sampling.max_new_tokens, plan.workload.context))
    if batch is None and not plan.workload.draft_tokens:
        best = 0.0
        for size in dict.fromkeys(min(size, ceil_div(prompts.count, plan.mesh.dp)) for size in (*BATCHES, 1)):
            other = search_meshes(request_for(source, replace(fit, batch=size), plan.hardware))
            # A batch may cost memory and so speed, but not precision.
            precise = (other.bits or FIXED_BITS) >= (plan.bits or FIXED_BITS) - CACHED_BITS_SLACK
            if other.fits and precise and size * other.tokens_per_second > best:
                batch, best = size, size * other.tokens_per_second
            elif best:
                break
    draft = single.draft.source if single.draft else None
    return plan_on(source, draft, replace(fit, batch=min(batch or 1, prompts.count)), plan.hardware)


class Batches:
    """Each replica answers batches of its own."""

    def __init__(self, controller: Controller, planned: Planned, sampling: Sampling, raw: bool) -> None:
        start_ranks(controller, planned.plan)
        controller.call(_load, planned, alike(sampling, controller))
        self._controller, self._raw = controller, raw
        self.plan: Plan = controller.worker.work[0].whole

    def answers(self, prompts: Prompts) -> Iterator[list[Reply]]:
        """Some at a time, in the file's order."""
        (loaded, tokenizer, _), plan = self._controller.worker.work, self.plan
        padded, template = takes_padding(loaded.model) and not loaded.guard.rope.switch, ChatTemplate(tokenizer)
        encoded = (_encode(template, each, self._raw, plan) for each in prompts.data)
        for _, same in groupby(encoded, lambda ids: padded or len(ids)):
            while some := list(islice(same, plan.workload.batch * plan.mesh.dp)):
                size = ceil_div(len(some), plan.mesh.dp)
                found = self._controller.call(
                    _answer, [some[start : start + size] for start in range(0, len(some), size)]
                )
                yield [answer for answers in found[: plan.mesh.tp * plan.mesh.dp : plan.mesh.tp] for answer in answers]


@remote
def _load(worker: Worker, planned: Planned, sampling: Sampling) -> None:
    finish = prepare(planned, worker.progress, worker.groups)
    tokenizer = planned.source.require_tokenizer(planned.plan.workload.adapter)
    worker.work = finish(), tokenizer, sampling
    replica = worker.groups.place.replica
    seed_sampling(sampling if sampling.seed is None else replace(sampling, seed=sampling.seed ^ replica))


@remote
def _answer(worker: Worker, batches: list[list[list[int]]]) -> list[Reply]:
    loaded, tokenizer, sampling = worker.work
    for batch in batches[worker.groups.place.replica :][:1]:
        return list(loaded.answer(tokenizer, batch, sampling, loaded.plan.workload.context - max(map(len, batch))))
    return []


def _encode(template: ChatTemplate, prompt: Example, raw: bool, plan: Plan) -> list[int]:
    messages = prompt.prompt()
    try:
        ids = encode_prompt(template, messages, raw, plan, prompt.tools, whole=True)
        check_prompt(len(ids), plan)
    except InputError as error:
        raise InputError(f"{prompt.place}: {error}") from error
    return ids
