"""`snugfit eval`."""

import snugfit
from snugfit.cli import options, terminal
from snugfit.cli.summary import describe_peaks, summarize


def evaluate(keywords: options.Keywords, json: bool) -> None:
    """Measure perplexity, answers to examples, or lm-eval's tasks."""
    result = snugfit.evaluate(**keywords, progress=terminal.ProgressDisplay())
    terminal.tell(summarize(result.plan)[0], describe_peaks(result.measured_peak_bytes, {}))
    if json:
        terminal.show_json(result.to_dict())
        return
    if isinstance(result, snugfit.TaskResults):
        scores = [(task, name, f"{value:.4g}") for task, own in result.tasks.items() for name, value in own.items()]
        terminal.show(*terminal.table([("Task", "Metric", "Value"), *scores], "<<>"))
        return
    if result.answers:
        each = (
            {"Without the adapter": result.answers_before, "With it": result.answers}
            if result.answers_before
            else {"The model": result.answers}
        )
        scored = [(name, f"{s.loss:.4f}", f"{s.accuracy:.1%}", f"{s.exact:.1%}") for name, s in each.items()]
        head = f"{result.answers.examples:,} examples", "Loss", "Tokens right", "Answers exact"
        terminal.show(*terminal.table([head, *scored], "<>>>"), "")
    rows = [("Tokens", f"{result.tokens:,}"), ("Perplexity", f"{result.perplexity:,.3f}")]
    if result.kl is not None:
        rows.append(("Reference perplexity", f"{result.reference_perplexity:,.3f}"))
        rows += [("KL divergence", f"{result.kl:.5f}"), ("Top-1 agreement", f"{result.top1_agreement:.2%}")]
    terminal.show(*terminal.table(rows, "<>"))
