import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from checks import contents, dequantized, logits, relative_error
from safetensors.torch import load_file, save_file
from tiny import save_tiny, tiny_model, token_ids

import snugfit
from snugfit import DoesNotFitError, InputError
from snugfit.formats.huggingface.reader import Checkpoint
from snugfit.hub.model_files import ModelFiles
from snugfit.jobs import quantization
from snugfit.modeling.source import open_source
from snugfit.planner import bit_allocation, memory, quantize_time
from snugfit.quant import solver
from snugfit.quant.statistics import token_weights
from snugfit.quantizing import host_products
from snugfit.quantizing.job import Job
from snugfit.quantizing.observed import Backing, ObservedMatrix, observed_model
from snugfit.quantizing.sequential_calibration import SequentialCalibration
from snugfit.spec.anatomy import Param
from snugfit.spec.hardware import Speeds
from snugfit.spec.progress import QUIET
from snugfit.spec.scheme import WIDTHS
from snugfit.spec.settings import METHODS, Recipe
from snugfit.system.workers import CALLER, single_threaded_workers, torch_threads

TEXT = "Le café ferme à six heures, and the train leaves at seven.\n" * 30


def distance(folder, original):
    return relative_error(logits(snugfit.load(folder), token_ids(4, 60)), logits(original, token_ids(4, 60)))


def test_every_width_runs_on_sizes_that_do_not_divide(tmp_path):
    original = save_tiny(tmp_path / "in", hidden_size=100, intermediate_size=576, vocab_size=301, num_hidden_layers=2)
    errors = []
    for bits in WIDTHS:
        report = snugfit.quantize(tmp_path / "in", tmp_path / str(bits), bits=bits, group_size=128, method="rtn")
        assert all(len(param.shape) == 1 for param in report.dense)
        model = snugfit.load(report.path)
        assert relative_error(logits(model), logits(dequantized(original, model))) < 0.04
        errors.append(distance(report.path, original))
    assert errors == sorted(errors, reverse=True)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_stays_near_the_original(llama, tmp_path, method):
    report = snugfit.quantize(llama, tmp_path / "out", bits=6, method=method)
    assert distance(report.path, tiny_model("llama")) < 0.08
    assert report.weights_by_bits == {6: 4 * (2 * 64 * 64 + 2 * 32 * 64 + 3 * 96 * 64), 8: 2 * 300 * 64}


@pytest.mark.parametrize("int16", {False, host_products.uses_int16()})
def test_block_by_block_statistics_equal_those_of_whole_passes(llama, monkeypatch, int16):
    monkeypatch.setattr(host_products, "uses_int16", lambda: int16)
    source, model, ids, expected = open_source(llama), tiny_model("llama"), token_ids(3, 40), {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, args, name=name: expected.update({f"{name}.weight": args[0]}))
    logits(model, ids)
    checkpoint, units = Checkpoint(source.origin, source.skeleton(), source.anatomy, QUIET), source.anatomy.units
    backing = Backing(checkpoint, torch.device("cpu"), CALLER)
    calibrator = SequentialCalibration(source, backing, ids.tolist(), set(units), None)
    found = {name: seen.squares.sum() for unit in units for (name, _), seen in calibrator.run_through(unit).items()}
    assert found == pytest.approx(
        {name: float((x.flatten(0, 1) * token_weights(x)).square().sum()) for name, x in expected.items()},
        rel=1e-3 if int16 else 1e-4,
    )


@pytest.mark.sample(2)
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
@pytest.mark.parametrize("int16", {False, host_products.uses_int16()})
def test_the_result_is_the_same_for_any_thread_count(tmp_path, monkeypatch, family, int16):
    # Small shares, so that these matrices take several jobs, and some are solved a run at a time.
    monkeypatch.setattr(host_products, "uses_int16", lambda: int16)
    monkeypatch.setattr(host_products, "FEWEST_WEIGHTS", 1)
    monkeypatch.setattr(memory, "WHOLE_MATRIX_WEIGHTS", 64 * 64)
    monkeypatch.setattr(solver, "GPTQ_RUN_WEIGHTS", 1)
    save_tiny(tmp_path / "in", family, num_hidden_layers=2)
    one, three = (snugfit.quantize(tmp_path / "in", tmp_path / str(n), size="1GiB", threads=n) for n in (1, 3))
    assert contents(one.path) == contents(three.path)
    assert one.errors == three.errors


