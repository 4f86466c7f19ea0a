"""Tries a captured decode step against transformers' own forward, on a short sequence with a KV cache of its own."""

from functools import partial

import torch
from torch import Tensor

from snugfit.kernels.verification import TOLERANCE, relative_error
from snugfit.modeling.kv_cache import KVMemory
from snugfit.runners.graph_decoder import GraphDecoder
from snugfit.runners.guard import Guard
from snugfit.runners.kv_storage import KVStorage
from snugfit.runners.step import Span, Step
from snugfit.runners.transformers_runner import TransformersRunner
from snugfit.runners.trial import fault_of

PROMPT_TOKENS, STEPS, OFFSET = 4, 3, 2  # the first step is captured, and the others replay it at other positions
ROUNDED_TOLERANCE = 0.1  # of the logits' norm, after a whole model's roundings to 16 or 8 bits


def graph_decoder(guard: Guard) -> GraphDecoder | None:
    """For the model as it is now. The first call tries it."""
    return guard.graphs.decoder(partial(_trial, guard)) if guard.graphs else None


def _trial(guard: Guard, decoder: GraphDecoder) -> str | None:
    with torch.inference_mode():
        fault = decoder.agreed(fault_of(partial(_compare, guard, decoder)))
    decoder.clear()
    return fault


def _compare(guard: Guard, decoder: GraphDecoder) -> str | None:
    """By the median of the steps, since rounding may tip one token's choice of experts."""
    plan, length = guard.plan, min(PROMPT_TOKENS + STEPS, guard.plan.workload.context)
    tokens, prompt = (
        [(index + 1) * plan.anatomy.vocab_size // (length + 2) for index in range(length)],
        max(length - STEPS, 1),
    )
    runner = TransformersRunner(guard, KVStorage(KVMemory({}, plan.footprint.narrow), OFFSET + length, rows=1))

    def logits(start: int, stop: int, outputs: int = 1) -> Tensor:
        span = Span(0, OFFSET, start, tokens[start:stop], outputs, total=length)
        runner.prepare(Step([], [], [0], [span]))
        return runner.forward([span], decoder)[0].cpu().float()

    expected = logits(0, length, length - prompt)
    logits(0, prompt)
    found = [logits(position, position + 1)[0] for position in range(prompt, length)]
    if decoder.fault or not expected.isfinite().all():
        return decoder.fault
    error = float(torch.tensor([*map(relative_error, found, expected)], device="cpu").median())
    exact = plan.anatomy.dtype == "float32" and not (plan.hosted or plan.footprint.narrow)
    return None if error <= (TOLERANCE if exact else ROUNDED_TOLERANCE) else f"its logits are off by {error:.1%}"
