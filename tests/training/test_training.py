"""What training computes: against torch and PEFT, and the same wherever its state is."""

import json

import pytest
import torch
from checks import logits, relative_error
from peft import LoraConfig, PeftModel, get_peft_model
from tiny import save_tiny
from tuning import DROPOUT, NO_DROPOUT, PAIRS, check_full, check_lora, gradients, metrics, stock, train, write_pairs

import snugfit
from snugfit.formats.huggingface import writer
from snugfit.kernels import verification
from snugfit.kernels.cpu import native
from snugfit.spec import anatomy
from snugfit.spec.scheme import WIDTHS, Scheme
from snugfit.spec.training import StateTiers
from snugfit.spec.tuning import Schedule
from snugfit.training import micro_batches, step

ON_DISK = StateTiers("disk", "disk", "disk")
SMALL_PIECES = {"piece_weights": 2000, "loss_tokens": 7}


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("llama", {"tie_word_embeddings": True, "pad_token_id": 1}, {"state_tiers": ON_DISK, "recompute": True}),
        ("llama", {}, {"frozen": ("embed_tokens", "layers.1", "norm"), "offload": "disk"}),
        ("gpt2", NO_DROPOUT["gpt2"], {"micro_batch": 1}),
        ("mixtral", {}, {"state_tiers": ON_DISK, "recompute": True}),
        ("gemma2", {"final_logit_softcapping": 2.0}, {}),
    ],
    ids=["tied", "frozen", "gpt2", "experts", "capped"],
)
def test_full_tuning_follows_adamw(tmp_path, pairs, monkeypatch, family, changes, options):
    monkeypatch.setattr(writer, "SHARD_BYTES", 200_000)
    monkeypatch.setattr(anatomy, "SLAB_BYTES", 10_000)
    save_tiny(tmp_path / "model", family, **changes)
    check_full(tmp_path / "model", pairs, tmp_path / "out", changes=SMALL_PIECES, **options)
    assert snugfit.plan(tmp_path / "out").fits


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {"tier": "streamed", "offload": "disk", "recompute": True}), ("gpt2", {}), ("mixtral", {})],
    ids=["streamed", "gpt2", "experts"],
)
def test_lora_follows_peft(tmp_path, pairs, family, options):
    save_tiny(folder := tmp_path / "model", family, **NO_DROPOUT.get(family, {}))
    check_lora(folder, pairs, tmp_path / "out", **options)
    expected = logits(PeftModel.from_pretrained(stock(folder), tmp_path / "out"))
    assert relative_error(logits(snugfit.load(folder, adapter=tmp_path / "out", context=64)), expected) < 1e-5
    assert relative_error(logits(stock(folder)), expected) > 1e-2


def test_gradients_of_a_streamed_packed_base_equal_the_resident_ones(tmp_path, pairs, monkeypatch):
    monkeypatch.setattr(anatomy, "SLAB_BYTES", 2048)
    save_tiny(tmp_path / "dense", **DROPOUT["llama"])
    packed = snugfit.quantize(tmp_path / "dense", tmp_path / "packed", method="rtn").path
    resident = gradients(packed, pairs, tmp_path / "0", dropout=0.3, recompute=False)
    away = {"dropout": 0.3, "recompute": True, "tier": "streamed", "offload": "disk", "changes": {"inputs": "disk"}}
    for page_cache in (True, False):
        assert torch.equal(
            gradients(packed, pairs, tmp_path / f"{page_cache}", page_cache=page_cache, **away), resident
        )
    assert relative_error(gradients(packed, pairs, tmp_path / "1"), resident) > 0.1


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_offloaded_gradients_equal_the_resident_ones(tmp_path, pairs, family):
    save_tiny(folder := tmp_path / "model", family, **DROPOUT.get(family, {}))
    resident = gradients(folder, pairs, tmp_path / "0", task="full", recompute=False, changes=SMALL_PIECES)
    options = {"task": "full", "recompute": True, "state_tiers": ON_DISK, "changes": SMALL_PIECES | {"inputs": "disk"}}
    assert torch.equal(gradients(folder, pairs, tmp_path / "1", **options), resident)


def test_a_packed_base_gives_the_gradients_of_its_dequantized_copy(tmp_path, llama, pairs):
    packed = snugfit.quantize(llama, tmp_path / "packed", bits=8, group_size=32).path
    found, expected = (gradients(m, pairs, tmp_path / f"{m.name}-out", steps=1) for m in (packed, llama))
    assert relative_error(found, expected) < 0.05


@pytest.mark.parametrize("bits", WIDTHS)
def test_the_kernel_dequantizes_as_torch_does(bits):
    for scheme, cols in ((Scheme(bits, channel_scales=True), 200), (Scheme(bits, 32, float_zeros=True), 96)):
        weight = verification.random_weight(scheme, 40, cols)
        assert torch.equal(native.dequantize(weight), weight.dequantize())


@pytest.mark.skipif("avx2" not in native.INSTRUCTION_SETS, reason="needs AVX2")
@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize(("tokens", "rows", "cols"), [(1, 16, 32), (19, 650, 200), (530, 130, 96)])
def test_the_kernels_backward_product_is_torchs(bits, tokens, rows, cols):
    weight = verification.random_weight(Scheme(bits, channel_scales=True), rows, cols)
    x, total = verification.random_inputs(tokens, rows + 3)[:, 3:].bfloat16() * 1e-9, torch.full((tokens, cols), 1e-12)
    other = total.clone()
    native.add_reversed(total, x, weight, native.INSTRUCTION_SETS[0])
    native.add_reversed(other, x, weight, "avx2")
    assert torch.equal(total, other)
    assert relative_error(total, x.float() @ weight.dequantize() + 1e-12) < 1e-3
    x[-1, -1] = torch.inf
    native.add_reversed(total, x, weight, native.INSTRUCTION_SETS[0])
    assert (~total.isfinite()).all(1).tolist() == [False] * (tokens - 1) + [True]


