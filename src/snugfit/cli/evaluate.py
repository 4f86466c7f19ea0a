"""`snugfit eval`."""

import snugfit
from snugfit.cli import options, terminal
from snugfit.cli.summary import describe_peaks, summarize


def evaluate(keywords: options.Keywords, json: bool) -> None:
    """Measure perplexity, and KL divergence from a reference."""
    result = snugfit.evaluate(**keywords, progress=terminal.ProgressDisplay())
    terminal.tell(summarize(result.plan)[0], describe_peaks(result.measured_peak_bytes, {}))
    if json:
        terminal.show_json(result.to_dict())
        return
    rows = [("Tokens", f"{result.tokens:,}"), ("Perplexity", f"{result.perplexity:,.3f}")]
    if result.kl is not None:
        rows.append(("Reference perplexity", f"{result.reference_perplexity:,.3f}"))
        rows += [("KL divergence", f"{result.kl:.5f}"), ("Top-1 agreement", f"{result.top1_agreement:.2%}")]
    terminal.show(*terminal.table(rows, "<>"))
