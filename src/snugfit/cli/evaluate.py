"""`snugfit eval`."""

from typing import Annotated

from typer import Context, Option

import snugfit
from snugfit.cli import options, terminal
from snugfit.cli.summary import describe_peaks, summarize


def evaluate(
    invocation: Context,
    model: options.Model,
    text: Annotated[str, Option(metavar="FILE", help="The text to predict.")],
    reference: Annotated[str | None, Option(metavar="MODEL", help="Also measure the distance from this model.")] = None,
    max_tokens: Annotated[int | None, Option(metavar="N", help="Use only the text's first tokens.")] = None,
    encoding: options.Encoding = None,
    adapter: options.Adapter = None,
    force_adapter: options.ForceAdapter = False,
    memory: options.Memory = None,
    device: options.Device = "auto",
    bits: options.Bits = "auto",
    context: options.Context = None,
    cache_bits: options.CacheBits = "auto",
    page_cache: options.PageCache = None,
    method: options.Method = None,
    group_size: options.GroupSize = None,
    dtype: options.Dtype = "auto",
    trust_remote_code: options.Trust = False,
    revision: options.Revision = None,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Measure perplexity, and KL divergence from a reference."""
    result = snugfit.evaluate(**options.keywords(invocation), progress=terminal.ProgressDisplay())
    terminal.tell(summarize(result.plan)[0], describe_peaks(result.measured_peak_bytes, {}))
    if json:
        terminal.show_json(result.to_dict())
        return
    rows = [("Tokens", f"{result.tokens:,}"), ("Perplexity", f"{result.perplexity:,.3f}")]
    if result.kl is not None:
        rows.append(("Reference perplexity", f"{result.reference_perplexity:,.3f}"))
        rows += [("KL divergence", f"{result.kl:.5f}"), ("Top-1 agreement", f"{result.top1_agreement:.2%}")]
    terminal.show(*terminal.table(rows, "<>"))
