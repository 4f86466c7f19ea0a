"""`snugfit run`'s chat: a conversation's history, and the engine that answers it."""

from collections.abc import Callable

from snugfit.data.chat_template import ChatTemplate
from snugfit.data.messages import Message
from snugfit.distributed.controller import Controller
from snugfit.engine.load import engine_parts
from snugfit.engine.prompts import encode_prompt, fit_chat
from snugfit.engine.ranks import start_engine
from snugfit.engine.request import Reply
from snugfit.loading.planning import Planned
from snugfit.modeling.tokenizer import Tokenizer
from snugfit.spec.errors import InputError
from snugfit.spec.settings import Sampling
from snugfit.system.host import release_memory


class Conversation:
    """`prompt`, if it is known already, is checked before any weights are fetched."""

    def __init__(
        self,
        controller: Controller,
        planned: Planned,
        sampling: Sampling,
        raw: bool,
        system: str | None,
        prompt: str | None,
    ) -> None:
        if planned.plan.mesh.dp > 1:
            raise InputError(
                "Replicas share the prompts of an --input file. For one prompt or a chat, use --tp or --pp."
            )
        self.controller, self._sampling, self._raw = controller, sampling, raw
        self._messages: list[Message] = [{"role": "system", "content": system}] if system else []
        tokenizer: Tokenizer | None = planned.source.require_tokenizer(planned.plan.workload.adapter)
        if tokenizer is not None and prompt is not None:
            encode_prompt(ChatTemplate(tokenizer), self._with(prompt), raw, planned.plan)
        if planned.plan.quantize_peak_bytes or planned.draft:
            tokenizer = None  # calibration and the draft's check load their own, and the plan counts one
            release_memory(collect=True)
        self._engine = start_engine(controller, planned, tokenizer)
        self.plan, self._template = self._engine.plan, engine_parts(self._engine.model).template

    def reply(self, text: str, on_text: Callable[[str], None]) -> Reply:
        """If it raises, the conversation stays as it was."""
        most = self._sampling.max_new_tokens
        messages, prompt = fit_chat(self._template, self._with(text), self._raw, self.plan, None, most)
        request = self._engine.start(prompt, self._sampling)
        try:
            for piece in request:
                on_text(piece)
        finally:
            request.cancel()
        reply = request.result()
        self._messages = [*messages, {"role": "assistant", "content": self._said(reply.text)}]
        return reply

    def _with(self, text: str) -> list[Message]:
        return [*self._messages, {"role": "user", "content": text}]

    def _said(self, text: str) -> str:
        """An answer as later turns see it. Special tokens set its thoughts apart, and templates drop those."""
        parts = [text] if self._raw else self._template.special.pattern.split(text)
        return next((part for part in reversed(parts) if part.strip()), "")
