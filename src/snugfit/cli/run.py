"""`snugfit run`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Option

from snugfit.backends.startup import import_torch
from snugfit.cli import options, terminal
from snugfit.cli.plan import describe_peaks, summarize
from snugfit.spec.errors import InputError
from snugfit.spec.fit import parse_fit
from snugfit.spec.settings import Sampling

if TYPE_CHECKING:
    from snugfit.runtime.chat import Chat


def run(
    model: options.Model,
    prompt: Annotated[str | None, Option(metavar="TEXT", help="Without it, chat.")] = None,
    memory: options.Memory = None,
    device: options.Device = "auto",
    bits: options.Bits = "auto",
    context: options.Context = None,
    batch: options.Batch = 1,
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, without the chat template.")] = False,
    max_new_tokens: Annotated[int | None, Option(metavar="N", help="Default: until the context is full.")] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the model's stop tokens.")] = False,
    temperature: Annotated[float | None, Option(metavar="T", help="0 is greedy. Default: the model's.")] = None,
    top_p: Annotated[float | None, Option(metavar="P", help="Sample from this much of the probability.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Makes sampling repeatable.")] = None,
    method: options.Method = "default",
    group_size: options.GroupSize = 64,
    dtype: options.Dtype = "auto",
    trust_remote_code: options.Trust = False,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Answer a prompt, or chat, within a memory limit."""
    fit = parse_fit(memory, device, bits, context, batch, method, group_size, dtype, trust_remote_code)
    sampling = Sampling(max_new_tokens, temperature, top_p, seed, ignore_eos)

    import_torch()
    from snugfit.runtime.chat import open_chat
    from snugfit.runtime.planning import plan_here, require_fit

    source, plan = plan_here(model, fit)
    terminal.tell(*summarize(require_fit(model, plan)))
    chat = open_chat(source, fit, plan, sampling, raw, prompt, terminal.Watcher())
    if prompt is not None:
        _answer(chat, prompt, json)
    elif sys.stdin.isatty():
        _converse(chat, json)
    else:
        for line in _piped_lines():
            _answer(chat, line, json)


def _converse(chat: "Chat", json: bool) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 (gives input() line editing and history)
    terminal.tell("Ctrl-C stops an answer. Ctrl-D ends the chat.")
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
            terminal.tell("")
        except InputError as error:
            terminal.tell(f"error: {error}")


def _piped_lines() -> Iterator[str]:
    """Each is one turn of a chat."""
    from snugfit.runtime.chat import MAX_PROMPT_CHARS

    try:
        while line := sys.stdin.readline(MAX_PROMPT_CHARS + 1):
            if turn := line.removeprefix("\ufeff").strip():
                yield turn
    except UnicodeDecodeError as error:
        raise InputError(f"Standard input is not {error.encoding} text.") from error


def _answer(chat: "Chat", text: str, json: bool) -> None:
    from snugfit.backends.survey import measured_peaks

    answer = chat.reply(text, (lambda piece: None) if json else terminal.write)
    plan, peaks = chat.plan, measured_peaks(chat.plan.stage_peaks)
    if json:
        terminal.show_json(asdict(answer) | {"plan": plan.to_dict(), "measured_peak_bytes": peaks})
    else:
        terminal.show("")
    if answer.stop_reason == "context":
        terminal.tell(f"The answer stops here because the context of {plan.workload.context:,} tokens is full.")
    terminal.tell(
        f"Prompt {answer.prompt_tokens:,} tokens at {answer.prefill_tokens_per_second:.1f}/s, "
        f"answer {len(answer.token_ids):,} at {answer.decode_tokens_per_second:.1f}/s. "
        + describe_peaks(peaks, {device.name: device.peak_bytes for device in plan.devices})
    )
