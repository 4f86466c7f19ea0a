"""`snugfit run`'s chat: a conversation's history, and the engine that answers it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from snugfit.data.messages import IMAGE, Message
from snugfit.data.special_tokens import any_of
from snugfit.distributed.controller import Controller
from snugfit.engine.chat_format import ChatFormat
from snugfit.engine.load import engine_parts
from snugfit.engine.prompts import ANSWER_SHARE, TooLongError, encode_prompt, fit_chat
from snugfit.engine.ranks import start_engine
from snugfit.engine.request import Reply, Request
from snugfit.loading.growth import grown
from snugfit.loading.planning import Planned
from snugfit.modeling.tokenizer import Tokenizer
from snugfit.spec.errors import InputError
from snugfit.spec.settings import Sampling
from snugfit.system.host import release_memory

if TYPE_CHECKING:
    from snugfit.vision.pictures import Picture


class Conversation:
    """Its `planned` has the context that it needs. `load` it before it answers."""

    def __init__(
        self,
        planned: Planned,
        sampling: Sampling,
        raw: bool,
        system: str | None,
        prompt: str | None,
        images: Sequence["Picture"] = (),
    ) -> None:
        """`prompt`, if it is the only one, is checked before any weights are fetched. The first gets the `images`."""
        if planned.plan.mesh.dp > 1:
            raise InputError(
                "Replicas share the prompts of an --input file. For one prompt or a chat, use --tp or --pp."
            )
        self.system, self._sampling, self._raw = system, sampling, raw
        self._images = [*images]
        self.turns: list[Message] = []  # all of them, whether the context still holds them or not
        self._forgotten = 0  # of the first turns
        self._tokenizer: Tokenizer | None = planned.source.require_tokenizer()
        self.planned = grown(planned) if prompt is None else self._with_room_for(prompt, planned)

    def load(self, controller: Controller) -> None:
        if self.planned.plan.quantize_peak_bytes or self.planned.draft:
            self._tokenizer = None  # calibration and the draft's check load their own, and the plan counts one
            release_memory(collect=True)
        self.controller, self._engine = controller, start_engine(controller, self.planned, self._tokenizer)
        self.plan, self._format = self._engine.plan, engine_parts(self._engine.model).format

    @property
    def messages(self) -> list[Message]:
        return self._with_system(self.turns)

    def replace(self, messages: list[Message]) -> None:
        """The system prompt is that of `messages`, if they start with one."""
        first = bool(messages) and messages[0]["role"] == "system"
        self.system, self.turns, self._forgotten = messages[0]["content"] if first else None, messages[first:], 0

    def ask(self, text: str, after: int | None = None) -> Request:
        """Starts the answer to `text`, which follows all turns or the first `after`. `keep` adds the two."""
        images = self._images if after is None else self.turns[after].get("images")
        seen = {"content": IMAGE * len(images) + text.replace(IMAGE, ""), "images": images} if images else {}
        turns = [*self.turns[:after], {"role": "user", "content": text} | seen]
        known = turns[min(self._forgotten, len(turns) - 1) :]
        fitted, prompt = fit_chat(self._format, self._with_system(known), self._raw, self.plan, None, self._sampling)
        self._asked = turns, len(turns) - len(fitted) + bool(self.system)
        # With a fixed seed, another try would give the same answer.
        sampling = self._sampling if after is None else replace(self._sampling, seed=None)
        return self._engine.start(prompt, sampling)

    def keep(self, reply: Reply) -> None:
        (turns, self._forgotten), self._images = self._asked, []
        self.turns = [*turns, reply.to_message() | {"content": self._said(reply)}]

    def _with_system(self, turns: list[Message]) -> list[Message]:
        return [{"role": "system", "content": self.system}, *turns] if self.system else turns

    def _with_room_for(self, text: str, planned: Planned) -> Planned:
        """A single prompt grows the context only as far as it needs."""
        assert self._tokenizer is not None
        form, messages = ChatFormat(self._tokenizer), self._with_system([{"role": "user", "content": text}])

        def wanted(within: Planned) -> int:
            tokens = len(encode_prompt(form, messages, self._raw, within.plan, None, self._sampling).ids)
            tokens += len(self._images) * vision.tokens if (vision := within.plan.workload.vision) else 0
            return tokens + (self._sampling.max_new_tokens or planned.plan.workload.context // ANSWER_SHARE)

        with suppress(TooLongError):
            return grown(planned, enough=wanted(planned))
        return grown(planned, enough=wanted(grown(planned)))

    def _said(self, reply: Reply) -> str:
        """An answer as later turns see it. Special tokens of an unknown kind may set thoughts apart in it."""
        special, ids = self._format.special, reply.token_ids[: -1 if reply.stop_reason == "eos" else None]
        generated = any_of([special.text_of(token) for token in special.ids.intersection(ids)])
        parts = [reply.text] if self._raw else generated.split(reply.text)
        return next((part for part in reversed(parts) if part.strip()), "")
