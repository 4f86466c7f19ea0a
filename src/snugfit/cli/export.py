"""`snugfit export`."""

from typing import Annotated

from typer import Context, Option

import snugfit
from snugfit.cli import options, terminal
from snugfit.cli.startup import import_library
from snugfit.cli.summary import describe_peaks
from snugfit.spec.sizes import format_size
from snugfit.spec.targets import COMPRESSED, TARGETS

_RUNTIMES = " or ".join(name for name, target in TARGETS.items() if target.format == COMPRESSED)


def export(
    invocation: Context,
    model: options.Model,
    output: Annotated[
        str, Option("--output", "-o", metavar="PATH", help="A new file for gguf, and else a new or empty folder.")
    ],
    format: Annotated[str, Option(metavar="F", help="hf, gguf or compressed-tensors.")],
    adapter: Annotated[str | None, Option(metavar="DIR", help="A LoRA adapter to merge.")] = None,
    force_adapter: options.ForceAdapter = False,
    target: Annotated[
        str | None,
        Option("--for", metavar="TARGET", help=f"{_RUNTIMES}. Default: what the model was quantized for, or vllm."),
    ] = None,
    bits: Annotated[
        str | None,
        Option(metavar="B", help="Round to 4, 5 or 8 bits, uncalibrated. Default: lose as little as possible."),
    ] = None,
    base_bits: Annotated[
        str, Option(metavar="B", help="Of the base that the adapter is merged into. Default: those it learned on.")
    ] = "auto",
    memory: Annotated[
        str | None, Option(metavar="SPEC", help="The process's limit. Default: what is free now.")
    ] = None,
    dtype: Annotated[
        str, Option(metavar="T", help="Of dense weights: auto (the checkpoint's), float32, bfloat16 or float16.")
    ] = "auto",
    trust_remote_code: options.Trust = False,
    revision: options.Revision = None,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Write a model for transformers, llama.cpp or vLLM."""
    import_library()
    result = snugfit.export(**options.keywords(invocation), progress=terminal.ProgressDisplay())
    terminal.tell(describe_peaks(result.measured_peak_bytes, result.planned_peak_bytes))
    if json:
        terminal.show_json(result.to_dict())
        return
    exact = " Every weight is exactly the model's." * result.exact
    terminal.show(f"{result.path}: {format_size(result.size_bytes)}.{exact}", *map(str, result.changes), *result.notes)
