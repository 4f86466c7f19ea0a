"""Checks a tiny model of every causal-LM family in transformers, and writes the support table.

python tests/sweep.py docs/models.md      every family
python tests/sweep.py - llama mamba       some, with tracebacks
"""

import multiprocessing
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers
from checks import check_export, check_family, generated_logits
from tiny import tiny_model
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import snugfit
from snugfit.spec.errors import summarize

MARKER = "<!-- Written by tests/sweep.py from here on. -->"
SECONDS = 300
ADDRESS_BYTES = 10 * 2**30  # a config that was not shrunk fails here instead of filling the machine


def sweep(family, verbose):
    """(outcome, detail)"""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(50)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_BYTES, ADDRESS_BYTES))
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(SECONDS)
    original = None
    with tempfile.TemporaryDirectory() as folder:
        try:
            model = tiny_model(family)
            generated_logits(model)
            original = model
            report = check_family(family, Path(folder), original)
            check_export(Path(folder))
            share = sum(report.weights_by_bits.values()) / sum(param.count for param in report.params)
            size = report.size_bytes + 2**20
            snugfit.quantize(Path(folder, "original"), Path(folder, "mixed"), size=size, method="rtn", device="cpu")
        except (Exception, KeyboardInterrupt) as error:
            if verbose:
                traceback.print_exc(limit=-7)
            outcome = (
                "untested" if original is None else "refused" if isinstance(error, snugfit.SnugfitError) else "WRONG"
            )
            return outcome, summarize(error).replace(f"{folder}/original", "It")
    experts = any(param.experts and param.scheme for param in report.params)
    return "works", f"{share:.0%}{', with experts' if experts else ''}"


def table(results):
    count = sum(outcome == "works" for outcome, _ in results.values())
    share = f"{count} of {len(results)} families ({count / len(results):.0%})"
    return [
        f"With transformers {transformers.__version__}, **{share} work.**",
        "",
        "| Family | Result | Weights quantized, or the cause |",
        "|---|---|---|",
        *(f"| `{family}` | {outcome} | {detail.replace('|', '/')} |" for family, (outcome, detail) in results.items()),
    ]


def main(page, *chosen):
    families, results = chosen or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), {}
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["checks", "snugfit.api"])
    with ProcessPoolExecutor(mp_context=context, max_tasks_per_child=1) as pool:
        for family, result in zip(
            families, pool.map(sweep, families, [0 < len(chosen) < 9] * len(families)), strict=True
        ):
            results[family] = result
            print(family, *result, flush=True)
    if page != "-":
        introduction = Path(page).read_text().partition(MARKER)[0]
        Path(page).write_text("\n".join([introduction + MARKER, *table(results), ""]))
    return any(outcome == "WRONG" for outcome, _ in results.values())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
