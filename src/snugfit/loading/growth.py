"""Grows a plan's context and batch into memory that is left over."""

from bisect import bisect_left
from dataclasses import replace
from functools import cache

from snugfit.loading.planning import Planned, plan_on
from snugfit.planner.search import CHUNK
from snugfit.spec.plan import Plan

MOST_BATCH = 8
DOUBLING_CONTEXTS = {1: 4096, 2: 4096, 4: 8192}  # by batch: the context from which it doubles
MOST_CONTEXT = 2**20
UNASKED_SHARE = 4  # without a named limit, the host gives a quarter of what is free


def grown(planned: Planned, batch: bool = False, enough: int = MOST_CONTEXT) -> Planned:
    """With a context of up to about `enough`, unless one was asked for, and if `batch` with more sequences too.

    The weights keep their bits and their places, and the KV cache its precision.
    """
    plan, draft = planned.plan, planned.draft.source if planned.draft else None
    longest = (
        plan.workload.context if planned.fit.context else min(plan.anatomy.max_context or MOST_CONTEXT, MOST_CONTEXT)
    )
    most_batch = MOST_BATCH if batch and plan.anatomy.standard_cache else plan.workload.batch
    sizes = _ladder(plan.workload.batch, plan.workload.context, most_batch, longest, enough)

    @cache
    def attempt(size: tuple[int, int]) -> Planned:
        return plan_on(planned.source, draft, replace(planned.fit, batch=size[0], context=size[1]), plan.hardware)

    named = planned.fit.limits.host is not None
    count = bisect_left(sizes, True, key=lambda size: not _costs_nothing(attempt(size).plan, plan, named))
    return replace(attempt(sizes[count - 1]), blindness=planned.blindness) if count else planned


def _ladder(batch: int, context: int, most_batch: int, longest: int, enough: int) -> list[tuple[int, int]]:
    """Ever larger (batch, context). Contexts are powers of two, and halfway between those."""
    found = []
    while batch < most_batch or context < min(longest, enough):
        if batch < most_batch and context >= min(longest, DOUBLING_CONTEXTS[batch]):
            batch *= 2
        else:
            context = min(context + (1 << context.bit_length() - 2), longest)
        found.append((batch, context))
    return found


def _costs_nothing(larger: Plan, plan: Plan, named_limit: bool) -> bool:
    modest = larger.memory.total - plan.memory.total <= (plan.limit_bytes - plan.memory.total) // UNASKED_SHARE
    prefills = larger.step_tokens >= min(plan.step_tokens, CHUNK)
    return larger.fits and larger.holds_like(plan) and prefills and (named_limit or modest)
