"""Perplexity, and distance from a reference model.

The two models are never in memory together. They take turns, and the reference's logits wait on disk.
"""

import math
import shutil
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from snugfit.backends.survey import measured_peaks
from snugfit.formats.peft.overlay import packed_overlay
from snugfit.formats.stored.model_cache import cache_root
from snugfit.formats.stored.reader import Store
from snugfit.io.spill import Spill, Spilled
from snugfit.jobs.evaluation_windows import Window
from snugfit.loading.assembly import assemble, obtain_base_weights
from snugfit.loading.machine import this_machine
from snugfit.loading.onto_host import Weights
from snugfit.loading.planning import again, request_for, require_fit, with_quantizing
from snugfit.modeling.probe import forward_options
from snugfit.modeling.skeleton import quiet
from snugfit.modeling.source import Source
from snugfit.planner.memory import QUANTIZER_RESIDUE_BYTES
from snugfit.planner.plan import make_plan
from snugfit.runners.guard import Guard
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
class Scores:
    """How well a model predicts the answers of examples, each token given those before it."""

    examples: int
    loss: float  # in nats, for each token
    accuracy: float  # the share of tokens that it ranks first
    exact: float  # the share of examples in which it ranks all first, and so would give that answer greedily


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
    answers: Scores | None = None  # of examples
    answers_before: Scores | None = None  # without the adapter

    def to_dict(self) -> dict[str, Any]:
        figures = {name: value for name, value in vars(self).items() if value is not None}
        scores = {name: asdict(value) for name, value in figures.items() if isinstance(value, Scores)}
        return figures | scores | {"plan": self.plan.to_dict()}


@dataclass(frozen=True)
class TaskResults:
    tasks: Mapping[str, Mapping[str, float]]  # lm-eval's metrics, by task
    plan: Plan
    measured_peak_bytes: Mapping[str, int]

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"plan": self.plan.to_dict()}


@dataclass
class _Sums:
    loss: float = 0.0
    reference_loss: float = 0.0
    kl: float = 0.0
    agreed: float = 0.0
    right: int = 0
    wrong_windows: set[int] = field(default_factory=set)

    def scores(self, windows: list[Window]) -> Scores:
        tokens = _predicted(windows)
        return Scores(len(windows), self.loss / tokens, self.right / tokens, 1 - len(self.wrong_windows) / len(windows))

    def add(
        self, window: int, logits: Tensor, targets: Tensor, next_reference: Callable[[], Tensor] | None = None
    ) -> None:
        """Takes [tokens, vocabulary] logits a row at a time: float32 copies of them all would not be in the plan."""
        for row, target in enumerate(targets.tolist()):
            if target < 0:
                continue
            own = logits[row].cpu().float().log_softmax(-1)
            self.loss -= float(own[target])
            self.right += (right := int(own.argmax()) == target)
            self.wrong_windows.update(() if right else [window])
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
    base_weights: Weights  # without what an adapter overrides


def evaluate_windows(
    source: Source,
    reference: Source | None,
    fit: Options,
    devices: Sequence[torch.device],
    windows: list[Window],
    examples: bool,
    progress: Progress,
) -> Evaluation:
    """The windows exist before the plans, which so count them. If they are `examples`, their answers are scored too."""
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
        _score(subject, windows, sums, progress)
    before = _Sums() if examples and source.base and _knows_tokens(source.base, windows) else None
    if before:
        _score(_without_adapter(subject, hardware), windows, before, progress)
    host.release_memory(collect=True)
    if not math.isfinite(sums.loss + sums.reference_loss + sums.kl):
        raise SnugfitError("The logits are not finite, so the text has no perplexity.")
    result = Evaluation(
        _perplexity(sums.loss / tokens), tokens, subject.plan, measured_peaks(subject.plan.accelerator_peaks)
    )
    if examples:
        result = replace(
            result, answers=sums.scores(windows), answers_before=before.scores(windows) if before else None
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
    weights, running = obtain_base_weights(source, fit, running, progress)
    plan = _scoring_plan(source, running, hardware)
    return _Subject(source, packed_overlay(weights, source, plan.anatomy), plan, weights)


def _without_adapter(subject: _Subject, hardware: Hardware) -> _Subject:
    base, weights = subject.source.unadapted, subject.base_weights
    anatomy = weights.manifest.apply(base.anatomy, base.name) if isinstance(weights, Store) else base.anatomy
    plan = replace(subject.plan, anatomy=anatomy, workload=replace(subject.plan.workload, adapter=None))
    return _Subject(base, weights, _scoring_plan(base, plan, hardware), weights)


def _knows_tokens(source: Source, windows: list[Window]) -> bool:
    return all(max(max(window), ~min(window)) < source.anatomy.vocab_size for window in windows)


def _predictions(subject: _Subject, windows: list[Window], advance: Advance) -> Iterator[tuple[int, Tensor, Tensor]]:
    """A window's index, and a run of its `window_logits`. The model is in memory only meanwhile."""
    host.release_memory(collect=True)
    guard = assemble(subject.source, subject.weights, subject.plan, QUIET).guard
    for index, window in enumerate(windows):
        for logits, targets in window_logits(guard, window):
            yield index, logits, targets
            del logits
            advance(int((targets >= 0).sum()))


def window_logits(guard: Guard, window: Window) -> Iterator[tuple[Tensor, Tensor]]:
    """Runs of logits, [tokens, vocabulary], and the window's tokens that they predict."""
    model, chunk, marked, cache = guard.model, guard.plan.footprint.chunk, torch.tensor(window), guard.new_cache()
    ids = torch.where(marked < 0, ~marked, marked)[None]
    for inputs, targets in zip(ids[:, :-1].split(chunk, 1), marked[1:].split(chunk), strict=True):
        with torch.no_grad(), quiet(), guard.rope.within(len(window) - 1):
            logits = model(input_ids=inputs, **forward_options(model, cache, 0)).logits[0]
        yield logits, targets
        del logits


def _score(subject: _Subject, windows: list[Window], sums: _Sums, progress: Progress) -> None:
    with progress.task("Evaluating", _predicted(windows)) as advance:
        for index, logits, targets in _predictions(subject, windows, advance):
            sums.add(index, logits, targets)
            del logits


def _compare(subject: _Subject, reference: _Subject, windows: list[Window], sums: _Sums, progress: Progress) -> None:
    anatomy = reference.plan.anatomy
    with Spill(cache_root()) as spill, progress.task("Evaluating", 2 * _predicted(windows)) as advance:
        room = min(SPILL_BYTES, shutil.disk_usage(cache_root()).free // 2)
        turn = max(room // (max(map(len, windows)) * anatomy.vocab_size * ITEM_BYTES[anatomy.dtype]), 1)
        for start in range(0, len(windows), turn):
            spill.clear()
            rows: deque[Spilled] = deque()
            for _, logits, targets in _predictions(reference, windows[start : start + turn], advance):
                rows.extend(spill.put(row.cpu()) for row, target in zip(logits, targets, strict=True) if target >= 0)
                del logits
            for index, logits, targets in _predictions(subject, windows[start : start + turn], advance):
                sums.add(start + index, logits, targets, lambda: spill.get(rows.popleft()))  # noqa: B023
                del logits


def _predicted(windows: list[Window]) -> int:
    return sum(token >= 0 for window in windows for token in window[1:])


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))