@pytest.mark.parametrize("int16", {False, host_products.uses_int16()})
def test_products_on_workers_equal_torchs(monkeypatch, int16):
    monkeypatch.setattr(host_products, "uses_int16", lambda: int16)
    monkeypatch.setattr(Param, "slab_rows", lambda self: 208)
    weight, x, gradient = torch.randn(500, 700), torch.randn(2, 9, 700), torch.randn(2, 9, 500)
    param, done = Param("w", (500, 700), "float32", ""), []
    with torch_threads(3), single_threaded_workers() as workers:
        given = param, lambda a, b: weight[a:b], workers, [lambda: done.append(1)]
        y, back = host_products.multiply(x, *given), host_products.multiply_reversed(gradient, *given)
    assert relative_error(y, x @ weight.T) < 6e-4
    assert relative_error(back, gradient @ weight) < 6e-4
    assert done == [1, 1]


@pytest.mark.parametrize("family", ["gpt2", "gpt_oss"])
def test_calibration_runs_matrices_that_are_stored_transposed(tmp_path, family):
    original = save_tiny(tmp_path, family)
    source = open_source(ModelFiles.local(tmp_path), "float32")
    checkpoint = Checkpoint(source.origin, source.skeleton(), source.anatomy, QUIET)
    assert any(map(checkpoint.reads_across, source.anatomy.matrices))
    observer = partial(ObservedMatrix, backing=Backing(checkpoint, torch.device("cpu"), CALLER))
    ids, found = torch.arange(24).view(2, 12), []
    for model in (observed_model(source, checkpoint, observer), original):
        inputs = model.get_input_embeddings()(ids).detach().requires_grad_()
        logits = model(inputs_embeds=inputs).logits
        found.append((logits, *torch.autograd.grad(logits.square().sum(), inputs)))
    assert max(map(relative_error, *found)) < 3e-3


def test_the_callers_modes_do_not_reach_the_result(llama, stored, tmp_path):
    with torch.inference_mode(), torch.autocast("cpu"):
        report = snugfit.quantize(llama, tmp_path / "out", threads=2)
    assert contents(report.path) == contents(stored)


def test_the_time_is_told_before_the_work_and_only_then(llama, tmp_path, monkeypatch):
    class Listener(snugfit.Progress):
        def note(self, message):
            heard.append(message)

        def task(self, label, total):
            heard.append(label)
            return super().task(label, total)

    heard = []
    monkeypatch.setattr(quantize_time, "CORE_PRODUCTS_PER_SECOND", 1e5)
    monkeypatch.setattr(quantization, "known_speeds", Speeds)
    for _ in range(2):
        snugfit.quantize(llama, tmp_path / "out", progress=Listener())
    assert re.fullmatch(r"Quantizing will take about .* hours\. --method rtn would take about .*quality\.", heard[0])
    assert heard[1:] == ["Quantizing"]
    mixed = Job(open_source(llama), Recipe(), None, 7.5, mixed=True)
    assert "--method rtn --bits 6 would" in mixed.time_notice(1, True)
    assert "--method" not in Job(open_source(llama), Recipe("rtn"), None, 4).time_notice(1, True)


