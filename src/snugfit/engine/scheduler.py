"""Continuous batching with chunked prefill: which sequences run in a step, and how many tokens of each."""

import time
from collections import deque
from collections.abc import Callable

from snugfit.engine.kv_pool import CHEAP_TOKENS, KVPool, Slot, shared_length
from snugfit.engine.sequence import Sequence
from snugfit.runners.step import Span
from snugfit.spec.plan import Plan


class Scheduler:
    """First come, first served. Every sequence that decodes is in every step, and prefill takes the tokens left."""

    def __init__(self, plan: Plan, pool: KVPool, is_long: Callable[[int], bool]) -> None:
        """`is_long` says whether a sequence of that length has LongRoPE's long factors."""
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._plan, self._pool, self._is_long = plan, pool, is_long
        # A family with a cache of its own kind may keep state in its modules, as RecurrentGemma does.
        self._most = plan.workload.batch if plan.anatomy.standard_cache else 1

    @property
    def can_admit(self) -> bool:
        return bool(self.waiting) and len(self.running) < self._most

    def resume(self, sequence: Sequence, cached: int) -> Slot:
        """Admits a sequence to an empty pool whose runner has its first `cached` tokens already."""
        self.waiting.append(sequence)
        self._admit()
        assert sequence.slot is not None
        sequence.slot.tokens, sequence.slot.capacity = sequence.tokens[:cached], cached
        return sequence.slot

    def retire(self) -> list[Sequence]:
        """Frees the slots of the sequences that have ended, and returns them."""
        self._drop_cancelled()
        ended = [sequence for sequence in self.running if sequence.done]
        for sequence in ended:
            self.running.remove(sequence)
            if sequence.slot:
                self._pool.release(sequence.slot)
            sequence.slot = None
        return ended

    def decoding(self) -> list[Sequence]:
        """The running sequences that have only their newest token left to compute."""
        for sequence in self.running:
            if sequence.slot and sequence.slot.long != self._is_long(len(sequence.tokens)):
                self._pool.release(sequence.slot)  # all of its keys change at LongRoPE's switch
                self._acquire(sequence)
        return [sequence for sequence in self.running if _uncached(sequence) == 1]

    def prefills(self, budget: int, admitting: bool) -> list[tuple[Sequence, Span]]:
        """Chunks of at most `budget` tokens in all, of running prompts and then of ones that it admits."""
        work: list[tuple[Sequence, Span]] = []
        pending = deque(sequence for sequence in self.running if _uncached(sequence) > 1)
        while budget and (sequence := pending.popleft() if pending else self._admit() if admitting else None):
            span = next_span(sequence, min(_uncached(sequence), budget))
            work.append((sequence, span))
            budget -= len(span.tokens)
        return work

    def _admit(self) -> Sequence | None:
        self._drop_cancelled()
        if not self.can_admit or self._should_wait(self.waiting[0]):
            return None
        self.running.append(sequence := self.waiting[0])
        self.waiting.popleft()
        sequence.times.append(time.perf_counter())
        sequence.cached_tokens = self._acquire(sequence)
        return sequence

    def _drop_cancelled(self) -> None:
        while self.waiting and self.waiting[0].cancelled:
            self.waiting.popleft()

    def _should_wait(self, new: Sequence) -> bool:
        """Whether a running prompt is about to compute a prefix that the new one can then copy."""
        return self._plan.anatomy.rewinds and any(
            shared_length(other.tokens, new.tokens) > len(other.tokens) - _uncached(other) + CHEAP_TOKENS
            for other in self.running
            if _uncached(other) > CHEAP_TOKENS
        )

    def _acquire(self, sequence: Sequence) -> int:
        sequence.slot = self._pool.acquire(sequence.tokens, sequence.max_length, self._is_long(len(sequence.tokens)))
        return len(sequence.slot.tokens)


def next_span(sequence: Sequence, count: int) -> Span:
    """Its first `count` tokens that are not cached. The pool fills in the offset."""
    assert sequence.slot is not None
    past = len(sequence.slot.tokens)
    tokens, (images, shift) = sequence.tokens[past : past + count], sequence.images_from(past)
    return Span(sequence.slot.id, 0, past, tokens, total=len(sequence.tokens), images=images, shift=shift)


def _uncached(sequence: Sequence) -> int:
    assert sequence.slot is not None
    return len(sequence.tokens) - len(sequence.slot.tokens)
