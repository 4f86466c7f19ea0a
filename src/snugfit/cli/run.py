"""`snugfit run`."""

import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

from snugfit.cli import options, terminal
from snugfit.cli.startup import import_library
from snugfit.cli.summary import describe_peaks, summarize
from snugfit.spec.errors import InputError
from snugfit.spec.mesh import Degrees
from snugfit.spec.options import Options, parse_options
from snugfit.spec.plan import Plan
from snugfit.spec.settings import Sampling

if TYPE_CHECKING:
    from snugfit.data.examples import DataOptions
    from snugfit.distributed.controller import Controller
    from snugfit.engine.chat import Conversation
    from snugfit.engine.generate import Reply


def run(
    model: options.Model,
    prompt: Annotated[str | None, Option(metavar="TEXT", help="Without it or --input, chat.")] = None,
    input_file: Annotated[
        str | None, Option("--input", metavar="FILE", help="Prompts to answer in batches: data as `train` takes it.")
    ] = None,
    columns: options.Columns = None,
    encoding: options.Encoding = None,
    adapter: options.Adapter = None,
    force_adapter: options.ForceAdapter = False,
    memory: options.Memory = None,
    device: options.Device = "auto",
    bits: options.Bits = "auto",
    context: options.Context = None,
    batch: Annotated[
        int | None, Option(metavar="N", help="Sequences to plan for. Default: 1, or with --input the fastest count.")
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, without the chat template.")] = False,
    max_new_tokens: Annotated[int | None, Option(metavar="N", help="Default: until the context is full.")] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the model's stop tokens.")] = False,
    temperature: Annotated[float | None, Option(metavar="T", help="0 is greedy. Default: the model's.")] = None,
    top_p: Annotated[float | None, Option(metavar="P", help="Sample from this much of the probability.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Makes sampling repeatable.")] = None,
    cache_bits: options.CacheBits = "auto",
    page_cache: options.PageCache = None,
    draft: options.Draft = None,
    lookup: options.Lookup = False,
    tp: options.Tp = None,
    pp: options.Pp = None,
    dp: options.Dp = None,
    method: options.Method = None,
    group_size: options.GroupSize = None,
    dtype: options.Dtype = "auto",
    trust_remote_code: options.Trust = False,
    revision: options.Revision = None,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Answer a prompt or a file of them, or chat, within a memory limit."""
    basics = memory, device, bits, context, 1 if batch is None else batch, method, group_size, dtype, trust_remote_code
    fit = parse_options(
        *basics,
        cache_bits=cache_bits,
        page_cache=page_cache,
        draft=draft,
        lookup=lookup,
        adapter=adapter,
        force_adapter=force_adapter,
        revision=revision,
        degrees=Degrees(tp, pp, dp),
    )
    sampling = Sampling(max_new_tokens, temperature, top_p, seed, ignore_eos)
    if prompt is not None and input_file is not None:
        raise InputError("Give either --prompt or --input, not both.")

    import_library()
    from snugfit.data.examples import DataOptions
    from snugfit.loading.launch import run_on_ranks

    def work(controller: "Controller") -> None:
        if input_file is None:
            _chat(controller, model, fit, sampling, raw, prompt, json)
        else:
            _answer_file(
                controller,
                model,
                fit,
                sampling,
                raw,
                (input_file, DataOptions(columns, encoding, fit.limits.host)),
                batch,
                json,
            )

    run_on_ranks(work, fit.devices, fit.limits, terminal.ProgressDisplay())


def _chat(
    controller: "Controller", model: str, fit: Options, sampling: Sampling, raw: bool, prompt: str | None, json: bool
) -> None:
    from snugfit.engine.chat import Conversation
    from snugfit.loading.planning import plan_here, require_fit

    planned = plan_here(model, fit, controller)
    terminal.tell(*summarize(require_fit(model, planned.plan)))
    chat = Conversation(controller, planned, sampling, raw, prompt)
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
    from snugfit.engine.chat import MAX_PROMPT_CHARS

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
    guesses = f" {answer.accepted_tokens:,} of {answer.guessed_tokens:,} guesses were right." * bool(
        answer.guessed_tokens
    )
    terminal.tell(
        f"Prompt {answer.prompt_tokens:,} tokens at {answer.prefill_tokens_per_second:.1f}/s, "
        f"answer {len(answer.token_ids):,} at {answer.decode_tokens_per_second:.1f}/s.{guesses} "
        + _described(peaks, chat.plan)
    )


def _answer_file(
    controller: "Controller",
    model: str,
    fit: Options,
    sampling: Sampling,
    raw: bool,
    data: tuple[str, "DataOptions"],
    batch: int | None,
    json: bool,
) -> None:
    from snugfit.data.locate import open_data
    from snugfit.engine.batches import Batches, Prompts, plan_batches
    from snugfit.loading.launch import cluster_peaks
    from snugfit.loading.planning import plan_here, require_fit

    prompts = Prompts(open_data(*data, ("test", "validation", "train"), controller.worker.progress))
    planned = plan_batches(plan_here(model, replace(fit, batch=1), controller), prompts, sampling, raw, batch)
    terminal.tell(*summarize(require_fit(model, planned.plan)))
    batches = Batches(controller, planned, sampling, raw)
    plan, start, done, tokens, cut = batches.plan, time.perf_counter(), 0, 0, 0
    for answers in batches.answers(prompts):
        peaks = cluster_peaks(controller, plan)
        for answer in answers:
            done, tokens, cut = done + 1, tokens + len(answer.token_ids), cut + (answer.stop_reason == "context")
            _show(answer if json else replace(answer, text=f"[{done}] {answer.text}\n"), plan, peaks, json)
        speed = tokens / (time.perf_counter() - start)
        terminal.tell(f"{done:,} of {prompts.count:,} answered: {tokens:,} tokens at {speed:.1f}/s, prompts included.")
    if cut:
        terminal.tell(f"{cut:,} of the answers stop early because the context of {plan.workload.context:,} was full.")
    terminal.tell(_described(peaks, plan))


def _show(answer: "Reply", plan: Plan, peaks: dict[str, int], json: bool) -> None:
    if json:
        terminal.show_json(asdict(answer) | {"plan": plan.to_dict(), "measured_peak_bytes": peaks})
    else:
        terminal.show(answer.text)


def _described(peaks: dict[str, int], plan: Plan) -> str:
    return describe_peaks(peaks, {device.name: device.peak_bytes for device in plan.devices})
