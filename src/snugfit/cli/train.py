"""`snugfit train`."""

import shlex
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

import snugfit
from snugfit.cli import options, terminal
from snugfit.cli.config import apply_config
from snugfit.cli.startup import import_library
from snugfit.cli.summary import describe_peaks, summarize
from snugfit.spec.errors import InputError
from snugfit.spec.plan import Plan
from snugfit.spec.tuning import DEFAULT_BATCH

if TYPE_CHECKING:
    from snugfit.training.datasets import Preview
    from snugfit.training.run import Trained

PLOT_COLUMNS, PLOT_ROWS = 60, 10
OPENING, CLOSING = "[[", "]]"


def train(
    invocation: Context,
    model: options.Model,
    data: Annotated[
        str, Option(metavar="FILE", help="JSON Lines, JSON, CSV, TSV, Parquet, text, a folder, or a Hub dataset.")
    ],
    output: Annotated[
        str | None, Option("--output", "-o", metavar="DIR", help="For the result. A run in it is resumed.")
    ] = None,
    task: Annotated[str, Option(metavar="T", help="lora or full.")] = "lora",
    memory: options.Memory = None,
    device: options.Device = "auto",
    bits: options.Bits = "auto",
    context: Annotated[
        int | None,
        Option(metavar="N", help="Cut examples to this many tokens. Default: the longest example, whole."),
    ] = None,
    batch: Annotated[int, Option(metavar="N", help="Examples in a step.")] = DEFAULT_BATCH,
    steps: Annotated[int | None, Option(metavar="N", help="Optimizer steps.")] = None,
    epochs: Annotated[float | None, Option(metavar="N", help="Passes over the data. Default: 1.")] = None,
    lr: Annotated[
        float | None, Option(metavar="X", help="The peak learning rate. Default: 2e-4, or 2e-5 for full.")
    ] = None,
    schedule: Annotated[str, Option(metavar="S", help="After the warm-up: cosine, linear or constant.")] = "cosine",
    warmup: Annotated[float, Option(metavar="X", help="A share of the steps, or from 1 up their count.")] = 0.03,
    weight_decay: Annotated[float, Option(metavar="X", help="Of matrices.")] = 0.0,
    clip: Annotated[float, Option(metavar="X", help="The gradient's largest norm. 0 for any.")] = 1.0,
    rank: options.Rank = 16,
    alpha: Annotated[
        float | None, Option(metavar="X", help="Adapters are scaled by alpha / rank. Default: twice the rank.")
    ] = None,
    dropout: options.Dropout = 0.0,
    targets: options.Targets = None,
    freeze: options.Freeze = None,
    offload: options.Offload = "auto",
    micro_batch: options.MicroBatch = None,
    recompute: options.Recompute = None,
    tp: options.Tp = None,
    pp: options.Pp = None,
    dp: options.Dp = None,
    shard: options.Shard = None,
    seed: Annotated[int, Option(metavar="N", help="For the adapters, the data's order and dropout.")] = 0,
    save_every: Annotated[
        int | None, Option(metavar="N", help="Steps between checkpoints. Default: ten minutes.")
    ] = None,
    eval_data: Annotated[
        str | None, Option(metavar="FILE", help="Held-out examples, measured before and after.")
    ] = None,
    eval_every: Annotated[int | None, Option(metavar="N", help="And after every so many steps.")] = None,
    columns: options.Columns = None,
    encoding: options.Encoding = None,
    raw: Annotated[bool, Option("--raw", help="Join prompt and answer without the chat template.")] = False,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Also write TensorBoard's events.")] = False,
    preview: Annotated[
        int | None, Option(metavar="N", help="Show the first N examples with the learned tokens marked, and stop.")
    ] = None,
    config: Annotated[
        str | None,
        Option(metavar="FILE", is_eager=True, callback=apply_config, help="Options from a YAML, TOML or JSON file."),
    ] = None,
    page_cache: options.PageCache = None,
    method: options.Method = None,
    group_size: options.GroupSize = None,
    dtype: Annotated[
        str, Option(metavar="T", help="Of activations: auto (the fastest that is safe), float32, bfloat16 or float16.")
    ] = "auto",
    trust_remote_code: options.Trust = False,
    revision: options.Revision = None,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Fine-tune within a memory limit."""
    keywords, filed = options.keywords(invocation), {"steps", "epochs"} & set(invocation.default_map or ())
    if steps is not None and epochs is not None and filed:
        if len(filed) > 1:
            raise InputError("The config gives both steps and epochs.")
        keywords[filed.pop()] = None  # the other is on the command line
    import_library()
    result = snugfit.train(**keywords, progress=_Watcher())
    if preview:
        _show_examples(result.preview, json)
        return
    planned = {each.name: each.peak_bytes for each in result.plan.devices} if result.plan else {}
    terminal.tell(*_plot(result), describe_peaks(result.measured_peak_bytes, planned))
    if json:
        terminal.show_json(result.to_dict())
        return
    before = "" if result.initial_eval_loss is None else f" from {result.initial_eval_loss:.4f}"
    held_out = "" if result.eval_loss is None else f" The held-out loss went{before} to {result.eval_loss:.4f}."
    use = shlex.join([model, "--adapter", str(output)] if task == "lora" else [str(output)])
    terminal.show(
        f"Trained {result.steps:,} steps, to a loss of {result.loss:.4f}.{held_out}", f"Try it: snugfit run {use}"
    )


def _show_examples(examples: Sequence["Preview"], json: bool) -> None:
    if not json:
        terminal.tell(f"What is learned stands between {OPENING} and {CLOSING}.")
    for number, example in enumerate(examples, 1):
        if json:
            terminal.show_json(example.to_dict())
        else:
            marked = "".join(f"{OPENING}{text}{CLOSING}" if learned else text for text, learned in example.pieces)
            terminal.show(f"--- Example {number}", marked)


class _Watcher(terminal.ProgressDisplay):
    def planned(self, plan: Plan) -> None:
        terminal.tell(*summarize(plan))

    def trained(self, metrics: Mapping[str, float], steps: int) -> None:
        speed = f"{metrics['tokens_per_second']:,.0f} tokens/s"
        self.status = f" (step {metrics['step']:,} of {steps:,}, loss {metrics['loss']:.3f}, {speed})"
        if "eval_loss" in metrics:
            self.note(f"Step {metrics['step']:,}: held-out loss {metrics['eval_loss']:.4f}.")


def _plot(result: "Trained") -> list[str]:
    from snugfit.training.metrics import PLOT_FILE, curve

    losses = [loss for _, loss in curve(result.path, "loss", result.steps, PLOT_COLUMNS)]
    if len(losses) < 2:
        return []
    low, span, stretch = min(losses), (max(losses) - min(losses)) or 1.0, PLOT_COLUMNS // len(losses)
    levels = [round((loss - low) / span * (PLOT_ROWS - 1)) for loss in losses]
    rows = (
        f"{low + span * row / (PLOT_ROWS - 1):8.3f} |"
        + "".join(("*" * (level == row)).ljust(stretch) for level in levels)
        for row in reversed(range(PLOT_ROWS))
    )
    return [
        *map(str.rstrip, rows),
        f"{'':9}+{'-' * stretch * len(losses)}",
        f"{'':10}Loss over {result.steps:,} steps: {result.path / PLOT_FILE}",
    ]
