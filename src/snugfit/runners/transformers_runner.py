"""The transformers runner: any family's own forward, on the engine's KV pool."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicSlidingWindowLayer

from snugfit.modeling import compat
from snugfit.modeling.kv_cache import can_batch, can_rewind, record_past
from snugfit.modeling.probe import forward_options
from snugfit.runners.batched_cache import batched
from snugfit.runners.device_step import Caches
from snugfit.runners.graph_decoder import GraphDecoder
from snugfit.runners.guard import Guard
from snugfit.runners.image_tokens import ImageToken, images_in_forward, is_plain
from snugfit.runners.kv_storage import KVStorage
from snugfit.runners.step import Span, Step
from snugfit.spec.errors import SnugfitError

FREE_PADDING = 16  # tokens that a row may be padded to, however few it has. Longer rows are at least half real.


class TransformersRunner:
    """Full-attention layers are in the pool. Each slot has its own sliding-window and recurrent layers.

    Where steps are captured, the sliding ones are rings in the storage.
    """

    def __init__(self, guard: Guard, storage: KVStorage) -> None:
        self._guard, self._storage = guard, storage
        self._states: dict[int, dict[int, Any]] = {}  # by slot, and then by layer
        self._layers = DynamicCache(config=guard.model.config).layers
        self._pooled = {i for i, layer in enumerate(self._layers) if guard.kv_memory.is_preallocated(i, layer)}
        self._windows = {
            index: layer.sliding_window
            for index, layer in enumerate(self._layers)
            if type(layer) is DynamicSlidingWindowLayer and guard.graphs and index not in self._pooled
        }
        self._takes_padding = compat.takes_padding(guard.model)
        # A plan for the native runner has no room for a batch's padded keys and values.
        self._batches = all(map(can_batch, self._layers)) and not guard.plan.native

    def prepare(self, step: Step) -> None:
        for source, target in step.forks:
            self._states[target] = {index: copy.copy(layer) for index, layer in self._states.get(source, {}).items()}
        for slot in self._states.keys() - step.live:
            del self._states[slot]
        self._storage.assign_rings(step)

    def forward(self, spans: Sequence[Span], decoder: GraphDecoder | None = None) -> list[Tensor]:
        """The `decoder` takes the spans that it can."""
        found = {}
        if decoder and (taken := decoder.choose([*filter(is_plain, spans)])):
            with self._guard.planned_forward(1, 1):
                found = dict(zip((span.slot for span in taken), decoder.decode(taken, self._caches), strict=True))
        rest, most = [span for span in spans if span.slot not in found], self._guard.plan.step_tokens
        if rest and (stages := self._guard.stages):
            with stages.overlapping():
                own = self._logits(rest, stages.micro_batch_tokens(sum(len(span.tokens) for span in rest)) or most)
            found |= zip(own, stages.shared([*own.values()]), strict=True)
        else:
            found |= self._logits(rest, most)
        return [found[span.slot] for span in spans]

    def _logits(self, spans: Sequence[Span], most: int) -> dict[int, Tensor]:
        """By slot, from forward passes of at most `most` tokens."""
        found = {}
        for group in self._groups(spans, most):
            for part in [group] if len(group) > 1 else ([piece] for piece in _pieces(group[0], most)):
                for span, logits in zip(part, self._forward(part), strict=True):
                    found[span.slot] = logits[-span.outputs :]
        return found

    @cached_property
    def _caches(self) -> Caches:
        """Once a prompt has run, so that every layer has its tensors."""
        storage, held = self._storage, self._storage.held
        rings = {index: (window, storage.ring_size(index)) for index, window in self._windows.items() if index in held}
        return Caches(held, rings, storage.ring_rows, self._states)

    def _groups(self, spans: Sequence[Span], most: int) -> Iterator[list[Span]]:
        """The spans of each forward pass, longest first."""
        group: list[Span] = []
        for span in sorted(spans, key=lambda span: (-len(span.tokens), span.past)):
            if group and not self._joins(group, span, most):
                yield group
                group = []
            group.append(span)
        if group:
            yield group

    def _joins(self, group: list[Span], span: Span, most: int) -> bool:
        first, plan, width = group[0], self._guard.plan, len(group[0].tokens)
        return (
            self._batches
            and is_plain(first)
            and is_plain(span)
            and self._guard.rope.alike(first.total, span.total)
            and width * (len(group) + 1) <= most
            and width <= max(2 * len(span.tokens), FREE_PADDING)
            and (plan.anatomy.rewinds or (width == 1 and first.past > 0))
            and (self._takes_padding or (first.past, width) == (span.past, len(span.tokens)))
        )

    def _forward(self, spans: list[Span]) -> Tensor:
        model, caches = self._guard.model, [self._cache_layers(span) for span in spans]
        width, length = len(spans[0].tokens), max(span.length for span in spans)
        inputs = {"input_ids": torch.tensor([s.tokens[:1] * (width - len(s.tokens)) + s.tokens for s in spans])}
        if self._takes_padding:
            positions = torch.tensor([[span.length - length] for span in spans]) + torch.arange(length)
            inputs["position_ids"] = positions[:, -width:].clamp(min=0)
            if any(span.length < length for span in spans):
                inputs["attention_mask"] = (positions >= 0).long()
        cache, outputs = DynamicCache(), max(span.outputs for span in spans)
        with (
            batched(caches, spans) if len(spans) > 1 else nullcontext(caches[0]) as cache.layers,
            self._guard.planned_forward(len(spans) * width, length),
            self._guard.rope.within(spans[0].total),
            nullcontext() if is_plain(spans[0]) else images_in_forward(model, spans[0]),
        ):
            placed = {name: tensor.to(model.device) for name, tensor in inputs.items()}
            logits: Tensor = model(**placed, **forward_options(model, cache, outputs)).logits
        for span, layers in zip(spans, caches, strict=True):
            self._finish(span, layers)
        return logits if logits.shape[1] == outputs else logits[:, -outputs:].clone()

    def _cache_layers(self, span: Span) -> list[Any]:
        if not span.past or span.slot not in self._states:
            stored = self._pooled | self._windows.keys()
            own = {index: layer for index, layer in enumerate(self._layers) if index not in stored}
            self._states[span.slot] = copy.deepcopy(own)
            record_past([*self._states[span.slot].values()])
        state = self._states[span.slot]
        for layer in filter(can_rewind, state.values()):
            if (extra := layer.get_seq_length() - span.past) > 0:
                layer.keys, layer.values = layer.keys[..., :-extra, :], layer.values[..., :-extra, :]
                if layer.is_sliding:
                    layer.cumulative_length = span.past
            elif extra and layer.is_initialized and self._guard.stages:
                # It only counts the tokens of another stage's layer, and captured steps did not add theirs.
                layer.update(*[layer.keys.new_zeros(1, 1, -extra, 1)] * 2)
        return [state[i] if i in state else self._stored_layer(i, span) for i in range(len(self._layers))]

    def _stored_layer(self, index: int, span: Span) -> Any:
        if (window := self._windows.get(index)) is None:
            return self._storage.layer(index, span)
        plan = self._guard.plan
        return self._storage.ring_layer(index, window, min(window + plan.rewind_tokens, plan.workload.context), span)

    def _finish(self, span: Span, layers: list[Any]) -> None:
        """Cuts sliding layers back to their window, and the few tokens before it that may be rewound to."""
        for index, layer in enumerate(layers):
            if index in self._pooled and layer.get_seq_length() not in (0, span.length):
                raise SnugfitError(f"Layer {index} did not cache one key for each token, so the engine cannot run it.")
            if can_rewind(layer) and layer.is_sliding and layer.is_initialized:
                kept = layer.sliding_window - 1 + self._guard.plan.rewind_tokens
                layer.keys, layer.values = layer.keys[..., -kept:, :], layer.values[..., -kept:, :]
                if len(span.tokens) > 1:
                    layer.keys, layer.values = layer.keys.clone(), layer.values.clone()


def _pieces(span: Span, most: int) -> list[Span]:
    """Consecutive parts of at most `most` tokens. One that needs the logits of several tokens stays whole."""
    size = most if span.outputs == 1 else len(span.tokens)
    pieces, shift = [], span.shift
    for start in range(0, len(span.tokens), size):
        pieces.append(replace(span, past=span.past + start, tokens=span.tokens[start : start + size], shift=shift))
        shift = next((t.shift for t in reversed(pieces[-1].tokens) if span.images and isinstance(t, ImageToken)), shift)
    return pieces


class OwnCacheRunner:
    """For a family with a cache of its own kind: `generate`'s calls, for one sequence at a time and a whole prompt."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._states: dict[int, tuple[list[int], dict[str, Any]]] = {}  # a slot's tokens and `generate`'s keywords

    def prepare(self, step: Step) -> None:
        self._states = {slot: self._states[slot] for slot in step.live if slot in self._states}

    def forward(self, spans: Sequence[Span], decoder: GraphDecoder | None = None) -> list[Tensor]:
        return [self._forward(span) for span in spans]

    def _forward(self, span: Span) -> Tensor:
        model: Any = self._guard.model
        if not span.past:
            self._states[span.slot] = [], compat.generation_inputs(model, len(span.tokens))
        tokens, keywords = self._states[span.slot]
        tokens += span.tokens
        ids, first = torch.tensor([tokens], device=model.device), not span.past
        inputs = model.prepare_inputs_for_generation(
            ids, next_sequence_length=None if first else 1, is_first_iteration=first, **keywords
        )
        with self._guard.planned_forward(len(span.tokens), span.length):
            output = model(**inputs, return_dict=True)
        self._states[span.slot] = tokens, compat.next_generation_inputs(model, output, keywords)
        logits: Tensor = output.logits[0, -1:].clone()
        return logits
