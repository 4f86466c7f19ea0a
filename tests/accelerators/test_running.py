import pytest
import torch
from checks import check_split, generated_logits, load_with, logits, relative_error, within_plan
from image_models import conversation, picture, save_image_model, stock_answer
from published import published
from tiny import save_tiny, token_ids
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import snugfit
from snugfit.backends.registry import backend_for
from snugfit.spec import anatomy

FAMILIES = ["llama", "gpt2", "mamba", "gpt_oss"]
FAMILIES += [pytest.param(each, marks=pytest.mark.full) for each in ("bloom", "gemma3_text", "mixtral")]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_split_model_gives_the_hosts_logits(kind, family, tmp_path):
    save_tiny(tmp_path / "dense", family)
    check_split(snugfit.quantize(tmp_path / "dense", tmp_path / "packed", method="rtn", device="cpu").path, kind)


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
@pytest.mark.parametrize("tier", [None, "pinned", "streamed"])
def test_an_unquantized_checkpoint_runs_from_every_tier(kind, family, tier, tmp_path):
    original = save_tiny(tmp_path / "dense", family)
    model = load_with(tmp_path / "dense", tier=tier, device=kind, bits="none", context=64)
    assert relative_error(generated_logits(model), generated_logits(original)) < 1e-4


@pytest.mark.parametrize("tier", ["pinned", "streamed"])
@pytest.mark.parametrize("slots", [2, 5])
def test_offloaded_logits_equal_the_resident_ones(kind, stored, monkeypatch, tier, slots):
    monkeypatch.setattr(anatomy, "SLAB_BYTES", 2048)
    options = {"device": f"{kind}:0", "dtype": "bfloat16", "context": 64}
    resident, offloaded = load_with(stored, **options), load_with(stored, tier=tier, slots=slots, **options)
    for run in (logits, generated_logits, logits):
        assert relative_error(run(offloaded), run(resident)) < 1e-2
    x = torch.randn(3, 64).to(resident.device, torch.bfloat16)
    with torch.no_grad():
        for index in (3, 3, 0, 2, 1):
            assert relative_error(offloaded.model.layers[index].mlp(x), resident.model.layers[index].mlp(x)) < 1e-2


@pytest.mark.parametrize("tier", [None, "pinned", "streamed"])
def test_gradients_pass_through_packed_weights(kind, stored, tier):
    def gradient(model):
        x = torch.randn(1, 5, 64, generator=torch.Generator().manual_seed(0)).to(model.device, model.dtype)
        model(inputs_embeds=x.requires_grad_()).logits.float().square().sum().backward()
        return x.grad.cpu()

    model = load_with(stored, tier=tier, device=kind, dtype="float16", context=64)
    assert relative_error(gradient(model), gradient(load_with(stored, device="cpu"))) < 0.05


@pytest.mark.parametrize("blocks", ["eight_blocks", "compact_blocks"])
def test_every_device_gets_blocks_and_none_passes_its_plan(several, blocks, request):
    stored = request.getfixturevalue(blocks)
    model = snugfit.load(stored, device=f"{several}:1,{several}:0", memory="1GiB", context=256, batch=2)
    assert any("--layout affine" in line for line in model.snugfit_plan.advice) == (blocks == "compact_blocks")
    assert [len(stage.blocks) for stage in model.snugfit_plan.accelerators] == [4, 4]
    assert model.device == torch.device(several, 1)
    ids = token_ids(2, 250).to(model.device)
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=6, do_sample=True, top_p=0.9)
    assert within_plan(model.snugfit_plan)


def test_a_large_vocabulary_and_a_long_batch_stay_within_the_plan(kind, tmp_path):
    save_tiny(tmp_path / "dense", vocab_size=150_000, num_hidden_layers=1, head_dim=24, max_position_embeddings=2048)
    options = {"bits": 4, "method": "rtn", "dtype": "bfloat16", "context": 1100, "batch": 2}
    snugfit.load(tmp_path / "dense", device="cpu", **options)  # so that quantizing is not in the plan below
    model = snugfit.load(tmp_path / "dense", device=kind, **options)
    ids = token_ids(2, 1097).to(model.device)
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=3, do_sample=True, top_k=0, top_p=0.9)
    assert within_plan(model.snugfit_plan)


def test_a_call_past_a_devices_limit_is_refused(kind, eight_blocks):
    needed = snugfit.plan(eight_blocks, device=f"{kind}:0", context=32).devices[0].peak_bytes
    model = snugfit.load(eight_blocks, device=f"{kind}:0", memory=needed, context=32)
    with pytest.raises(snugfit.DoesNotFitError, match=f"on {kind}:0, over the limit"):
        logits(model, token_ids(16, 200))


def test_beams_and_pipelines_work_on_a_split_model(kind, stored):
    host, split = (snugfit.load(stored, device=device, context=64, batch=3) for device in ("cpu", kind))
    found, expected = (m.generate(token_ids().to(m.device), num_beams=3, max_new_tokens=4) for m in (split, host))
    assert found.tolist() == expected.tolist()
    tokenizer = AutoTokenizer.from_pretrained(stored)
    found, expected = (pipeline("text-generation", m, tokenizer=tokenizer) for m in (split, host))
    assert found("Hello", max_new_tokens=4, do_sample=False) == expected("Hello", max_new_tokens=4, do_sample=False)


