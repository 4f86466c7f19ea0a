"""Perplexity, and distance from a reference model.

The two models are never in memory together. They take turns, and the reference's logits wait on disk.
"""

import math
import shutil
from array import array
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from snugfit.devices import cpu
from snugfit.files.spill import Spill, Spilled
from snugfit.hf.probe import forward_options
from snugfit.hf.skeleton import quiet
from snugfit.hf.source import Source
from snugfit.hf.tokenizer import PIECE_CHARS, encode, encode_long, leading_tokens
from snugfit.planner.advice import make_plan
from snugfit.runtime.build import Loaded, Weights, assemble, obtain_weights
from snugfit.runtime.chat import require_tokenizer
from snugfit.runtime.planning import request_for, require_fit, this_machine
from snugfit.spec.errors import InputError, SnugfitError
from snugfit.spec.fit import Fit
from snugfit.spec.hardware import Hardware
from snugfit.spec.plan import Plan
from snugfit.spec.progress import QUIET, Advance, Progress
from snugfit.spec.scheme import ITEM_BYTES
from snugfit.spec.sizes import GIB
from snugfit.store.cache import cache_root

SPILL_BYTES = 4 * GIB  # of logits in one turn, or half of the free disk if that is less


@dataclass(frozen=True)
class Evaluation:
    """Means over the `tokens` tokens that were predicted. `kl` is KL(reference || model), in nats."""

    perplexity: float
    tokens: int
    plan: Plan
    measured_peak_bytes: int
    reference_perplexity: float | None = None
    kl: float | None = None
    top1_agreement: float | None = None

    def to_dict(self) -> dict[str, Any]:
        figures = {name: value for name, value in vars(self).items() if value is not None}
        return figures | {"plan": self.plan.to_dict(), "measured_peak_bytes": {"cpu": self.measured_peak_bytes}}


@dataclass
class _Sums:
    loss: float = 0.0
    reference_loss: float = 0.0
    kl: float = 0.0
    agreed: float = 0.0

    def add(self, logits: Tensor, reference: Tensor | None, targets: Tensor) -> None:
        """Of [tokens, vocabulary]. A row at a time: float32 copies of them all would not be in the plan."""
        for row, target in enumerate(targets.tolist()):
            own = logits[row].float().log_softmax(-1)
            self.loss -= float(own[target])
            if reference is not None:
                true = reference[row].float().log_softmax(-1)
                self.reference_loss -= float(true[target])
                self.kl += float(torch.where(true.isneginf(), 0, true.exp() * (true - own)).sum())
                self.agreed += int(true.argmax() == own.argmax())


@dataclass(frozen=True)
class _Subject:
    source: Source
    weights: Weights
    plan: Plan

    def load(self) -> Loaded:
        cpu.release_memory(collect=True)
        return assemble(self.source, self.weights, self.plan, QUIET)


def evaluate_text(
    source: Source, reference: Source | None, fit: Fit, text: str, max_tokens: int | None, progress: Progress
) -> Evaluation:
    context = min(fit.workload(each.anatomy).context for each in (source, reference) if each)
    fit = replace(fit, context=context, batch=1)
    hardware = this_machine(fit.limits)
    plans = _plans(source, fit, hardware)
    reference_plans = _plans(reference, replace(fit, bits="none"), hardware) if reference else None
    windows = _windows(source, reference, text, context, max_tokens)
    subject = _subject(source, fit, *plans, progress)
    sums, tokens = _Sums(), sum(len(window) - 1 for window in windows)
    if reference and reference_plans:
        _compare(subject, _subject(reference, fit, *reference_plans, progress), windows, sums, progress)
    else:
        with progress.task("Evaluating", tokens) as advance:
            for logits, targets in _predictions(subject.load(), windows, advance):
                sums.add(logits, None, targets)
                del logits
    cpu.release_memory(collect=True)
    if not all(map(math.isfinite, asdict(sums).values())):
        raise SnugfitError("The logits are not finite, so the text has no perplexity.")
    result = Evaluation(_perplexity(sums.loss / tokens), tokens, subject.plan, cpu.peak_bytes())
    if reference is None:
        return result
    return replace(
        result,
        reference_perplexity=_perplexity(sums.reference_loss / tokens),
        kl=max(sums.kl / tokens, 0.0),
        top1_agreement=sums.agreed / tokens,
    )


def _plans(source: Source, fit: Fit, hardware: Hardware) -> tuple[Plan, Plan]:
    """The plan that `run` would make, and one with its bits and with room for two models' logits."""
    request = request_for(source, fit, hardware)
    running = require_fit(source.name, make_plan(request))
    workload = replace(request.workload, all_logits=True)
    request = replace(request, workload=workload, bits="none", anatomy=running.anatomy)
    return running, require_fit(source.name, make_plan(request))


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))


def _windows(source: Source, reference: Source | None, text: str, context: int, most: int | None) -> list["array[int]"]:
    """The text in runs of `context` tokens. The first token of each is given, and the others are predicted."""
    sample = text[:PIECE_CHARS]
    expected = (encode(require_tokenizer(reference), sample), reference.anatomy.vocab_size) if reference else None
    cpu.release_memory(collect=True)
    tokenizer = require_tokenizer(source)
    if reference and expected != (encode(tokenizer, sample), source.anatomy.vocab_size):
        raise InputError(f"{source.name} and {reference.name} have different vocabularies, so they cannot be compared.")
    ids = array("i")
    for run in encode_long(tokenizer, text):
        ids.extend(run)
        if most and len(ids) >= most:
            break
    ids, lead = ids[:most], array("i", leading_tokens(tokenizer))
    if max(ids, default=0) >= source.anatomy.vocab_size:
        raise InputError(f"The tokenizer gives token {max(ids):,}, but the model has only {source.anatomy.vocab_size:,}.")
    step = context - len(lead)
    windows = [window for start in range(0, len(ids), step) if len(window := lead + ids[start : start + step]) > 1]
    if not windows:
        raise InputError("The text is too short to evaluate: it needs at least two tokens.")
    return windows
