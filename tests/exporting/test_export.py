"""Exports to folders, judged by stock transformers."""

import json
import subprocess
import sys

import gguf
import pytest
import torch
from checks import contents, edit_json, logits, relative_error
from exports import as_stock, export, save_adapter
from peft import PeftModel
from safetensors.torch import load_file, save_file
from tiny import save_tiny, tiny_model, tiny_tokenizer, token_ids
from transformers import AutoModelForCausalLM, AutoTokenizer, CompressedTensorsConfig, GenerationConfig

import snugfit
from snugfit import InputError
from snugfit.formats.huggingface import writer

CT = "compressed-tensors"
WITHOUT_SNUGFIT = """
import sys, torch
from transformers import AutoModelForCausalLM
model, info = AutoModelForCausalLM.from_pretrained(sys.argv[1], output_loading_info=True)
assert not any(info.values()) and "snugfit" not in sys.modules, info
torch.save(model(torch.load(sys.argv[2])).logits, sys.argv[2])
"""


def stock(folder, **options):
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(info.values()), info
    return model


def test_a_stored_model_comes_out_as_shards_that_need_no_snugfit(llama, stored, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 200_000)
    result = snugfit.export(stored, tmp_path / "out", "hf")
    assert result.exact
    assert len(list(result.path.glob("model-*.safetensors"))) > 2
    torch.save(token_ids(), tmp_path / "ids")
    subprocess.run([sys.executable, "-c", WITHOUT_SNUGFIT, result.path, tmp_path / "ids"], check=True)
    assert relative_error(torch.load(tmp_path / "ids"), logits(as_stock(llama, stored))) < 1e-5


