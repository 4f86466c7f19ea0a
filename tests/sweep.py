"""Checks a tiny model of every causal-LM and image-text family in transformers, and writes the support table.

python tests/sweep.py docs/models.md      every family
python tests/sweep.py - llama mamba       some, with tracebacks
python tests/sweep.py - image-text        all of those. Given the page, it rewrites only the rows of the chosen.
"""

import multiprocessing
import re
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import chain
from pathlib import Path

import torch
import transformers
from checks import check_export, check_family, check_image_text, generated_logits, logits
from tiny import tiny_image_text_model, tiny_model
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

import snugfit
from snugfit.spec.errors import summarize

MARKER = "<!-- Written by tests/sweep.py from here on. -->"
IMAGE_TEXT = sorted(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.keys() - MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys())
SECONDS = 300
TITLES = {False: "Causal language models", True: "The text of image-text models"}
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
            if family in IMAGE_TEXT:
                logits(model := tiny_image_text_model(family))
                original = model
                report = check_image_text(family, Path(folder))
            else:
                generated_logits(model := tiny_model(family))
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


def table(title, results):
    count = sum(outcome == "works" for outcome, _ in results.values())
    share = f"{count} of {len(results)} families ({count / len(results):.0%})"
    return [
        f"### {title}",
        f"With transformers {transformers.__version__}, **{share} work.**",
        "",
        "| Family | Result | Weights quantized, or the cause |",
        "|---|---|---|",
        *(f"| `{family}` | {outcome} | {detail.replace('|', '/')} |" for family, (outcome, detail) in results.items()),
        "",
    ]


def main(page, *chosen):
    every, results = [*sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), *IMAGE_TEXT], {}
    families = IMAGE_TEXT if chosen == ("image-text",) else chosen or every
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["checks", "snugfit.api"])
    with ProcessPoolExecutor(mp_context=context, max_tasks_per_child=1) as pool:
        for family, result in zip(
            families, pool.map(sweep, families, [len(families) < 9] * len(families)), strict=True
        ):
            results[family] = result
            print(family, *result, flush=True)
    if page != "-":
        introduction, _, earlier = Path(page).read_text().partition(MARKER)
        rows = {
            name: rest for name, *rest in re.findall(r"^\| `(.+?)` \| (\w+) \| (.*) \|$", earlier, re.MULTILINE)
        } | results
        tables = (
            table(title, {f: rows[f] for f in every if f in rows and (f in IMAGE_TEXT) == images})
            for images, title in TITLES.items()
        )
        Path(page).write_text("\n".join([introduction + MARKER, *chain.from_iterable(tables)]))
    return any(outcome == "WRONG" for outcome, _ in results.values())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
