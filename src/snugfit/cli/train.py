"""`snugfit train`."""

import shlex
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import snugfit
from snugfit.cli import options, terminal
from snugfit.cli.startup import import_library
from snugfit.cli.summary import describe_peaks, summarize
from snugfit.spec.plan import Plan

if TYPE_CHECKING:
    from snugfit.training.datasets import Preview
    from snugfit.training.run import Trained

PLOT_COLUMNS, PLOT_ROWS = 60, 10
SHOWN_CHARS = 200  # of the sample prompt, and of each answer to it
OPENING, CLOSING = "[[", "]]"


def train(keywords: options.Keywords, json: bool) -> None:
    """Fine-tune within a memory limit."""
    model, output = keywords["model"], keywords["output"]
    import_library()
    result = snugfit.train(**keywords, progress=_Watcher())
    if keywords["preview"]:
        _show_examples(result.preview, json)
        return
    planned = {each.name: each.peak_bytes for each in result.plan.devices} if result.plan else {}
    terminal.tell(*_plot(result), describe_peaks(result.measured_peak_bytes, planned))
    if json:
        terminal.show_json(result.to_dict())
        return
    before = "" if result.initial_eval_loss is None else f" from {result.initial_eval_loss:.4f}"
    held_out = "" if result.eval_loss is None else f" The held-out loss went{before} to {result.eval_loss:.4f}."
    apart = keywords["task"] == "lora" and not (
        result.plan and result.plan.workload.adapter and not keywords["adapter"]
    )
    use = shlex.join([model, "--adapter", str(output)] if apart else [str(output)])
    kept = f" Step {result.kept_step:,} did best, and is kept." if result.kept_step not in (None, result.steps) else ""
    terminal.show(f"Trained {result.steps:,} steps, to a loss of {result.loss:.4f}.{kept}{held_out}")
    for label, text in vars(result.answers).items() if result.answers else ():
        terminal.show(f"{label.title() + ':':8}{textwrap.shorten(text, SHOWN_CHARS, placeholder='...')}")
    terminal.show(*result.advice, f"Try it: snugfit run {use}")


def _show_examples(examples: Sequence["Preview"], json: bool) -> None:
    if not json:
        terminal.tell(f"What is learned stands between {OPENING} and {CLOSING}.")
    for number, example in enumerate(examples, 1):
        if json:
            terminal.show_json(example.to_dict())
        else:
            marked = "".join(f"{OPENING}{text}{CLOSING}" if learned else text for text, learned in example.pieces)
            terminal.show(f"--- Example {number}{', to avoid' * example.avoided}", marked)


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
