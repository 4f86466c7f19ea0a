"""Inside other people's code: from_pretrained, save_pretrained, PEFT, Trainer and lm-eval."""

import copy
import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from checks import contents, generated_logits, load_with, logits, relative_error
from exports import as_stock, save_adapter
from peft import LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from tiny import save_tiny, tiny_model, tiny_tokenizer, token_ids
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM, Trainer, TrainingArguments

import snugfit
from snugfit import DoesNotFitError, InputError, SnugfitConfig, SnugfitError
from snugfit.integrations import plugin
from snugfit.weights.weight_tensor import WeightTensor

EXAMPLES = Path(__file__).parents[2] / "examples"
load = AutoModelForCausalLM.from_pretrained


def python(*arguments):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.mark.parametrize("imports", ["snugfit, transformers", "transformers.modeling_utils, snugfit"])
def test_importing_snugfit_is_enough_in_any_order(stored, imports):
    script = f"import sys, {imports}; model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])"
    assert python("-c", f"{script}; print(model.snugfit_plan.bits)", stored) == "4\n"


@pytest.mark.parametrize("zipped", [False, True])
def test_a_hook_runs_once_and_only_after_its_module_has(tmp_path, monkeypatch, zipped):
    (folder := tmp_path / "modules").mkdir()
    for name in ("watched", "bystander"):
        (folder / f"{name}.py").write_text(f"VALUE = {name!r}")
    monkeypatch.syspath_prepend(shutil.make_archive(str(folder), "zip", folder) if zipped else folder)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    seen = []
    for label in "ab":
        plugin._after_import("watched", lambda module, label=label: seen.append((label, module.VALUE)))
    try:
        assert importlib.util.find_spec("watched")  # as libraries ask whether another is installed
        importlib.import_module("bystander")
        assert not seen
        importlib.reload(importlib.import_module("watched"))
    finally:
        for name in ("watched", "bystander"):
            sys.modules.pop(name, None)
    assert seen == [("a", "watched"), ("b", "watched")]


def test_from_pretrained_is_load(llama, stored):
    expected = logits(snugfit.load(stored))
    for model in (
        load(stored),
        load(stored.parent, subfolder=stored.name, device_map="cpu", dtype="auto", low_cpu_mem_usage=True),
        LlamaForCausalLM.from_pretrained(stored, output_loading_info=True)[0],
        load(llama, quantization_config=SnugfitConfig(), device_map={"": "cpu"}),
        load(llama, quantization_config=SnugfitConfig(4).to_dict(), device_map="auto"),
    ):
        assert torch.equal(logits(model), expected)
    assert not hasattr(load(llama), "snugfit_plan")


def test_its_options_reach_the_plan(llama, stored):
    config = SnugfitConfig(3, method="rtn", group_size=32, context=40, batch=2)
    model = load(llama, quantization_config=config, dtype=torch.bfloat16, max_memory={"cpu": "9GiB"}, use_cache=False)
    plan = model.snugfit_plan.to_dict()
    assert [plan[key] for key in ("bits", "context", "batch", "dtype")] == [3, 40, 2, "bfloat16"]
    assert (plan["devices"][0]["limit_bytes"], model.config.use_cache) == (9 * 2**30, False)
    with pytest.raises(DoesNotFitError):
        load(stored, quantization_config=SnugfitConfig(memory="100MiB"))
    with pytest.raises(InputError, match="not a choice of bits"):
        SnugfitConfig(7)


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        (AutoModelForCausalLM, {"device_map": {"model": "cpu", "lm_head": "disk"}}, "places the layers itself"),
        (AutoModelForCausalLM, {"num_hidden_layers": 2}, "Change num_hidden_layers there"),
        (AutoModelForCausalLM, {"attn_implementation": "eager"}, "no place for attn_implementation"),
        (AutoModelForCausalLM, {"tie_word_embeddings": True}, "Change tie_word_embeddings there"),
        (LlamaForCausalLM, {"rope_parameters": None}, "Change rope_parameters there"),
        (AutoModel, {}, "quantize_module"),
    ],
)
def test_no_argument_is_ignored(stored, kind, options, cause):
    with pytest.raises(InputError, match=cause):
        kind.from_pretrained(stored, **options)


