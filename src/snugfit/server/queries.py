"""Reads the body of a request for completions. What would change the answer and is not supported is refused."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from snugfit.engine.engine import Engine
from snugfit.engine.prompts import Prompt, TooLongError
from snugfit.engine.schemas import LENIENT
from snugfit.planner.text_memory import (
    ANSWER_TOKEN_BYTES,
    WAITING_TOKEN_BYTES,
    answer_bytes,
    text_body_bytes,
    waiting_bytes,
)
from snugfit.runners.image_tokens import ImageToken
from snugfit.server.errors import ApiError
from snugfit.spec.checks import check_choice, check_count
from snugfit.spec.errors import InputError
from snugfit.spec.json_limits import MAX_VALUES, check_nesting
from snugfit.spec.options import parse_sampling
from snugfit.spec.settings import Sampling
from snugfit.spec.sizes import KIB, format_size

MAX_CHOICES = 128
REQUEST_BYTES, VALUE_BYTES, LOGPROB_BYTES = 16 * KIB, 128, 640  # in memory: a request, a JSON value, a token's entry

_DATA_URL = re.compile(rb'"(?:url|image_url|image)"\s*:\s*"data:[^"]*')
_NUMBER = (int, float)
_SAMPLING = {
    **dict.fromkeys(("temperature", "top_p", "min_p"), _NUMBER),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "repetition_penalty"), _NUMBER),
    "top_k": (int,),
    "seed": (int,),
    "stop": (str, list),
    "logit_bias": (dict,),
    "ignore_eos": (bool,),
}
_CHAT_SAMPLING = {"tool_choice": (str, dict), "parallel_tool_calls": (bool,)}
# These change nothing in an answer. One model is served, whatever a request calls it.
_IDLE: tuple[str, ...] = (
    "model",
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prediction",
    "cache_prompt",
)
_IDLE += ("prompt_cache_key", "prompt_cache_retention")
_NEUTRAL = {"echo": False, "best_of": 1, "suffix": "", "modalities": ["text"], "verbosity": "medium", "functions": []}


@dataclass(frozen=True)
class Query:
    chat: bool
    prompts: list[Prompt]
    sampling: Sampling
    n: int  # answers to each prompt
    stream: bool
    include_usage: bool
    waiting_bytes: int  # that it holds from now on
    answer_bytes: int  # and at most, once it runs

    def choices(self) -> Iterator[tuple[Prompt, Sampling]]:
        """A prompt's later answers get the next seeds."""
        seed = self.sampling.seed
        for prompt in self.prompts:
            for index in range(self.n):
                yield prompt, replace(self.sampling, seed=None if seed is None else (seed + index) % 2**63)


class _Fields:
    """A JSON object whose fields are taken one by one. A null is the same as none."""

    def __init__(self, given: dict[str, Any], prefix: str = "") -> None:
        self._left, self._prefix = {key: value for key, value in given.items() if value is not None}, prefix

    def take(self, name: str, *kinds: type, default: Any = None) -> Any:
        if type(value := self._left.pop(name, None)) not in (*kinds, type(None)):
            raise ApiError(400, f"{self._prefix}{name} cannot be {json.dumps(value):.60}.", self._prefix + name)
        return default if value is None else value

    def part(self, name: str) -> "_Fields":
        return _Fields(self.take(name, dict, default={}), f"{self._prefix}{name}.")

    def finish(self, idle: tuple[str, ...] = (), neutral: dict[str, Any] | None = None) -> None:
        for name, value in self._left.items():
            if name not in idle and (neutral or {}).get(name) != value:
                name = (self._prefix + name)[:80]
                raise ApiError(400, f"The parameter {name} is not supported.", name, "unsupported_parameter")


def read_query(engine: Engine, body: bytes, chat: bool) -> Query:
    """Everything that can be wrong with it shows here, before it waits."""
    workload = engine.plan.workload
    if workload.vision and len(body) - sum(url.end() - url.start() for url in _DATA_URL.finditer(body)) > (
        most := text_body_bytes(workload)
    ):
        raise ApiError(
            413, f"Apart from images, the body is larger than the {format_size(most)} that the server reads."
        )
    fields = _Fields(_parsed(body, MAX_VALUES + workload.context))
    given = fields.take("messages", list) if chat else fields.take("prompt", str, list)
    tools, sampling = fields.take("tools", list) if chat else None, _sampling(fields, chat)
    n, stream = fields.take("n", int, default=1), fields.take("stream", bool, default=False)
    include_usage = fields.part("stream_options").take("include_usage", bool, default=False)
    fields.finish(_IDLE, _NEUTRAL)
    name = "messages" if chat else "prompt"
    if not given or (chat and not all(isinstance(message, dict) for message in given)):
        raise ApiError(400, f"{name} must be {'a list of objects' if chat else 'text or tokens'}, and not empty.", name)
    if chat:  # a client that joins a stream's chunks makes an empty answer null
        given = [each | {"content": ""} if _is_empty_answer(each) else each for each in given]
    listed = [given] if chat or isinstance(given, str) or type(given[0]) is int else given
    with _blaming("n"):
        check_count("n, times the count of prompts,", n * len(listed), 1, MAX_CHOICES)
    prompts, held = [], REQUEST_BYTES + _json_bytes([tools, vars(sampling)])
    for each in listed:
        prompts.append(_prompt(engine, each, tools, sampling, chat))
        if (held := held + _prompt_bytes(prompts[-1])) > waiting_bytes(workload):
            raise ApiError(400, "The request needs more memory than the plan has for one. Send less at a time.", name)
    if prompts[0].tools and not engine.parses_calls:
        raise ApiError(400, "snugfit does not know how this model writes tool calls.", "tools", "unsupported_parameter")
    with _blaming("logit_bias" if sampling.logit_bias else "response_format" if sampling.json_schema else "tools"):
        engine.rules(prompts[0], sampling)
    sampling, answers = _within_memory(engine, prompts, sampling, n)
    return Query(chat, prompts, sampling, n, stream, include_usage, held, answers)


