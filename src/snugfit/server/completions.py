"""Writes answers as OpenAI's objects: one whole completion, or its chunks."""

import json
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

from snugfit.engine.call_formats import Call
from snugfit.engine.request import Reply
from snugfit.engine.sampler import Logprobs
from snugfit.server.dispatcher import Update
from snugfit.server.queries import Query

Json = dict[str, Any]
LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Completion:
    """Give it each update, through `chunks` or `add`, until it is `done`."""

    def __init__(self, query: Query, model: str, bytes_of: Callable[[int], bytes]) -> None:
        self._query, self._bytes_of, self._count = query, bytes_of, len(query.prompts) * query.n
        name = f"{'chatcmpl' if query.chat else 'cmpl'}-{secrets.token_hex(12)}"
        kind = "text_completion" if not query.chat else "chat.completion.chunk" if query.stream else "chat.completion"
        self._head = {"id": name, "object": kind, "created": int(time.time()), "model": model}
        self._replies: dict[int, Reply] = {}
        self._calls, self._offsets = Counter[int](), Counter[int]()  # so far, by answer

    @property
    def done(self) -> bool:
        return len(self._replies) == self._count

    def add(self, update: Update) -> None:
        if update.reply:
            self._replies[update.index] = update.reply

    def whole(self) -> Json:
        choices = []
        for index, reply in sorted(self._replies.items()):
            content = {"message": _message(reply)} if self._query.chat else {"text": reply.text}
            choices.append(self._choice(index, content, reply.logprobs, reply))
        return self._head | {"choices": choices, "usage": self._usage()}

    def opening(self) -> Iterator[Json]:
        for index in range(self._count * self._query.chat):
            yield self._chunk(self._choice(index, {"delta": {"role": "assistant", "content": ""}}, [], None))

    def chunks(self, update: Update) -> Iterator[Json]:
        index, logprobs, contents = update.index, update.logprobs, list(self._contents(update))
        nothing: Json = {"delta": {}} if self._query.chat else {"text": ""}
        for content in contents or [nothing] * bool(logprobs):
            yield self._chunk(self._choice(index, content, logprobs, None))
            logprobs = []
        self.add(update)
        if update.reply:
            yield self._chunk(self._choice(index, nothing, [], update.reply))
        if self.done and self._query.include_usage:
            yield self._head | {"choices": [], "usage": self._usage()}

    def _contents(self, update: Update) -> Iterator[Json]:
        for field, deltas in groupby(update.deltas, lambda delta: delta.field):
            values = [delta.value for delta in deltas]
            if field == "tool_call":
                first, self._calls[update.index] = self._calls[update.index], self._calls[update.index] + len(values)
                yield {"delta": {"tool_calls": [{"index": i} | _call(call) for i, call in enumerate(values, first)]}}
            elif field == "reasoning":
                yield {"delta": _reasoning("".join(values))}
            else:
                yield {"delta": {"content": "".join(values)}} if self._query.chat else {"text": "".join(values)}

    def _chunk(self, choice: Json) -> Json:
        return self._head | {"choices": [choice]} | ({"usage": None} if self._query.include_usage else {})

    def _choice(self, index: int, content: Json, logprobs: list[Logprobs], ended: Reply | None) -> Json:
        reason = ended and ("length" if ended.stop_reason != "eos" else "tool_calls" if ended.tool_calls else "stop")
        listed = self._logprobs(index, logprobs) if logprobs else None
        return {"index": index, **content, "logprobs": listed, "finish_reason": reason}

    def _logprobs(self, index: int, logprobs: list[Logprobs]) -> Json:
        chosen = [self._entry(each.token, each.logprob) for each in logprobs]
        tops = [[self._entry(*pair) for pair in each.top] for each in logprobs]
        if self._query.chat:
            return {"content": [entry | {"top_logprobs": top} for entry, top in zip(chosen, tops, strict=True)]}
        offsets = []
        for entry in chosen:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(entry["token"])
        return {
            "tokens": [entry["token"] for entry in chosen],
            "token_logprobs": [entry["logprob"] for entry in chosen],
            "top_logprobs": [{entry["token"]: entry["logprob"] for entry in reversed(top)} for top in tops],
            "text_offset": offsets,
        }

    def _entry(self, token: int, logprob: float) -> Json:
        data = self._bytes_of(token)
        return {"token": data.decode(errors="replace"), "logprob": max(LEAST_LOGPROB, logprob), "bytes": [*data]}

    def _usage(self) -> Json:
        """A prompt counts once, however many answers it has."""
        firsts = [self._replies[index] for index in range(0, self._count, self._query.n)]
        prompt, answers = sum(r.prompt_tokens for r in firsts), sum(len(r.token_ids) for r in self._replies.values())
        counts = {"prompt_tokens": prompt, "completion_tokens": answers, "total_tokens": prompt + answers}
        return counts | {"prompt_tokens_details": {"cached_tokens": sum(reply.cached_tokens for reply in firsts)}}


def _message(reply: Reply) -> Json:
    message: Json = {"role": "assistant", "content": reply.text or (None if reply.tool_calls else "")}
    message |= _reasoning(reply.reasoning) if reply.reasoning else {}
    return message | ({"tool_calls": [*map(_call, reply.tool_calls)]} if reply.tool_calls else {})


def _reasoning(text: str) -> Json:
    """Clients know it by either name."""
    return {"reasoning_content": text, "reasoning": text}


def _call(call: Call) -> Json:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": {"name": call["function"]["name"], "arguments": arguments}}
