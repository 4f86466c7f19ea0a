import pytest
import torch
from checks import engine_logits, load_with, logits, relative_error
from overrides import ADDED, every_token, save_overriding
from preferences import PAIR_ROWS, write_rows
from tiny import save_tiny
from tuning import (
    DROPOUT,
    NO_DROPOUT,
    check_figures,
    check_full,
    check_lora,
    gradients,
    metrics,
    train,
    within_plan,
    write_pairs,
)

import snugfit
from snugfit.backends.registry import backend_for
from snugfit.backends.survey import accelerator
from snugfit.spec import anatomy
from snugfit.spec.training import StateTiers

SMALL_PIECES = {"piece_weights": 4000, "loss_tokens": 16}


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("llama", {"tie_word_embeddings": True}, {"offload": "none"}),
        ("gpt2", NO_DROPOUT["gpt2"], {"offload": "cpu", "recompute": True}),
        ("mixtral", {}, {"state_tiers": StateTiers("disk", "disk", "disk"), "changes": SMALL_PIECES}),
    ],
    ids=["tied", "host", "disk"],
)
def test_full_tuning_over_every_device_follows_adamw(kind, tmp_path, pairs, family, changes, options):
    save_tiny(tmp_path / "model", family, **changes)
    result = check_full(tmp_path / "model", pairs, tmp_path / "out", device=kind, **options)
    assert "state_tiers" in options or within_plan(result)


def test_lora_over_every_device_follows_peft(kind, tmp_path, llama, pairs):
    assert within_plan(check_lora(llama, pairs, tmp_path / "out", device=kind, offload="cpu"))
    found, expected = (snugfit.load(llama, adapter=tmp_path / "out", device=name, context=64) for name in (kind, "cpu"))
    assert relative_error(logits(found), logits(expected)) < 1e-4


def test_the_balancing_loss_is_that_of_the_host(kind, tmp_path, pairs):
    save_tiny(model := tmp_path / "model", "qwen3_moe", num_hidden_layers=2)
    options = {"router_loss": 0.5, "targets": "all-linear,experts", "steps": 2, "rank": 4, "bits": "none"}
    assert within_plan(train(model, pairs, tmp_path / "out", device=f"{kind}:0", **options))
    train(model, pairs, tmp_path / "host", **options)
    check_figures(tmp_path / "out", [(line["loss"], line["grad_norm"]) for line in metrics(tmp_path / "host")])


@pytest.mark.parametrize(("bits", "tier"), [("none", "streamed"), (4, None), (4, "pinned")])
def test_an_adapter_with_new_tokens_runs_as_on_the_host(kind, tmp_path, bits, tier):
    save_tiny(base := tmp_path / "model", tie_word_embeddings=True, num_hidden_layers=2)
    ids = every_token(save_overriding(base, tmp_path / "adapter", "dora on both", ADDED))[-1:]
    options = {"adapter": tmp_path / "adapter", "context": 64, "bits": bits} | ({"method": "rtn"} if bits == 4 else {})
    found = load_with(base, tier, device=f"{kind}:0", **options)
    expected = snugfit.load(base, device="cpu", **options | ({"layout": "affine"} if bits == 4 else {}))
    assert relative_error(logits(found, ids), logits(expected, ids)) < (0.03 if bits == 4 else 1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen3_moe", {"targets": "experts"}), ("llama", {"dora": True, "tier": "pinned"})],
    ids=["experts", "dora"],
)
def test_experts_and_dora_train_and_run_as_on_the_host(kind, tmp_path, pairs, family, options):
    save_tiny(model := tmp_path / "model", family, num_hidden_layers=2)
    result = check_lora(model, pairs, out := tmp_path / "out", device=f"{kind}:0", **options)
    assert "tier" in options or within_plan(result)
    found, expected = (snugfit.load(out, device=name, context=64, batch=2) for name in (f"{kind}:0", "cpu"))
    assert relative_error(engine_logits(found), engine_logits(expected)) < 1e-4


