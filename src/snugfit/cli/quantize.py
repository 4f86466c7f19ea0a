"""`snugfit quantize`."""

import re
import shlex
from collections import defaultdict
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

import snugfit
from snugfit.cli import options, terminal
from snugfit.cli.summary import describe_peaks
from snugfit.spec.sizes import format_size
from snugfit.spec.targets import TARGETS

if TYPE_CHECKING:
    from snugfit.quantizing.report import Report


def quantize(
    invocation: Context,
    model: options.Model,
    output: Annotated[str, Option("--output", "-o", metavar="DIR", help="A new or empty folder.")],
    bits: Annotated[str | None, Option(metavar="B", help="2, 3, 4, 5, 6 or 8. Default: 4.")] = None,
    size: Annotated[str | None, Option("--size", metavar="SIZE", help="Mix widths to meet a size, as 900MiB.")] = None,
    target: Annotated[
        str | None, Option("--for", metavar="TARGET", help=f"To export to it exactly: {', '.join(TARGETS)}.")
    ] = None,
    group_size: Annotated[
        int | None,
        Option(metavar="G", help="Weights to a scale: a multiple of 32, or 0 for a row. Default: 64, or the target's."),
    ] = None,
    method: options.Method = "default",
    calibration: Annotated[
        str | None, Option(metavar="FILE", help="A text file, or `generated`. Default: a built-in text.")
    ] = None,
    columns: options.Columns = None,
    encoding: options.Encoding = None,
    memory: options.Memory = None,
    device: Annotated[str, Option(metavar="D", help="The devices that compute, a layer at a time.")] = "auto",
    ranks: Annotated[
        int | None, Option(metavar="N", help="Processes to share the blocks among. Default: one for each device named.")
    ] = None,
    dtype: options.Dtype = "auto",
    trust_remote_code: options.Trust = False,
    revision: options.Revision = None,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Write a quantized copy of a model, a block at a time."""
    report = snugfit.quantize(**options.keywords(invocation), progress=terminal.ProgressDisplay())
    if json:
        terminal.show_json(report.to_dict())
    else:
        terminal.show(*describe(report))
    if target:
        path, format = shlex.quote(str(report.path)), TARGETS[target].format
        terminal.tell(f"Next: snugfit export {path} --format {format} -o OUTPUT")


def describe(report: "Report") -> list[str]:
    total = sum(param.count for param in report.params)
    shares = ", ".join(f"{count / total:.1%} at {bits} bits" for bits, count in report.weights_by_bits.items())
    lines = [
        f"{report.path}: {format_size(report.size_bytes)}, from {format_size(report.original_bytes)}.",
        f"{report.bits_per_weight:.2f} bits per weight with scales: {shares}.",
        describe_peaks(report.measured_peak_bytes, report.planned_peak_bytes),
    ]
    if worst := [(p.name, f"{p.scheme.bits} bits", f"{report.errors[p.name]:.1%}") for p in report.worst if p.scheme]:
        lines += ["", "Largest errors, relative to the layer's output:", *terminal.table(worst, "<>>")]
    alike = defaultdict(list)
    for param in report.dense:
        alike[re.sub(r"\.\d+\.", ".*.", param.name), param.reason].append(param)
    dense = [
        (pattern if len(found) > 1 else found[0].name, f"{len(found)} x", format_size(found[0].nbytes), reason)
        for (pattern, reason), found in alike.items()
    ]
    return [*lines, "", "Left dense:", *terminal.table(dense, "<>><")] if dense else lines
