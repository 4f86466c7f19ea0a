"""`run --input`: a file's prompts, and the context and batch size that suit them."""

from collections.abc import Iterator
from dataclasses import replace

from snugfit.data.examples import Data
from snugfit.engine.chat_format import ChatFormat
from snugfit.engine.prompts import Prompt, encode_prompt
from snugfit.engine.schemas import has_strict_tool
from snugfit.loading.planning import Planned, plan_on, request_for
from snugfit.planner.mesh_search import search_meshes
from snugfit.planner.request import CACHED_BITS_SLACK
from snugfit.spec.errors import InputError
from snugfit.spec.plan import Plan
from snugfit.spec.settings import Sampling
from snugfit.spec.sizes import ceil_div
from snugfit.system.host import release_memory

BATCHES = (32, 16, 8, 4, 2)  # to choose from. Past these the host's arithmetic is the limit, not its memory.
FIXED_BITS = 16  # stands for a model that is not quantized


class Prompts:
    """Data whose every example has been seen to hold a prompt. `system` goes before those that have none."""

    def __init__(self, data: Data, raw: bool = False, system: str | None = None) -> None:
        self._data, self._raw, self._system = data, raw, system
        self.count = sum(bool(example.prompt()) for example in data)
        if not self.count:
            raise InputError(f"{data.name} holds no prompts.")

    def encode(self, form: ChatFormat, plan: Plan, sampling: Sampling) -> Iterator[Prompt]:
        for example in self._data:
            messages = example.prompt()
            if self._system and messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": self._system})
            try:
                yield encode_prompt(form, messages, self._raw, plan, example.tools, sampling)
            except InputError as error:
                raise InputError(f"{example.place}: {error}") from error


def plan_batches(single: Planned, prompts: Prompts, sampling: Sampling, batch: int | None) -> Planned:
    """Checks every prompt against the plan for one, and then picks the context and the batch that were left out."""
    source, fit, plan = single.source, replace(single.fit, starts_ranks=True), single.plan
    form, longest = ChatFormat(source.require_tokenizer()), 0
    for prompt in prompts.encode(form, plan, sampling):
        longest = max(longest, len(prompt.ids))
        fit = replace(fit, constrained=True) if has_strict_tool(prompt.tools) else fit
    del form  # the plan counts one tokenizer, and calibration loads its own
    release_memory(collect=True)
    if fit.context is None and sampling.max_new_tokens:
        fit = replace(fit, context=min(longest + sampling.max_new_tokens, plan.workload.context))
    if batch is None and plan.anatomy.standard_cache and not plan.workload.draft_tokens:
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
