"""What an earlier release wrote opens in this one. The fixtures are never made again: a new format adds a folder."""

import shutil
from pathlib import Path

import pytest
import torch
from checks import contents, logits, relative_error
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import snugfit
from snugfit.formats.stored.manifest import read_manifest

V1 = Path(__file__).parents[1] / "fixtures" / "v1"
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


@pytest.mark.parametrize("name", ["compact", "for-q4-k-m"])
def test_a_stored_model_of_format_2_opens(name, tmp_path):
    folder = V1.with_name("v2")
    expected = load_file(folder / "expected.safetensors")
    dense = AutoModelForCausalLM.from_pretrained(snugfit.export(folder / name, tmp_path / "dense", "hf").path)
    for model, tolerance in ((snugfit.load(folder / name), 0.02), (dense, 1e-5)):
        assert relative_error(logits(model, expected["ids"])[0, -4:], expected[name]) < tolerance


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


RELEASED = V1.with_name("0.1.0")
RUN = {"rank": 2, "batch": 2, "lr": 0.01, "schedule": "constant", "warmup": 0, "dtype": "float32", "device": "cpu"}
RUN |= {"targets": "q_proj,v_proj"}


def test_a_qlora_run_of_the_first_release_keeps_its_base_and_goes_on(tmp_path):
    expected, base = load_file(RELEASED / "expected.safetensors"), RELEASED / "base"
    model = snugfit.load(base, adapter=RELEASED / "qlora", dtype="float32")
    assert relative_error(logits(model, expected["ids"])[0, -4:], expected["qlora"]) < 0.02
    run, start = shutil.copytree(RELEASED / "qlora", tmp_path / "run"), adapter_in(RELEASED / "qlora")
    snugfit.train(base, RELEASED / "pairs.jsonl", run, steps=4, bits=4, method="rtn", group_size=32, **RUN)
    assert relative_error(adapter_in(run) - start, expected["after-four-steps"] - start) < 0.1


def test_a_run_of_format_2_gives_its_adapter_and_goes_on(tmp_path):
    folder = V1.with_name("v2")
    expected, run = load_file(folder / "run-expected.safetensors"), shutil.copytree(folder / "run", tmp_path / "run")
    model, start = snugfit.load(V1 / "mixed", adapter=run), adapter_in(run)
    assert relative_error(logits(model, EXPECTED["ids"])[0, -4:], expected["with-adapter"]) < 0.02
    snugfit.train(V1 / "mixed", folder / "preferences.jsonl", run, steps=4, dora=True, **RUN)
    assert relative_error(adapter_in(run) - start, expected["after-four-steps"] - start) < 0.1


def test_a_run_whose_labels_were_wrong_says_so_and_leaves_its_adapter(tmp_path):
    run, base = shutil.copytree(RELEASED / "mislabelled", tmp_path / "run"), RELEASED / "base"
    with pytest.raises(snugfit.InputError, match=r"labels were wrong.*snugfit export .* --adapter"):
        snugfit.train(base, RELEASED / "spelled.jsonl", run, steps=9, **RUN)
    merged = snugfit.export(base, tmp_path / "merged", "hf", adapter=run).path
    assert snugfit.train(merged, RELEASED / "spelled.jsonl", tmp_path / "next", steps=1, **RUN).steps == 1


def test_a_model_of_format_1_keeps_its_checksum():
    """Adapters name their base by it."""
    assert read_manifest(V1 / "mixed").checksum == "84960921b95e5d38"


def test_a_run_and_an_adapter_that_name_no_layout_keep_their_affine_base(llama, pairs, tmp_path, cache):
    run, options = tmp_path / "run", RUN | {"bits": 4}
    snugfit.train(llama, pairs, run, steps=1, layout="affine", **options)
    (folder,) = cache.glob("*--*")
    # The cache is keyed by these settings, so the base that format 1's release left there is found.
    assert [*sorted(read_manifest(folder).settings)] == [
        "bits",
        "calibration",
        "dtype",
        "group_size",
        "method",
        "mixed",
        "size_bytes",
    ]
    assert "layout" not in (run / "training.json").read_text()
    assert snugfit.train(llama, pairs, run, steps=2, **options).steps == 2
    assert all(p.scheme.affine for p in snugfit.load(llama, adapter=run).snugfit_plan.anatomy.matrices)
    assert [*cache.glob("*--*")] == [folder]
    with pytest.raises(snugfit.InputError, match="layout"):
        snugfit.train(llama, pairs, run, steps=3, layout="compact", **options)


def test_an_affine_model_in_the_cache_is_not_replaced_unasked(llama, cache):
    """PEFT's adapters do not record the base that they learned on."""
    earlier = logits(snugfit.load(llama, bits=4, layout="affine"))
    assert torch.equal(logits(snugfit.load(llama, bits=4)), earlier)
    assert not torch.equal(compact := logits(snugfit.load(llama, bits=4, layout="compact")), earlier)
    assert torch.equal(logits(snugfit.load(llama, bits=4)), compact)
    assert len([*cache.glob("*--*")]) == 2


def test_a_run_on_a_stored_affine_model_resumes(pairs, tmp_path):
    for steps in (1, 2):
        assert snugfit.train(V1 / "mixed", pairs, tmp_path / "run", steps=steps, **RUN).steps == steps


def test_the_command_that_made_an_affine_model_still_finds_it_finished(llama, tmp_path):
    before = contents(snugfit.quantize(llama, tmp_path / "out", layout="affine").path)
    assert contents(snugfit.quantize(llama, tmp_path / "out").path) == before
    with pytest.raises(snugfit.InputError, match="other settings"):
        snugfit.quantize(llama, tmp_path / "out", layout="compact")
