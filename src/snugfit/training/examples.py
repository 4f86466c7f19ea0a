"""The examples that a run learns from or is tested on: all of a tokenized dataset, or a part of it."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from snugfit.training.tokens import TokenizedData, Tokens, shuffled


@dataclass(frozen=True)
class Examples:
    tokens: TokenizedData
    batch: int
    only: Sequence[int] = ()  # if any, these examples of `tokens`
    without: Sequence[int] = ()  # in rising order

    def __len__(self) -> int:
        return len(self.only) or len(self.tokens) - len(self.without)

    @property
    def digest(self) -> str:
        return self.tokens.digest + ("-held" if self.only else "-rest" if self.without else "")

    @cached_property
    def longest(self) -> int:
        """Of the sequences that go through the model."""
        mismatched = map(self.mismatched, range(len(self))) if self.tokens.good else ()
        return max(self.tokens.report.longest, max((len(each.ids) for each in mismatched), default=0))

    def sequences(self, index: int) -> list[Tokens]:
        return self.tokens.sequences(self._place(index))

    def is_good(self, index: int) -> bool:
        return bool(self.tokens.good[self._place(index)])

    def mismatched(self, index: int) -> Tokens:
        """Its prompt with a neighbour's answer. As in TRL, answers move on by one within each batch of the file."""
        first = index - index % self.batch
        size = min(self.batch, len(self) - first)
        other = first + (index - first - 1) % size if size > 1 else (index - 1) % len(self)
        (own,), (theirs,) = self.sequences(index), self.sequences(other)
        joined = (
            torch.cat([prompt[: own.prompt_length], answer[theirs.prompt_length :]])[: self.tokens.lengths.most]
            for prompt, answer in ((own.ids, theirs.ids), (own.learned, theirs.learned))
        )
        return Tokens(*joined)

    def split(self, count: int) -> tuple["Examples", "Examples | None"]:
        """The rest, and up to `count` to hold out, of which the rest have no copy."""
        tried = {shuffled(place, len(self), 0): 0 for place in range(min(4 * count, len(self)))}
        for index, digest in enumerate(self.tokens.hashes()):
            if index in tried:
                tried[index] = digest
        wanted = {*tried.values()}
        copies = Counter(digest for digest in self.tokens.hashes() if digest in wanted)
        held = sorted([index for index, digest in tried.items() if copies[digest] == 1][:count])
        if not held:
            return self, None
        return Examples(self.tokens, self.batch, without=held), Examples(self.tokens, self.batch, only=held)

    @cached_property
    def _kept_before(self) -> list[int]:
        """For each example that is left out, how many before it are not."""
        return [index - count for count, index in enumerate(self.without)]

    def _place(self, index: int) -> int:
        return self.only[index] if self.only else index + bisect_right(self._kept_before, index)
