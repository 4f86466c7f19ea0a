"""What the scheduler asks of a runner for one engine step. It is plain data, so it can be sent to other ranks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor


class Branch(NamedTuple):
    """A tree candidate in speculative decoding: another token for one position of a span."""

    position: int
    token: int


@dataclass(frozen=True)
class Span:
    """One sequence's tokens in a forward pass."""

    slot: int  # names the sequence's sliding-window and recurrent state
    offset: int  # of the sequence's first token in the KV pool
    past: int  # tokens that are cached already. The runner forgets any later ones.
    tokens: list[int]
    outputs: int = 1  # how many of the last tokens need logits
    branches: list[Branch] = field(default_factory=list)  # they are cached after the tokens, and all need logits
    total: int = 0  # the whole sequence's length, which selects LongRoPE's factors
    images: bool = False  # some of the tokens may be an image's
    shift: int = 0  # that the images before it add to its rotary positions

    @property
    def length(self) -> int:
        return self.past + len(self.tokens)


@dataclass(frozen=True)
class Step:
    """A runner does these in order."""

    moves: list[tuple[int, int, int]]  # (source, target, count) in the KV pool. The ranges may overlap.
    forks: list[tuple[int, int]]  # (source, target) slots: the target starts with a copy of the source's state
    live: list[int]  # slots whose state must be kept
    spans: list[Span]


class Runner(Protocol):
    @property
    def takes_branches(self) -> bool: ...

    @property
    def all_native(self) -> bool:
        """Whether no module is called, so that results do not depend on the count of threads."""

    def refresh(self, give_back: Callable[[], bool]) -> bool:
        """Call it when a sequence starts or ends. Returns True if whatever was cached can no longer be used.

        The runner calls `give_back` when something else wants its KV memory, and lets go of it if that returns True.
        """

    def execute(self, step: Step) -> list[Tensor]:
        """For each span, [outputs + branches, vocabulary] logits."""
