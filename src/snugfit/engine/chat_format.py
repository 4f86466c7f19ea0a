"""A chat template, with how its model writes reasoning and tool calls. Trial conversations show that."""

import json
import re
from copy import deepcopy
from functools import cached_property
from typing import TYPE_CHECKING, Any

from snugfit.data.chat_template import ChatTemplate, Tools
from snugfit.data.messages import Message, linked
from snugfit.data.special_tokens import any_of, cut_apart
from snugfit.engine.call_formats import CALL_FORMATS, REASONING_FORMATS, CallFormat, ReasoningFormat
from snugfit.loading.planning import Planned
from snugfit.modeling.tokenizer import Tokenizer
from snugfit.spec.errors import InputError
from snugfit.spec.settings import Sampling

if TYPE_CHECKING:
    from snugfit.vision.encoder import ImageEncoder

NOT_PLANNED = "The plan has no room for images. Give --vision, or vision=True, to plan for them."
_ARGUMENTS = {"trialkey": "trialvalue"}
_PARAMETERS = {"type": "object", "properties": {"trialkey": {"type": "string", "description": "Trial."}}}
_TOOLS = [{"type": "function", "function": {"name": "trialtool", "description": "Trial.", "parameters": _PARAMETERS}}]
_CALL = {"type": "function", "function": {"name": "trialtool", "arguments": _ARGUMENTS}}
_THINKING_SWITCHES = ("enable_thinking", "thinking")


class ChatFormat(ChatTemplate):
    def __init__(self, tokenizer: Tokenizer, planned: Planned | None = None) -> None:
        """It reads images if `planned` is for them."""
        super().__init__(tokenizer)
        self._planned = planned
        self._encoder: ImageEncoder | None = None

    def image_encoder(self) -> "ImageEncoder":
        from snugfit.vision.encoder import ImageEncoder

        if self._planned is None or (vision := (workload := self._planned.plan.workload).vision) is None:
            raise InputError((self._planned and self._planned.blindness) or NOT_PLANNED)
        self._encoder = self._encoder or ImageEncoder(self._planned.source, self.tokenizer, vision, workload.context)
        return self._encoder

    def prompt_text(self, messages: list[Message], tools: Tools, sampling: Sampling) -> str:
        """Ends with the generation prompt, and has the escape marks of `SpecialTokens`."""
        prepared, listed = self.prepare([*map(self._without_markers, messages)], tools, answered=False)
        if any(message.get("tool_calls") for message in prepared) and _ARGUMENTS["trialkey"] not in self._trial_call:
            prepared = [*map(self._with_written_calls, prepared)]
        text = self.render(prepared, listed, generation_prompt=True, **self._variables(sampling))
        self.check_context(text, prepared, listed)
        return self._without_thinking(text) if sampling.thinking is False else text

    @property
    def response_template(self) -> dict[str, Any] | None:
        """The model's own description of its answers, for transformers' parser."""
        return getattr(self.tokenizer, "response_template", None)

    @cached_property
    def calls(self) -> CallFormat | None:
        trial = "".join(self._trial_call.split())
        exact = (each for each in CALL_FORMATS.values() if "".join(each.write([_CALL]).split()) in trial)
        # A template that writes calls has a sign around them. One that drops them may only describe them.
        described = trial if _ARGUMENTS["trialkey"] in trial else self._sources
        signed = (each for each in CALL_FORMATS.values() if each.sign and each.sign in described)
        found = next(exact, None) or next(signed, None)
        return None if found is CALL_FORMATS["Hermes"] and described is trial and '"name"' not in trial else found

    @cached_property
    def reasoning(self) -> ReasoningFormat | None:
        written = (each for each in REASONING_FORMATS if each.opening.strip() in self._sources)
        tokens = (each for each in REASONING_FORMATS if each.opening in self.special.added.values())
        return next(written, None) or next(tokens, None)

    @cached_property
    def controls(self) -> dict[int, str]:
        """The tokens that give an answer its structure. The same text in ordinary tokens means nothing."""
        markers = self._sources + repr((self.calls, self.reasoning))
        added = self.special.added.items()
        return {token: text for token, text in added if text.strip() and (token in self.special.ids or text in markers)}

    @cached_property
    def control_pattern(self) -> re.Pattern[str]:
        """Its one group is the whole match."""
        return re.compile(f"({any_of([*self.controls.values()]).pattern})")

    def is_thinking(self, ending: str) -> bool | None:
        """Whether a prompt with that ending has opened the reasoning, or closed it. None if it leaves that open."""
        if self.reasoning is None:
            return False
        if ending.rstrip().endswith(self.reasoning.answer_opening or self.reasoning.closing):
            return False
        return ending.rstrip().endswith(self.reasoning.opening.rstrip()) or None

    @cached_property
    def _sources(self) -> str:
        template = self.tokenizer.chat_template or ""
        return "".join(template.values()) if isinstance(template, dict) else str(template)

    @cached_property
    def _trial_call(self) -> str:
        """What the template writes after a question, for an answer that is a call."""
        messages = [{"role": "user", "content": "Trialuser"}, {"role": "assistant", "content": ""}]
        messages = linked([messages[0], messages[1] | {"tool_calls": [deepcopy(_CALL)]}], _TOOLS)
        return self._trial(*self.prepare(messages, _TOOLS, answered=True)).rpartition("Trialuser")[2]

    @cached_property
    def _plain_markers(self) -> re.Pattern[str]:
        """Added tokens that the template writes and that are not marked special, as DeepSeek's roles are not."""
        added = self.special.added.items()
        return any_of([t for n, t in added if n not in self.special.ids and len(t) > 1 and t in self._sources])

    def _without_markers(self, message: Message) -> Message:
        """A system prompt or an earlier answer may spell those, as it does to describe or make a tool call."""
        if message["role"] not in ("user", "tool"):
            return message
        return message | {"content": cut_apart(message["content"], self._plain_markers)}

    def _with_written_calls(self, message: Message) -> Message:
        """For a template that drops an earlier answer's calls."""
        if not (calls := message.get("tool_calls")):
            return message
        if self.calls is None:
            raise InputError("The model's chat template has no place for tool calls.")
        functions = [call["function"] for call in calls]
        parsed = [
            f | {"arguments": json.loads(f["arguments"])} if isinstance(f["arguments"], str) else f for f in functions
        ]
        text = self.calls.write([{"function": function} for function in parsed])
        return message | {"content": "\n".join(filter(None, (message["content"], text)))}

    def _variables(self, sampling: Sampling) -> dict[str, Any]:
        variables: dict[str, Any] = (
            {} if sampling.thinking is None else dict.fromkeys(_THINKING_SWITCHES, sampling.thinking)
        )
        if sampling.reasoning_effort is None:
            return variables
        if "reasoning_effort" not in self._sources:
            raise InputError("The model's chat template has no reasoning_effort.")
        return variables | {"reasoning_effort": sampling.reasoning_effort}

    def _without_thinking(self, text: str) -> str:
        """Where the template has no switch, the prompt ends the reasoning before it starts."""
        form, thinking = self.reasoning, self.is_thinking(text)
        if form is None or thinking is False or not (thinking or form.opening.strip() in self._sources):
            return text
        if thinking is None and _THINKING_SWITCHES[0] in self._sources:
            return text
        return text + (form.answer_opening or form.opening * (not thinking) + form.closing + "\n\n")
