"""Passes without gradients: the reference of a preference objective, the held-out loss, and a greedy answer."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from snugfit.distributed.controller import Controller
from snugfit.io.safetensors import SafetensorsWriter, open_safetensors, verify_safetensors
from snugfit.spec.errors import InputError
from snugfit.spec.plan import Plan
from snugfit.spec.scheme import Layout
from snugfit.training import worker_calls
from snugfit.training.examples import Examples
from snugfit.training.micro_batches import split_batch
from snugfit.training.preferences import Preferences
from snugfit.training.step import NotFiniteError
from snugfit.training.tokens import Tokens

EVAL_EXAMPLES = 64  # in memory at a time


@dataclass
class Scorer:
    controller: Controller
    plan: Plan
    beta: float | None  # None unless the examples are preferences
    check: Callable[[], None]  # raises if the run is to stop
    _references: dict[str, Tensor] = field(default_factory=dict)  # by the examples' digest: [examples, 2]

    def keep_reference(self, examples: Examples, folder: Path, step: int) -> None:
        """For a run whose start is not the base with the adapter off. It is scored before the first step."""
        path = folder / f"reference-{examples.digest}.safetensors"
        if not step:
            folder.mkdir(exist_ok=True)
            with SafetensorsWriter(path, {"scores": Layout((len(examples), 2), "float64")}) as writer:
                for indices in self._runs(examples, "Scoring the reference"):
                    writer.append("scores", self._reference(examples, indices, adapted=True))
                writer.finish()
        if not path.exists():
            raise InputError(
                f"The model that this run began with has not scored {examples.tokens.report.name}, and is gone. "
                "Give the same --eval-data as before, or name a new folder."
            )
        verify_safetensors(path)
        self._references[examples.digest] = open_safetensors(path)["scores"].read().view(-1, 2)

    def preferences(self, examples: Examples, indices: Sequence[int]) -> Preferences | None:
        if self.beta is None:
            return None
        kept = self._references.get(examples.digest)
        reference = self._reference(examples, indices, adapted=False) if kept is None else kept[[*indices]]
        if not examples.tokens.good:
            return Preferences(self.beta, reference.flatten())
        drift = self._scores([[examples.mismatched(index)] for index in indices]) - reference[:, 1]
        good = torch.tensor([examples.is_good(index) for index in indices])
        return Preferences(self.beta, reference[:, 0], good, max(float(drift.mean()), 0.0))

    def evaluate(self, examples: Examples) -> dict[str, float]:
        """The figures that a step on all of them would report."""
        totals, count = Counter[str](), 0
        for indices in self._runs(examples, "Evaluating"):
            sequences, preferences = [*map(examples.sequences, indices)], self.preferences(examples, indices)
            count += (own := count_of(sequences, preferences))
            for name, mean in figures_of(self._scores(sequences), own, preferences).items():
                totals[name] += mean * own  # type: ignore[assignment]
        if not math.isfinite(totals["loss"]):
            raise NotFiniteError(f"The held-out loss is {totals['loss']}")
        return {name: total / count for name, total in totals.items()}

    def answer(self, example: Tokens, most: int, stops: Sequence[int]) -> list[int]:
        """Greedily, to its prompt. There is no KV cache, so each pass checks a whole guess and mends its rest."""
        start, done = example.prompt_length, 0
        count = min(most, self.plan.workload.context - start)
        ids = torch.cat([example.ids, example.ids.new_zeros(count)])[: start + count]
        while done < count and not {*ids[start : start + done].tolist()}.intersection(stops):
            self.check()
            batch = split_batch([[Tokens(ids, torch.arange(len(ids)) >= start)]], self.plan)
            found = self.controller.call(worker_calls.predict, batch)[0]
            done = min(done + int((found == ids[start:])[done:].cumprod(0).sum()) + 1, count)
            ids[start:] = found
        answer = ids[start : start + done].tolist()
        return answer[: next((index for index, token in enumerate(answer) if token in stops), done)]

    def _reference(self, examples: Examples, indices: Sequence[int], adapted: bool) -> Tensor:
        """[examples, 2]: of the chosen and the rejected, or for KTO of the example and its mismatch."""
        own = self._scores([*map(examples.sequences, indices)], adapted)
        if not examples.tokens.good:
            return own.view(-1, 2)
        return torch.stack([own, self._scores([[examples.mismatched(index)] for index in indices], adapted)], 1)

    def _scores(self, sequences: Sequence[Sequence[Tokens]], adapted: bool = True) -> Tensor:
        return self.controller.call(worker_calls.score, split_batch(sequences, self.plan), adapted)[0]

    def _runs(self, examples: Examples, label: str) -> Iterator[range]:
        size = max(self.plan.workload.batch, EVAL_EXAMPLES * (self.plan.mesh.pp == 1 and self.beta is None))
        with self.controller.worker.progress.task(label, len(examples)) as advance:
            for start in range(0, len(examples), size):
                self.check()
                yield (indices := range(start, min(start + size, len(examples))))
                advance(len(indices))


def count_of(examples: Sequence[Sequence[Tokens]], preferences: Preferences | None) -> int:
    """What their loss is a mean over."""
    return len(examples) if preferences else sum(each.label_count for (each,) in examples)


def figures_of(scores: Tensor, count: int, preferences: Preferences | None) -> dict[str, float]:
    return preferences.figures(scores) if preferences else {"loss": -math.fsum(scores.tolist()) / count}
