"""Messages as a prompt's tokens, within the planned context."""

import warnings
from bisect import bisect_left
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from typing import Any

from snugfit.data.chat_template import Tools
from snugfit.data.messages import Message, as_tools, linked
from snugfit.data.special_tokens import unmarked
from snugfit.engine.chat_format import ChatFormat
from snugfit.engine.image_parts import with_images
from snugfit.engine.schemas import check_tools
from snugfit.io.text import PIECE_CHARS
from snugfit.modeling.tokenizer import Tokenizer, encode, encode_long
from snugfit.runners.guard import check_prompt
from snugfit.spec.errors import InputError
from snugfit.spec.plan import Plan
from snugfit.spec.settings import Sampling

MAX_PROMPT_CHARS = 2**21
ANSWER_SHARE = 4  # old turns are dropped until a quarter of the context is free
_NO_TEMPLATE = {
    True: "Tools need the chat template, which --raw skips.",
    False: "The model has no chat template, so it cannot be given tools.",
}


class TooLongError(InputError):
    """The prompt leaves no room to answer."""


@dataclass(frozen=True)
class Prompt:
    """Tokens that have been checked, and what their answer is parsed by."""

    ids: list[int]
    chat: bool = False  # they have been through the chat template
    tools: Tools = None  # that the answer may call


def conversation(messages: Any, tools: Any, place: str, files: bool = True) -> tuple[list[Message], Tools]:
    """From a user's message or a list of messages, as a caller gave them. With `files`, an image may be a path."""
    found = (
        [{"role": "user", "content": messages}] if isinstance(messages, str) else with_images(messages, place, files)
    )
    listed = as_tools(tools, place) if tools else None
    return linked(found, listed), listed


def encode_prompt(
    form: ChatFormat, messages: list[Message], raw: bool, plan: Plan, tools: Tools, sampling: Sampling
) -> Prompt:
    """A model without a chat template continues the plain text."""
    tools, tokenizer = _callable(tools, sampling), form.tokenizer
    _check_chars(text := "".join(message["content"] for message in messages))
    pictures = [picture for message in messages for picture in message.get("images", ())]
    if raw or not tokenizer.chat_template:
        if pictures:
            raise InputError("Images need a chat template, which places them.")
        if tools:
            raise InputError(_NO_TEMPLATE[raw])
        _count_in_pieces(tokenizer, text, raw, plan)
        return Prompt(check_tokens(encode(tokenizer, text, raw=raw), plan))
    _count_in_pieces(tokenizer, text, False, plan)
    _check_chars(whole := form.prompt_text(messages, tools, sampling))
    if len(whole) > len(text) + PIECE_CHARS:  # tools, calls and reasoning
        _count_in_pieces(tokenizer, unmarked(whole), True, plan)
    if not pictures:
        return Prompt(check_tokens(form.special.encode(whole), plan), True, tools)
    ids = form.image_encoder().tokens(whole, pictures, form.special.encode, partial(_check_length, plan=plan))
    return Prompt(check_tokens(ids, plan), True, tools)


def _callable(tools: Tools, sampling: Sampling) -> Tools:
    check_tools(tools or [])
    names, choice = [tool["function"]["name"] for tool in tools or ()], sampling.tool_choice
    if choice == "required" and not names:
        raise InputError("tool_choice is required, but there are no tools.")
    if isinstance(choice, tuple) and choice[0] not in names:
        raise InputError(f"tool_choice names {choice[0][:60]!r}, which is not among the tools.")
    return None if choice == "none" else tools


def _check_chars(text: str) -> None:
    if len(text) > MAX_PROMPT_CHARS:
        raise TooLongError(f"The prompt is longer than the {MAX_PROMPT_CHARS:,} characters that snugfit reads.")


def _count_in_pieces(tokenizer: Tokenizer, text: str, raw: bool, plan: Plan) -> None:
    """So that a prompt too long to run costs no memory."""
    pieces = (text[start : start + PIECE_CHARS] for start in range(0, len(text), PIECE_CHARS))
    for tokens in accumulate(map(len, encode_long(tokenizer, pieces, raw))) if len(text) > PIECE_CHARS else ():
        _check_length(tokens, plan)


def check_tokens(ids: list[int], plan: Plan) -> list[int]:
    if not ids:
        raise InputError("The prompt is empty.")
    if wrong := [token for token in (min(ids), max(ids)) if not 0 <= token < plan.anatomy.vocab_size]:
        raise InputError(f"The prompt has token {wrong[0]:,}, but the model has only {plan.anatomy.vocab_size:,}.")
    _check_length(len(ids), plan)
    return ids


def fit_chat(
    form: ChatFormat, messages: list[Message], raw: bool, plan: Plan, tools: Tools, sampling: Sampling
) -> tuple[list[Message], Prompt]:
    """Drops the oldest turns until there is room to answer. System messages and the last turn always stay."""
    context, starts = plan.workload.context, [i for i, each in enumerate(messages) if each["role"] == "user"]
    most = context - min(sampling.max_new_tokens or context, context // ANSWER_SHARE)
    firsts = [0, *starts[1:]]

    @cache
    def attempt(first: int) -> tuple[list[Message], Prompt]:
        kept = [each for index, each in enumerate(messages) if index >= first or each["role"] == "system"]
        return kept, encode_prompt(form, kept, raw, plan, tools, sampling)

    def fits(first: int) -> bool:
        try:
            return len(attempt(first)[1].ids) <= most
        except TooLongError:
            return False

    first = 0 if len(firsts) == 1 or fits(0) else firsts[bisect_left(firsts[:-1], True, key=fits)]
    fitted = attempt(first)
    if first:
        warnings.warn(f"The context of {context:,} tokens is full, so the oldest turns are forgotten.", stacklevel=1)
    return fitted


def _check_length(tokens: int, plan: Plan) -> None:
    try:
        check_prompt(tokens, plan)
    except InputError as error:
        raise TooLongError(str(error)) from None
