"""An adapter runs and exports on the base that it learned on, and nothing of the user's leaks into a result."""

import json
import shutil

import pytest
import torch
from checks import contents, edit_json, logits, relative_error
from exports import export, save_adapter
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tiny import save_tiny, tiny_config, tiny_tokenizer
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, LlamaForCausalLM
from tuning import stock, train

import snugfit
from snugfit import InputError

PACKED = {"bits": 3, "method": "hqq", "group_size": 32}


@pytest.fixture(scope="module")
def qlora(llama, pairs, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SNUGFIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        return train(llama, pairs, tmp_path_factory.mktemp("qlora") / "run", lr=0.02, **PACKED).path


@pytest.fixture
def other(llama, tmp_path):
    """Other weights, under the same last name."""
    folder = shutil.copytree(llama, tmp_path / "v2" / llama.name)
    tensors = load_file(llama / "model.safetensors")
    save_file(tensors | {"model.norm.weight": -tensors["model.norm.weight"]}, folder / "model.safetensors")
    return folder


def divergence(found, expected):
    own, true = found.float().log_softmax(-1), expected.float().log_softmax(-1)
    return float((true.exp() * (true - own)).sum(-1).mean())


@pytest.mark.filterwarnings("error::UserWarning")
def test_it_runs_at_the_bits_and_method_that_it_learned_on_unless_others_are_asked_for(llama, qlora):
    trained = logits(snugfit.load(llama, adapter=qlora, **PACKED))
    assert torch.equal(logits(snugfit.load(llama, adapter=qlora)), trained)
    assert relative_error(logits(snugfit.load(llama, adapter=qlora, bits="none")), trained) > 0.05
    assert snugfit.plan(llama, adapter=qlora, bits=8).bits == 8


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_stored_model_that_is_rounded_differently_draws_a_warning(llama, stored, qlora, tmp_path):
    assert snugfit.plan(snugfit.quantize(llama, tmp_path / "same", **PACKED).path, adapter=qlora).bits == 3
    for work in (snugfit.plan, lambda model, adapter: snugfit.export(model, tmp_path / "out", "hf", adapter=adapter)):
        with pytest.warns(UserWarning, match="with 3-bit weights .method hqq.*whose 4-bit weights"):
            work(stored, adapter=qlora)


@pytest.mark.filterwarnings("error::UserWarning")
def test_from_pretrained_gives_its_base_or_warns(llama, qlora, monkeypatch):
    monkeypatch.chdir(llama.parent)
    for kind in (AutoModelForCausalLM, LlamaForCausalLM):
        with pytest.warns(UserWarning, match="trained on snugfit's 3-bit weights"):
            kind.from_pretrained(qlora)
    model = AutoModelForCausalLM.from_pretrained(qlora, quantization_config=snugfit.SnugfitConfig())
    assert torch.equal(logits(model), logits(snugfit.load(llama, adapter=qlora)))


def test_the_config_is_part_of_the_base(llama, own, pairs, tmp_path):
    edit_json(path := (base := own(llama)) / "config.json", tower="/private-client/tower")
    run = train(base, pairs, tmp_path / "run", steps=1).path
    assert not any(b"private-client" in data for data in contents(run).values())
    config = {key: value for key, value in json.loads(path.read_text()).items() if key != "rope_parameters"}
    path.write_text(json.dumps(config | {"rope_theta": 1e4, "use_cache": False, "pad_token_id": 5, "note": "mine"}))
    assert snugfit.plan(base, adapter=run).fits
    assert train(base, pairs, run, steps=2).steps == 2
    edit_json(path, rope_theta=50.0)
    for work in (
        lambda: snugfit.plan(base, adapter=run),
        lambda: export(base, tmp_path / "out", "hf", adapter=run),
        lambda: train(base, pairs, run, steps=3),
    ):
        with pytest.raises(InputError, match=r"another config.*rope_theta was 10000.0 and is 50.0"):
            work()
    with pytest.warns(UserWarning, match="another config"):
        assert snugfit.plan(base, adapter=run, force_adapter=True).fits


def test_a_limit_that_cannot_hold_its_base_streams_it(pairs, tmp_path):
    save_tiny(base := tmp_path / "base", hidden_size=1024, intermediate_size=2048, num_hidden_layers=2)
    adapter, options = train(base, pairs, tmp_path / "run", steps=1, bits="none").path, {"context": 64}
    limit = snugfit.plan(base, adapter=adapter, hardware="cpu=8GiB", **options).peak_bytes - 2**24
    plan = snugfit.plan(base, adapter=adapter, hardware=f"cpu={limit}", **options)
    assert (plan.fits, plan.bits, plan.disk_bytes > 0) == (True, None, True)


@pytest.mark.parametrize("format", ["hf", "compressed-tensors"])
def test_an_exports_default_keeps_the_tuning(llama, qlora, tmp_path, format):
    found = logits(stock(export(llama, tmp_path / "out", format, adapter=qlora).path))
    tuned, untuned = (logits(snugfit.load(llama, **PACKED, adapter=each)) for each in (qlora, None))
    on_dense = logits(stock(export(llama, tmp_path / "dense", "hf", adapter=qlora, base_bits="none").path))
    assert 50 * divergence(found, tuned) < min(divergence(untuned, tuned), divergence(on_dense, tuned))
    assert export(llama, tmp_path / "out", format, adapter=qlora).path == tmp_path / "out"


def test_another_model_is_refused_unless_the_user_insists(llama, stored, other, qlora, tmp_path):
    for adapter in (qlora, save_adapter(llama, tmp_path / "peft")):
        for work in (snugfit.plan, lambda model, **options: export(model, tmp_path / "out", "hf", **options)):
            with pytest.raises(InputError, match=r"not known to have the same weights.*other shards.*--force-adapter"):
                work(other, adapter=adapter)
        with pytest.warns(UserWarning, match="answers will be wrong"):
            assert snugfit.plan(other, adapter=adapter, force_adapter=True).fits
        assert snugfit.plan(shutil.copytree(llama, tmp_path / f"{adapter.name}-copy"), adapter=adapter).fits
        assert snugfit.plan(stored, adapter=adapter).fits
    save_tiny(tmp_path / "gpt2", "gpt2")
    with pytest.raises(InputError, match="made for another model"):
        snugfit.plan(tmp_path / "gpt2", adapter=qlora, force_adapter=True)


@pytest.mark.parametrize("name", ["owner/{}", "/cache/models--owner--{}/snapshots/0abc", None])
def test_where_only_a_name_is_known_that_decides(llama, stored, tmp_path, name):
    adapter = save_adapter(llama, tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=name and name.format(llama.name))
    assert all(snugfit.plan(model, adapter=adapter).fits for model in (llama, stored))
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="owner/another")
    with pytest.raises(InputError, match="trained on owner/another"):
        snugfit.plan(llama, adapter=adapter)