def _is_empty_answer(message: dict[str, Any]) -> bool:
    return message.get("role") == "assistant" and message.get("content", "") is None


def _parsed(body: bytes, most_values: int) -> dict[str, Any]:
    def refuse(constant: str) -> None:
        raise ValueError(f"it has {constant}")

    try:
        check_nesting(text := body.decode("utf-8-sig"), "The body", most_values)
        content = json.loads(text, parse_constant=refuse)
    except InputError:
        raise
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise ApiError(400, "The body must be a JSON object.")
    return content


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise ApiError(400, str(error), param) from error


def _sampling(fields: _Fields, chat: bool) -> Sampling:
    """Each setting is checked alone, so that its error can name it."""
    kinds = _SAMPLING | (_CHAT_SAMPLING if chat else {})
    found = {name: (name, fields.take(name, *each)) for name, each in kinds.items()}
    found |= {name: ("max_new_tokens", fields.take(name, int)) for name in ("max_tokens", "max_completion_tokens")}
    found["response_format"] = "json_schema", _schema(fields.part("response_format"))
    found |= _chat_settings(fields) if chat else {"logprobs": ("logprobs", fields.take("logprobs", int))}
    settings: dict[str, Any] = {}
    for param, (name, value) in found.items():
        if value is not None:
            with _blaming(param):
                parse_sampling(**(own := {name: _as_ours(name, value)}))
            settings |= own
    return parse_sampling(**settings)


def _as_ours(name: str, value: Any) -> Any:
    """Values that other servers take for the same meaning."""
    if name == "seed":
        return value % 2**63
    same = {("top_k", -1): 0, ("top_p", 0): 1e-9, ("stop", ""): None, ("max_new_tokens", -1): None}
    return value if isinstance(value, list | dict) else same.get((name, value), value)


def _schema(fields: _Fields) -> Any:
    kind, own = fields.take("type", str, default="text"), fields.part("json_schema")
    schema, strict = own.take("schema", dict), own.take("strict", bool, default=True)
    own.finish(("name", "description"))
    fields.finish()
    with _blaming("response_format"):
        check_choice("response_format.type", kind, ("text", "json_object", "json_schema"))
        if (kind == "json_schema") != (schema is not None):
            raise InputError("response_format takes json_schema.schema with the type json_schema, and with no other.")
    return {"type": "object"} if kind == "json_object" else schema if strict or schema is None else schema | LENIENT


def _chat_settings(fields: _Fields) -> dict[str, tuple[str, Any]]:
    """By parameter: a sampling keyword and its value. Of the template's variables only these may be set."""
    wanted, top = fields.take("logprobs", bool), fields.take("top_logprobs", int, default=0)
    if top and not wanted:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
    variables = fields.part("chat_template_kwargs")
    thinking = variables.take("enable_thinking", bool, default=variables.take("thinking", bool))
    effort = fields.take("reasoning_effort", str, default=variables.take("reasoning_effort", str))
    variables.finish()
    return {
        "top_logprobs": ("logprobs", top if wanted else None),
        "chat_template_kwargs": ("thinking", thinking),
        "reasoning_effort": ("thinking", False) if effort == "none" else ("reasoning_effort", effort),
    }


def _prompt(engine: Engine, given: Any, tools: Any, sampling: Sampling, chat: bool) -> Prompt:
    name = "messages" if chat else "prompt"
    if not (chat or isinstance(given, str) or (isinstance(given, list) and all(type(each) is int for each in given))):
        raise ApiError(400, "prompt must be text, a list of tokens, or a list of either.", name)
    with _blaming(name):
        try:
            return engine.encode(given, tools, not chat, sampling)
        except TooLongError as error:  # clients know it by these first words
            message = f"This model's maximum context length is {engine.plan.workload.context} tokens. {error}"
            raise ApiError(400, message, name, "context_length_exceeded") from error


def _prompt_bytes(prompt: Prompt) -> int:
    images = {token.key[0]: token.rows.nbytes for token in prompt.ids if isinstance(token, ImageToken)}
    return WAITING_TOKEN_BYTES * len(prompt.ids) + sum(images.values())


def _json_bytes(value: Any) -> int:
    return 4 * len(text := json.dumps(value, ensure_ascii=False)) + VALUE_BYTES * sum(map(text.count, ",[{"))


def _within_memory(engine: Engine, prompts: list[Prompt], sampling: Sampling, n: int) -> tuple[Sampling, int]:
    """And the most that its answers take. Answers of no stated length get what there is room for."""
    workload = engine.plan.workload
    tokens = n * sum(min(workload.context - len(p.ids), sampling.max_new_tokens or workload.context) for p in prompts)
    each = ANSWER_TOKEN_BYTES + (0 if sampling.logprobs is None else LOGPROB_BYTES * (sampling.logprobs + 1))
    if tokens * each > answer_bytes(workload):
        most = answer_bytes(workload) // (each * n * len(prompts))
        if sampling.max_new_tokens is None:
            return replace(sampling, max_new_tokens=most), answer_bytes(workload)
        message = f"The plan has no memory for such long answers with this n and logprobs. Set max_tokens to {most}."
        raise ApiError(400, message, "max_tokens")
    return sampling, tokens * each
