"""LoRA on stacked experts, DoRA, and adapters that are continued, each against PEFT."""

import json

import pytest
import torch
from checks import edit_json, engine_logits, logits, relative_error
from exports import export
from peft import LoraConfig, PeftModel, get_peft_model
from preferences import PAIR_ROWS, plain_preferences, write_rows
from safetensors.torch import load_file, save_file
from tiny import save_tiny
from tuning import NO_DROPOUT, check_figures, check_lora, flat, plain_training, stock, train, weights

import snugfit
from snugfit import InputError

EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("granitemoe", {}, {"targets": "all-linear,experts", "offload": "disk", "changes": {"piece_weights": 300}}),
        ("gpt_oss", {}, {"targets": "experts.down_proj", "tier": "streamed", "recompute": True}),
        ("llama", {"attention_bias": True}, {"dora": True, "tier": "streamed", "recompute": True}),
        ("gpt2", NO_DROPOUT["gpt2"], {"dora": True}),
    ],
    ids=["experts", "transposed experts", "dora", "transposed dora"],
)
def test_it_trains_runs_and_merges_as_in_peft(tmp_path, pairs, family, changes, options):
    save_tiny(folder := tmp_path / "model", family, num_hidden_layers=2, **changes)
    check_lora(folder, pairs, out := tmp_path / "out", **options)
    expected, model = logits(PeftModel.from_pretrained(stock(folder), out)), snugfit.load(out, context=64, batch=2)
    assert relative_error(logits(stock(folder)), expected) > 3e-3
    assert relative_error(logits(model), expected) < 1e-5
    merged = export(out, tmp_path / "merged", "hf").path
    assert relative_error(logits(stock(merged)), expected) < 1e-5
    assert relative_error(engine_logits(model), engine_logits(snugfit.load(merged, context=64, batch=2))) < 1e-4


def from_peft(folder, output, **settings):
    torch.manual_seed(0)
    model = get_peft_model(stock(folder), LoraConfig(r=4, **settings))
    for name, parameter in model.named_parameters():
        parameter.data += 0.05 * torch.randn_like(parameter) * ("lora_" in name)
    model.save_pretrained(output)
    return model


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (
            "qwen3_moe",
            EXPERTS | {"rank_pattern": {"experts.down_proj": 2}, "alpha_pattern": {"experts.gate_up_proj": 3}},
        ),
        ("llama", {"target_modules": ["v_proj", "up_proj"], "use_dora": True, "use_rslora": True}),
    ],
    ids=["experts", "dora"],
)
def test_one_from_peft_is_continued_and_resumes_exactly(tmp_path, pairs, family, settings):
    save_tiny(folder := tmp_path / "model", family, num_hidden_layers=2)
    reference = from_peft(folder, first := tmp_path / "first", **settings)
    before, out = flat(reference), train(folder, pairs, tmp_path / "out", adapter=first).path
    check_figures(out, plain_training(reference))
    assert relative_error(flat(PeftModel.from_pretrained(stock(folder), out)) - before, flat(reference) - before) < 0.01
    assert relative_error(logits(snugfit.load(out)), logits(reference)) < 1e-3
    for name, steps in (("whole", 3), ("again", 2), ("again", 3)):
        train(first, pairs, tmp_path / name, steps=steps, schedule="constant")
    assert torch.equal(weights(tmp_path / "again"), weights(tmp_path / "whole"))
    with pytest.raises(InputError, match="holds a run with"):
        train(folder, pairs, out, adapter=tmp_path / "whole")
    with pytest.raises(InputError, match="goes on as it is"):
        train(folder, pairs, tmp_path / "other", adapter=first, rank=8)


def test_the_reference_of_a_continued_adapter_is_that_adapter(llama, tmp_path):
    model = from_peft(llama, first := tmp_path / "first", target_modules=["v_proj"])
    data = write_rows(tmp_path / "rows.jsonl", PAIR_ROWS)
    for steps in (2, 4):
        train(llama, data, out := tmp_path / "out", adapter=first, steps=steps, schedule="constant")
    check_figures(out, plain_preferences(model, PeftModel.from_pretrained(stock(llama), first), PAIR_ROWS, 0.1), 1e-3)


def test_a_qlora_adapter_goes_on_at_its_own_bits(llama, pairs, tmp_path, monkeypatch):
    monkeypatch.chdir(llama.parent)
    first = train(llama, pairs, tmp_path / "first", bits=3, method="rtn", dora=True, steps=1).path
    for steps in (1, 2):
        result = train(first, pairs, tmp_path / "out", steps=steps)
    assert (result.plan.bits, snugfit.plan(result.path).bits) == (3, 3)
    merged = export(result.path, tmp_path / "merged", "hf").path
    assert relative_error(logits(snugfit.load(result.path)), logits(stock(merged))) < 0.05


def test_an_early_peft_had_the_experts_halves_the_other_way_round(tmp_path):
    save_tiny(folder := tmp_path / "model", "qwen3_moe", num_hidden_layers=1)
    model = from_peft(folder, adapter := tmp_path / "adapter", **EXPERTS)
    tensors, count = load_file(path := adapter / "adapter_model.safetensors"), model.config.num_experts
    for key in [key for key in tensors if "experts" in key and "lora_A" in key]:
        down, up = tensors[key].view(count, 4, -1), tensors[other := key.replace("lora_A", "lora_B")].view(-1, 4, count)
        tensors[key], tensors[other] = up.permute(2, 1, 0).flatten(0, 1), down.permute(2, 1, 0).flatten(1)
    save_file({key: each.contiguous() for key, each in tensors.items()}, path)
    edit_json(adapter / "adapter_config.json", peft_version="0.18.1")
    assert relative_error(logits(snugfit.load(folder, adapter=adapter)), logits(model)) < 1e-5
    edit_json(adapter / "adapter_config.json", target_parameters=["experts.down_proj"])
    with pytest.raises(InputError, match="than its target_parameters name"):
        snugfit.plan(folder, adapter=adapter)


def test_experts_are_adapted_only_when_they_are_named(cli, tmp_path, pairs):
    save_tiny(folder := tmp_path / "model", "qwen2_moe", num_hidden_layers=1)
    assert (
        "--targets all-linear,experts" in cli("train", folder, "--data", pairs, "-o", tmp_path / "a", "--steps", 1).err
    )
    out = train(folder, pairs, tmp_path / "b", targets="down_proj", steps=1).path
    assert "target_parameters" not in json.loads((out / "adapter_config.json").read_text())
    with pytest.raises(InputError, match="neither dropout nor DoRA"):
        snugfit.plan(folder, task="lora", targets="experts", dora=True)
