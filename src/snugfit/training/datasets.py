"""A run's training and held-out data: opening them, turning them into tokens, and showing those."""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import groupby
from math import inf
from pathlib import Path
from typing import Any

from snugfit.data.examples import Data, DataOptions
from snugfit.data.locate import open_data
from snugfit.data.loss_masks import Marker
from snugfit.formats.stored.model_cache import cache_root
from snugfit.io.spill import Spill
from snugfit.modeling.generation_config import configured_stops
from snugfit.modeling.source import Source
from snugfit.spec.options import Options
from snugfit.spec.progress import Progress
from snugfit.spec.settings import MAX_CONTEXT
from snugfit.training.sample import Spellings
from snugfit.training.tokens import DataReport, Lengths, TokenizedData


@dataclass(frozen=True)
class Datasets:
    train: Data
    held_out: Data | None
    raw: bool  # the chat template is not used


@dataclass(frozen=True)
class Preview:
    """One example as the model sees it."""

    pieces: tuple[tuple[str, bool], ...]  # runs of text, each with whether it is learned
    avoided: bool = False  # the answer is a rejected or a bad one

    @property
    def text(self) -> str:
        return "".join(text for text, _ in self.pieces)

    @property
    def learned(self) -> list[str]:
        return [text for text, learned in self.pieces if learned]

    def to_dict(self) -> dict[str, Any]:
        return {"text": self.text, "learned": self.learned} | ({"avoided": True} if self.avoided else {})


def open_datasets(
    data: str | os.PathLike[str],
    eval_data: str | os.PathLike[str] | None,
    options: DataOptions,
    raw: bool,
    progress: Progress,
) -> Datasets:
    options = replace(options, learning=True)
    train = open_data(data, options, progress=progress)
    options = replace(options, objective=train.objective)
    held_out = None if eval_data is None else open_data(eval_data, options, ("validation", "test"), progress)
    return Datasets(train.without(held_out) if held_out else train, held_out, raw)


@contextmanager
def tokenized(
    datasets: Datasets,
    source: Source,
    fit: Options,
    started: datetime,
    folder: Path,
    progress: Progress,
    most: float = inf,
    spells: bool = False,
) -> Iterator[tuple[TokenizedData, TokenizedData | None]]:
    """The training and held-out tokens, in working files in `folder`. A template that prints a date gets `started`.

    If it `spells`, the training tokens get their `spellings`.
    """

    def read_both(stack: ExitStack) -> tuple[TokenizedData, TokenizedData | None]:
        """The tokenizer is freed on return, since the memory plan does not count it."""
        anatomy, tokenizer = source.anatomy, source.require_tokenizer()
        marker = Marker(tokenizer, datasets.raw, started, configured_stops(source.origin))
        longest = fit.context or anatomy.max_context or MAX_CONTEXT
        lengths = Lengths(fit.workload(anatomy).context, longest, cutting=fit.context is not None)

        def read(data: Data, unseen: set[int], count: float) -> TokenizedData:
            spills = stack.enter_context(Spill(folder)), stack.enter_context(Spill(folder))
            tokens = TokenizedData(data, spills, anatomy.vocab_size, lengths, unseen)
            with progress.task(f"Reading {data.name}", data.file_count) as advance:
                tokens.fill(tokenizer, marker, advance, count)
            _announce(tokens.report, progress, whole=count == inf)
            return tokens

        held_out = read(datasets.held_out, set(), inf) if datasets.held_out else None
        train = read(datasets.train, {*held_out.hashes()} if held_out else set(), most)
        train.spellings = Spellings(tokenizer) if spells else None
        return train, held_out

    with ExitStack() as stack:
        yield read_both(stack)


def preview(
    datasets: Datasets, source: Source, fit: Options, count: int, progress: Progress
) -> tuple[list[Preview], DataReport]:
    """The first `count` examples, in the files' order. The rest are not read."""
    with tokenized(datasets, source, fit, datetime.now(), cache_root(), progress, count) as (data, _):
        tokenizer, previews = source.require_tokenizer(), []
        shown_examples = range(min(count, len(data)))
        for index, side, example in ((i, *each) for i in shown_examples for each in enumerate(data.sequences(i))):
            ids, pieces, shown, stop = example.ids.tolist(), list[tuple[str, bool]](), "", 0
            for learned, run in groupby([False, *example.learned.tolist()[1:]]):  # nothing predicts the first token
                stop += len([*run])
                text = str(tokenizer.decode(ids[:stop], clean_up_tokenization_spaces=False))
                text = text.rstrip("\ufffd") if stop < len(ids) else text  # the next token completes a character
                pieces, shown = [*pieces, (text[len(shown) :], learned)], text
            avoided = side > 0 or (bool(data.good) and not data.good[index])
            previews.append(Preview(tuple(pieces), avoided))
        return previews, data.report


def _announce(report: DataReport, progress: Progress, whole: bool) -> None:
    columns = f" from the columns {', '.join(report.columns)}" if report.columns else ""
    progress.note(
        f"{report.name}: {'' if whole else 'the first '}{report.examples:,} examples{columns}, the longest of "
        f"{report.longest:,} tokens. {report.learned_tokens:,} of their {report.tokens:,} tokens count in the loss."
    )
    if report.objective != "sft":
        progress.note(f"These are preferences, and the objective is {report.objective.upper()}.")
    for note in report.notes:
        warnings.warn(note, stacklevel=1)
