"""The KV cache as one pool, and the prefix cache. This only keeps the books: each step tells the runner what to move.

A sequence has one contiguous slot, which grows as it needs and pushes its neighbours aside. When the sequence ends
its slot stays, idle, until the room is wanted. A later prompt that starts with the same tokens takes it, or a copy.
"""

from dataclasses import dataclass, field, replace
from itertools import count

from snugfit.runners.step import Branch, Span, Step
from snugfit.spec.plan import Plan

GROWTH_TOKENS = 128  # a slot grows by this much, since growing may move the others
CHEAP_TOKENS = 32  # losing this many cached tokens is not worth a copy
IDLE_SLOTS = 256  # each new prompt is compared with them all


@dataclass(eq=False)
class Slot:
    id: int
    offset: int
    long: bool  # its keys have LongRoPE's long factors
    max_length: int = 0  # of its sequence. 0 while it is idle.
    capacity: int = 0
    tokens: list[int] = field(default_factory=list)  # that are cached
    floor: int = 0  # the shortest length that its sliding-window or recurrent state can be rewound to

    @property
    def idle(self) -> bool:
        return not self.max_length


class KVPool:
    """At most the plan's `batch` slots may be in use, so that each can always grow to the whole context."""

    def __init__(self, plan: Plan, window: int | None = None) -> None:
        """`window` is the smallest sliding window of the layers that are outside the pool."""
        self._plan, self._window, self._size = plan, window, plan.kv_tokens
        # Sliding and recurrent state is planned for `batch` slots only, idle ones included.
        stateful = window is not None or not plan.anatomy.rewinds
        self._most_slots = plan.workload.batch + (0 if stateful else IDLE_SLOTS)
        self._ids = count()
        self.moves: list[tuple[int, int, int]] = []  # that the next step will make
        self._forks: list[tuple[int, int]] = []
        self.clear()

    def clear(self) -> None:
        self._slots: list[Slot] = []  # by offset
        self._idle: list[Slot] = []  # least recently used first

    def forget_tokens(self) -> None:
        """Keeps the slots that are in use, with nothing cached. For when their tensors can no longer be trusted."""
        self._slots, self._idle = [slot for slot in self._slots if not slot.idle], []
        for slot in self._slots:
            slot.tokens, slot.floor = [], 0

    @property
    def in_use(self) -> int:
        return len(self._slots) - len(self._idle)

    def acquire(self, tokens: list[int], max_length: int, long: bool = False) -> Slot:
        """A slot with the longest cached prefix of `tokens`, short of the last one, whose logits are wanted."""
        matches = [(self._reusable(slot, tokens), slot.idle, slot) for slot in self._slots if slot.long == long]
        shared, idle, source = max(matches, key=lambda match: match[:2], default=(0, False, None))
        if source and shared and idle:
            self._idle.remove(source)
            room = self._size - sum(slot.capacity for slot in self._slots if slot is source or not slot.idle)
            copyable = self.in_use < self._most_slots and room >= min(len(tokens) + GROWTH_TOKENS, max_length)
            if len(source.tokens) - shared <= CHEAP_TOKENS or (not copyable and shared > CHEAP_TOKENS):
                source.max_length, source.tokens = max_length, source.tokens[:shared]
                return source
            self._idle.append(source)  # the last to be evicted
            shared *= copyable
        while len(self._slots) >= self._most_slots:
            self._slots.remove(self._idle.pop(0))
        slot = self._insert(Slot(next(self._ids), 0, long, max_length))
        if source and shared and self._plan.anatomy.rewinds:
            self._reserve(slot, shared)
            slot.tokens, slot.floor = tokens[:shared], source.floor
            self.moves.append((source.offset, slot.offset, shared))
            self._forks.append((source.id, slot.id))
        return slot

    def release(self, slot: Slot) -> None:
        slot.max_length, slot.capacity = 0, len(slot.tokens)
        self._idle.append(slot)
        if not (slot.tokens and self._plan.anatomy.standard_cache):
            self._slots.remove(self._idle.pop())

    def follow(self, slot: Slot, index: int, branch: Branch) -> None:
        """Ends the slot with that branch of its last span."""
        self.moves.append((slot.offset + len(slot.tokens) + index, slot.offset + branch.position, 1))
        slot.tokens[branch.position :] = [branch.token]

    def step(self, work: list[tuple[Slot, Span]]) -> Step:
        """Makes room for each span, fills in where it lies, and counts its tokens as cached."""
        for slot, span in work:
            self._reserve(slot, span.length + len(span.branches))
        spans = [replace(span, offset=slot.offset) for slot, span in work]
        for slot, span in work:
            slot.tokens += span.tokens
            if not self._plan.anatomy.rewinds:
                slot.floor = span.length
            elif self._window and span.length >= self._window + self._plan.rewind_tokens:
                slot.floor = max(slot.floor, span.length - self._plan.rewind_tokens)
        step = Step(self.moves, self._forks, [slot.id for slot in self._slots], spans)
        self.moves, self._forks = [], []
        return step

    def _reusable(self, slot: Slot, tokens: list[int]) -> int:
        shared = shared_length(slot.tokens, tokens)
        return shared if shared >= slot.floor and (self._plan.anatomy.rewinds or slot.idle) else 0

    def _insert(self, new: Slot) -> Slot:
        """At the start of the largest gap."""
        ends = [0, *(slot.offset + slot.capacity for slot in self._slots)]
        gaps = [start - end for end, start in zip(ends, [*(s.offset for s in self._slots), self._size], strict=True)]
        new.offset = ends[index := gaps.index(max(gaps))]
        self._slots.insert(index, new)
        return new

    def _reserve(self, slot: Slot, length: int) -> None:
        if length <= slot.capacity:
            return
        slot.capacity = min(length + GROWTH_TOKENS, max(slot.max_length, length))
        while (excess := sum(each.capacity for each in self._slots) - self._size) > 0:
            oldest = self._idle[0]
            if (kept := oldest.capacity - excess) >= max(oldest.floor, 1):  # its start is likeliest to come again
                oldest.capacity, oldest.tokens = kept, oldest.tokens[:kept]
            else:
                self._slots.remove(self._idle.pop(0))
        self._spread()

    def _spread(self) -> None:
        """Moves slots, as little as it can, until none overlap."""
        offsets, edge = [], 0
        for slot in self._slots:
            offsets.append(max(slot.offset, edge))
            edge = offsets[-1] + slot.capacity
        edge = self._size
        for index in reversed(range(len(offsets))):
            edge = offsets[index] = min(offsets[index], edge - self._slots[index].capacity)
        placed = list(zip(self._slots, offsets, strict=True))
        leftward = [(slot, offset) for slot, offset in placed if offset < slot.offset]
        for slot, offset in leftward + [(slot, offset) for slot, offset in placed[::-1] if offset > slot.offset]:
            self.moves += [(slot.offset, offset, len(slot.tokens))] * bool(slot.tokens)
            slot.offset = offset


def shared_length(cached: list[int], tokens: list[int]) -> int:
    """Of their common prefix, short of the last of `tokens`."""
    most = min(len(cached), len(tokens) - 1)
    if cached[:most] == tokens[:most]:
        return most
    return next(index for index in range(most) if cached[index] != tokens[index])
