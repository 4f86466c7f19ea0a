"""Prompts and answers, with a conversation's history and its cache."""

import secrets
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import Any

from snugfit.data.chat_template import ChatTemplate, Tools
from snugfit.data.messages import Message
from snugfit.distributed.controller import Controller, Worker
from snugfit.distributed.remote_calls import remote
from snugfit.engine.generate import Reply, seed_sampling
from snugfit.io.text import PIECE_CHARS
from snugfit.loading.assembly import Loaded, prepare
from snugfit.loading.launch import start_ranks
from snugfit.loading.planning import Planned
from snugfit.modeling.kv_cache import keep_prefix, shared_length
from snugfit.modeling.tokenizer import Tokenizer, encode, encode_long
from snugfit.runners.guard import check_prompt
from snugfit.spec.errors import InputError
from snugfit.spec.plan import Plan
from snugfit.spec.progress import Progress
from snugfit.spec.settings import Sampling
from snugfit.system.host import release_memory

MAX_PROMPT_CHARS = 2**21
ANSWER_SHARE = 4  # old turns are dropped until a quarter of the context is free


class _PromptError(InputError):
    """Every rank finds it, before any has begun to answer."""


def encode_prompt(
    template: ChatTemplate, messages: list[Message], raw: bool, plan: Plan, tools: Tools = None, whole: bool = False
) -> list[int]:
    """Unless the `whole` conversation is new, all but its last message are known to be of a safe length."""
    text = "".join(message["content"] for message in (messages if whole else messages[-1:]))
    if len(text) > MAX_PROMPT_CHARS:
        raise InputError(f"The prompt is longer than the {MAX_PROMPT_CHARS:,} characters that snugfit reads.")
    if len(text) > PIECE_CHARS:  # counted in pieces first, so that a prompt too long to run costs no memory
        pieces = (text[start : start + PIECE_CHARS] for start in range(0, len(text), PIECE_CHARS))
        for tokens in accumulate(map(len, encode_long(template.tokenizer, pieces, raw))):
            check_prompt(tokens, plan)
    if raw and tools:
        raise InputError("Tools need the chat template, which --raw skips.")
    plain = "".join(message["content"] for message in messages)
    ids = encode(template.tokenizer, plain, raw=True) if raw else template.encode_prompt(messages, tools)
    if not ids:
        raise InputError("The prompt is empty.")
    if max(ids) >= plan.anatomy.vocab_size:
        raise InputError(f"The tokenizer gives token {max(ids):,}, but the model has only {plan.anatomy.vocab_size:,}.")
    return ids


class Conversation:
    """A `Chat` on every rank. `prompt`, if it is known already, is checked before any weights are fetched."""

    def __init__(
        self, controller: Controller, planned: Planned, sampling: Sampling, raw: bool, prompt: str | None
    ) -> None:
        if planned.plan.mesh.dp > 1:
            raise InputError(
                "Replicas share the prompts of an --input file. For one prompt or a chat, use --tp or --pp."
            )
        tokenizer: Tokenizer | None = planned.source.require_tokenizer(planned.plan.workload.adapter)
        if tokenizer is not None and prompt is not None:
            ids = encode_prompt(ChatTemplate(tokenizer), [{"role": "user", "content": prompt}], raw, planned.plan)
            check_prompt(len(ids), planned.plan)
        if planned.plan.quantize_peak_bytes or planned.draft:
            tokenizer = None  # calibration and the draft's check load their own, and the plan counts one
            release_memory(collect=True)
        start_ranks(controller, planned.plan)
        controller.call(_open_chat, planned, alike(sampling, controller), raw, tokenizer=tokenizer)
        self.controller, self.plan = controller, controller.worker.work.plan

    def reply(self, text: str, on_text: Callable[[str], None]) -> Reply:
        return self.controller.call(_reply, text, shared=(_PromptError,), on_text=on_text)[0]


def alike(sampling: Sampling, controller: Controller) -> Sampling:
    """Every rank picks the tokens for itself, so all need the same random numbers."""
    return replace(sampling, seed=secrets.randbits(62)) if controller.size > 1 and sampling.seed is None else sampling


@remote
def _open_chat(
    worker: Worker, planned: Planned, sampling: Sampling, raw: bool, tokenizer: Tokenizer | None = None
) -> None:
    finish = prepare(planned, worker.progress, worker.groups)
    tokenizer = planned.source.require_tokenizer(planned.plan.workload.adapter) if tokenizer is None else tokenizer
    worker.work = Chat(finish(), tokenizer, sampling, raw, worker.progress)


@remote
def _reply(worker: Worker, text: str, on_text: Callable[[str], None] = lambda text: None) -> Reply:
    answer: Reply = worker.work.reply(text, on_text)
    return answer


class Chat:
    def __init__(self, loaded: Loaded, tokenizer: Tokenizer, sampling: Sampling, raw: bool, progress: Progress) -> None:
        self._loaded, self._tokenizer, self._sampling = loaded, tokenizer, sampling
        self._raw, self._progress, self._template = raw, progress, ChatTemplate(tokenizer)
        self._messages: list[Message] = []
        self._cache: Any = None
        self._cached: list[int] = []  # the tokens that the cache holds

    @property
    def plan(self) -> Plan:
        return self._loaded.whole

    def reply(self, text: str, on_text: Callable[[str], None]) -> Reply:
        """If it raises, the conversation stays as it was."""
        try:
            messages, prompt = self._fitted([*self._messages, {"role": "user", "content": text}])
            room = check_prompt(len(prompt), self._loaded.plan) - len(prompt)
        except InputError as error:
            raise _PromptError(str(error)) from error
        self._reuse_cache(prompt)
        seed_sampling(self._sampling)
        (answer,) = self._loaded.answer(self._tokenizer, [prompt], self._sampling, room, on_text, self._cache)
        self._messages = [*messages, {"role": "assistant", "content": self._said(answer.text)}]
        self._cached = [*prompt, *answer.token_ids[:-1]]
        return answer

    def _said(self, text: str) -> str:
        """An answer as later turns see it. Special tokens set its thoughts apart, and templates drop those."""
        parts = [text] if self._raw else self._template.special.pattern.split(text)
        return next((part for part in reversed(parts) if part.strip()), "")

    def _fitted(self, messages: list[Message]) -> tuple[list[Message], list[int]]:
        context = self._loaded.plan.workload.context
        most = context - min(self._sampling.max_new_tokens or context, context // ANSWER_SHARE)
        for first in range(0, len(messages), 2):
            prompt = encode_prompt(self._template, messages[first:], self._raw, self._loaded.plan)
            if len(prompt) <= most:
                break
        if first and len(prompt) < context:
            self._progress.note(f"The context of {context:,} tokens is full, so the oldest turns are forgotten.")
        return messages[first:], prompt

    def _reuse_cache(self, prompt: list[int]) -> None:
        cached, self._cached = self._cached, []
        shared = shared_length(cached, prompt) * self._loaded.guard.rope.alike(len(cached), len(prompt))
        if not shared or self._cache is None or not keep_prefix(self._cache, shared):
            self._cache = None  # frees the arena for the next one
            self._cache = self._loaded.guard.new_cache()
