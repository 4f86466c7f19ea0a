"""Captures transformers' logits processors and the choice of a token as one graph, for each set of settings."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from snugfit.backends.graphs import Pools, Recording
from snugfit.spec.errors import summarize

MOST_GRAPHS = 32
# Their results follow from their settings and the scores; for the penalty, from the set of the tokens so far too.
_STATELESS = (TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper, MinPLogitsWarper)


def pick(processors: Any, logits: Tensor, ids: Tensor | None, noise: Tensor | None) -> Any:
    """The token, which stays on the device; or -1 if the scores are not finite. With `noise` it is a sample."""
    scores = logits.to(torch.float32, copy=True)[None]
    scores = (processors(ids, scores) if processors else scores)[0]
    scores = scores if noise is None else scores.softmax(-1) / noise[: len(scores)]
    if scores.is_cpu:  # numpy finds the largest ten times as fast. Both take a NaN to be the largest.
        index = scores.numpy().argmax()
        return -1 if scores[index].isnan() else index
    best, token = scores.max(0)
    return torch.where(best == best, token, -1)


def settings_of(processors: Any) -> tuple[object, ...] | None:
    """What a graph of them would freeze, or None if they cannot be captured."""
    found = []
    for each in processors or ():
        plain = all(value is None or isinstance(value, int | float) for value in vars(each).values())
        penalty = type(each) is RepetitionPenaltyLogitsProcessor and not each.prompt_ignore_length
        if not (plain and (penalty or type(each) in _STATELESS)):
            return None
        found.append((type(each), *vars(each).items()))
    return tuple(found)


def reads_ids(processors: Any) -> bool:
    return any(type(each) not in _STATELESS for each in processors or ())


@dataclass(frozen=True)
class _Graph:
    recording: Recording
    token: Tensor


class GraphSampler:
    """Its graphs share their inputs and their temporaries."""

    def __init__(self, context: int) -> None:
        self.context = context  # `ids` are padded to this, with repeats of the first
        self._graphs: dict[object, _Graph | None] = {}
        self._inputs: dict[object, Tensor] = {}
        self._pools = Pools()

    def __deepcopy__(self, memo: object) -> "GraphSampler":
        return GraphSampler(self.context)

    def pick(self, settings: object, processors: Any, logits: Tensor, ids: Tensor | None, noise: Tensor | None) -> Any:
        """As the function of that name. The result is valid until the next call."""
        with torch.inference_mode():
            given = [t if t is None else self._input(place, t) for place, t in enumerate((logits, ids, noise))]
            key = settings, *map(id, given)
            if key not in self._graphs:
                if len(self._graphs) == MOST_GRAPHS:
                    self._graphs, self._pools = {}, Pools()
                self._graphs[key] = self._capture(processors, *given)  # type: ignore[arg-type]
            if (graph := self._graphs[key]) is None:
                return pick(processors, logits, ids, noise)
            graph.recording.replay()
            return graph.token

    def _input(self, place: int, tensor: Tensor) -> Tensor:
        if (key := (place, tensor.shape, tensor.dtype)) not in self._inputs:
            self._inputs[key] = torch.empty_like(tensor)
        return self._inputs[key].copy_(tensor)

    def _capture(self, processors: Any, logits: Tensor, ids: Tensor | None, noise: Tensor | None) -> _Graph | None:
        expected, recording = int(pick(processors, logits, ids, noise)), Recording(self._pools)
        try:
            token = recording.capture([logits.device], lambda: pick(processors, logits, ids, noise))
            recording.replay()
            if int(token) == expected:
                return _Graph(recording, token)
            fault = "it picks another token"
        except RuntimeError as error:
            fault = summarize(error)
        self._pools = Pools()
        warnings.warn(f"Sampling cannot be captured, so it runs eagerly, which is slower: {fault}.", stacklevel=1)
        return None
