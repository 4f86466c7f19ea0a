"""`snugfit.Engine`: text in, text out, for many requests at once."""

import os
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from snugfit.data.chat_template import Tools, tokenizer_stops
from snugfit.engine.answer import Answer
from snugfit.engine.answer_parser import AnswerParser
from snugfit.engine.detokenizer import Detokenizer
from snugfit.engine.grammar import answer_grammar
from snugfit.engine.image_parts import image_message
from snugfit.engine.load import EngineParts, engine_parts, load_model
from snugfit.engine.logit_rules import LogitRules
from snugfit.engine.prompts import Prompt, check_tokens, conversation, encode_prompt, fit_chat
from snugfit.engine.request import Reply, Request
from snugfit.engine.sampler import Sampler
from snugfit.engine.sequence import Sequence as TokenSequence
from snugfit.modeling.generation_config import stop_strings, stop_tokens
from snugfit.modeling.skeleton import Model
from snugfit.modeling.tokenizer import encode
from snugfit.spec.declarations import LOAD, check_keywords, options_of
from snugfit.spec.errors import InputError
from snugfit.spec.options import parse_options, parse_sampling
from snugfit.spec.plan import Plan
from snugfit.spec.progress import QUIET, Progress, check_listener
from snugfit.spec.settings import Sampling

ENDING_TOKENS = 64

Given = str | Sequence[Mapping[str, Any]] | Sequence[int]  # a user's message, a conversation, or token ids


