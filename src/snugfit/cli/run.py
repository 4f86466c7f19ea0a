"""`snugfit run`."""

import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING

from snugfit.cli import options, terminal
from snugfit.cli.startup import import_library
from snugfit.cli.summary import summarize
from snugfit.io.paths import user_path
from snugfit.io.text import TextFile
from snugfit.spec.declarations import RUN, SAMPLING_OPTIONS
from snugfit.spec.errors import InputError
from snugfit.spec.options import Options, parse_options, parse_sampling
from snugfit.spec.settings import Sampling
from snugfit.spec.sizes import MIB, format_size

if TYPE_CHECKING:
    from snugfit.distributed.controller import Controller

MAX_SCHEMA_FILE_BYTES, MAX_PIPED_BYTES = MIB, 8 * MIB


def run(keywords: options.Keywords, json: bool) -> None:
    """Answer a prompt or a file of them, or chat, within a memory limit."""
    fit = parse_options(**{name: value for name, value in keywords.items() if value is not None})
    if sum(keywords[name] is not None for name in ("question", "prompt", "input")) > 1:
        raise InputError("Give only one of PROMPT, --prompt and --input.")
    settings = {option.name: keywords[option.name] for option in SAMPLING_OPTIONS if RUN in option.verbs}
    sampling = parse_sampling(**settings | {"json_schema": _read_schema(keywords["json_schema"])})
    if keywords["image"] and keywords["input"] is not None:
        raise InputError("--image is for one prompt or a chat, not for --input.")
    fit = replace(fit, constrained=sampling.json_schema is not None, vision=bool(keywords["image"]))
    if keywords["question"] is not None:
        keywords["prompt"] = "\n\n".join(filter(None, (keywords["question"], _piped_text(keywords["encoding"]))))

    import_library()
    from snugfit.loading.launch import run_on_ranks

    def work(controller: "Controller") -> None:
        (_chat if keywords["input"] is None else _answer_file)(controller, fit, sampling, keywords, json)

    run_on_ranks(work, fit.devices, fit.limits, terminal.ProgressDisplay())


def _read_schema(name: str | None) -> str | None:
    return None if name is None else "".join(TextFile(user_path(name), MAX_SCHEMA_FILE_BYTES).pieces())


def _chat(controller: "Controller", fit: Options, sampling: Sampling, keywords: options.Keywords, json: bool) -> None:
    from snugfit.cli.answers import Answers
    from snugfit.engine.chat import Conversation
    from snugfit.loading.planning import plan_here, require_fit

    model, prompt = keywords["model"], keywords["prompt"]
    answers = Answers(json, markdown=sampling.json_schema is None and not keywords["raw"])
    if interactive := prompt is None and sys.stdin.isatty():
        from snugfit.cli.chat import Chat  # before the plan, which counts what is imported
    images = []
    if keywords["image"]:
        from snugfit.vision.pictures import open_picture

        images = [*map(open_picture, keywords["image"])]
    planned = plan_here(model, replace(fit, starts_ranks=True), controller)
    require_fit(model, planned.plan)
    conversation = Conversation(planned, sampling, keywords["raw"], keywords["system"], prompt, images)
    terminal.tell(*summarize(conversation.planned.plan))
    conversation.load(controller)
    if interactive:
        Chat(conversation, answers).run()
        return
    for text in _piped_lines() if prompt is None else [prompt]:
        terminal.tell(answers.describe(conversation, answers.show(conversation, conversation.ask(text))))


def _piped_text(encoding: str | None) -> str:
    """It is read as a file is, so its encoding is detected."""
    if sys.stdin.isatty():
        return ""
    with tempfile.NamedTemporaryFile() as file:
        file.write(data := sys.stdin.buffer.read(MAX_PIPED_BYTES + 1))
        file.flush()
        if len(data) > MAX_PIPED_BYTES:
            raise InputError(f"Standard input is longer than the {format_size(MAX_PIPED_BYTES)} that snugfit reads.")
        try:
            return "".join(TextFile(Path(file.name), MAX_PIPED_BYTES, encoding).pieces()).strip("\n") if data else ""
        except InputError as error:
            raise InputError(str(error).replace(file.name, "Standard input")) from error


def _piped_lines() -> Iterator[str]:
    """Each is one turn of a chat."""
    from snugfit.engine.prompts import MAX_PROMPT_CHARS

    try:
        while line := sys.stdin.readline(MAX_PROMPT_CHARS + 1):
            if turn := line.removeprefix("\ufeff").strip():
                yield turn
    except UnicodeDecodeError as error:
        raise InputError(f"Standard input is not {error.encoding} text.") from error


def _answer_file(
    controller: "Controller", fit: Options, sampling: Sampling, keywords: options.Keywords, json: bool
) -> None:
    from snugfit.cli.answers import peak_line, show_json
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
    encoded = seeded(prompts.encode(engine_parts(engine.model).format, plan, sampling), sampling)
    for done, answer in enumerate(replies(controller, engine, encoded), 1):
        tokens, cut = tokens + len(answer.token_ids), cut + (answer.stop_reason == "context")
        peaks = cluster_peaks(controller, plan)
        if json:
            show_json(answer, plan, peaks)
        else:
            terminal.show(f"[{done}] {answer.text}", *(dumps(call["function"]) for call in answer.tool_calls), "")
        if done == prompts.count or not done % plan.workload.batch:
            speed = f"{tokens:,} tokens at {tokens / (time.perf_counter() - start):.1f}/s"
            terminal.tell(f"{done:,} of {prompts.count:,} answered: {speed}, prompts included.")
    if cut:
        terminal.tell(f"{cut:,} of the answers stop early because the context of {plan.workload.context:,} was full.")
    terminal.tell(peak_line(peaks, plan))
