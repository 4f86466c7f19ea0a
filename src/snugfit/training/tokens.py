"""Examples as tokens, in working files, and the order that a run takes them in. Memory does not grow with them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
import xxhash
from torch import Tensor

from snugfit.devices import cpu
from snugfit.files.examples import Data, Example
from snugfit.files.spill import Spill
from snugfit.files.text import PIECE_CHARS
from snugfit.hf.answers import Marker
from snugfit.hf.tokenizer import Tokenizer, encode_long
from snugfit.spec.errors import InputError
from snugfit.spec.progress import Advance

CHARS_PER_TOKEN = 24  # more than any tokenizer averages. Text past that many times the context is not tokenized.
ROUNDS = 6


@dataclass(frozen=True)
class Tokens:
    ids: Tensor  # [length] int64
    learned: Tensor  # [length] bool: the model is to predict this one

    @property
    def label_count(self) -> int:
        return int(self.learned[1:].sum())


@dataclass
class DataReport:
    """What became of a data set. `truncated` and `dropped` count its rows."""

    name: str
    examples: int = 0
    tokens: int = 0
    learned_tokens: int = 0
    longest: int = 0
    truncated: int = 0
    dropped: dict[str, int] = field(default_factory=dict)  # by reason
    columns: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # the same in words, with the first place of each


class TokenizedData:
    """A token that is not learned is stored as its complement. A second file has where each example ends."""

    def __init__(self, name: str, spills: tuple[Spill, Spill], vocab_size: int, context: int) -> None:
        self.report, self.peak_bytes = DataReport(name), 0
        self._tokens, self._ends = spills
        self._vocab_size, self._context, self._digest = vocab_size, context, xxhash.xxh3_64()
        self._troubles: Counter[str] = Counter()
        self._first: dict[str, str] = {}
        self._ends.put(torch.zeros(1, dtype=torch.int64))

    def __len__(self) -> int:
        return self.report.examples

    def __getitem__(self, index: int) -> Tokens:
        self._ends.read(8 * index, span := torch.empty(2, dtype=torch.int64))
        start, stop = span.tolist()
        self._tokens.read(4 * start, stored := torch.empty(stop - start, dtype=torch.int32))
        return Tokens(torch.where(stored < 0, ~stored, stored).long(), stored >= 0)

    @property
    def digest(self) -> str:
        return self._digest.hexdigest()

    def fill(self, data: Data, tokenizer: Tokenizer, marker: Marker, advance: Advance) -> None:
        for file in data.files():
            if file.kind == "text":
                self._add_text(marker, encode_long(tokenizer, _stripped(file.text.pieces())))
            for example in () if file.kind == "text" else data.examples(file):
                self.report.columns += [name for name in example.columns if name not in self.report.columns]
                try:
                    self._add_example(example, marker, tokenizer)
                except InputError as error:
                    raise InputError(f"{example.place}: {error}") from error
            advance(1)
        self._conclude()

    def _add_example(self, example: Example, marker: Marker, tokenizer: Tokenizer) -> None:
        if text := example.text.strip() and example.text:
            pieces = (text[start : start + PIECE_CHARS] for start in range(0, len(text), PIECE_CHARS))
            return self._add_text(marker, encode_long(tokenizer, pieces))
        if not example.answers:
            return self._trouble("no answer" if example.messages else "no text", example.place)
        if not any(message["content"].strip() for message in example.messages[: example.answers[-1]]):
            return self._trouble("no prompt", example.place)
        most_chars = CHARS_PER_TOKEN * self._context
        ids, learned = marker.mark(example, most_chars)
        if not any(learned[1 : self._context]):
            return self._trouble(f"no answer within {self._context:,} tokens", example.place)
        if any(learned[self._context :]) or sum(len(m["content"]) for m in example.messages) > most_chars:
            self._trouble("", example.place)
        length = self._context - learned[: self._context][::-1].index(True) - max(self._context - len(ids), 0)
        return self._add([token if keep else ~token for token, keep in zip(ids[:length], learned, strict=False)])

    def _add_text(self, marker: Marker, runs: Iterable[list[int]]) -> None:
        """In windows that overlap by one token, so that each is predicted once and none is lost."""
        held: list[int] = []
        room, empty = max(self._context - len(marker.lead), 2), True
        for run in runs:
            held, empty = held + run, empty and not run
            while len(held) >= room:
                self._add(marker.lead + held[:room])
                held = held[room - 1 :]
        if not empty and len(marker.lead + held + marker.end) > 1:
            self._add(marker.lead + held + marker.end)

    def _add(self, stored: list[int]) -> None:
        if (largest := max(max(stored), ~min(stored))) >= self._vocab_size:
            raise InputError(f"The tokenizer gives token {largest:,}, but the model has only {self._vocab_size:,}.")
        report, values = self.report, torch.tensor(stored, dtype=torch.int32)
        self._tokens.put(values)
        self._digest.update(len(stored).to_bytes(4, "little") + values.numpy().tobytes())
        report.examples, report.tokens = report.examples + 1, report.tokens + len(stored)
        report.learned_tokens += sum(token >= 0 for token in stored[1:])
        if len(stored) > report.longest or not report.examples % 256:
            report.longest = max(report.longest, len(stored))
            self.peak_bytes = max(self.peak_bytes, cpu.resident_bytes())
        self._ends.put(torch.tensor([report.tokens]))

    def _trouble(self, reason: str, place: str) -> None:
        """With no reason, the example was only truncated."""
        self._troubles[reason] += 1
        self._first.setdefault(reason, place)

    def _conclude(self) -> None:
        report = self.report
        report.truncated, report.dropped = self._troubles[""], {key: n for key, n in self._troubles.items() if key}
        for reason, count in self._troubles.items():
            fate = f"dropped, with {reason}" if reason else f"truncated to {self._context:,} tokens"
            report.notes.append(f"{count:,} {fate}. The first is {self._first[reason]}.")
        if not report.examples:
            advice = "If the answers are in another column, name it with --columns completion=NAME."
            lines = [*report.notes, *([advice] if "no answer" in self._troubles else [])]
            raise InputError(" ".join([f"{report.name} holds nothing to learn from.", *lines]))


def _stripped(pieces: Iterable[str]) -> Iterator[str]:
    """Without blank space at either end, which editors add and take away."""
    held = None
    for piece in pieces:
        piece = piece.lstrip() if held is None else held + piece
        if body := piece.rstrip():
            yield body
        held = piece[len(body) :][-PIECE_CHARS:] if body or held is not None else None


def shuffled(position: int, count: int, seed: int) -> int:
    """The example that a run takes at `position`. Each epoch has an order of its own, from a Feistel network."""
    epoch, index = divmod(position, count)
    half = max((count - 1).bit_length() + 1, 8) // 2
    while True:
        left, right = divmod(index, 1 << half)
        for turn in range(ROUNDS):
            left, right = right, left ^ xxhash.xxh3_64_intdigest(b"%d %d %d" % (epoch, turn, right), seed) % (1 << half)
        if (index := left << half | right) < count:
            return index