def test_size_is_met_and_the_sensitive_layers_get_the_bits(tmp_path):
    model = save_tiny(tmp_path / "in", hidden_size=128, intermediate_size=512)
    with torch.no_grad():
        model.model.layers[1].mlp.down_proj.weight *= 4
        model.model.layers[2].mlp.down_proj.weight /= 20
    model.save_pretrained(tmp_path / "in")
    uniform = snugfit.quantize(tmp_path / "in", tmp_path / "uniform", bits=3)
    size = sum(path.stat().st_size for path in uniform.path.glob("*.safetensors"))
    mixed = snugfit.quantize(tmp_path / "in", tmp_path / "mixed", size=size)
    assert 0.93 * size < sum(path.stat().st_size for path in mixed.path.glob("*.safetensors")) <= size
    bits = {param.name: param.scheme.bits for param in mixed.params if param.scheme}
    assert bits["model.layers.1.mlp.up_proj.weight"] > bits["model.layers.2.mlp.up_proj.weight"]
    assert distance(mixed.path, model) < 0.85 * distance(uniform.path, model)


def test_calibration_text_matters_and_its_encoding_does_not(llama, stored, tmp_path):
    (tmp_path / "clean.txt").write_text(TEXT, encoding="utf-8")
    (tmp_path / "notepad.txt").write_text(TEXT, encoding="utf-16", newline="\r\n")
    clean, notepad, generated = (
        contents(snugfit.quantize(llama, tmp_path / f"out{index}", calibration=text).path)
        for index, text in enumerate([tmp_path / "clean.txt", tmp_path / "notepad.txt", "generated"])
    )
    assert clean == notepad
    assert len({files["weights-00000.safetensors"] for files in (clean, generated, contents(stored))}) == 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bits": 7}, "Choose 2, 3"),
        ({"bits": 4, "size": "1GiB"}, "not both"),
        ({"size": "1KB"}, "needs --size 1MiB"),
        ({"threads": 0}, "threads must be a whole number"),
        ({"group_size": 48}, "multiple of 32"),
        ({"layout": "dense"}, "layout"),
        ({"layout": "compact", "method": "rtn"}, "only the affine layout"),
        ({"layout": "compact", "target": "gguf"}, "cannot hold the compact"),
        ({"method": "awq"}, "Unknown method"),
        ({"calibration": "absent.txt"}, "absent.txt"),
        ({"calibration": "generated", "method": "rtn"}, "no calibration"),
        ({"device": "cuda:99"}, "cannot be used"),
    ],
)
def test_bad_options_write_nothing(llama, tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        snugfit.quantize(llama, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_too_little_memory(llama, tmp_path):
    with pytest.raises(DoesNotFitError, match=r"over the limit.*\n--memory \d+MiB would fit"):
        snugfit.quantize(llama, tmp_path / "out", memory="100MiB")


@pytest.mark.parametrize("name", ["model.layers.2.mlp.up_proj.weight", "model.norm.weight"])
@pytest.mark.parametrize("method", ["default", "rtn"])
def test_nan_in_a_checkpoint_is_named(llama, own, tmp_path, name, method):
    path = own(llama) / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    tensors[name][3] = torch.nan
    save_file(tensors, path)
    with pytest.raises(InputError, match=f"{name} holds NaN"):
        snugfit.quantize(path.parent, tmp_path / "out", method=method)
    assert not (tmp_path / "out").exists()


KILLED_IN_THE_THIRD_BLOCK = """
import os, signal, sys, snugfit
from snugfit.io.safetensors import SafetensorsWriter as Writer
append = Writer.append
def dying(self, name, piece):
    if "layers.2.mlp" in name:
        os.kill(os.getpid(), signal.SIGKILL)
    append(self, name, piece)
Writer.append = dying
snugfit.quantize(sys.argv[1], sys.argv[2], size=150_000, method="best")
"""


def test_a_killed_run_resumes_and_writes_the_same_bytes(llama, tmp_path):
    output = tmp_path / "out"
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_THE_THIRD_BLOCK, llama, output], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert not output.exists()
    times = {path.name: path.stat().st_mtime_ns for path in tmp_path.glob(".*/model/*.safetensors")}
    for folder in (output, tmp_path / "unbroken"):
        snugfit.quantize(llama, folder, size=150_000, method="best")
    assert contents(output) == contents(tmp_path / "unbroken")
    assert [(output / name).stat().st_mtime_ns == times[name] for name in sorted(times)] == [True, True, False]
    assert not list(tmp_path.glob(".*"))


def test_blocks_made_at_other_widths_are_not_reused(llama, tmp_path, monkeypatch):
    class Interrupt(snugfit.Progress):
        @contextmanager
        def task(self, label, total):
            def advance(amount):
                if label == "Quantizing":
                    raise KeyboardInterrupt

            yield advance

    options = {"size": 150_000, "method": "rtn"}
    with monkeypatch.context() as patch:
        patch.setattr(bit_allocation, "allocate", lambda anatomy, *rest: bit_allocation.uniform(anatomy, 8, rest[-1]))
        with pytest.raises(KeyboardInterrupt):
            snugfit.quantize(llama, tmp_path / "out", progress=Interrupt(), **options)
    assert list(tmp_path.glob(".*/model/*.safetensors"))
    resumed, unbroken = (snugfit.quantize(llama, tmp_path / name, **options).path for name in ("out", "unbroken"))
    assert contents(resumed) == contents(unbroken)


def test_blocks_made_with_other_settings_are_not_reused(llama, stored, tmp_path):
    class Interrupt(snugfit.Progress):
        @contextmanager
        def task(self, label, total):
            def advance(amount):
                raise KeyboardInterrupt

            yield advance

    with pytest.raises(KeyboardInterrupt):
        snugfit.quantize(llama, tmp_path / "out", method="best", progress=Interrupt())
    assert list(tmp_path.glob(".*/model/*.safetensors"))
    assert contents(snugfit.quantize(llama, tmp_path / "out").path) == contents(stored)


@pytest.mark.parametrize("options", [{"bits": 4}, {"size": "1GiB"}], ids=str)
def test_hqq_spares_the_heads_loud_inputs(tmp_path, options):
    model = save_tiny(tmp_path / "dense", "gpt2")
    with torch.no_grad():
        model.transformer.ln_f.weight[5] = 30
    model.save_pretrained(tmp_path / "dense")
    snugfit.quantize(tmp_path / "dense", tmp_path / "out", method="hqq", **options)
    head = snugfit.load(tmp_path / "out").lm_head.weight.dequantize()
    errors = (head - model.lm_head.weight).square().mean(0).sqrt()
    assert errors[5] < 0.6 * errors.median()


def test_what_every_token_uses_gets_more_bits_than_many_experts(tmp_path):
    save_tiny(tmp_path / "in", "qwen2_moe", num_experts=32, num_hidden_layers=1)
    report = snugfit.quantize(tmp_path / "in", tmp_path / "out", bits=4)
    widths = {
        param.name.removesuffix(".weight").split(".", 4)[-1]: param.scheme.bits
        for param in report.params
        if param.scheme
    }
    assert [widths[name] for name in ("experts.down_proj", "q_proj", "shared_expert.up_proj", "lm_head")] == [
        4,
        5,
        5,
        6,
    ]
    assert snugfit.load(report.path, bits=4).snugfit_plan.bits > 4
    with pytest.raises(InputError, match="not 5"):
        snugfit.load(report.path, bits=5)


def test_an_expert_that_calibration_never_reaches_gets_the_shared_statistics(tmp_path):
    save_tiny(tmp_path, "qwen3_moe", num_experts=16, num_hidden_layers=1)
    source = open_source(tmp_path)
    checkpoint = Checkpoint(source.origin, source.skeleton(), source.anatomy, QUIET)
    unit, backing = source.anatomy.units[0], Backing(checkpoint, torch.device("cpu"), CALLER)
    calibration = SequentialCalibration(source, backing, [[5, 6, 7, 8, 9]], {unit}, None)
    found = calibration.run_through(unit)
    calibration.close()
    first = [found[f"{unit}.mlp.experts.gate_up_proj", expert] for expert in range(16)]
    assert min(each.tokens for each in first) == 0
    assert all(len(each.moments().directions) >= 16 for each in first)
    assert not any(each.pool for (name, _), each in found.items() if "gate_up_proj" not in name)
