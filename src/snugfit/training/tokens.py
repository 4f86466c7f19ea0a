"""The tokenized dataset, kept in temporary files so that memory does not grow with it, and its shuffle."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, takewhile
from math import inf

import torch
import xxhash
from torch import Tensor

from snugfit.data.examples import Data
from snugfit.data.loss_masks import Marker
from snugfit.data.shapes import Example
from snugfit.io.spill import Spill
from snugfit.io.text import PIECE_CHARS, TextFile
from snugfit.modeling.tokenizer import Tokenizer, encode_long
from snugfit.spec.errors import InputError
from snugfit.spec.progress import Advance
from snugfit.system import host
from snugfit.training.sample import Spellings

LONG_CHARS = 2**17  # tokenizing takes a hundred times a text's size in memory
ROUNDS = 6  # of the Feistel network that shuffles
_CUT, _SPELLED, _HELD_OUT = "cut", "spelled", "a copy in --eval-data"


@dataclass(frozen=True)
class Tokens:
    ids: Tensor  # [length] int64
    learned: Tensor  # [length] bool: the model is to predict this one

    @property
    def label_count(self) -> int:
        return int(self.learned[1:].sum())

    @property
    def prompt_length(self) -> int:
        return int(self.learned[1:].int().argmax()) + 1


@dataclass
class DataReport:
    """Statistics of a tokenized dataset. `truncated` and `dropped` count its rows."""

    name: str
    examples: int = 0
    tokens: int = 0
    learned_tokens: int = 0
    longest: int = 0
    truncated: int = 0
    dropped: dict[str, int] = field(default_factory=dict)  # by reason
    columns: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # warnings about these, each with the first row affected
    objective: str = "sft"


@dataclass(frozen=True)
class Lengths:
    """Length limits, in tokens."""

    window: int  # plain text is split into windows of this length
    most: int  # the longest conversation
    cutting: bool  # longer conversations are truncated, not refused


class TokenizedData:
    """One file holds the tokens, with those outside the loss bitwise inverted. Another holds each sequence's end.

    An example is one sequence, or for DPO two. `len` counts examples, and an index is that of a sequence.
    """

    def __init__(
        self, data: Data, spills: tuple[Spill, Spill], vocab_size: int, lengths: Lengths, unseen: Container[int] = ()
    ) -> None:
        """`unseen` holds the hashes of held-out examples, which are left out."""
        self.report, self.peak_bytes, self._data = DataReport(data.name, objective=data.objective), 0, data
        self.sample: tuple[str, int] | None = None  # a prompt, and its sequence
        self.spellings: Spellings | None = None
        self.good = bytearray()  # for KTO, each example's verdict
        self.stop_tokens: list[int] = []  # the tokens that its answers end with
        self._tokens, self._ends = spills
        self._vocab_size, self.lengths, self._unseen, self._digest = vocab_size, lengths, unseen, xxhash.xxh3_64()
        self._note_counts: Counter[str] = Counter()
        self._first_places: dict[str, str] = {}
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

    def sequences(self, example: int) -> list[Tokens]:
        return [self[2 * example], self[2 * example + 1]] if self.report.objective == "dpo" else [self[example]]

    def hashes(self) -> Iterator[int]:
        for sequences in map(self.sequences, range(len(self))):
            yield _hash(torch.cat([torch.where(each.learned, each.ids, ~each.ids) for each in sequences]).int())

    def fill(self, tokenizer: Tokenizer, marker: Marker, advance: Advance, most: float = inf) -> None:
        """Stops once it has `most` examples."""
        for place, item in _items(self._data, advance):
            try:
                if isinstance(item, Example):
                    self.report.columns += [name for name in item.columns if name not in self.report.columns]
                    before = len(self)
                    self._add_example(item, marker, tokenizer)
                    if not self.sample and len(self) > before and item.answers and item.good:
                        self.sample = (
                            item.messages[item.answers[0] - 1]["content"],
                            before * (2 if item.rejected else 1),
                        )
                else:
                    self._add_text(_stripped(item.pieces()), place, marker, tokenizer, most)
            except InputError as error:
                raise InputError(f"{place}: {error}") from error
            if len(self) >= most:
                break
        self.stop_tokens = sorted(marker.used_stops)
        self._finish_report()

    def _add_example(self, example: Example, marker: Marker, tokenizer: Tokenizer) -> None:
        if example.text.strip():
            return self._add_text(_pieces(example.text), example.place, marker, tokenizer)
        found = (self._marked(side, marker, tokenizer) for side in (example, example.rejected) if side)
        if self.report.objective == "sft":
            for stored in next(found):
                self._add([stored], example.place)
        elif len(sides := [*takewhile(bool, map(list, found))]) > bool(example.rejected):
            if any(len(side) > 1 for side in sides):
                raise InputError("The chat template rewrites the turns of its answer, so they cannot be scored as one.")
            if example.rejected and sides[0] == sides[1]:
                return self._note("the same answer on both sides", example.place)
            self._add([side[0] for side in sides], example.place, example.good)
        return None

    def _marked(self, example: Example, marker: Marker, tokenizer: Tokenizer) -> Iterator[list[int]]:
        """Its sequences as they are stored. If there are none, the cause is noted."""
        if not example.answers:
            self._note("no answer" if example.messages else "no text", example.place)
            return
        if not any(message["content"].strip() for message in example.messages[: example.answers[-1]]):
            self._note("no prompt", example.place)
            return
        texts, most = [message["content"] for message in example.messages], self.lengths.most
        if not marker.raw and any(map(marker.special.pattern.search, texts)):
            self._note(_SPELLED, example.place)
        if not self.lengths.cutting and sum(map(len, texts)) > LONG_CHARS:  # refuse it before any turn is rendered
            for count in accumulate(map(len, encode_long(tokenizer, _pieces("".join(texts))))):
                self._check_length(count)
        for (ids, learned), cut in marker.mark(example, most, self.lengths.cutting):
            self._check_length(most + 1 if cut else len(ids))
            if not any(learned[1:most]):
                self._note(f"no answer within {most:,} tokens", example.place)
                continue
            if cut or len(ids) > most:
                self._note(_CUT, example.place)
            length = max(index for index, keep in enumerate(learned[:most]) if keep) + 1
            yield [token if keep else ~token for token, keep in zip(ids[:length], learned, strict=False)]

    def _check_length(self, tokens: int) -> None:
        if tokens > (most := self.lengths.most) and not self.lengths.cutting:
            raise InputError(
                f"It is longer than the {most:,} tokens that the model takes. Shorten or remove such rows, or give "
                f"--context {most} or less to have them cut."
            )

    def _add_text(
        self, pieces: Iterable[str], place: str, marker: Marker, tokenizer: Tokenizer, most: float = inf
    ) -> None:
        """Adds windows that overlap by one token, so that each is predicted once and none is lost."""
        held: list[int] = []
        room, empty = max(self.lengths.window - len(marker.lead), 2), True
        for run in encode_long(
            tokenizer, pieces if marker.raw else self._refuse_templated(pieces, place, marker), marker.raw
        ):
            held, empty = held + run, empty and not run
            while len(held) >= room:
                self._add([marker.lead + held[:room]], place)
                held = held[room - 1 :]
            if len(self) >= most:
                return
        if not empty and len(marker.lead + held + marker.end) > 1:
            self._add([marker.lead + held + marker.end], place)

    def _refuse_templated(self, pieces: Iterable[str], place: str, marker: Marker) -> Iterator[str]:
        """Refuses a text that begins or ends with a special token, which was surely meant as one."""
        pattern, tail, spelled = marker.special.pattern, None, False
        for piece in pieces:
            edge = pattern.match(piece.lstrip()) if tail is None else None
            if edge:
                break
            tail, spelled = (tail or "")[-64:] + piece, spelled or bool(pattern.search(piece))
            yield piece
        else:
            edge = re.search(rf"(?:{pattern.pattern})\Z", (tail or "").rstrip()[-64:]) if spelled else None
        if edge:
            raise InputError(
                f"It begins or ends with the special token {edge[0]}, as text that has been through a chat template "
                "does. Give --raw to read special tokens as such, or give the messages themselves."
            )
        if spelled:
            self._note(_SPELLED, place)

    def _add(self, sequences: list[list[int]], place: str, good: bool = True) -> None:
        stored = [token for sequence in sequences for token in sequence]
        if (largest := max(max(stored), ~min(stored))) >= self._vocab_size:
            raise InputError(f"The tokenizer gives token {largest:,}, but the model has only {self._vocab_size:,}.")
        report, values = self.report, torch.tensor(stored, dtype=torch.int32)
        if _hash(values) in self._unseen:
            self._note(_HELD_OUT, place)
            return
        self._tokens.put(values)
        self._digest.update(len(stored).to_bytes(4, "little") + values.numpy().tobytes())
        if report.objective == "kto":
            self.good.append(good)
            self._digest.update(self.good[-1:])
        report.examples, longest = report.examples + 1, max(map(len, sequences))
        if longest > report.longest or not report.examples % 256:
            report.longest = max(report.longest, longest)
            self.peak_bytes = max(self.peak_bytes, host.resident_bytes())
        for sequence in sequences:
            report.tokens += len(sequence)
            report.learned_tokens += sum(token >= 0 for token in sequence[1:])
            self._ends.put(torch.tensor([report.tokens]))

    def _note(self, reason: str, place: str) -> None:
        self._note_counts[reason] += 1
        self._first_places.setdefault(reason, place)

    def _finish_report(self) -> None:
        report = self.report
        fates = {
            _CUT: f"truncated to {self.lengths.most:,} tokens",
            _SPELLED: "with special tokens spelled out, which are learned as text",
        }
        report.truncated = self._note_counts[_CUT]
        report.dropped = {reason: count for reason, count in self._note_counts.items() if reason not in fates}
        for reason, count in self._note_counts.items():
            fate = fates.get(reason, f"dropped, with {reason}")
            report.notes.append(f"{count:,} {fate}. The first is {self._first_places[reason]}.")
        if not report.examples:
            advice = "If the answers are in another column, name it with --columns completion=NAME."
            lines = [*report.notes, *([advice] if "no answer" in self._note_counts else [])]
            raise InputError(" ".join([f"{report.name} holds nothing to learn from.", *lines]))


def _items(data: Data, advance: Advance) -> Iterator[tuple[str, Example | TextFile]]:
    """Yields each example with its place. A plain text file is a single item."""
    for file in data.files():
        if file.kind == "text" and data.objective == "sft":
            yield str(file.path), file.text
        else:
            yield from ((example.place, example) for example in data.examples(file))
        advance(1)


def _hash(stored: Tensor) -> int:
    return xxhash.xxh3_64_intdigest(stored.numpy().tobytes())


def _pieces(text: str) -> Iterator[str]:
    return (text[start : start + PIECE_CHARS] for start in range(0, len(text), PIECE_CHARS))


def _stripped(pieces: Iterable[str]) -> Iterator[str]:
    """Strips whitespace from both ends of the text, since editors add and remove it."""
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
