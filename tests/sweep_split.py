"""Splits a tiny model of every causal-LM family over the NPUs that are here, and compares it with the host.

PYTHONPATH=tests/simulated python tests/sweep_split.py           every family that works on the host
PYTHONPATH=tests/simulated python tests/sweep_split.py mamba     some, with tracebacks
"""

import gc
import re
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import torch
import transformers
from checks import check_split
from tiny import tiny_config, tiny_model

import snugfit
from snugfit.spec.errors import summarize

TABLE = Path(__file__).parents[1] / "docs/models.md"


def split(family, folder):
    model = tiny_model(family)
    model.save_pretrained(folder / "original")
    if type(model.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        tiny_config(family).save_pretrained(folder / "original")
    snugfit.quantize(folder / "original", folder / "stored", bits=8, method="rtn", device="cpu")
    gc.collect()
    for index in range(torch.npu.device_count()):
        torch.npu.reset_peak_memory_stats(index)
    check_split(folder / "stored", "npu")


def main(*chosen):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(50)
    transformers.logging.disable_progress_bar()
    families, failed = (
        chosen or re.findall(r"\| `(\S+)` \| works", TABLE.read_text().partition("image-text models\n")[0]),
        [],
    )
    for family in families:
        with tempfile.TemporaryDirectory() as folder:
            try:
                split(family, Path(folder))
                print(family, "works", flush=True)
            except Exception as error:
                failed.append(family)
                print(family, type(error).__name__, summarize(error), flush=True)
                if chosen:
                    traceback.print_exc(limit=-5)
    print(f"{len(families) - len(failed)} of {len(families)} work.", *failed)
    return bool(failed)


if __name__ == "__main__":
    import torch_npu  # noqa: F401

    sys.exit(main(*sys.argv[1:]))
