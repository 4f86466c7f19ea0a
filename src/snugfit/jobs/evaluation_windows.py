"""Cuts a text into the runs of tokens that a model is evaluated on."""

from array import array
from collections.abc import Sequence

from snugfit.io.text import TextFile
from snugfit.modeling.source import Source
from snugfit.modeling.tokenizer import Tokenizer, encode, encode_long, leading_tokens
from snugfit.spec.errors import InputError
from snugfit.system import host

Window = Sequence[int]  # of tokens. One that is given, and not predicted, has its bits inverted. So may the first.


def shared_tokenizer(source: Source, reference: Source | None, sample: str) -> Tokenizer:
    """The model's, if the reference's gives the same tokens. The two are loaded in turn."""
    expected = (encode(reference.require_tokenizer(), sample), reference.anatomy.vocab_size) if reference else None
    host.release_memory(collect=True)
    tokenizer = source.require_tokenizer()
    if reference and expected != (encode(tokenizer, sample), source.anatomy.vocab_size):
        raise InputError(f"{source.name} and {reference.name} have different vocabularies, so they cannot be compared.")
    return tokenizer


def text_windows(
    source: Source, reference: Source | None, text: TextFile, context: int, most: int | None
) -> list[Window]:
    """The text in runs of `context` tokens. The first token of each is given, and the others are predicted."""
    tokenizer = shared_tokenizer(source, reference, next(text.pieces(), ""))
    ids = array("i")
    for run in encode_long(tokenizer, text.pieces()):
        ids.extend(run)
        if most and len(ids) >= most:
            break
    del ids[most or len(ids) :]
    lead = array("i", leading_tokens(tokenizer))
    if max(ids, default=0) >= source.anatomy.vocab_size:
        raise InputError(
            f"The tokenizer gives token {max(ids):,}, but the model has only {source.anatomy.vocab_size:,}."
        )
    step = context - len(lead)
    windows: list[Window] = [
        window for start in range(0, len(ids), step) if len(window := lead + ids[start : start + step]) > 1
    ]
    if not windows:
        raise InputError("The text is too short to evaluate: it needs at least two tokens.")
    return windows