@pytest.mark.parametrize("tier", [None, "streamed"])
@pytest.mark.parametrize("bits", [4, None])
@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_save_pretrained_keeps_the_model_as_it_is_now(tmp_path, family, bits, tier):
    save_tiny(tmp_path / "dense", family)
    model = load_with(tmp_path / "dense", tier, bits=bits, method="rtn")
    next(tensor for tensor in model.parameters() if tensor.dim() == 1).data *= 1.5
    model.generation_config.eos_token_id, model.config.pad_token_id = [3, 4], 5
    copy.deepcopy(model).save_pretrained(tmp_path / "saved")
    again = load(tmp_path / "saved")
    assert relative_error(logits(again), logits(model)) < 1e-6
    assert (again.generation_config.eos_token_id, again.config.pad_token_id) == ([3, 4], 5)
    assert hasattr(again, "snugfit_plan") == bool(bits)


def test_saving_leaves_the_callers_files_and_replaces_no_model(stored, tmp_path):
    model, tokenizer = load(stored), tiny_tokenizer()
    tokenizer.chat_template = "mine"
    tokenizer.save_pretrained(tmp_path / "out")
    model.save_pretrained(tmp_path / "out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == "mine"
    for folder in (tmp_path / "out", stored):
        before = contents(folder)
        with pytest.raises(InputError, match="holds a model already"):
            model.save_pretrained(folder)
        assert contents(folder) == before


def test_an_old_file_of_special_tokens_neither_is_lost_nor_overrules(llama, own, tmp_path):
    first, second = tiny_tokenizer().convert_ids_to_tokens([7, 8])
    ((source := own(llama)) / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": first}}))
    load(source, quantization_config=SnugfitConfig(method="rtn")).save_pretrained(tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.eos_token == AutoTokenizer.from_pretrained(source).eos_token == first
    tokenizer.eos_token = second
    tokenizer.save_pretrained(tmp_path / "out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").eos_token == second


def test_saving_says_when_it_rounds(llama, tmp_path):
    model = load(snugfit.quantize(llama, tmp_path / "stored", dtype="bfloat16", method="rtn").path, dtype="float32")
    model.model.norm.weight.data += 1e-4
    with pytest.warns(UserWarning, match="rounded to bfloat16"):
        model.save_pretrained(tmp_path / "out")


def trained(model, folder, **options):
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    settings = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.3, "optim": "sgd", "use_cpu": True}
    arguments = TrainingArguments(folder, disable_tqdm=True, per_device_train_batch_size=2, **settings, **options)
    Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids} for ids in token_ids(4)]).train()
    return model.eval()


@pytest.mark.parametrize(("tier", "recompute"), [(None, False), ("streamed", True)])
def test_trainer_tunes_pefts_adapter_as_on_a_dense_model(llama, tmp_path, tier, recompute):
    stored = snugfit.quantize(llama, tmp_path / "stored", bits=8, method="rtn").path
    before, expected = logits(as_stock(llama, stored)), logits(trained(as_stock(llama, stored), tmp_path / "dense"))
    found = logits(trained(load_with(stored, tier), tmp_path / "packed", gradient_checkpointing=recompute))
    assert relative_error(found, expected) < 2e-3 < 0.05 < relative_error(before, expected)
    saved = tmp_path / "packed" / "checkpoint-4"
    for again in (PeftModel.from_pretrained(load(stored), saved), load(saved), snugfit.load(stored, adapter=saved)):
        assert relative_error(logits(again), found) < 1e-3


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("layer", ["lm_head", "embed_tokens"])
def test_pefts_lora_on_a_packed_head_or_embedding_saves_and_loads(tmp_path, layer, tied):
    save_tiny(tmp_path / "dense", tie_word_embeddings=tied)
    stored = snugfit.quantize(tmp_path / "dense", tmp_path / "stored", bits=8, method="rtn").path
    model = get_peft_model(load(stored), LoraConfig(target_modules=[layer], init_lora_weights=False))
    model.load_state_dict(model.state_dict())
    model.save_pretrained(tmp_path / "adapter")
    again = PeftModel.from_pretrained(load(stored), tmp_path / "adapter")
    assert (
        relative_error(logits(again), logits(model)) < 1e-3 < 0.02 < relative_error(logits(load(stored)), logits(model))
    )


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("kind", ["input", "output", "block"])
def test_a_packed_weight_that_asks_for_a_gradient_is_refused(tmp_path, family, kind):
    save_tiny(tmp_path / "dense", family, tie_word_embeddings=False)
    model = snugfit.load(tmp_path / "dense", bits=8, method="rtn")
    layer = list(model.base_model.modules()) if kind == "block" else [getattr(model, f"get_{kind}_embeddings")()]
    [each for each in layer if isinstance(getattr(each, "weight", None), WeightTensor)][-1].requires_grad_()
    assert logits(model).isfinite().all()
    with pytest.raises(SnugfitError, match="cannot be trained"):
        model(token_ids())