@pytest.mark.sample(2)
@pytest.mark.parametrize("family", ["gpt2", "mixtral", "qwen3_moe", "gpt_oss", "gemma3_text", "mamba", "gpt_neox"])
def test_a_checkpoint_comes_out_as_it_was_published(tmp_path, family):
    save_tiny(tmp_path / "dense", family)
    assert snugfit.export(tmp_path / "dense", tmp_path / "same", "hf").exact
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("dense", "same"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    stored = snugfit.quantize(tmp_path / "dense", tmp_path / "stored", method="rtn").path
    found = stock(snugfit.export(stored, tmp_path / "out", "hf").path).state_dict()
    torch.testing.assert_close(found, as_stock(tmp_path / "dense", stored).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("bits", [None, 4])
def test_an_adapter_is_merged(tmp_path, family, bits):
    save_tiny(base := tmp_path / "dense", family)
    adapter = save_adapter(base, tmp_path / "adapter")
    model = snugfit.quantize(base, tmp_path / "stored", bits=bits).path if bits else base
    plain = as_stock(base, model)
    before, expected = logits(plain), logits(PeftModel.from_pretrained(plain, adapter))
    found = logits(stock(snugfit.export(model, tmp_path / "out", "hf", adapter=adapter).path))
    assert relative_error(found, expected) < 1e-5 < 0.02 < relative_error(before, expected)


@pytest.mark.parametrize("format", ["hf", CT])
def test_the_template_and_stop_tokens_survive(llama, own, tmp_path, format):
    edit_json((source := own(llama)) / "generation_config.json", eos_token_id=[1, 7])
    stored = snugfit.quantize(source, tmp_path / "stored", method="rtn").path
    output = export(stored, tmp_path / "out", format, adapter=save_adapter(llama, tmp_path / "adapter")).path
    assert AutoTokenizer.from_pretrained(output).chat_template == tiny_tokenizer().chat_template
    assert GenerationConfig.from_pretrained(output).eos_token_id == [1, 7]


@pytest.mark.parametrize("format", ["hf", "gguf"])
def test_an_adapters_own_template_and_stop_token_come_along(cli, llama, tmp_path, format):
    adapter, tokenizer = save_adapter(llama, tmp_path / "adapter"), tiny_tokenizer()
    tokenizer.chat_template, tokenizer.eos_token = "four", tokenizer.convert_ids_to_tokens(7)
    tokenizer.save_pretrained(adapter)
    result = export(llama, tmp_path / "out", format, adapter=adapter)
    assert any("saved with the adapter" in note for note in result.notes)
    if format == "hf":
        assert AutoTokenizer.from_pretrained(result.path).chat_template == "four"
        assert 7 in GenerationConfig.from_pretrained(result.path).eos_token_id
    else:
        fields = gguf.GGUFReader(result.path).fields
        assert [fields[f"tokenizer.{key}"].contents() for key in ("chat_template", "ggml.eos_token_id")] == ["four", 7]
        asked = "--prompt", "a longer prompt", "--max-new-tokens", 1, "--json"
        assert cli("run", llama, "--adapter", adapter, *asked).json["prompt_tokens"] == 4


@pytest.mark.parametrize("target", ["gguf", "vllm"])
def test_a_model_made_for_a_target_can_be_tuned_and_merged(llama, pairs, tmp_path, target):
    stored = snugfit.quantize(llama, tmp_path / "stored", target=target, method="rtn").path
    adapter = snugfit.train(stored, data=pairs, output=tmp_path / "tuned", steps=3, batch=2, lr=0.01).path
    result = export(stored, tmp_path / "out", "hf", adapter=adapter)
    found, tuned = logits(stock(result.path)), logits(snugfit.load(stored, adapter=adapter))
    assert 5 * relative_error(found, tuned) < relative_error(logits(snugfit.load(stored)), tuned)
    assert not result.notes


@pytest.mark.parametrize("format", ["hf", "gguf"])
def test_tokens_that_the_model_has_no_rows_for_are_named(llama, tmp_path, format):
    adapter, tokenizer = save_adapter(llama, tmp_path / "adapter"), tiny_tokenizer()
    tokenizer.add_tokens([f"<new{index}>" for index in range(len(tokenizer), 302)])
    tokenizer.save_pretrained(adapter)
    with pytest.warns(UserWarning, match="2 more than the 300 tokens .* '<new300>'"):
        snugfit.export(llama, tmp_path / "out", format, adapter=adapter)


def test_mistaken_paths_say_what_to_name(cli, llama, tmp_path):
    adapter = save_adapter(llama, tmp_path / "adapter")
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    for arguments, advice in [
        (("quantize", llama, "-o", tmp_path / "a.gguf", "--for", "gguf"), "export --format gguf"),
        (("export", llama, "-o", tmp_path / "a.gguf", "--format", "hf"), "export --format gguf"),
        (("export", llama, "-o", f"{tmp_path}/a/", "--format", "gguf"), "a/model.gguf"),
        (("export", adapter, "-o", tmp_path / "a", "--format", "hf"), "save it again"),
        (("export", llama, "-o", tmp_path / "a", "--format", "hf", "--adapter", adapter), "save it again"),
    ]:
        result = cli(*arguments)
        assert (result.code, advice in result.err) == (2, True), result.err
    assert [path.name for path in tmp_path.iterdir()] == ["adapter"]
    assert "--format gguf" in cli("quantize", llama, "-o", tmp_path / "a", "--for", "gguf", "--method", "rtn").err


def test_python_callers_get_each_change_and_note_as_a_warning(cli, stored, tmp_path):
    with pytest.warns(UserWarning, match="Requantized|least error") as caught:
        result = snugfit.export(stored, tmp_path / "out", CT, progress=snugfit.Progress())
    assert [str(each.message) for each in caught] == [*map(str, result.changes), *result.notes]
    assert "warning" not in cli("export", stored, "-o", tmp_path / "again", "--format", CT).err


def test_what_an_adapter_has_for_images_is_passed_over(llama, tmp_path):
    adapter = save_adapter(llama, tmp_path / "adapter")
    expected = logits(stock(export(llama, tmp_path / "before", "hf", adapter=adapter).path))
    seeing = {f"base_model.model.model.vision_tower.q_proj.lora_{half}.weight": torch.ones(4, 4) for half in "AB"}
    save_file(load_file(path := adapter / "adapter_model.safetensors") | seeing, path)
    assert torch.equal(logits(stock(export(llama, tmp_path / "after", "hf", adapter=adapter).path)), expected)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_the_keys_that_older_readers_need_stay(tmp_path, family):
    save_tiny(dense := tmp_path / "dense", family)
    old = {"rope_theta": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    config = json.loads((dense / "config.json").read_text())
    del config["rope_parameters"]
    (dense / "config.json").write_text(json.dumps(config | old))
    output = snugfit.export(dense, tmp_path / "out", "hf").path
    assert json.loads((output / "config.json").read_text()).items() >= (old | {"torch_dtype": "float32"}).items()
    assert torch.equal(logits(stock(output)), logits(stock(dense)))


def test_rounding_is_measured_and_never_silent(llama, stored, tmp_path):
    adapter = save_adapter(llama, tmp_path / "adapter", ["q_proj"])
    with pytest.warns(UserWarning, match="to bfloat16"):
        result = snugfit.export(stored, tmp_path / "out", "hf", adapter=adapter, dtype="bfloat16")
    (merged,) = (change for change in result.changes if change.adapter_error)
    base, exact = (as_stock(llama, stored, **options).state_dict() for options in ({}, {"adapter": adapter}))
    base, exact, found = (
        torch.cat([state[name].float() for name in base if "q_proj" in name])
        for state in (base, exact, stock(result.path).state_dict())
    )
    assert merged.tensors == 4
    assert merged.error == pytest.approx(float((found - exact).norm() / exact.norm()), rel=1e-2)
    assert merged.adapter_error == pytest.approx(float((found - exact).norm() / (exact - base).norm()), rel=1e-2)


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"bits": 8, "method": "rtn"}),
        ("llama", {"group_size": 0, "method": "best"}),
        ("qwen2", {"dtype": "bfloat16"}),
        ("mixtral", {}),
        ("qwen3_moe", {"bits": 8}),
    ],
    ids=str,
)
def test_vllm_holds_what_was_quantized_for_it(tmp_path, family, options):
    tiny_model(family).to(getattr(torch, options.get("dtype", "float32"))).save_pretrained(dense := tmp_path / "dense")
    stored = snugfit.quantize(dense, tmp_path / "stored", target="vllm", **options).path
    result = snugfit.export(stored, tmp_path / "out", CT)
    assert result.exact
    assert result.size_bytes < 0.7 * (dense / "model.safetensors").stat().st_size
    expected = as_stock(dense, stored)
    assert relative_error(logits(stock(result.path, dtype=torch.float32)), logits(expected)) < 1e-5
    assert relative_error(logits(snugfit.load(stored, dtype="float32")), logits(expected)) < 0.05
    unpacked = stock(result.path, dtype=torch.float32, quantization_config=CompressedTensorsConfig(dequantize=True))
    assert relative_error(logits(unpacked), logits(expected)) < 1e-2


