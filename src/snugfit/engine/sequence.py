"""A sequence: one prompt and the tokens generated for it, as the scheduler sees them."""

import threading
import time
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from snugfit.engine.kv_pool import Slot
from snugfit.engine.sampler import Sampler
from snugfit.runners.image_tokens import ImageToken


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt's, and then the generated ones
    max_length: int
    sampler: Sampler
    on_token: Callable[[int], bool]  # called with each new token; True ends the sequence
    slot: Slot | None = None  # its part of the KV pool, while it runs
    draft_slot: Slot | None = None  # and of the draft model's
    cached_tokens: int = 0  # of the prompt, that the prefix cache had
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    times: list[float] = field(default_factory=list)  # of its admission, its first token and its latest
    finished: bool = False
    cancelled: bool = False
    error: BaseException | None = None
    changed: threading.Event = field(default_factory=threading.Event)  # wakes the thread that waits for it

    def __post_init__(self) -> None:
        self._images = [index for index, token in enumerate(self.tokens) if isinstance(token, ImageToken)]

    def images_from(self, start: int) -> tuple[bool, int]:
        """Whether any token from there on is an image's, and what those before add to the positions."""
        count = bisect_left(self._images, start)
        last = self.tokens[self._images[count - 1]] if count else None
        return count < len(self._images), last.shift if isinstance(last, ImageToken) else 0

    @property
    def done(self) -> bool:
        return self.finished or self.cancelled

    def sample(self, logits: Tensor) -> int:
        """Appends the token that follows from these logits."""
        self.tokens.append(token := self.sampler.sample(self.tokens, logits))
        self.times[2:] = [time.perf_counter()]
        self.finished = self.on_token(token) or len(self.tokens) >= self.max_length
        self.changed.set()
        return token

    def fail(self, error: BaseException) -> None:
        self.error, self.finished = error, True
        self.changed.set()
