"""`eval --data` and `eval --tasks`, against plain forward passes and lm-eval's own wrapper."""

import json

import pytest
import torch
from exports import as_stock, save_adapter
from tiny import tiny_tokenizer
from transformers import AutoModelForCausalLM
from tuning import PAIRS, write_pairs

import snugfit
from snugfit import InputError


def plain_scores(model, pairs):
    tokenizer, losses, hits = tiny_tokenizer(), [], []
    for asked, answer in pairs:
        prompt = tokenizer(f"<s>user:{asked}</s><s>assistant:").input_ids
        ids = torch.tensor([prompt + tokenizer(f"{answer}</s>").input_ids])
        found, wanted = model(ids).logits[0, len(prompt) - 1 : -1], ids[0, len(prompt) :]
        losses.append(torch.nn.functional.cross_entropy(found, wanted, reduction="none"))
        hits.append(found.argmax(-1) == wanted)
    return [torch.cat(losses).mean().item(), torch.cat(hits).float().mean().item(), sum(map(all, hits)) / len(pairs)]


def test_answers_are_scored_before_and_after_an_adapter(llama, tmp_path, cli, monkeypatch):
    data, run = write_pairs(tmp_path / "pairs.jsonl"), tmp_path / "run"
    monkeypatch.chdir(llama.parent)  # where the adapter's name for its base leads
    snugfit.train(llama, write_pairs(tmp_path / "some.jsonl", PAIRS[:3:2]), run, steps=40, lr=1e-2, bits="none")
    result = snugfit.evaluate(run, data=data, max_examples=5)
    before = AutoModelForCausalLM.from_pretrained(llama).requires_grad_(False)
    for scores, model in ((result.answers_before, before), (result.answers, as_stock(llama, llama, adapter=run))):
        assert [scores.loss, scores.accuracy, scores.exact] == pytest.approx(plain_scores(model, PAIRS[:5]), rel=1e-3)
    assert (result.answers_before.exact, result.answers.exact) == (0, pytest.approx(0.4))
    assert "Without the adapter" in cli("eval", run, "--data", data).out


def test_examples_take_a_reference(llama, stored, tmp_path):
    result = snugfit.evaluate(stored, data=write_pairs(tmp_path / "pairs.jsonl"), reference=llama)
    before = AutoModelForCausalLM.from_pretrained(llama).requires_grad_(False)
    assert torch.tensor(result.reference_perplexity).log() == pytest.approx(plain_scores(before, PAIRS)[0], rel=1e-4)
    assert 0 < result.kl < 0.5


@pytest.mark.parametrize("given", [{}, {"text": "a", "data": "b"}, {"data": "a", "max_tokens": 9}])
def test_one_kind_of_input_is_needed(llama, given):
    with pytest.raises(InputError, match=r"Give one of|is for --text"):
        snugfit.evaluate(llama, **given)


def test_tasks_get_the_scores_that_lm_evals_own_wrapper_gives(llama, tmp_path, monkeypatch):
    import datasets
    from lm_eval import evaluator
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(write_pairs(tmp_path / "a.jsonl"))}},
    }
    common |= {"test_split": "test", "doc_to_text": "{{prompt}}", "doc_to_target": "{{completion}}"}
    own = {"loglikelihood": {}, "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "{{completion * 3}}"}}
    own["generate_until"] = {"generation_kwargs": {"until": ["z"], "max_gen_toks": 6}}
    own["generate_until"]["metric_list"] = [{"metric": "chrf"}]
    for kind, more in own.items():
        (tmp_path / f"{kind}.yaml").write_text(json.dumps(common | {"task": kind, "output_type": kind} | more))
    names = [str(tmp_path / f"{kind}.yaml") for kind in own]
    found = snugfit.evaluate(llama, tasks=",".join(names), context=201).tasks
    peer = HFLM(AutoModelForCausalLM.from_pretrained(llama), tokenizer=tiny_tokenizer(), max_length=200)
    expected = evaluator.evaluate(peer, TaskManager(include_defaults=False).load(names), bootstrap_iters=0)["results"]
    for task, metric in zip(own, ("perplexity", "bits_per_byte", "chrf"), strict=True):
        assert found[task][metric] == pytest.approx(expected[task][f"{metric},none"], rel=1e-3)


def test_quantize_merges_an_adapter_and_finds_its_result_again(llama, tmp_path):
    adapter, output = save_adapter(llama, tmp_path / "adapter"), tmp_path / "out" / "merged"
    report = snugfit.quantize(llama, output, adapter=adapter, bits=8, method="rtn")
    assert [path.name for path in output.parent.iterdir()] == ["merged"]
    name, tuned = "model.layers.1.mlp.up_proj.weight", as_stock(llama, llama, adapter=adapter)
    found = as_stock(llama, output).get_parameter(name)
    errors = [(found - each.get_parameter(name)).norm() for each in (tuned, as_stock(llama, llama))]
    assert 10 * errors[0] < errors[1]
    assert snugfit.quantize(adapter, output, bits=8, method="rtn").size_bytes == report.size_bytes
    with pytest.raises(InputError, match="already exists"):
        snugfit.quantize(llama, output, adapter=adapter, bits=4, method="rtn")