def test_run_and_eval_report_every_devices_peak(kind, cli, llama, stored, tmp_path):
    names = [f"{kind}:{index}" for index in range(backend_for(kind).count())]
    (tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 4)
    scoring = ("eval", stored, "--text", tmp_path / "text.txt", "--reference", llama, "--context", 64, "--json")
    score, expected = cli(*scoring).json, cli(*scoring, "--device", "cpu").json
    assert score["kl"] == pytest.approx(expected["kl"], rel=0.05)
    answer = cli("run", stored, "--prompt", "Hi", "--max-new-tokens", 3, "--json").json
    for result in (score, answer):
        assert list(result["measured_peak_bytes"]) == [d["name"] for d in result["plan"]["devices"]] == [*names, "cpu"]


@pytest.mark.parametrize("options", [{"method": "hqq"}, {"method": "best"}, {"size": "150KiB"}], ids=str)
def test_quantizing_on_a_device_is_as_good_as_on_the_host(kind, llama, tmp_path, options):
    found = snugfit.quantize(llama, tmp_path / "found", device=kind, **options)
    expected = snugfit.quantize(llama, tmp_path / "expected", device="cpu", layout="affine", **options)
    assert all(param.scheme.affine for param in found.params if param.scheme)
    assert sum(found.errors.values()) == pytest.approx(sum(expected.errors.values()), rel=0.02)
    assert 0 < found.measured_peak_bytes[f"{kind}:0"] <= found.planned_peak_bytes[f"{kind}:0"]


def test_a_module_on_a_device_is_quantized_there(kind):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(128, 72), torch.nn.GELU(), torch.nn.Linear(72, 64)).to(kind).half()
    x = torch.randn(5, 128).to(kind).half()
    with torch.no_grad():
        expected = module(x)
        assert 0 < relative_error(snugfit.quantize_module(module, 8, device=kind)(x), expected) < 0.02


def test_a_mixture_is_split_again_once_its_widths_are_known(several, eight_blocks):
    options = {"device": f"{several}:0,{several}:1", "context": 32, "dtype": "bfloat16"}
    dense = eight_blocks.parent / "dense"
    limit = 2**30
    for _ in range(2):  # a smaller limit brings smaller tiles
        limit = max(stage.memory.total for stage in snugfit.plan(dense, bits=8, memory=limit, **options).accelerators)
    limit -= 2**18
    model = snugfit.load(dense, memory=limit, **options)
    plan = model.snugfit_plan
    generated_logits(model)
    assert plan.mixed
    assert len({param.scheme.bits for param in plan.anatomy.matrices}) > 1
    assert not plan.offloaded
    assert within_plan(plan)


def test_the_device_check_passes(kind, cli):
    checks = cli("devices", "--check", "--json").json["checks"]
    assert all(check["passed"] for check in checks)
    assert {"torch kernel", "copies from the host", "tiny model, from disk"} <= {check["name"] for check in checks}


def test_a_draft_and_an_eight_bit_cache_stay_within_the_plan(stored, kind):
    model, options = snugfit.load(stored, device=kind, cache_bits=8, context=64, draft=stored), {"max_new_tokens": 8}
    ids = token_ids().to(model.device)
    found = model.generate(ids, **options).cpu()
    assert within_plan(model.snugfit_plan)
    assert torch.equal(found, type(model).generate(model, ids, **options).cpu())


@pytest.mark.parametrize(("bits", "tier"), [(4, "pinned"), (None, None), (None, "pinned")])
def test_a_model_on_devices_stays_there_and_is_saved_whole(kind, llama, tmp_path, bits, tier):
    model = load_with(llama, tier, device=kind, bits=bits, method="rtn", context=64)
    with pytest.raises(snugfit.SnugfitError, match="cannot move"):
        model.cpu()
    model.save_pretrained(tmp_path / "saved")
    config, limits = snugfit.SnugfitConfig("auto", context=64), {0: "1GiB"}
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "saved", quantization_config=config, max_memory=limits)
    assert [(stage.name, stage.limit_bytes) for stage in again.snugfit_plan.accelerators] == [(f"{kind}:0", 2**30)]
    assert relative_error(logits(again.to(f"{kind}:0")), logits(model)) < 1e-4


@pytest.mark.parametrize("name", ["gptq-4-act-order", "nvfp4"])
def test_a_checkpoint_that_keeps_its_codes_is_split_and_offloaded(kind, name, tmp_path):
    published(tmp_path / "source", name)
    check_split(snugfit.quantize(tmp_path / "source", tmp_path / "kept", bits=4).path, kind)


def test_images_reach_a_model_on_devices(kind, tmp_path):
    model, processor = save_image_model(tmp_path, "qwen3_vl")
    engine = snugfit.Engine(tmp_path, device=kind, context=256, batch=2)
    seeing, plain = engine.generate(
        [messages := conversation([picture(0), "Hi"]), "Hi"], max_new_tokens=5, temperature=0
    )
    assert seeing.token_ids == stock_answer(model, processor, messages, 5)[0]
    assert (
        plain.token_ids == snugfit.Engine(tmp_path, device="cpu").chat("Hi", max_new_tokens=5, temperature=0).token_ids
    )
    assert engine.plan.memory.vision > 0
