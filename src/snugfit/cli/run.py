"""`snugfit run`."""

import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from snugfit.cli import options, terminal
from snugfit.cli.startup import import_library
from snugfit.cli.summary import describe_peaks, summarize
from snugfit.spec.declarations import SAMPLING_OPTIONS
from snugfit.spec.errors import InputError
from snugfit.spec.options import Options, parse_options, parse_sampling
from snugfit.spec.plan import Plan
from snugfit.spec.settings import Sampling

if TYPE_CHECKING:
    from snugfit.distributed.controller import Controller
    from snugfit.engine.chat import Conversation
    from snugfit.engine.request import Reply


def run(keywords: options.Keywords, json: bool) -> None:
    """Answer a prompt or a file of them, or chat, within a memory limit."""
    fit = parse_options(**{name: value for name, value in keywords.items() if value is not None})
    sampling = parse_sampling(**{option.name: keywords[option.name] for option in SAMPLING_OPTIONS})
    if keywords["prompt"] is not None and keywords["input"] is not None:
        raise InputError("Give either --prompt or --input, not both.")

    import_library()
    from snugfit.loading.launch import run_on_ranks

    def work(controller: "Controller") -> None:
        (_chat if keywords["input"] is None else _answer_file)(controller, fit, sampling, keywords, json)

    run_on_ranks(work, fit.devices, fit.limits, terminal.ProgressDisplay())


def _chat(controller: "Controller", fit: Options, sampling: Sampling, keywords: options.Keywords, json: bool) -> None:
    from snugfit.engine.chat import Conversation
    from snugfit.loading.planning import plan_here, require_fit

    model, prompt = keywords["model"], keywords["prompt"]
    planned = plan_here(model, replace(fit, starts_ranks=True), controller)
    terminal.tell(*summarize(require_fit(model, planned.plan)))
    chat = Conversation(controller, planned, sampling, keywords["raw"], keywords["system"], prompt)
    if prompt is not None:
        _answer(chat, prompt, json)
    elif sys.stdin.isatty():
        _converse(chat, json)
    else:
        for line in _piped_lines():
            _answer(chat, line, json)


def _converse(chat: "Conversation", json: bool) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 (gives input() line editing and history)
    terminal.tell(
        "Ctrl-C stops an answer. Ctrl-D ends the chat." if chat.controller.size == 1 else "Ctrl-D ends the chat."
    )
    while True:
        try:
            if not sys.stdout.isatty():
                terminal.write("> ", sys.stderr)
            line = input("> " if sys.stdout.isatty() else "")
        except EOFError:
            terminal.tell("")
            return
        try:
            if line.strip():
                _answer(chat, line, json)
        except KeyboardInterrupt:
            if chat.controller.size > 1:  # the other ranks are in the middle of the answer
                raise
            terminal.tell("")
        except InputError as error:
            terminal.tell(f"error: {error}")


def _piped_lines() -> Iterator[str]:
    """Each is one turn of a chat."""
    from snugfit.engine.prompts import MAX_PROMPT_CHARS

    try:
        while line := sys.stdin.readline(MAX_PROMPT_CHARS + 1):
            if turn := line.removeprefix("\ufeff").strip():
                yield turn
    except UnicodeDecodeError as error:
        raise InputError(f"Standard input is not {error.encoding} text.") from error


def _answer(chat: "Conversation", text: str, json: bool) -> None:
    from snugfit.loading.launch import cluster_peaks

    answer = chat.reply(text, (lambda piece: None) if json else terminal.write)
    peaks = cluster_peaks(chat.controller, chat.plan)
    _show(answer if json else replace(answer, text=""), chat.plan, peaks, json)  # the text is out already
    if answer.stop_reason == "context":
        terminal.tell(f"The answer stops here because the context of {chat.plan.workload.context:,} tokens is full.")
    cached = f" ({answer.cached_tokens:,} cached)" * bool(answer.cached_tokens)
    drafted = f" {answer.accepted_tokens:,} of {answer.drafted_tokens:,} draft tokens were accepted."
    terminal.tell(
        f"Prompt {answer.prompt_tokens:,} tokens{cached} at {answer.prefill_tokens_per_second:.1f}/s, "
        f"answer {len(answer.token_ids):,} at {answer.decode_tokens_per_second:.1f}/s."
        f"{drafted * bool(answer.drafted_tokens)} {_described(peaks, chat.plan)}"
    )


def _answer_file(
    controller: "Controller", fit: Options, sampling: Sampling, keywords: options.Keywords, json: bool
) -> None:
    from snugfit.data.examples import DataOptions
    from snugfit.data.locate import open_data
    from snugfit.engine.batch_planning import Prompts, plan_batches
    from snugfit.engine.engine import seeded
    from snugfit.engine.load import engine_parts
    from snugfit.engine.ranks import replies, start_engine
    from snugfit.loading.launch import cluster_peaks
    from snugfit.loading.planning import plan_here, require_fit

    model, reading = keywords["model"], DataOptions(keywords["columns"], keywords["encoding"], fit.limits.host)
    data = open_data(keywords["input"], reading, ("test", "validation", "train"), controller.worker.progress)
    prompts = Prompts(data, keywords["raw"], keywords["system"])
    planned = plan_batches(plan_here(model, replace(fit, batch=1), controller), prompts, sampling, keywords["batch"])
    terminal.tell(*summarize(require_fit(model, planned.plan)))
    engine = start_engine(controller, planned)
    plan, start, tokens, cut = engine.plan, time.perf_counter(), 0, 0
    encoded = seeded(prompts.encode(engine_parts(engine.model).template, plan), sampling)
    for done, answer in enumerate(replies(controller, engine, encoded), 1):
        tokens, cut = tokens + len(answer.token_ids), cut + (answer.stop_reason == "context")
        peaks = cluster_peaks(controller, plan)
        _show(answer if json else replace(answer, text=f"[{done}] {answer.text}\n"), plan, peaks, json)
        if done == prompts.count or not done % plan.workload.batch:
            speed = f"{tokens:,} tokens at {tokens / (time.perf_counter() - start):.1f}/s"
            terminal.tell(f"{done:,} of {prompts.count:,} answered: {speed}, prompts included.")
    if cut:
        terminal.tell(f"{cut:,} of the answers stop early because the context of {plan.workload.context:,} was full.")
    terminal.tell(_described(peaks, plan))


def _show(answer: "Reply", plan: Plan, peaks: dict[str, int], json: bool) -> None:
    if json:
        terminal.show_json(answer.to_dict() | {"plan": plan.to_dict(), "measured_peak_bytes": peaks})
    else:
        terminal.show(answer.text)


def _described(peaks: dict[str, int], plan: Plan) -> str:
    return describe_peaks(peaks, {device.name: device.peak_bytes for device in plan.devices})
