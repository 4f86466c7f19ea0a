"""`snugfit plan`, and the ways a plan is shown."""

from typing import Annotated

from typer import Option

import snugfit
from snugfit.cli import options, terminal
from snugfit.spec.errors import DoesNotFitError
from snugfit.spec.plan import Plan
from snugfit.spec.sizes import format_size

BAR_COLUMNS = 24


def plan(
    model: options.Model,
    memory: options.Memory = None,
    device: options.Device = "auto",
    bits: options.Bits = "auto",
    context: options.Context = None,
    batch: options.Batch = 1,
    hardware: Annotated[str | None, Option(metavar="SPEC", help="Plan for another machine, as cpu=16GiB.")] = None,
    method: options.Method = "default",
    group_size: options.GroupSize = 64,
    dtype: options.Dtype = "auto",
    trust_remote_code: options.Trust = False,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Show how a model would fit. Downloads no weights."""
    made = snugfit.plan(
        model,
        memory=memory,
        bits=bits,
        context=context,
        device=device,
        batch=batch,
        method=method,
        group_size=group_size,
        dtype=dtype,
        trust_remote_code=trust_remote_code,
        hardware=hardware,
    )
    if json:
        terminal.show_json(made.to_dict())
    else:
        terminal.show(*describe(model, made))
    if not made.fits:
        raise DoesNotFitError(made.refusal(model))


def summarize(made: Plan) -> list[str]:
    """For the start of a run."""
    place = f"{format_size(made.disk_bytes)} streamed from disk" if made.streamed else "all in memory"
    peak = f"peak {format_size(made.peak_bytes)} of {format_size(made.limit_bytes)}"
    return [f"Plan: {_precision(made)}, {place}, context {made.workload.context:,}, {peak}.", *made.advice]


def describe(model: str, made: Plan) -> list[str]:
    memory, workload, anatomy = made.memory, made.workload, made.anatomy
    rows = [
        ("Weights", memory.weights, _precision(made)),
        ("Cache", memory.cache, f"{workload.batch} x {workload.context:,} tokens"),
        ("Activations", memory.activations, f"{made.footprint.chunk:,} prompt tokens at a time"),
        ("Logits", memory.logits, f"vocabulary of {anatomy.vocab_size:,}"),
        ("Scratch", memory.scratch, ""),
        ("Prefetch", memory.prefetch, f"{made.slots} slots" if made.slots else ""),
        ("Runtime", memory.runtime, "Python, torch, tokenizer"),
        ("Peak running", memory.total, ""),
        *([("Peak quantizing", made.quantize_peak_bytes, "first run only")] if made.quantize_peak_bytes else []),
        *([("Peak starting", made.startup_peak_bytes, "")] if made.startup_peak_bytes > memory.total else []),
        ("Limit", made.limit_bytes, ""),
    ]
    full = max(size for _, size, _ in rows)
    cells = [(name, format_size(size), "#" * round(BAR_COLUMNS * size / full), note) for name, size, note in rows]
    lines = terminal.table(cells, "<><<")
    lines.insert(7, "")
    count = sum(param.count for param in anatomy.params)
    amount = f"{count / 1e9:.2f} billion" if count >= 1e9 else f"{count / 1e6:.1f} million"
    lines = [f"{model}: {amount} parameters, on cpu", "", *lines, ""]
    if not made.fits:
        return [*lines, "Does not fit."]
    if made.streamed:
        read = format_size(made.streamed_bytes_per_token)
        lines.append(f"{format_size(made.disk_bytes)} of weights stay on disk, and each token reads {read}.")
    return [*lines, f"Fits. Roughly {made.tokens_per_second:.3g} tokens/s on a typical desktop.", *made.advice]


def _precision(made: Plan) -> str:
    if made.bits is None:
        return f"{made.anatomy.dtype}, not quantized"
    return f"{made.bits} bits{' on average' if made.mixed or made.bits % 1 else ''}"
