"""Text to tokens."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase, TokenizersBackend
from transformers.convert_slow_tokenizer import bytes_to_unicode

from snugfit.io.text import read_json
from snugfit.modeling.skeleton import Config, quiet
from snugfit.spec.errors import InputError, summarize

Tokenizer = PreTrainedTokenizerBase

AS_WRITTEN = "snugfit_as_written"  # in tokenizer_config.json: for some families, AutoTokenizer would use its own rules

_WORD_GAP = re.compile(r"(?<=\w) (?=\w)")
_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}  # in byte-level BPE
_BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")
_PROCESSOR_FILES = ("chat_template.json", "processor_config.json")  # a multimodal model's template may be only there
_VOCABULARIES = ("tokenizer.json", "vocab*", "*.model", "*.tiktoken", "tekken.json", "tokenizer_config.json")


def load_tokenizer(folder: Path, config: Config, trust_remote_code: bool) -> Tokenizer | None:
    """None if the folder has none: transformers would make up an empty one."""
    if not any(any(folder.glob(pattern)) for pattern in _VOCABULARIES):
        return None
    try:
        with quiet():
            if (settings := folder / "tokenizer_config.json").is_file() and read_json(settings).get(AS_WRITTEN):
                return TokenizersBackend.from_pretrained(folder)  # type: ignore[no-any-return]
            # Where mistral-common is installed, transformers would otherwise take its tokenizer, which has no template.
            tokenizer: Tokenizer = AutoTokenizer.from_pretrained(
                folder, config=config, trust_remote_code=trust_remote_code, mistral_format=False
            )
    except Exception as error:
        raise InputError(f"The tokenizer in {folder} cannot be loaded: {summarize(error)}") from error
    for name in () if tokenizer.chat_template else _PROCESSOR_FILES:
        if (folder / name).is_file() and isinstance(
            template := read_json(folder / name).get("chat_template"), str | dict
        ):
            tokenizer.chat_template = template
            break
    return tokenizer


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The text is not valid Unicode at character {error.start + 1:,}.") from error


def encode(tokenizer: Tokenizer, text: str, special_tokens: bool = True, raw: bool = False) -> list[int]:
    """`special_tokens` adds those around any text. Those that the text spells stay text, unless it is `raw`."""
    check_unicode(text)
    found = tokenizer(text, add_special_tokens=special_tokens, split_special_tokens=not raw, verbose=False)
    return list(found["input_ids"])


def encode_long(tokenizer: Tokenizer, pieces: Iterable[str], raw: bool = False) -> Iterator[list[int]]:
    """The tokens of a text, in runs. Tokenizing a long text at once takes a hundred times its size in memory."""
    held, lead = "", ""
    for piece in chain(pieces, [""]):
        gap = _WORD_GAP.search(piece)
        text, held = (held + piece[: gap.start()], piece[gap.start() :]) if gap else (held + piece, "")
        # The words before the cut go in again, since some tokenizers treat the start of a text specially.
        yield encode(tokenizer, lead + text, False, raw)[len(encode(tokenizer, lead, False, raw)) :]
        lead = text[-64:] if gap else ""


def leading_tokens(tokenizer: Tokenizer) -> list[int]:
    """What the tokenizer puts before any text, such as a beginning-of-sequence token."""
    bos = tokenizer.bos_token_id
    return [bos] if isinstance(bos, int) and encode(tokenizer, "a")[:1] == [bos] else []


def token_bytes(tokenizer: Tokenizer) -> Callable[[int], bytes]:
    """A function that gives what a token adds to a text, which may be part of a character."""
    byte_level, added = tokenizer.tokenize(" a\n")[-1:] == ["\u010a"], tokenizer.get_added_vocab()

    def of(token: int) -> bytes:
        piece: Any = tokenizer.convert_ids_to_tokens(token) or ""
        if isinstance(piece, bytes) or piece in added:
            return piece if isinstance(piece, bytes) else str(piece).encode()
        if byte_level:
            return bytes(_BYTE_OF.get(letter, ord("?")) for letter in piece)
        return bytes.fromhex(piece[3:5]) if _BYTE_PIECE.fullmatch(piece) else piece.replace("\u2581", " ").encode()

    return of