def test_preferences_follow_the_host_within_the_plan(kind, tmp_path, stored):
    data = write_rows(tmp_path / "rows.jsonl", PAIR_ROWS)
    assert within_plan(train(stored, data, tmp_path / "device", device=kind, steps=2, micro_batch=1))
    train(stored, data, tmp_path / "host", steps=2)
    check_figures(tmp_path / "device", [(line["loss"], line["grad_norm"]) for line in metrics(tmp_path / "host")], 0.05)


def test_gradients_are_the_same_wherever_a_frozen_base_waits(kind, tmp_path, pairs, monkeypatch):
    monkeypatch.setattr(anatomy, "SLAB_BYTES", 2048)
    save_tiny(tmp_path / "dense", **DROPOUT["llama"], num_hidden_layers=2)
    packed = snugfit.quantize(tmp_path / "dense", tmp_path / "packed", method="rtn", device="cpu").path
    options = {"device": f"{kind}:0", "dropout": 0.3, "micro_batch": 3}
    resident = gradients(packed, pairs, tmp_path / "0", recompute=False, **options)
    for tier, inputs in (("pinned", "cpu"), ("streamed", "disk")):
        found = gradients(
            packed, pairs, tmp_path / tier, tier=tier, recompute=True, changes={"inputs": inputs}, **options
        )
        assert relative_error(found, resident) < 1e-4


def test_gradients_are_the_same_wherever_the_state_waits(kind, tmp_path, pairs):
    save_tiny(folder := tmp_path / "model", "gpt2", n_layer=2)
    options = {"device": f"{kind}:0", "task": "full", "micro_batch": 1}
    resident = gradients(folder, pairs, tmp_path / "0", recompute=False, changes=SMALL_PIECES, **options)
    for index, state_tiers in enumerate(
        [StateTiers("cpu", "device", "cpu", copied=True), StateTiers("cpu", "cpu", "disk")]
    ):
        away = {"state_tiers": state_tiers, "recompute": True, "changes": SMALL_PIECES | {"inputs": "cpu"}}
        assert relative_error(gradients(folder, pairs, tmp_path / f"away{index}", **away, **options), resident) < 1e-4


@pytest.mark.parametrize(
    ("task", "limit", "away"), [("lora", 12, "weights"), ("full", 14, "weights"), ("full", 40, "gradients")]
)
def test_a_tight_limit_holds(kind, tmp_path, eight_blocks, task, limit, away):
    data = write_pairs(tmp_path / "long.jsonl", [("a", "b" * 100)])
    model = eight_blocks if task == "lora" else eight_blocks.with_name("dense")
    spare = accelerator(torch.device(kind, 0), None, "bfloat16").held_bytes
    options = {"device": f"{kind}:0", "memory": spare + limit * 2**20, "dtype": "auto", "steps": 2, "batch": 1}
    result = train(model, data, tmp_path / "out", task=task, **options)
    assert within_plan(result)
    assert away in result.plan.offloaded_state
    first, second = (line["loss"] for line in metrics(tmp_path / "out"))
    assert second < first


def test_a_compact_base_trains_within_the_plan(kind, tmp_path, compact_blocks):
    data = write_pairs(tmp_path / "long.jsonl", [("a", "b" * 100)])
    result = train(compact_blocks, data, tmp_path / "out", device=f"{kind}:0", dtype="auto", steps=2, batch=1)
    assert within_plan(result)
    first, second = (line["loss"] for line in metrics(tmp_path / "out"))
    assert second < first


def test_a_device_without_bfloat16_scales_its_loss(kind, tmp_path, llama, pairs, monkeypatch):
    monkeypatch.setattr(type(backend_for(kind)), "_has_bfloat16", lambda *_: False)
    for name, options in (("half", {"device": f"{kind}:0", "dtype": "auto"}), ("single", {})):
        train(llama, pairs, tmp_path / name, steps=2, **options)
    for found, expected in zip(metrics(tmp_path / "half"), metrics(tmp_path / "single"), strict=True):
        assert (found["loss_scale"] > 1, found["grad_norm"]) == (True, pytest.approx(expected["grad_norm"], rel=0.05))
