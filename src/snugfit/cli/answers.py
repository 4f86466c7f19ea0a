"""Shows a conversation's answers: the text on standard output, and the reasoning on standard error."""

import sys
from contextlib import ExitStack

from snugfit.cli import terminal
from snugfit.cli.summary import describe_peaks
from snugfit.engine.chat import Conversation
from snugfit.engine.request import Reply, Request
from snugfit.loading.launch import cluster_peaks
from snugfit.spec.plan import Plan


class Answers:
    def __init__(self, json: bool, markdown: bool) -> None:
        """Make it before the plan, which counts what it imports."""
        self._json, self._markdown = json, None
        if markdown and not json and sys.stdout.isatty():
            from snugfit.cli.markdown import streaming_markdown

            self._markdown = streaming_markdown

    def show(self, conversation: Conversation, request: Request) -> Reply:
        """As it streams. Then the conversation keeps it."""
        if not self._json:
            self._stream(request)
        reply, plan = request.result(), conversation.plan
        conversation.keep(reply)
        if self._json:
            show_json(reply, plan, cluster_peaks(conversation.controller, plan))
        if reply.stop_reason == "context":
            terminal.tell(f"The answer stops here because the context of {plan.workload.context:,} tokens is full.")
        return reply

    def describe(self, conversation: Conversation, reply: Reply) -> str:
        cached = f" ({reply.cached_tokens:,} cached)" * bool(reply.cached_tokens)
        drafted = f" {reply.accepted_tokens:,} of {reply.drafted_tokens:,} draft tokens were accepted."
        peaks = peak_line(cluster_peaks(conversation.controller, conversation.plan), conversation.plan)
        return (
            f"Prompt {reply.prompt_tokens:,} tokens{cached} at {reply.prefill_tokens_per_second:.1f}/s, "
            f"answer {len(reply.token_ids):,} at {reply.decode_tokens_per_second:.1f}/s."
            f"{drafted * bool(reply.drafted_tokens)} {peaks}"
        )

    def _stream(self, request: Request) -> None:
        thinking, write = False, None
        with ExitStack() as stack:
            stack.callback(request.cancel)
            for field, value in request.deltas():
                if field == "reasoning" and write is None:
                    terminal.whisper(value)
                    thinking = True
                elif field == "text":
                    if write is None:
                        terminal.whisper("\n\n" * thinking)
                        write = stack.enter_context(self._markdown()) if self._markdown else terminal.write
                    write(value)
        if write is None:
            terminal.whisper("\n" * thinking)
        if not self._markdown:
            terminal.show("")


def show_json(reply: Reply, plan: Plan, peaks: dict[str, int]) -> None:
    terminal.show_json(reply.to_dict() | {"plan": plan.to_dict(), "measured_peak_bytes": peaks})


def peak_line(peaks: dict[str, int], plan: Plan) -> str:
    return describe_peaks(peaks, {device.name: device.peak_bytes for device in plan.devices})
