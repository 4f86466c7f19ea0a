"""The tokens that statistics are taken from."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import torch

from snugfit.files.text import PIECE_CHARS, TextFile
from snugfit.hf.source import Source
from snugfit.hf.tokenizer import Tokenizer, encode, leading_tokens
from snugfit.spec.errors import InputError
from snugfit.spec.progress import Progress
from snugfit.spec.settings import Recipe
from snugfit.spec.sizes import MIB, ceil_div

MAX_TEXT_BYTES = 16 * MIB
KEPT_PIECES = 64  # from all over a long file: many times what calibration can use
FEWEST_TOKENS = 64
BUILT_IN = Path(__file__).with_name("calibration.txt")
MORE_BUILT_IN = Path(__file__).with_name("calibration-more.txt")  # error feedback has far more to estimate

Windows = list[list[int]]


@dataclass(frozen=True)
class Calibration:
    name: str  # changes whenever the text does
    windows: Callable[[Source, Recipe, Progress], Windows]


def from_file(path: Path = BUILT_IN) -> Calibration:
    file = TextFile(path, MAX_TEXT_BYTES)
    step = ceil_div(sum(1 for _ in file.pieces()), KEPT_PIECES) or 1
    text = "".join(islice(file.pieces(), 0, None, step)).strip()
    if not text:
        raise InputError(f"{path} has no text to calibrate on.")
    digest = hashlib.sha256(text.encode() + (MORE_BUILT_IN.read_bytes() if path == BUILT_IN else b"")).hexdigest()[:16]
    return Calibration(f"{'built-in' if path == BUILT_IN else 'file'}:{digest}", partial(_windows, path, text))


def _windows(path: Path, text: str, source: Source, recipe: Recipe, progress: Progress) -> Windows:
    count, length = recipe.window_count, recipe.window_tokens(source.anatomy.max_context)
    vocab_size = source.anatomy.vocab_size
    tokenizer = source.tokenizer()
    if tokenizer is None:
        if path != BUILT_IN:
            raise InputError(f"{source.name} has no tokenizer, so it cannot be calibrated on {path}.")
        progress.note(f"{source.name} has no tokenizer, so it is calibrated on random tokens.")
        return torch.randint(vocab_size, (count, length), generator=torch.Generator().manual_seed(0)).tolist()
    if path == BUILT_IN and recipe.method == "best":
        text += "\n\n" + MORE_BUILT_IN.read_text(encoding="utf-8")
    lead = leading_tokens(tokenizer)
    runs = _spread(tokenizer, text, count, length - len(lead))
    windows = [[token for token in lead + run if token < vocab_size] for run in runs]
    found = sum(map(len, windows))
    if found < min(FEWEST_TOKENS, count * length):
        raise InputError(f"{path} gives only {found} tokens. Calibration needs at least {FEWEST_TOKENS}.")
    return [window for window in windows if len(window) > 1]


def _spread(tokenizer: Tokenizer, text: str, count: int, length: int) -> Windows:
    """Runs of `length` tokens from all over the text, without tokenizing all of a long one."""
    step = len(text) // count
    if step >= PIECE_CHARS // 4:
        starts = range(0, step * count, step)
        return [encode(tokenizer, text[at : at + min(step, PIECE_CHARS)], False)[:length] for at in starts]
    ids = encode(tokenizer, text, False)
    step = max(len(ids) // count, length)
    return [ids[start : start + length] for start in range(0, len(ids), step)][:count]
