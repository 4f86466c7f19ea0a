"""The routers' load-balancing loss, against transformers' own function."""

import inspect

import pytest
import torch
from peft import PeftModel
from tiny import save_tiny
from tuning import check_figures, metrics, plain_training, stock, train, weights

from snugfit import InputError

WEIGHT = 0.5


def check_balanced(model, output):
    inner = getattr(model, "get_base_model", lambda: model)()
    formula, top_k, found = (
        inspect.getmodule(type(inner)).load_balancing_loss_func,
        inner.num_experts_per_tok,
        [],
    )

    def balancing(sequences):
        inputs, total = [ids[None, :-1] for ids in sequences], 0
        for ids in inputs:
            layers = model(input_ids=ids, output_router_logits=True, use_cache=False).router_logits
            total += ids.numel() * sum(formula((each,), each.shape[-1], top_k) for each in layers) / len(layers)
        found.append(total / sum(ids.numel() for ids in inputs))
        return WEIGHT * found[-1]

    check_figures(output, plain_training(model, extra=balancing))
    assert [line["router_loss"] for line in metrics(output)] == pytest.approx([x.item() for x in found], rel=1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", {"recompute": True, "micro_batch": 1}),
        ("qwen3_moe", {"recompute": False, "pack": False}),
        ("gpt_oss", {}),
        ("granitemoe", {}),
        ("dbrx", {}),
    ],
)
def test_full_tuning_follows_the_formula_however_a_step_is_split(tmp_path, pairs, family, options):
    save_tiny(model := tmp_path / "model", family, num_hidden_layers=2)
    train(model, pairs, tmp_path / "out", task="full", router_loss=WEIGHT, **options)
    check_balanced(stock(model), tmp_path / "out")


def test_it_reaches_an_adapter_through_frozen_routers(tmp_path, pairs):
    save_tiny(model := tmp_path / "model", "qwen3_moe", num_hidden_layers=2)
    options = {"targets": "experts", "rank": 4, "bits": "none", "recompute": True}
    train(model, pairs, tmp_path / "start", steps=1, lr=1e-12, **options)
    train(model, pairs, tmp_path / "out", router_loss=WEIGHT, **options)
    check_balanced(PeftModel.from_pretrained(stock(model), tmp_path / "start", is_trainable=True), tmp_path / "out")


def test_it_resumes_exactly_and_only_with_its_weight(tmp_path, pairs):
    save_tiny(model := tmp_path / "model", "mixtral", num_hidden_layers=2)
    options = {"router_loss": WEIGHT, "schedule": "constant", "warmup": 0}
    for output, steps in (("whole", 3), ("parts", 1), ("parts", 3)):
        train(model, pairs, tmp_path / output, steps=steps, **options)
    assert torch.equal(weights(tmp_path / "parts"), weights(tmp_path / "whole"))
    with pytest.raises(InputError, match=r"router_loss 0\.5, not"):
        train(model, pairs, tmp_path / "parts", **options | {"router_loss": 0})


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_a_model_without_one_is_refused(tmp_path, pairs, family):
    save_tiny(tmp_path / "model", family)
    with pytest.raises(InputError, match="has no balancing loss"):
        train(tmp_path / "model", pairs, tmp_path / "out", router_loss=0.01)