def test_w8a8_for_ascend(llama, tmp_path):
    stored = snugfit.quantize(llama, tmp_path / "stored", target="vllm-ascend").path
    result, expected = snugfit.export(stored, tmp_path / "out", CT), as_stock(llama, stored)
    assert result.exact
    assert "activations" in result.notes[0]
    settings = json.loads((result.path / "config.json").read_text())["quantization_config"]
    group, tensors = settings["config_groups"]["group_0"], load_file(result.path / "model.safetensors")
    assert (settings["format"], settings["ignore"]) == ("int-quantized", ["lm_head"])
    assert (group["weights"]["strategy"], group["input_activations"]["strategy"]) == ("channel", "token")
    name = "model.layers.1.mlp.down_proj.weight"
    assert (tensors[name].dtype, tensors[f"{name}_scale"].shape) == (torch.int8, (64, 1))
    assert torch.equal(tensors[name] * tensors[f"{name}_scale"], expected.get_parameter(name))
    assert 1e-4 < relative_error(logits(stock(result.path)), logits(expected)) < 0.05


@pytest.mark.parametrize(
    ("quantizing", "bits", "action", "form", "error"),
    [
        ({}, None, "requantized", "int8 in groups of 32", 0.02),
        ({}, 4, "requantized", "int4 in groups of 32", 0.3),
        (None, 4, "quantized", "int4 in groups of 32", 0.3),
        ({"method": "rtn", "group_size": 32}, None, None, None, 1e-5),
        ({"method": "rtn", "bits": 6}, None, None, None, 1e-5),
    ],
    ids=str,
)
def test_other_models_are_kept_or_requantized(llama, tmp_path, quantizing, bits, action, form, error):
    model = llama if quantizing is None else snugfit.quantize(llama, tmp_path / "stored", **quantizing).path
    result = export(model, tmp_path / "out", CT, bits=bits)
    assert [(change.action, change.form, change.tensors) for change in result.changes] == [(action, form, 28)] * bool(
        form
    )
    assert bool(form) == any("quantize --for vllm" in note for note in result.notes)
    assert relative_error(logits(stock(result.path)), logits(as_stock(llama, model))) < error


