"""A run's training and held-out data: opening them, and turning them into tokens."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from snugfit.files.examples import Data
from snugfit.files.spill import Spill
from snugfit.hf.answers import Marker
from snugfit.hf.datasets import open_data
from snugfit.hf.source import Source
from snugfit.runtime.chat import require_tokenizer
from snugfit.spec.fit import Fit
from snugfit.spec.progress import Progress
from snugfit.training.tokens import TokenizedData


@dataclass(frozen=True)
class Datasets:
    train: Data
    held_out: Data | None
    raw: bool  # the chat template is not used


def open_datasets(
    data: str | os.PathLike[str],
    eval_data: str | os.PathLike[str] | None,
    columns: str | Mapping[str, str] | None,
    raw: bool,
    progress: Progress,
) -> Datasets:
    train = open_data(data, columns, progress=progress)
    held_out = None if eval_data is None else open_data(eval_data, columns, ("validation", "test"), progress)
    return Datasets(train.without(held_out) if held_out else train, held_out, raw)


@contextmanager
def tokenized(
    datasets: Datasets, source: Source, fit: Fit, started: datetime, folder: Path, progress: Progress
) -> Iterator[tuple[TokenizedData, TokenizedData | None]]:
    """The training and held-out tokens, in working files in `folder`. A template that prints a date gets `started`."""
    with ExitStack() as stack:
        anatomy, tokenizer = source.anatomy, require_tokenizer(source)

        def read(data: Data) -> TokenizedData:
            spills = stack.enter_context(Spill(folder)), stack.enter_context(Spill(folder))
            tokens = TokenizedData(data.name, spills, anatomy.vocab_size, fit.workload(anatomy).context)
            with progress.task(f"Reading {data.name}", data.file_count) as advance:
                tokens.fill(data, tokenizer, Marker(tokenizer, datasets.raw, started), advance)
            report = tokens.report
            columns = f" from the columns {', '.join(report.columns)}" if report.columns else ""
            progress.note(
                f"{data.name}: {report.examples:,} examples{columns}, the longest of {report.longest:,} tokens. "
                f"{report.learned_tokens:,} of their {report.tokens:,} tokens count in the loss."
            )
            for note in report.notes:
                progress.note(note)
            return tokens

        both = read(datasets.train), read(datasets.held_out) if datasets.held_out else None
        tokenizer = None  # type: ignore[assignment]  # the plan does not count it
        yield both
