"""`snugfit plan`."""

from typing import Annotated

from typer import Context, Option

import snugfit
from snugfit.cli import options, terminal
from snugfit.cli.startup import import_library
from snugfit.cli.summary import describe
from snugfit.spec.errors import DoesNotFitError


def plan(
    invocation: Context,
    model: options.Model,
    memory: options.Memory = None,
    device: options.Device = "auto",
    bits: options.Bits = "auto",
    context: options.Context = None,
    batch: Annotated[
        int | None, Option(metavar="N", help="Sequences, or examples in a training step. Default: 1, or 8 to train.")
    ] = None,
    task: Annotated[str, Option(metavar="T", help="infer, or to train lora or full.")] = "infer",
    hardware: Annotated[
        str | None,
        Option(metavar="SPEC|FILE", help="Another machine or cluster: named limits, or what `devices --json` wrote."),
    ] = None,
    cache_bits: options.CacheBits = "auto",
    page_cache: options.PageCache = None,
    draft: options.Draft = None,
    lookup: options.Lookup = False,
    adapter: options.Adapter = None,
    force_adapter: options.ForceAdapter = False,
    rank: options.Rank = 16,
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
    method: options.Method = None,
    group_size: options.GroupSize = None,
    dtype: options.Dtype = "auto",
    trust_remote_code: options.Trust = False,
    revision: options.Revision = None,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Show how a model would fit. Downloads no weights."""
    import_library()
    made = snugfit.plan(**options.keywords(invocation))
    if json:
        terminal.show_json(made.to_dict())
    else:
        terminal.show(*describe(model, made))
    if not made.fits:
        raise DoesNotFitError(made.refusal(model))
