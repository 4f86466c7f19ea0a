"""Perplexity, and distance from a reference model.

The two models are never in memory together. They take turns, and the reference's logits wait on disk.
"""

import math
import shutil
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from snugfit.backends.survey import measured_peaks
from snugfit.formats.stored.model_cache import cache_root
from snugfit.io.spill import Spill, Spilled
from snugfit.io.text import TextFile
from snugfit.jobs.evaluation_windows import Window, text_windows
from snugfit.loading.assembly import assemble, obtain_weights
from snugfit.loading.machine import this_machine
from snugfit.loading.onto_host import Weights
from snugfit.loading.planning import again, request_for, require_fit, with_quantizing
from snugfit.modeling.probe import forward_options
from snugfit.modeling.skeleton import quiet
from snugfit.modeling.source import Source
from snugfit.planner.memory import QUANTIZER_RESIDUE_BYTES
from snugfit.planner.plan import make_plan
from snugfit.spec.errors import SnugfitError
from snugfit.spec.hardware import Hardware
from snugfit.spec.options import Options
from snugfit.spec.plan import Plan
from snugfit.spec.progress import QUIET, Advance, Progress
from snugfit.spec.scheme import ITEM_BYTES
from snugfit.spec.settings import Recipe
from snugfit.spec.sizes import GIB, MIB
from snugfit.system import host

MAX_TEXT_BYTES = 16 * MIB
SPILL_BYTES = 4 * GIB  # of logits in one turn, or half of the free disk if that is less


@dataclass(frozen=True)
class Evaluation:
    """Means over the `tokens` tokens that were predicted. `kl` is KL(reference || model), in nats."""

    perplexity: float
    tokens: int
    plan: Plan
    measured_peak_bytes: Mapping[str, int]  # by device
    reference_perplexity: float | None = None
    kl: float | None = None
    top1_agreement: float | None = None

    def to_dict(self) -> dict[str, Any]:
        figures = {name: value for name, value in vars(self).items() if value is not None}
        return figures | {"plan": self.plan.to_dict()}


@dataclass
class _Sums:
    loss: float = 0.0
    reference_loss: float = 0.0
    kl: float = 0.0
    agreed: float = 0.0

    def add(self, logits: Tensor, targets: Tensor, next_reference: Callable[[], Tensor] | None = None) -> None:
        """Takes [tokens, vocabulary] logits a row at a time: float32 copies of them all would not be in the plan."""
        for row, target in enumerate(targets.tolist()):
            own = logits[row].cpu().float().log_softmax(-1)
            self.loss -= float(own[target])
            if next_reference is not None:
                true = next_reference().float().log_softmax(-1)
                self.reference_loss -= float(true[target])
                self.kl += float(torch.where(true.isneginf(), 0, true.exp() * (true - own)).sum())
                self.agreed += int(true.argmax() == own.argmax())


@dataclass(frozen=True)
class _Subject:
    source: Source
    weights: Weights
    plan: Plan


def evaluate_text(
    source: Source,
    reference: Source | None,
    fit: Options,
    devices: Sequence[torch.device],
    text: TextFile,
    max_tokens: int | None,
    progress: Progress,
) -> Evaluation:
    context = min(fit.workload(each.anatomy).context for each in (source, reference) if each)
    fit = replace(fit, context=context, batch=1)
    windows = text_windows(source, reference, text, context, max_tokens)  # first, so that the plans count them
    hardware = this_machine(fit.limits, devices, source.anatomy.dtype, fit.threads)
    running = _running_plan(source, fit, hardware)
    if running.quantize_peak_bytes:
        hardware = replace(hardware, process_bytes=hardware.process_bytes + QUANTIZER_RESIDUE_BYTES)
        _scoring_plan(source, running, hardware)
    unchanged = replace(fit, bits="none", recipe=Recipe(), cache_bits="none", adapter=None)
    original = _running_plan(reference, unchanged, hardware) if reference else None
    subject = _subject(source, fit, running, hardware, progress)
    sums, tokens = _Sums(), _predicted(windows)
    if reference and original:
        _compare(subject, _subject(reference, fit, original, hardware, progress), windows, sums, progress)
    else:
        with progress.task("Evaluating", tokens) as advance:
            for logits, targets in _predictions(subject, windows, advance):
                sums.add(logits, targets)
                del logits
    host.release_memory(collect=True)
    if not all(map(math.isfinite, asdict(sums).values())):
        raise SnugfitError("The logits are not finite, so the text has no perplexity.")
    result = Evaluation(
        _perplexity(sums.loss / tokens), tokens, subject.plan, measured_peaks(subject.plan.accelerator_peaks)
    )
    if reference is None:
        return result
    return replace(
        result,
        reference_perplexity=_perplexity(sums.reference_loss / tokens),
        kl=max(sums.kl / tokens, 0.0),
        top1_agreement=sums.agreed / tokens,
    )


def _running_plan(source: Source, fit: Options, hardware: Hardware) -> Plan:
    """The plan that `run` would make, once it is clear that a model of its bits can be evaluated."""
    running = require_fit(source.name, make_plan(request_for(source, fit, hardware)))
    _scoring_plan(source, running, hardware)
    return running


def _scoring_plan(source: Source, running: Plan, hardware: Hardware) -> Plan:
    """With room for the logits of every token in a pass, and for the reference's."""
    request = replace(again(source, running, hardware), workload=replace(running.workload, all_logits=True))
    return with_quantizing(require_fit(source.name, make_plan(request)), running)


def _subject(source: Source, fit: Options, running: Plan, hardware: Hardware, progress: Progress) -> _Subject:
    weights, running = obtain_weights(source, fit, running, progress)
    return _Subject(source, weights, _scoring_plan(source, running, hardware))


def _predictions(subject: _Subject, windows: list[Window], advance: Advance) -> Iterator[tuple[Tensor, Tensor]]:
    """Logits of [tokens, vocabulary] and the tokens they predict. The model is in memory only meanwhile."""
    host.release_memory(collect=True)
    loaded = assemble(subject.source, subject.weights, subject.plan, QUIET)
    model, chunk = loaded.model, subject.plan.footprint.chunk
    for window in windows:
        ids, cache = torch.tensor([window]), loaded.guard.new_cache()
        for inputs, targets in zip(ids[:, :-1].split(chunk, 1), ids[0, 1:].split(chunk), strict=True):
            with torch.no_grad(), quiet(), loaded.guard.rope.within(len(window) - 1):
                logits = model(input_ids=inputs, **forward_options(model, cache, 0)).logits[0]
            yield logits, targets
            del logits
            advance(len(targets))
        del cache


def _compare(subject: _Subject, reference: _Subject, windows: list[Window], sums: _Sums, progress: Progress) -> None:
    anatomy = reference.plan.anatomy
    with Spill(cache_root()) as spill, progress.task("Evaluating", 2 * _predicted(windows)) as advance:
        room = min(SPILL_BYTES, shutil.disk_usage(cache_root()).free // 2)
        turn = max(room // (len(windows[0]) * anatomy.vocab_size * ITEM_BYTES[anatomy.dtype]), 1)
        for start in range(0, len(windows), turn):
            spill.clear()
            rows: deque[Spilled] = deque()
            for logits, _ in _predictions(reference, windows[start : start + turn], advance):
                rows.extend(spill.put(row.cpu()) for row in logits)
                del logits
            for logits, targets in _predictions(subject, windows[start : start + turn], advance):
                sums.add(logits, targets, lambda: spill.get(rows.popleft()))  # noqa: B023
                del logits


def _predicted(windows: list[Window]) -> int:
    return sum(len(window) - 1 for window in windows)


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))