def test_the_command_reports_and_a_second_run_changes_nothing(cli, stored, tmp_path):
    arguments = "export", stored, "-o", tmp_path / "out", "--format", CT
    assert "Requantized 28 tensors to int8" in cli(*arguments).out
    before, again = contents(tmp_path / "out"), cli(*arguments, "--json")
    assert (again.json["exact"], again.json["changes"][0]["tensors"]) == (False, 28)
    assert "holds this export already" in again.err
    assert "other settings" in cli(*arguments, "--bits", 4).err
    assert contents(tmp_path / "out") == before
    assert str(stored).encode() not in b"".join(before.values())


@pytest.mark.parametrize(
    ("verb", "options", "code", "cause"),
    [
        ("export", ["--format", "onnx"], 2, "not a choice of format"),
        ("export", ["--format", "hf", "--bits", 4], 2, "dense"),
        ("export", ["--format", "gguf", "--bits", 3], 2, "takes 4 or 5 or 8"),
        ("export", ["--format", "gguf", "--for", "vllm"], 2, "takes --format compressed-tensors"),
        ("export", ["--format", "hf", "--adapter", "nowhere"], 2, "not a finished adapter"),
        ("export", ["--format", "hf", "--memory", "100MiB"], 3, "would fit"),
        ("quantize", ["--for", "ollama"], 2, "not a choice of target"),
        ("quantize", ["--for", "vllm-ascend", "--bits", 4], 2, "takes 8"),
        ("quantize", ["--for", "gguf", "--method", "hqq"], 2, "zero-points"),
        ("quantize", ["--for", "gguf", "--group-size", 64], 2, "takes 32"),
        ("quantize", ["--for", "vllm", "--group-size", 64], 2, "Use --group-size 32"),
        ("quantize", ["--for", "vllm", "--size", "1MB"], 2, "one width"),
    ],
)
def test_bad_options_come_before_the_weights_and_write_nothing(cli, llama, own, tmp_path, verb, options, code, cause):
    ((folder := own(llama)) / "model.safetensors").unlink()
    result = cli(verb, folder, "-o", tmp_path / "out", *options)
    assert (result.code, result.out) == (code, "")
    assert cause in result.err
    assert [path.name for path in tmp_path.iterdir()] == ["own"]


@pytest.mark.parametrize(("family", "cause"), [("gpt2", "no matrix"), ("gpt_oss", "for each expert")])
def test_what_compressed_tensors_cannot_hold_is_refused(tmp_path, family, cause):
    save_tiny(tmp_path / "dense", family)
    with pytest.raises(InputError, match=cause):
        snugfit.export(tmp_path / "dense", tmp_path / "out", CT)


@pytest.mark.parametrize(("value", "cause"), [(1e6, "overflows float16"), (float("nan"), "holds NaN")])
def test_values_that_cannot_be_written_are_named(llama, own, tmp_path, value, cause):
    tensors = load_file(path := own(llama) / "model.safetensors")
    tensors["model.layers.2.mlp.up_proj.weight"][3, 4] = value
    save_file(tensors, path)
    with pytest.raises(InputError, match=f"layers.2.mlp.up_proj.weight {cause}"):
        export(path.parent, tmp_path / "out", "hf", dtype="float16")
    assert not (tmp_path / "out").exists()
