"""Trains a tiny model of every family that docs/models.md says works, against a plain loop with torch's AdamW.

python tests/sweep_training.py [FAMILY ...]
"""

import multiprocessing
import re
import sys
import tempfile
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch
import transformers
from tiny import tiny_config, tiny_model, tiny_tokenizer
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from tuning import PAIRS, SETTINGS, check_figures, plain_training, train, write_pairs

import snugfit
from snugfit.spec.errors import summarize

NOISE = re.compile(r"drop|jitter|noise")


def without_noise(config):
    quiet = {key: 0.0 for key, value in vars(config).items() if NOISE.search(key) and type(value) is float}
    if text := vars(config).get("text_config"):
        text.update(without_noise(text))
        quiet["text_config"] = text
    return quiet


def sweep(family, verbose):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(50)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    SETTINGS.update(steps=2, batch=1, lr=1e-4)  # one example a step, so that no padding is involved
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            model = tiny_model(family, **without_noise(tiny_config(family)))
            model.save_pretrained(folder / "model")
            if type(model.config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
                tiny_config(family, **without_noise(tiny_config(family))).save_pretrained(folder / "model")
            expected = plain_training(model.requires_grad_(), PAIRS[4:5])  # from_pretrained freezes nothing
        except Exception as error:
            return "untested", summarize(error)
        try:
            data = write_pairs(folder / "data.jsonl", PAIRS[4:5])
            with mock.patch("snugfit.modeling.source.Source.require_tokenizer", return_value=tiny_tokenizer()):
                train(folder / "model", data, folder / "out", task="full", recompute=True)
            check_figures(folder / "out", expected, 2e-3)
        except Exception as error:
            if verbose:
                traceback.print_exc(limit=-7)
            return "refused" if isinstance(error, snugfit.InputError) else "WRONG", " ".join(str(error).split())[:200]
    return "works", ""


def main(*chosen):
    page = Path(__file__).parents[1] / "docs" / "models.md"
    families, wrong = (
        chosen or re.findall(r"\| `(\S+)` \| works", page.read_text().partition("image-text models\n")[0]),
        False,
    )
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tuning", "snugfit.api"])
    with ProcessPoolExecutor(mp_context=context, max_tasks_per_child=1) as pool:
        for family, result in zip(families, pool.map(sweep, families, [bool(chosen)] * len(families)), strict=True):
            print(family, *result, flush=True)
            wrong |= result[0] == "WRONG"
    return wrong


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
