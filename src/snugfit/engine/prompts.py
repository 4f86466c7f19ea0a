"""Messages as a prompt's tokens, within the planned context."""

import warnings
from bisect import bisect_left
from functools import cache
from itertools import accumulate

from snugfit.data.chat_template import ChatTemplate, Tools
from snugfit.data.messages import Message
from snugfit.io.text import PIECE_CHARS
from snugfit.modeling.tokenizer import encode, encode_long
from snugfit.runners.guard import check_prompt
from snugfit.spec.errors import InputError
from snugfit.spec.plan import Plan

MAX_PROMPT_CHARS = 2**21
ANSWER_SHARE = 4  # old turns are dropped until a quarter of the context is free


class TooLongError(InputError):
    """The prompt leaves no room to answer."""


def encode_prompt(
    template: ChatTemplate, messages: list[Message], raw: bool, plan: Plan, tools: Tools = None
) -> list[int]:
    text = "".join(message["content"] for message in messages)
    if len(text) > MAX_PROMPT_CHARS:
        raise TooLongError(f"The prompt is longer than the {MAX_PROMPT_CHARS:,} characters that snugfit reads.")
    if len(text) > PIECE_CHARS:  # counted in pieces first, so that a prompt too long to run costs no memory
        pieces = (text[start : start + PIECE_CHARS] for start in range(0, len(text), PIECE_CHARS))
        for tokens in accumulate(map(len, encode_long(template.tokenizer, pieces, raw))):
            _check_length(tokens, plan)
    if raw and tools:
        raise InputError("Tools need the chat template, which --raw skips.")
    return check_tokens(
        encode(template.tokenizer, text, raw=True) if raw else template.encode_prompt(messages, tools), plan
    )


def check_tokens(ids: list[int], plan: Plan) -> list[int]:
    if not ids:
        raise InputError("The prompt is empty.")
    if wrong := [token for token in (min(ids), max(ids)) if not 0 <= token < plan.anatomy.vocab_size]:
        raise InputError(f"The prompt has token {wrong[0]:,}, but the model has only {plan.anatomy.vocab_size:,}.")
    _check_length(len(ids), plan)
    return ids


def fit_chat(
    template: ChatTemplate, messages: list[Message], raw: bool, plan: Plan, tools: Tools, max_new_tokens: int | None
) -> tuple[list[Message], list[int]]:
    """Drops the oldest turns until there is room to answer. System messages and the last turn always stay."""
    context, starts = plan.workload.context, [i for i, each in enumerate(messages) if each["role"] == "user"]
    most = context - min(max_new_tokens or context, context // ANSWER_SHARE)
    firsts = [0, *starts[1:]]

    @cache
    def attempt(first: int) -> tuple[list[Message], list[int]]:
        kept = [each for index, each in enumerate(messages) if index >= first or each["role"] == "system"]
        return kept, encode_prompt(template, kept, raw, plan, tools)

    def fits(first: int) -> bool:
        try:
            return len(attempt(first)[1]) <= most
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