class Engine:
    """Answers prompts with continuous batching and prefix caching. Any thread may call it.

    `model` is a name or folder, with `load`'s keywords, or a model that `load` returned. Up to `batch` sequences run
    at once, and the others wait their turn.

    Every method takes the sampling keywords of docs/python.md, such as `max_new_tokens`, `temperature` and
    `json_schema`. What is left out comes from the model's generation config. `raw` skips the chat template.
    `image` is a path, bytes or an image of Pillow's, or a list of them.
    """

    def __init__(self, model: str | os.PathLike[str] | Model, *, progress: Progress = QUIET, **options: Any) -> None:
        check_keywords(options_of(LOAD), options)
        check_listener(progress)
        if isinstance(model, nn.Module) and options:
            raise InputError(f"The model is loaded already, so {', '.join(options)} cannot be given.")
        fit = replace(parse_options(**options), constrained=True, offers_vision=True)
        loaded = model if isinstance(model, nn.Module) else load_model(model, fit, progress)
        self._parts: EngineParts = engine_parts(loaded)
        self.model, self.tokenizer = loaded, self._parts.format.tokenizer
        self._tokenizer_stops = tokenizer_stops(self.tokenizer)
        with self._parts.encoding.lock:
            self._lead = encode(self.tokenizer, "a", special_tokens=False)

    @property
    def plan(self) -> Plan:
        plan: Plan = vars(self.model)["snugfit_plan"]
        return plan

    @property
    def parses_calls(self) -> bool:
        """Whether it knows how the model writes tool calls. Otherwise they stay in the text."""
        return bool(self._parts.format.calls or self._parts.format.response_template)

    def chat(
        self, messages: Given, *, image: Any = None, tools: Tools = None, raw: bool = False, **sampling: Any
    ) -> Reply:
        """The next answer of a conversation. If the context is full, the oldest turns are dropped, with a warning."""
        return self.submit(messages, image=image, tools=tools, raw=raw, **sampling).result()

    def stream(
        self, messages: Given, *, image: Any = None, tools: Tools = None, raw: bool = False, **sampling: Any
    ) -> Iterator[str]:
        """As `chat`, but gives the text in pieces. Leaving the loop early cancels the request."""
        return iter(self.submit(messages, image=image, tools=tools, raw=raw, **sampling))

    def submit(
        self, messages: Given, *, image: Any = None, tools: Tools = None, raw: bool = False, **sampling: Any
    ) -> Request:
        """As `chat`, but returns at once. Iterate over the request, or call its `result()` or `cancel()`."""
        settings = parse_sampling(**sampling)
        if image is not None:
            if not isinstance(messages, str):
                raise InputError(
                    "`image` goes with one user's message. In a conversation, make it a part of a content."
                )
            messages = [image_message(messages, image)]
        return self.start(self.encode(messages, tools, raw, settings, chat=True), settings)

    def generate(
        self, prompts: Iterable[Given], *, tools: Tools = None, raw: bool = False, **sampling: Any
    ) -> list[Reply]:
        """An answer to each prompt, in order. All are checked before the first is answered."""
        if isinstance(prompts, str):
            raise InputError("generate takes a list of prompts. For one prompt, use chat.")
        settings = parse_sampling(**sampling)
        return list(self.replies(seeded([self.encode(each, tools, raw, settings) for each in prompts], settings)))

    def reset_prefix_cache(self) -> None:
        """Needed only after a change to the model that the engine cannot see, such as a write through `.data`."""
        with self._parts.core.guard.lock:
            self._parts.core.pool.forget_tokens()

    def encode(self, prompt: Given, tools: Tools, raw: bool, sampling: Sampling, chat: bool = False) -> Prompt:
        """Only a `chat` may lose its oldest turns."""
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt  # token ids in a tensor or an array
        if not isinstance(prompt, str | list | tuple):
            raise InputError(f"A prompt is text, a list of messages or a list of token ids, not {prompt!r:.60}.")
        if not isinstance(prompt, str) and all(type(each) is int for each in prompt):
            if tools:
                raise InputError("Tools need the chat template, so they cannot be given with token ids.")
            return Prompt(check_tokens(list(prompt), self.plan))
        messages, tools = conversation(prompt, tools, "The prompt", files=not self.plan.workload.served)
        with self._parts.encoding.lock:
            if chat:
                return fit_chat(self._parts.format, messages, raw, self.plan, tools, sampling)[1]
            return encode_prompt(self._parts.format, messages, raw, self.plan, tools, sampling)

    def rules(self, prompt: Prompt, sampling: Sampling) -> LogitRules | None:
        """Raises InputError if they cannot be followed."""
        size = self.plan.anatomy.vocab_size
        if outside := [token for token, _ in sampling.logit_bias if token >= size]:
            raise InputError(f"logit_bias has token {outside[0]:,}, but the model has only {size:,}.")
        if grammar := answer_grammar(self._parts.format, self._ending(prompt), prompt.tools, sampling):
            return LogitRules(sampling, self._parts.constraints(self._stops).new(grammar))
        return LogitRules(sampling, None) if LogitRules.shifts(sampling) else None

    def start(self, prompt: Prompt, sampling: Sampling) -> Request:
        """Queues a prompt that `encode` gave."""
        model, core, context, rules = (
            self.model,
            self._parts.core,
            self.plan.workload.context,
            self.rules(prompt, sampling),
        )
        length = min(len(prompt.ids) + (sampling.max_new_tokens or context), context)
        seed = self._parts.next_seed() if sampling.seed is None else sampling.seed
        limits = {"eos_token_id": None if sampling.ignore_eos else self._stops or None, "max_length": length}
        sampler = Sampler.of(model, core.guard.sampler, sampling, seed, prompt.ids, **limits)
        sampler.rules, sampler.top_logprobs, answer = rules, sampling.logprobs, self._answer(prompt, sampling)
        request = Request(
            core, TokenSequence(prompt.ids[:], length, sampler, answer.add), answer, sampling.max_new_tokens
        )
        core.submit(request.sequence)
        return request

    def step(self) -> None:
        """One forward pass for the requests that have started, for a caller that does not wait for any one of them."""
        with self._parts.core.guard.lock:
            self._parts.core.step()

    def replies(self, prompts: Iterable[tuple[Prompt, Sampling]]) -> Iterator[Reply]:
        """In order, as soon as each is ready. Prompts are read only as the batch gets room for them."""
        core, batch, rest, requests = self._parts.core, self.plan.workload.batch, iter(prompts), deque[Request]()

        def hungry() -> bool:
            return more and sum(not each.sequence.done for each in requests) < 2 * batch

        try:
            more = True
            while more or requests:
                while hungry():
                    more = (prompt := next(rest, None)) is not None
                    requests.extend([self.start(*prompt)] if prompt else [])
                while requests and requests[0].sequence.done:
                    yield requests.popleft().result()
                if requests:
                    core.run_until(requests[0].sequence, hungry)
        finally:
            for request in requests:
                request.cancel()

    @property
    def _stops(self) -> list[int]:
        return stop_tokens(self.model, self._tokenizer_stops)

    def _ending(self, prompt: Prompt) -> str | None:
        """The text with which a conversation invites its answer."""
        return str(self.tokenizer.decode(prompt.ids[-ENDING_TOKENS:])) if prompt.chat else None

    def _answer(self, prompt: Prompt, sampling: Sampling) -> Answer:
        tokenizer, form, usual, ending = self.tokenizer, self._parts.format, self._stops, self._ending(prompt)
        stops, strings = ([], []) if sampling.ignore_eos else (usual, stop_strings(self.model))
        hidden = {*usual, tokenizer.bos_token_id, tokenizer.pad_token_id}
        parser = (
            AnswerParser(form, ending, prompt.tools) if ending and AnswerParser.is_needed(form, prompt.tools) else None
        )
        controls, lead = form.controls if parser else None, () if prompt.chat else self._lead
        text = partial(Detokenizer, tokenizer, stops, strings, hidden, controls=controls, lead=lead)
        return Answer(text, parser, sampling.parallel_tool_calls, sampling.stop)


def seeded(prompts: Iterable[Prompt], sampling: Sampling) -> Iterator[tuple[Prompt, Sampling]]:
    """Each prompt gets the seed, as it would alone. Its repeats get the next seeds, so that their answers differ."""
    seen: Counter[int] = Counter()
    for prompt in prompts:
        if sampling.seed is None:
            yield prompt, sampling
            continue
        yield prompt, replace(sampling, seed=(sampling.seed + seen[key := hash(tuple(prompt.ids))]) % 2**63)
        seen[key] += 1
