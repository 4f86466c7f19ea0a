"""Text to tokens."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from snugfit.files.examples import Message
from snugfit.hf.skeleton import Config, quiet
from snugfit.spec.errors import InputError, summarize

Tokenizer = PreTrainedTokenizerBase

_WORD_GAP = re.compile(r"(?<=\w) (?=\w)")
_VOCABULARIES = ("tokenizer.json", "vocab*", "*.model", "*.tiktoken", "tekken.json", "tokenizer_config.json")


def load_tokenizer(folder: Path, config: Config, trust_remote_code: bool) -> Tokenizer | None:
    """None if the folder has none: transformers would make up an empty one."""
    if not any(any(folder.glob(pattern)) for pattern in _VOCABULARIES):
        return None
    try:
        with quiet():
            # Where mistral-common is installed, transformers would otherwise take its tokenizer, which has no template.
            tokenizer: Tokenizer = AutoTokenizer.from_pretrained(
                folder, config=config, trust_remote_code=trust_remote_code, mistral_format=False
            )
    except Exception as error:
        raise InputError(f"The tokenizer in {folder} cannot be loaded: {summarize(error)}") from error
    return tokenizer


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The text is not valid Unicode at character {error.start + 1:,}.") from error


def encode(tokenizer: Tokenizer, text: str, special_tokens: bool = True) -> list[int]:
    check_unicode(text)
    ids: list[int] = tokenizer(text, add_special_tokens=special_tokens, verbose=False)["input_ids"]
    return ids


def encode_long(tokenizer: Tokenizer, pieces: Iterable[str]) -> Iterator[list[int]]:
    """The tokens of a text, in runs. Tokenizing a long text at once takes a hundred times its size in memory."""
    held, lead = "", ""
    for piece in chain(pieces, [""]):
        gap = _WORD_GAP.search(piece)
        text, held = (held + piece[: gap.start()], piece[gap.start() :]) if gap else (held + piece, "")
        # The words before the cut go in again, since some tokenizers treat the start of a text specially.
        yield encode(tokenizer, lead + text, False)[len(encode(tokenizer, lead, False)) :]
        lead = text[-64:] if gap else ""


def encode_chat(tokenizer: Tokenizer, messages: list[Message]) -> list[int]:
    """Up to where the assistant speaks. A model without a chat template continues the plain text."""
    if not tokenizer.chat_template:
        return encode(tokenizer, "".join(message["content"] for message in messages))
    try:
        text: Any = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except (TemplateError, ValueError) as error:
        raise InputError(f"The model's chat template failed: {summarize(error)} --raw skips it.") from error
    return encode(tokenizer, text, special_tokens=False)


def leading_tokens(tokenizer: Tokenizer) -> list[int]:
    """What the tokenizer puts before any text, such as a beginning-of-sequence token."""
    bos = tokenizer.bos_token_id
    return [bos] if isinstance(bos, int) and encode(tokenizer, "a")[:1] == [bos] else []
