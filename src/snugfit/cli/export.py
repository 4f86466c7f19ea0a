"""`snugfit export`."""

import snugfit
from snugfit.cli import options, terminal
from snugfit.cli.startup import import_library
from snugfit.cli.summary import describe_peaks
from snugfit.spec.sizes import format_size


def export(keywords: options.Keywords, json: bool) -> None:
    """Write a model for transformers, llama.cpp or vLLM."""
    import_library()
    result = snugfit.export(**keywords, progress=terminal.ProgressDisplay())
    terminal.tell(describe_peaks(result.measured_peak_bytes, result.planned_peak_bytes))
    if json:
        terminal.show_json(result.to_dict())
        return
    exact = " Every weight is exactly the model's." * result.exact
    terminal.show(f"{result.path}: {format_size(result.size_bytes)}.{exact}", *map(str, result.changes), *result.notes)
