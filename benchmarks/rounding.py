"""What int8 activations and the 8-bit cache add to the KL divergence of a model at 4 bits."""

import argparse
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import torch
from harness import LARGE, MEDIUM, SMALL, Scorecard
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import snugfit
from snugfit.kernels.cpu import native

WINDOW = 512


def log_probabilities(model: PreTrainedModel, window: torch.Tensor) -> torch.Tensor:
    """Through the cache that `generate` would use."""
    with torch.inference_mode():
        cache = model.generate(window[None, :1], max_new_tokens=1, return_dict_in_generate=True).cache
        return model(window[None, 1:], cache=cache).logits[0].float().log_softmax(-1)


def divergences(name: str, text: str, count: int) -> list[float]:
    """With float activations, with int8 ones, and with the 8-bit cache too."""
    ids = AutoTokenizer.from_pretrained(name)(text[: 8 * WINDOW * count], verbose=False).input_ids
    windows = torch.tensor(ids[: WINDOW * count]).view(count, WINDOW)
    dense = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    truth = [log_probabilities(dense, window) for window in windows]

    def divergence(folder: Path, cache_bits: int | None) -> float:
        options = {"dtype": "float32", "context": WINDOW, "forward_tokens": WINDOW, "cache_bits": cache_bits}
        model = snugfit.load(folder, device="cpu", **options)
        pairs = zip(truth, (log_probabilities(model, window) for window in windows), strict=True)
        return sum(float((true.exp() * (true - own)).sum(-1).mean()) for true, own in pairs) / count

    with tempfile.TemporaryDirectory(dir=Path(__file__).parent) as scratch:
        folder = snugfit.quantize(name, Path(scratch, "model"), bits=4, device="cpu").path
        with mock.patch.object(native, "INSTRUCTION_SETS", ()), warnings.catch_warnings(action="ignore"):
            exact = divergence(folder, None)
        return [exact, divergence(folder, None), divergence(folder, 8)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--models", nargs="+", default=[SMALL, MEDIUM, LARGE])
    parser.add_argument("--windows", type=int, default=4)
    options, card = parser.parse_args(), Scorecard()
    card.header("KL", "Float activations", "int8 activations", "And an 8-bit cache")
    for name in options.models:
        exact, rounded, cached = divergences(name, options.text.read_text(), options.windows)
        card.row(name, *(f"{kl:.4f}" for kl in (exact, rounded, cached)))
        card.target(f"{name}: int8 / float activations", rounded / exact, most=1.05)
    card.finish()


if __name__ == "__main__":
    main()
