"""Calibration data: the windows of tokens that activation statistics are taken from."""

import hashlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby, islice
from pathlib import Path

import torch

from snugfit.data.examples import Data
from snugfit.io.text import PIECE_CHARS
from snugfit.modeling.source import Source
from snugfit.modeling.tokenizer import Tokenizer, encode, leading_tokens
from snugfit.spec.errors import InputError
from snugfit.spec.progress import Progress
from snugfit.spec.settings import Recipe
from snugfit.spec.sizes import ceil_div

KEPT_PIECES = 64  # from all over a long file: many times what calibration can use
FEWEST_TOKENS = 64
BUILT_IN = Path(__file__).with_name("calibration.txt")
MORE_BUILT_IN = Path(__file__).with_name("calibration-more.txt")  # for GPTQ, which has far more to estimate

Windows = list[list[int]]


@dataclass(frozen=True)
class Calibration:
    name: str  # changes whenever the text does
    windows: Callable[[Source, Recipe, Progress], Windows]


@cache
def built_in() -> Calibration:
    text, more = BUILT_IN.read_text(encoding="utf-8").strip(), MORE_BUILT_IN.read_text(encoding="utf-8")

    def windows(source: Source, recipe: Recipe, progress: Progress) -> Windows:
        return _windows(None, f"{text}\n\n{more}" if recipe.method == "best" else text, source, recipe, progress)

    return Calibration(f"built-in:{hashlib.sha256((text + more).encode()).hexdigest()[:16]}", windows)


def given(name: str, windows: Windows) -> Calibration:
    return Calibration(name, partial(_same, windows))


def batches(windows: Windows, size: int) -> list[Windows]:
    """Runs of at most `size` windows of equal length, in order."""
    runs = (list(run) for _, run in groupby(windows, len))
    return [run[start : start + size] for run in runs for start in range(0, len(run), size)]


def _same(windows: Windows, *_: object) -> Windows:
    return windows


def from_data(data: Data) -> Calibration:
    step = ceil_div(sum(map(len, _pieces(data))), KEPT_PIECES * PIECE_CHARS) or 1
    text = "".join(islice(_pieces(data), 0, None, step)).strip()
    if not text:
        raise InputError(f"{data.name} has no text to calibrate on.")
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
    return Calibration(f"file:{digest}", partial(_windows, data.name, text))


def _pieces(data: Data) -> Iterator[str]:
    for file in data.files():
        if file.kind == "text":
            yield from file.text.pieces()
            continue
        for example in data.examples(file):
            text = (example.text or "\n".join(message["content"] for message in example.messages)) + "\n\n"
            yield from (text[start : start + PIECE_CHARS] for start in range(0, len(text), PIECE_CHARS))


def _windows(path: str | None, text: str, source: Source, recipe: Recipe, progress: Progress) -> Windows:
    count, length = recipe.window_count, recipe.window_tokens(source.anatomy.max_context)
    vocab_size = source.anatomy.vocab_size
    tokenizer = source.tokenizer()
    if tokenizer is None:
        if path is not None:
            raise InputError(f"{source.name} has no tokenizer, so it cannot be calibrated on {path}.")
        warnings.warn(f"{source.name} has no tokenizer, so it is calibrated on random tokens.", stacklevel=1)
        return torch.randint(vocab_size, (count, length), generator=torch.Generator().manual_seed(0)).tolist()
    lead = leading_tokens(tokenizer)
    runs = _sample_evenly(tokenizer, text, count, length - len(lead))
    windows = [[token for token in lead + run if token < vocab_size] for run in runs]
    found = sum(map(len, windows))
    if found < min(FEWEST_TOKENS, count * length):
        raise InputError(f"{path or BUILT_IN} gives only {found} tokens. Calibration needs at least {FEWEST_TOKENS}.")
    return [window for window in windows if len(window) > 1]


def _sample_evenly(tokenizer: Tokenizer, text: str, count: int, length: int) -> Windows:
    """Runs of `length` tokens from all over the text, without tokenizing all of a long one."""
    step = len(text) // count
    if step >= PIECE_CHARS // 4:
        starts = range(0, step * count, step)
        return [encode(tokenizer, text[at : at + min(step, PIECE_CHARS)], False)[:length] for at in starts]
    ids = encode(tokenizer, text, False)
    step = max(len(ids) // count, length)
    return [ids[start : start + length] for start in range(0, len(ids), step)][:count]