@pytest.mark.sample(2)
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
def test_the_loss_is_the_same_however_a_step_is_cut(tmp_path, monkeypatch, family):
    save_tiny(model := tmp_path / "model", family, **NO_DROPOUT.get(family, {}))
    data = write_pairs(tmp_path / "uneven.jsonl", [("a", "bc"), ("d", "e" * 60), ("f" * 40, "g"), ("h", "ijk")])
    options = {"task": "full", "batch": 4, "steps": 1, "recompute": True}
    monkeypatch.setitem(micro_batches.PADDING_TOKENS, False, 0)
    alone = gradients(model, data, tmp_path / "alone", micro_batch=1, pack=False, **options)
    monkeypatch.setitem(micro_batches.PADDING_TOKENS, False, 100)
    for pack in (True, False):
        together = gradients(model, data, out := tmp_path / f"{pack}", micro_batch=4, pack=pack, **options)
        assert relative_error(together, alone) < 1e-5
        assert metrics(out)[0]["loss"] == pytest.approx(metrics(tmp_path / "alone")[0]["loss"], rel=1e-5)
        assert (metrics(out)[0]["padding"] == 0) == pack


def test_a_model_with_recurrent_state_is_not_packed(tmp_path):
    save_tiny(tmp_path, "lfm2", layer_types=["conv", "full_attention"] * 2)
    with pytest.raises(snugfit.InputError, match="might affect each other"):
        snugfit.plan(tmp_path, task="lora", context=64, pack=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_follow_float32(tmp_path, llama, pairs, monkeypatch, dtype):
    monkeypatch.setattr(step.Scale.__init__, "__defaults__", (2.0**24, 0))  # which overflows, until it is halved enough
    for name in (dtype, "float32"):
        train(llama, pairs, tmp_path / name, task="full", dtype=name, lr=3e-4)
    for found, expected in zip(metrics(tmp_path / dtype), metrics(tmp_path / "float32"), strict=True):
        assert found["loss"] == pytest.approx(expected["loss"], rel=0.01)
        assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.05)
        assert 2**8 < found["loss_scale"] < 2**24 if dtype == "float16" else "loss_scale" not in found


def test_rates_rise_and_fall():
    rates = {name: [Schedule(6, None, 1.0, name, 2).rate(n, 6) for n in range(1, 7)] for name in ("linear", "cosine")}
    assert rates["linear"] == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert rates["cosine"] == pytest.approx([0.5, 1, 1, 0.8536, 0.5, 0.1464], abs=1e-4)
    assert [Schedule(None, 1, 2.0, "constant", 0.5).rate(n, 4) for n in range(1, 5)] == [1, 2, 2, 2]


def test_a_packed_model_learns_its_answers_and_runs_with_them(cli, stored, tmp_path):
    data, out = write_pairs(tmp_path / "one.jsonl", PAIRS[4:5]), tmp_path / "out"
    held_out = write_pairs(tmp_path / "other.jsonl", [(PAIRS[4][0] + ".", PAIRS[4][1])])
    options = "--steps", 40, "--batch", 1, "--lr", 0.01, "--eval-data", held_out, "--eval-every", 20, "--json"
    result = cli("train", stored, "--data", data, "-o", out, *options).json
    assert result["eval_loss"] < result["initial_eval_loss"] / 2
    assert [line["step"] for line in metrics(out) if "eval_loss" in line] == [20, 40]
    answer = cli(
        "run", stored, "--adapter", out, "--prompt", PAIRS[4][0], "--temperature", 0, "--max-new-tokens", 6, "--json"
    )
    assert answer.json["text"] == PAIRS[4][1]
    assert answer.json["plan"]["memory_bytes"]["adapter"] >= 4 * result["plan"]["training"]["trained_parameters"]
    (text := tmp_path / "text.txt").write_text("<s>user:Name a bird</s><s>assistant:A wren")
    scored = cli("eval", stored, "--text", text, "--adapter", out, "--reference", stored, "--json").json
    assert scored["kl"] > 0.1


def test_adapters_from_peft_run_or_are_refused(cli, llama, tmp_path):
    config = LoraConfig(
        r=4, target_modules=["q_proj", "down_proj", "lm_head"], init_lora_weights=False, use_rslora=True
    )
    config.rank_pattern, config.alpha_pattern = {"layers.1.mlp.down_proj": 2}, {"q_proj": 3}
    (model := get_peft_model(stock(llama), config)).save_pretrained(tmp_path / "a", save_embedding_layers=False)
    assert relative_error(logits(snugfit.load(llama, adapter=tmp_path / "a", context=64)), logits(model)) < 1e-5
    save_tiny(tmp_path / "wider", intermediate_size=128)
    assert "made for another model" in cli("plan", tmp_path / "wider", "--adapter", tmp_path / "a").err
    assert "not a finished adapter" in cli("plan", llama, "--adapter", tmp_path).err
    path = tmp_path / "a" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"lora_bias": True}))
    outcome = cli("run", llama, "--adapter", tmp_path / "a", "--prompt", "a")
    assert (outcome.code, "lora_bias" in outcome.err) == (2, True)
