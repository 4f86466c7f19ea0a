"""Decodes on accelerators by replaying captured graphs: one for each of a few sizes of step, made on first use."""

import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from snugfit.backends.graphs import Pools, Recording
from snugfit.backends.registry import backend_for
from snugfit.distributed.groups import Groups
from snugfit.kernels.verification import disagreement
from snugfit.modeling.longrope import LongRope
from snugfit.runners.device_forward import DeviceForward
from snugfit.runners.device_step import Caches, DeviceStep, describe
from snugfit.runners.step import Span
from snugfit.spec.errors import summarize
from snugfit.spec.plan import Plan
from snugfit.spec.sizes import round_up

LEAST_WIDTH, SIZE_STEP = 256, 8  # widths are powers of two, and so are sizes up to SIZE_STEP


@dataclass(frozen=True)
class _Graph:
    recording: Recording
    inputs: Tensor
    logits: Tensor


class GraphDecoder:
    def __init__(self, forward: DeviceForward, plan: Plan, rope: LongRope, groups: Groups) -> None:
        self.forward, self._plan, self._rope, self._groups = forward, plan, rope, groups
        self.fault: str | None = None  # why it takes no more steps
        self._devices = [torch.device(stage.name) for stage in plan.accelerators if stage.params]
        self._backend = backend_for(self._devices[0])
        self._most = plan.graph_tokens if forward.longest_span > 1 else plan.workload.batch
        self._caches: Callable[[], Caches | None] = lambda: None
        self._places: list[object] = []
        self._captured = False
        self.clear()

    def clear(self) -> None:
        self._graphs: dict[tuple[int, int], _Graph] = {}
        self._pools = Pools()
        self._logits: Tensor | None = None  # that all graphs write to

    def choose(self, spans: Sequence[Span]) -> list[Span]:
        """Those that it takes: the short ones that follow cached tokens, as far as its graphs have room."""
        short = [span for span in spans if span.past and len(span.tokens) <= self.forward.longest_span]
        ends = accumulate(len(span.tokens) for span in short)
        return [] if self.fault else [span for span, end in zip(short, ends, strict=True) if end <= self._most]

    def decode(self, spans: Sequence[Span], caches: Caches) -> list[Tensor]:
        """Each span's logits, which are valid until the next call."""
        counts, vocabulary = [len(span.tokens) for span in spans], self._plan.anatomy.vocab_size
        if not all(0 <= token < vocabulary for span in spans for token in span.tokens):
            raise IndexError(f"a token is outside the vocabulary of {vocabulary:,}")
        self._bind(caches)
        size, width = self._size(sum(counts)), self._width(max(span.length for span in spans))
        # New memory each time: the last step's copy may not have happened yet.
        inputs = self._backend.pinned_copy(torch.tensor(describe(spans, size, caches, self._rope), device="cpu"))
        self.forward.states.load(spans, size, caches)
        if graph := self._graphs.get((size, width)):
            graph.inputs.copy_(inputs, non_blocking=True)
            graph.recording.replay()
            logits = graph.logits
        else:
            logits = self._capture(spans, inputs.to(self._devices[0]), width, caches)
        self.forward.states.store(spans, caches)
        return [logits[end - span.outputs : end] for span, end in zip(spans, accumulate(counts), strict=True)]

    def _capture(self, spans: Sequence[Span], inputs: Tensor, width: int, caches: Caches) -> Tensor:
        """Runs the step, which compiles and checks its kernels. Then it records it, and checks a replay."""
        size, expected = inputs.shape[1], self.forward(DeviceStep(inputs, width, caches)).cpu()
        count = sum(each.recording.graph_count for each in self._graphs.values())
        if self._on_any_rank(count > self._backend.most_graphs // 2):
            self.clear()
        if self._logits is None:
            self._logits = expected.new_empty((self._most, expected.shape[1]), device=inputs.device)
        recording, logits, fault = Recording(self._pools), self._logits[:size], None
        try:
            recording.capture(self._devices, partial(self._run_into, logits, inputs, width, caches), not self._captured)
            self._captured = True
        except Exception as error:
            fault = f"it raised {type(error).__name__}: {summarize(error)}"
        if not (fault := self.agreed(fault)):
            self.forward.states.load(spans, size, caches)
            recording.replay()
            wrong = disagreement(logits.cpu(), expected) if expected.isfinite().all() else None
            if not (fault := self.agreed(wrong and f"when it is replayed, {wrong}")):
                self._graphs[size, width] = _Graph(recording, inputs, logits)
                return logits
        del recording
        self.clear()
        self.fault = fault
        warnings.warn(
            f"The decode step cannot be captured, so it runs eagerly, which is slower: {fault}.", stacklevel=1
        )
        self.forward.states.load(spans, size, caches)
        return self.forward(DeviceStep(inputs, width, caches))

    def _run_into(self, logits: Tensor, inputs: Tensor, width: int, caches: Caches) -> None:
        logits.copy_(self.forward(DeviceStep(inputs, width, caches)))

    def agreed(self, fault: str | None) -> str | None:
        """Ranks that share a step must all give up together."""
        return (fault or "it failed on another rank") if self._on_any_rank(bool(fault)) else None

    def _on_any_rank(self, holds: bool) -> bool:
        count = torch.tensor([float(holds)], device="cpu")
        for axis in ("tp", "pp"):
            if getattr(self._plan.mesh, axis) > 1:
                self._groups.all_reduce(count, axis)
        return bool(count)

    def _bind(self, caches: Caches) -> None:
        """Graphs hold addresses. They are kept from one user of the KV memory to the next, if those stay the same."""
        if self._caches() is not caches:
            held = (tensor for pair in caches.tensors.values() for tensor in pair)
            places: list[object] = [(weakref.ref(t.untyped_storage()), t.storage_offset(), t.shape) for t in held]
            if places != self._places:
                self.clear()
            self._caches, self._places = weakref.ref(caches), places

    def _size(self, tokens: int) -> int:
        return min(1 << (tokens - 1).bit_length() if tokens < SIZE_STEP else round_up(tokens, SIZE_STEP), self._most)

    def _width(self, length: int) -> int:
        context = self._plan.workload.context
        return context if self.forward.any_width else min(max(1 << (length - 1).bit_length(), LEAST_WIDTH), context)