@pytest.mark.parametrize("bits", ["none", 4])
def test_pefts_copy_of_the_head_is_the_one_that_runs(llama, tmp_path, bits):
    config = LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    (model := get_peft_model(stock(llama), config)).lm_head.base_layer.weight.data.neg_()
    model.save_pretrained(adapter := tmp_path / "adapter")
    assert relative_error(logits(snugfit.load(llama, adapter=adapter, bits=bits)), logits(model)) < (
        1e-5 if bits == "none" else 0.3
    )


def test_one_inside_the_models_folder_is_never_ignored(llama, own, qlora):
    save_adapter(llama, folder := own(llama))
    for adapter in (None, qlora):
        with pytest.raises(InputError, match=r"adapter beside its weights.*--adapter"):
            snugfit.plan(folder, adapter=adapter)
    expected = logits(AutoModelForCausalLM.from_pretrained(folder))
    assert relative_error(logits(snugfit.load(folder, adapter=folder)), expected) < 1e-5


def test_one_for_a_multimodal_checkpoint_loads_in_peft(pairs, tmp_path):
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(tiny_config("gemma3", mm_tokens_per_image=4)).save_pretrained(
        base := tmp_path / "base"
    )
    tiny_tokenizer().save_pretrained(base)
    adapter = train(base, pairs, tmp_path / "run", lr=0.02, bits="none").path
    expected = logits(snugfit.load(base, adapter=adapter))
    assert relative_error(logits(snugfit.load(base)), expected) > 0.02
    assert (
        relative_error(logits(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)), expected)
        < 1e-4
    )


def test_a_damaged_adapter_is_refused_and_can_be_written_again(llama, pairs, tmp_path):
    path = train(llama, pairs, tmp_path / "run").path / "adapter_model.safetensors"
    whole = path.read_bytes()
    path.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.raises(InputError, match="fails its checksum"):
        snugfit.load(llama, adapter=path.parent)
    with pytest.raises(InputError, match=r"fails its checksum.*delete .*adapter_config.json"):
        train(llama, pairs, path.parent)
    path.with_name("adapter_config.json").unlink()
    assert train(llama, pairs, path.parent).plan is None
    assert path.read_bytes() == whole
    edit_json(path.with_name("adapter_config.json"), lora_alpha=33)
    with pytest.raises(InputError, match="lora_alpha was 32"):
        snugfit.load(llama, adapter=path.parent)


def test_results_hold_no_path_of_the_users(llama, pairs, tmp_path):
    base = shutil.copytree(llama, (private := tmp_path / "private-client") / "model")
    data, shared = shutil.copy(pairs, private), tmp_path / "shared"
    stored = snugfit.quantize(base, private / "stored", method="rtn").path
    snugfit.quantize(base, shared / "stored", method="rtn")
    snugfit.load(base, bits=4, method="rtn").save_pretrained(shared / "saved")
    for name, model, task in (("lora", base, "lora"), ("qlora", stored, "lora"), ("full", base, "full")):
        train(model, data, shared / name, task=task, steps=1)
    for format in ("hf", "gguf"):
        export(base, shared / f"out.{format}", format, adapter=shared / "lora")
    assert [name for name, data in contents(shared).items() if b"private-client" in data] == []
    assert json.loads((shared / "lora" / "adapter_config.json").read_text())["base_model_name_or_path"] == "./model"
