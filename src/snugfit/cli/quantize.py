"""`snugfit quantize`."""

import re
import shlex
from collections import defaultdict
from typing import TYPE_CHECKING

import snugfit
from snugfit.cli import options, terminal
from snugfit.cli.summary import describe_peaks
from snugfit.spec.sizes import format_size
from snugfit.spec.targets import parse_target

if TYPE_CHECKING:
    from snugfit.quantizing.report import Report


def quantize(keywords: options.Keywords, json: bool) -> None:
    """Write a quantized copy of a model, a block at a time."""
    report = snugfit.quantize(**keywords, progress=terminal.ProgressDisplay())
    if json:
        terminal.show_json(report.to_dict())
    else:
        terminal.show(*describe(report))
    if target := parse_target(keywords["target"]):
        path, format = shlex.quote(str(report.path)), target.format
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
