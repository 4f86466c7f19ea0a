"""`snugfit.Engine`: text in, text out, for many requests at once."""

import os
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from snugfit.data.chat_template import Tools, tokenizer_stops
from snugfit.data.messages import Message, as_messages, as_tools, linked
from snugfit.engine.detokenizer import Detokenizer
from snugfit.engine.load import EngineParts, engine_parts, load_model
from snugfit.engine.prompts import check_tokens, encode_prompt, fit_chat
from snugfit.engine.request import Reply, Request
from snugfit.engine.sampler import Sampler
from snugfit.engine.sequence import Sequence as TokenSequence
from snugfit.modeling.generation_config import stop_strings, stop_tokens
from snugfit.modeling.skeleton import Model
from snugfit.spec.declarations import LOAD, check_keywords, options_of
from snugfit.spec.errors import InputError
from snugfit.spec.options import parse_options, parse_sampling
from snugfit.spec.plan import Plan
from snugfit.spec.progress import QUIET, Progress, check_listener
from snugfit.spec.settings import Sampling

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]  # a user's message, a conversation, or token ids


class Engine:
    """Answers prompts with continuous batching and prefix caching. Any thread may call it.

    `model` is a name or folder, with `load`'s keywords, or a model that `load` returned. Up to `batch` sequences run
    at once, and the others wait their turn.

    Every method takes these sampling keywords: `max_new_tokens`, `temperature`, `top_p`, `seed`, `stop` and
    `ignore_eos`. What is left out comes from the model's generation config. `raw` skips the chat template.
    """

    def __init__(self, model: str | os.PathLike[str] | Model, *, progress: Progress = QUIET, **options: Any) -> None:
        check_keywords(options_of(LOAD), options)
        check_listener(progress)
        if isinstance(model, nn.Module) and options:
            raise InputError(f"The model is loaded already, so {', '.join(options)} cannot be given.")
        loaded = model if isinstance(model, nn.Module) else load_model(model, parse_options(**options), progress)
        self._parts: EngineParts = engine_parts(loaded)
        self.model, self.tokenizer = loaded, self._parts.template.tokenizer
        self._tokenizer_stops = tokenizer_stops(self.tokenizer)

    @property
    def plan(self) -> Plan:
        plan: Plan = vars(self.model)["snugfit_plan"]
        return plan

    def chat(self, messages: Prompt, *, tools: Tools = None, raw: bool = False, **sampling: Any) -> Reply:
        """The next answer of a conversation. If the context is full, the oldest turns are dropped, with a warning."""
        return self.submit(messages, tools=tools, raw=raw, **sampling).result()

    def stream(self, messages: Prompt, *, tools: Tools = None, raw: bool = False, **sampling: Any) -> Iterator[str]:
        """As `chat`, but gives the text in pieces. Leaving the loop early cancels the request."""
        return iter(self.submit(messages, tools=tools, raw=raw, **sampling))

    def submit(self, messages: Prompt, *, tools: Tools = None, raw: bool = False, **sampling: Any) -> Request:
        """As `chat`, but returns at once. Iterate over the request, or call its `result()` or `cancel()`."""
        settings = parse_sampling(**sampling)
        return self.start(self._encode(messages, tools, raw, settings), settings)

    def generate(
        self, prompts: Iterable[Prompt], *, tools: Tools = None, raw: bool = False, **sampling: Any
    ) -> list[Reply]:
        """An answer to each prompt, in order. All are checked before the first is answered."""
        if isinstance(prompts, str):
            raise InputError("generate takes a list of prompts. For one prompt, use chat.")
        settings = parse_sampling(**sampling)
        return list(self.replies(seeded([self._encode(each, tools, raw, None) for each in prompts], settings)))

    def reset_prefix_cache(self) -> None:
        """Needed only after a change to the model that the engine cannot see, such as a write through `.data`."""
        with self._parts.core.guard.lock:
            self._parts.core.pool.forget_tokens()

    def start(self, prompt: list[int], sampling: Sampling) -> Request:
        """Queues a prompt whose tokens have been checked."""
        model, tokenizer, context, pieces = self.model, self.tokenizer, self.plan.workload.context, deque[str]()
        usual = stop_tokens(model, self._tokenizer_stops)
        stops, strings = ([], []) if sampling.ignore_eos else (usual, stop_strings(model))
        hidden = {*usual, tokenizer.bos_token_id, tokenizer.pad_token_id}
        text = Detokenizer(tokenizer, stops, [*strings, *sampling.stop], hidden, pieces.append)
        length = min(len(prompt) + (sampling.max_new_tokens or context), context)
        seed = self._parts.next_seed() if sampling.seed is None else sampling.seed
        graphs = self._parts.core.guard.sampler
        sampler = Sampler.of(model, graphs, sampling, seed, prompt, eos_token_id=stops or None, max_length=length)
        sequence = TokenSequence(prompt[:], length, sampler, text.add)
        request = Request(self._parts.core, sequence, text, pieces, sampling.max_new_tokens)
        self._parts.core.submit(sequence)
        return request

    def replies(self, prompts: Iterable[tuple[list[int], Sampling]]) -> Iterator[Reply]:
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

    def _encode(self, prompt: Prompt, tools: Tools, raw: bool, chat: Sampling | None) -> list[int]:
        """Only a `chat` may lose its oldest turns."""
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt  # token ids in a tensor or an array
        if not isinstance(prompt, str | list | tuple):
            raise InputError(f"A prompt is text, a list of messages or a list of token ids, not {prompt!r:.60}.")
        if not isinstance(prompt, str) and all(type(each) is int for each in prompt):
            return check_tokens(list(prompt), self.plan)
        messages: list[Message] = (
            [{"role": "user", "content": prompt}]
            if isinstance(prompt, str)
            else as_messages(list(prompt), "The prompt")
        )
        tools = as_tools(tools, "The prompt") if tools else None
        messages = linked(messages, tools)
        with self._parts.encoding.lock:
            template = self._parts.template
            if chat is None:
                return encode_prompt(template, messages, raw, self.plan, tools)
            return fit_chat(template, messages, raw, self.plan, tools, chat.max_new_tokens)[1]


def seeded(prompts: Iterable[list[int]], sampling: Sampling) -> Iterator[tuple[list[int], Sampling]]:
    """Each prompt gets the seed, as it would alone. Its repeats get the next seeds, so that their answers differ."""
    seen: Counter[int] = Counter()
    for prompt in prompts:
        if sampling.seed is None:
            yield prompt, sampling
            continue
        yield prompt, replace(sampling, seed=(sampling.seed + seen[key := hash(tuple(prompt))]) % 2**63)
        seen[key] += 1