def test_pefts_saved_modules_do_not_stay_untrained_in_silence(stored):
    model = get_peft_model(load(stored), LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]))
    with pytest.raises(SnugfitError, match="not in modules_to_save"):
        model(token_ids())


def test_layers_that_peft_repeats_keep_their_own_cache(llama, tmp_path):
    stored = snugfit.quantize(llama, tmp_path / "stored", bits=8, method="rtn").path
    found, expected = (
        generated_logits(get_peft_model(model, LoraConfig(layer_replication=[(0, 3), (1, 4)])).eval())
        for model in (load(stored), as_stock(llama, stored))
    )
    assert relative_error(found, expected) < 2e-3


def test_pefts_preparation_widens_a_16_bit_model(llama):
    model = snugfit.load(llama, bits=8, dtype="bfloat16")
    expected, model = logits(model), prepare_model_for_kbit_training(model)
    assert isinstance(model.lm_head.weight, WeightTensor)
    assert logits(model).dtype == torch.float32
    assert relative_error(logits(model), expected) < 0.03


def test_what_cannot_work_raises_and_changes_nothing(llama, stored, tmp_path):
    model, adapter = load_with(stored, "streamed"), save_adapter(llama, tmp_path / "adapter")
    expected = logits(model)
    assert model.to("cpu").cpu() is model
    model.load_state_dict(model.state_dict())
    with pytest.raises(SnugfitError, match="cannot move from cpu to meta"):
        model.to("meta")
    with pytest.raises(SnugfitError, match="cannot be changed"):
        model.lm_head.weight.data = torch.zeros(300, 64)
    with pytest.raises(SnugfitError, match="cannot be changed"):
        model.load_state_dict(tiny_model("llama").state_dict())
    with pytest.raises(SnugfitError, match="cannot be changed"):
        model.resize_token_embeddings(310)
    with pytest.raises(ValueError, match="attach trainable adapters"):
        Trainer(model, TrainingArguments(tmp_path, use_cpu=True))
    assert torch.equal(logits(model), expected)
    with pytest.raises(SnugfitError, match=r"snugfit\.export"):
        PeftModel.from_pretrained(model, adapter).merge_and_unload()
    for adapted in (model, snugfit.load(stored, adapter=adapter)):
        with pytest.raises(SnugfitError, match=r"snugfit\.export"):
            adapted.save_pretrained(tmp_path / "out")


def test_lm_eval_takes_a_folder_or_a_model(llama, tmp_path):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    def judge(model):
        judged = HFLM(model, tokenizer=str(llama), device="cpu", batch_size=2)
        pairs = [Instance("loglikelihood", {}, ("The capital is", city), 0) for city in (" Paris", " Rome", " Oslo")]
        asked = [Instance("generate_until", {}, (text, {"max_gen_toks": 6}), 0) for text in ("Hello", "Why is it")]
        return [score for score, _ in judged.loglikelihood(pairs)], judged.generate_until(asked)

    stored = snugfit.quantize(llama, tmp_path / "stored", bits=8, method="rtn").path
    scores, answers = judge(as_stock(llama, stored))
    for model in (str(stored), load_with(stored, "streamed")):
        assert judge(model) == (pytest.approx(scores, rel=1e-3), answers)


@pytest.mark.full
def test_the_examples_run(llama, tmp_path):
    assert "assistant" in python(EXAMPLES / "generate.py", llama, tmp_path / "saved")
    python(EXAMPLES / "finetune.py", llama, tmp_path)
    assert relative_error(logits(load(tmp_path / "merged")), logits(load(tmp_path / "4bit"))) > 0.05
    assert python(EXAMPLES / "evaluate_with_lm_eval.py", llama).count("(-") == 2
