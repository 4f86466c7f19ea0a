"""What an earlier release wrote opens in this one. The fixtures are never made again: a new format adds a folder."""

import shutil
from pathlib import Path

import pytest
import torch
from checks import logits, relative_error
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import snugfit

V1 = Path(__file__).parent / "fixtures" / "v1"
EXPECTED = load_file(V1 / "expected.safetensors")


def error_of(model, name):
    return relative_error(logits(model, EXPECTED["ids"])[0, -4:], EXPECTED[name])


def adapter_in(folder):
    return torch.cat([half.flatten() for _, half in sorted(load_file(folder / "adapter_model.safetensors").items())])


@pytest.mark.parametrize("name", ["mixed", "hqq", "for-gguf"])
def test_a_stored_model_of_format_1_opens(name, tmp_path):
    assert error_of(snugfit.load(V1 / name), name) < 0.02  # the kernel rounds activations
    dense = snugfit.export(V1 / name, tmp_path / "dense", "hf").path
    assert error_of(AutoModelForCausalLM.from_pretrained(dense), name) < 1e-5


def test_a_run_of_format_1_gives_its_adapter_and_goes_on(tmp_path):
    assert error_of(snugfit.load(V1 / "mixed", adapter=V1 / "run"), "with-adapter") < 0.02
    run, steps = shutil.copytree(V1 / "run", tmp_path / "run"), []

    class Steps(snugfit.Progress):
        def trained(self, metrics, total):
            steps.append(metrics["step"])

    settings = {"rank": 2, "batch": 2, "lr": 0.01, "schedule": "constant", "warmup": 0, "dtype": "float32"}
    snugfit.train(V1 / "mixed", V1 / "pairs.jsonl", run, steps=4, device="cpu", progress=Steps(), **settings)
    assert steps == [3, 4]
    start = adapter_in(V1 / "run")
    assert relative_error(adapter_in(run) - start, EXPECTED["after-four-steps"] - start) < 0.1
