"""Decoding by captured graphs: against transformers' own forward on the host, and what it asks of the host."""

import copy
import gc

import pytest
import torch
from checks import dequantized, engine_logits, generated_logits, load_with, logits, relative_error, within_plan
from peft import LoraConfig, get_peft_model
from tiny import save_tiny, token_ids

import snugfit
from snugfit.backends.graphs import Pools, Recording, between
from snugfit.engine.load import engine_parts
from snugfit.runners.graph_trial import graph_decoder
from snugfit.runners.step import Span, Step

pytestmark = pytest.mark.filterwarnings("error:.*(captured|failed)")

TWO = {"num_hidden_layers": 2}
# For Triton's interpreter, which takes a hundredth of a second for every 16 rows.
SMALLEST = {"num_hidden_layers": 1, "vocab_size": 16, "hidden_size": 32, "intermediate_size": 32, "head_dim": 32}
SMALLEST |= {"num_attention_heads": 2, "num_key_value_heads": 1}
ORIGINAL = {"original_max_position_embeddings": 16, "rope_theta": 1e4}
LONGROPE = ORIGINAL | {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [4.0] * 6}
FUSED = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen3_moe": {"norm_topk_prob": True},
    "qwen2_moe": {},
    "granitemoe": {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 6.0},
    "gpt_oss": {"swiglu_limit": 0.7},
    "gemma2": {"attn_logit_softcapping": 0.3, "final_logit_softcapping": 1.5},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {"rope_parameters": LONGROPE | {"partial_rotary_factor": 0.75}, "original_max_position_embeddings": 16},
    "olmoe": {"clip_qkv": 0.8},
    "cohere": {},
    "glm4_moe": {"n_group": 2},
    "qwen3_5_moe_text": {"num_hidden_layers": 4},
    "lfm2": {"num_hidden_layers": 4},
}
STATIC = {
    "gpt2": {},
    "deepseek_v3": {},
    "granitemoehybrid": {"num_hidden_layers": 4},
    "gemma3n_text": {"num_hidden_layers": 4},
}


def packed(folder, family="llama", changes=None, **options):
    original = save_tiny(folder / "dense", family, **TWO | (changes or {}))
    options = {"method": "rtn", "group_size": 32} | options
    return original, snugfit.quantize(folder / "dense", folder / "packed", device="cpu", **options).path


def reference(original, stored):
    return dequantized(original, snugfit.load(stored, device="cpu", context=64))


def decoder_of(model):
    return graph_decoder(engine_parts(model).core.guard)


def counts_for_each_token(model, **sampling):
    """The difference between a longer answer and a shorter one, once everything has been captured."""
    from torch_npu.graphs import take_counts

    engine, found = snugfit.Engine(model), []
    for tokens in (2, 2, 4):
        engine.reset_prefix_cache()
        take_counts()
        engine.chat("Hi", max_new_tokens=tokens, ignore_eos=True, raw=True, **sampling)
        found.append(vars(take_counts()))
    return {name: (found[2][name] - found[1][name]) / 2 for name in found[2]}


@pytest.mark.parametrize("family", [*FUSED, *STATIC])
def test_captured_steps_equal_transformers(kind, family, tmp_path):
    original, stored = packed(tmp_path, family, (FUSED | STATIC)[family])
    model = load_with(stored, device=f"{kind}:0", context=64, batch=3, forward_tokens=8)
    ids = token_ids(length=23)
    with torch.no_grad():
        expected = reference(original, stored)(ids).logits[0, -4:]
    assert relative_error(engine_logits(model, neighbours=2), expected) < 1e-4
    assert decoder_of(model).forward.name.startswith("fused") == (family in FUSED)
    assert decoder_of(model)._graphs
    assert within_plan(model.snugfit_plan)


def decoded(model, counts=None):
    """The logits of two steps after a prompt of three tokens. `counts` gets those of the second."""
    from torch_npu.graphs import take_counts

    (runner := engine_parts(model).core.runner).refresh()
    found = []
    for past, tokens in ((0, [1, 2, 3]), (3, [4]), (4, [5])):
        take_counts()
        (last,) = runner.execute(Step([], [], [0], [Span(0, 0, past, tokens)]))
        (counts if counts is not None else {}).update(vars(take_counts()))
        found.append(last.cpu())
    return torch.cat(found[1:])


@pytest.mark.parametrize(
    ("family", "cache_bits"), [("qwen3_moe", 8), pytest.param("gpt_oss", None, marks=pytest.mark.full)]
)
def test_tritons_steps_equal_transformers(as_gpus, family, cache_bits, tmp_path):
    original, stored = packed(tmp_path, family, FUSED[family] | SMALLEST | {"sliding_window": 3})
    model = load_with(stored, device="npu:0", context=16, cache_bits=cache_bits, dtype="float16")
    assert decoder_of(model).forward.name == "fused Triton"
    assert relative_error(decoded(model), logits(reference(original, stored), torch.arange(1, 6)[None])[0, 3:]) < 0.02
    assert within_plan(model.snugfit_plan)


@pytest.mark.parametrize(("layout", "kernels"), [("affine", 10), pytest.param("compact", 12, marks=pytest.mark.full)])
def test_a_llama_block_is_at_most_twelve_of_tritons_kernels(as_gpus, layout, kernels, tmp_path):
    sizes, counts = SMALLEST | {"hidden_size": 64, "intermediate_size": 64} if layout == "compact" else SMALLEST, {}
    original, stored = packed(tmp_path, changes=sizes, layout=layout, method="rtn" if layout == "affine" else "default")
    found = decoded(load_with(stored, device="npu:0", context=16, dtype="float16"), counts)
    assert relative_error(found, logits(reference(original, stored), torch.arange(1, 6)[None])[0, 3:]) < 0.02
    # Around the block are the embedding, the angles, the last norm, the head and the copy of its logits.
    assert counts == {
        "launches": 2,
        "graph_kernels": kernels + 5,
        "waits": 0,
        "bytes_to_device": 40,
        "bytes_to_host": 0,
    }


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_vendors_steps_equal_transformers_and_wait_once(simulated, family, tmp_path):
    original, stored = packed(tmp_path, family, FUSED[family], method="default", layout="affine")
    model = load_with(stored, device="npu:0", context=64, dtype="float16")
    assert decoder_of(model).forward.name == "fused CANN"
    assert relative_error(engine_logits(model), generated_logits(reference(original, stored))[:, 0]) < 0.02
    model.generation_config.repetition_penalty = 1.1
    for sampling in ({"temperature": 0}, {"temperature": 0.7, "top_p": 0.9}):
        counts = counts_for_each_token(model, **sampling)
        assert counts["waits"] == 1
        assert counts["launches"] <= 10


@pytest.mark.parametrize(("family", "bits"), [("qwen2_moe", 8), ("gpt_oss", 8), ("afmoe", 8), ("gpt2", None)])
def test_the_host_computes_with_offloaded_weights_and_only_activations_cross_the_bus(simulated, family, bits, tmp_path):
    original, stored = packed(tmp_path, family, FUSED.get(family), bits=8)
    model = load_with(stored if bits else tmp_path / "dense", "hosted", device="npu:0", context=64)
    expected = reference(original, stored) if bits else original
    assert relative_error(engine_logits(model), generated_logits(expected)[:, 0]) < 2e-3
    assert decoder_of(model)._graphs
    counts, matrices = counts_for_each_token(model, temperature=0), model.snugfit_plan.anatomy.matrices
    assert counts["bytes_to_device"] + counts["bytes_to_host"] <= 4 * sum(p.rows + p.cols for p in matrices) + 512

    def gradient(each):
        x = torch.randn(1, 40, 64, generator=torch.Generator().manual_seed(0)).to(each.device)
        each(inputs_embeds=x.requires_grad_()).logits.square().sum().backward()
        return x.grad

    assert relative_error(gradient(model), gradient(expected)) < 2e-3


@pytest.mark.parametrize(
    ("family", "bits", "tier"), [("deepseek_v3", 4, None), ("deepseek_v3", 4, "pinned"), ("deepseek_v2", None, None)]
)
def test_latent_attention_equals_the_expanded(kind, family, bits, tier, tmp_path, monkeypatch):
    original, stored = packed(tmp_path, family, {"kv_lora_rank": 16, "v_head_dim": 8})
    model = load_with(stored if bits else tmp_path / "dense", tier, device=f"{kind}:0", context=64, forward_tokens=9)
    expected = generated_logits(reference(original, stored) if bits else original)
    monkeypatch.setattr(type(model.model.layers[0].self_attn), "expand_kv", lambda *_: pytest.fail("it expanded"))
    assert relative_error(generated_logits(model), expected) < 1e-4
    assert tier or within_plan(model.snugfit_plan)


@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_a_step_is_captured_across_devices(several, family, tmp_path):
    original, stored = packed(tmp_path, family, {"num_hidden_layers": 4})
    model = load_with(stored, device=several, context=64)
    assert sum(bool(stage.blocks) for stage in model.snugfit_plan.accelerators) > 1
    assert relative_error(engine_logits(model), generated_logits(reference(original, stored))[:, 0]) < 1e-4
    assert decoder_of(model)._graphs


def test_padding_does_not_disturb_recurrent_layers(kind, tmp_path):
    original = save_tiny(tmp_path, "qwen3_5_text", layer_types=["linear_attention", "full_attention"], **TWO)
    model, ids = snugfit.load(tmp_path, device=f"{kind}:0", context=16, batch=4), token_ids(4, 7)
    (runner := engine_parts(model).core.runner).refresh()
    for start, stop, rows in ((0, 4, 4), (4, 5, 4), (5, 6, 3), (6, 7, 3)):
        spans = [Span(row, 16 * row, start, ids[row, start:stop].tolist()) for row in range(rows)]
        found = torch.cat(runner.execute(Step([], [], [*range(4)], spans)))
        assert relative_error(found, logits(original, ids[:rows, :stop])[:, -1]) < 1e-4


def test_rings_follow_forks_rewinds_and_wider_graphs(kind, tmp_path):
    original, stored = packed(tmp_path, "gemma2", {"max_position_embeddings": 512})
    model = load_with(stored, device=f"{kind}:0", context=300, batch=2, lookup=True)
    runner, ids = engine_parts(model).core.runner, token_ids(length=262)
    with torch.no_grad():
        expected, tokens = reference(original, stored)(ids).logits[0], ids[0].tolist()
    runner.refresh()
    runner.execute(Step([], [], [0], [Span(0, 0, 0, tokens[:250])]))
    runner.execute(Step([], [], [0], [Span(0, 0, 250, [*tokens[250:252], 7, 8, 9], 5)]))  # three that are rejected
    spans = [Span(0, 0, 252, tokens[252:256], 4), Span(1, 300, 252, tokens[252:254], 2)]
    found = runner.execute(Step([(0, 300, 252)], [(0, 1)], [0, 1], spans))
    assert relative_error(torch.cat(found), torch.cat([expected[252:256], expected[252:254]])) < 1e-4
    (found,) = runner.execute(Step([], [(1, 2)], [0, 2], [Span(2, 300, 254, tokens[254:], 8)]))
    assert relative_error(found, expected[254:]) < 1e-4


@pytest.mark.parametrize(
    "options", [{"do_sample": False, "repetition_penalty": 1.3}, {"do_sample": True, "top_p": 0.8}]
)
def test_generate_replays_graphs_and_gives_transformers_tokens(kind, stored, options):
    model, found = snugfit.load(stored, device=f"{kind}:0", context=64), []
    for generate in (model.generate, model.generate, lambda *args, **kw: type(model).generate(model, *args, **kw)):
        torch.manual_seed(0)
        found.append(
            (
                generate(token_ids().to(model.device), max_new_tokens=6, **options).tolist(),
                {**decoder_of(model)._graphs},
            )
        )
    assert found[0] == found[1] == found[2]
    assert found[0][1]
    assert model.generate(token_ids(), eos_token_id=None, max_new_tokens=3, **options).shape == (1, 23)  # on the host


def test_graphs_follow_hooks_adapters_and_copies(kind, stored):
    model = snugfit.load(stored, device=f"{kind}:0", context=64)
    plain, calls = engine_logits(model), []
    hook = model.model.layers[1].mlp.down_proj.register_forward_hook(lambda *_: calls.append(1))
    assert relative_error(engine_logits(model), plain) < 1e-4
    assert len(calls) == 4
    hook.remove()
    assert relative_error(engine_logits(copy.deepcopy(model)), plain) < 1e-4
    tuned = get_peft_model(model, LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)).eval()
    assert (
        relative_error(engine_logits(model), generated_logits(tuned)[:, 0])
        < 1e-4
        < relative_error(engine_logits(model), plain)
    )
    assert decoder_of(model)._graphs
    with tuned.disable_adapter():
        assert relative_error(engine_logits(model), plain) < 1e-4


def test_a_wrong_fused_operator_is_dropped_at_load(simulated, stored, monkeypatch):
    import torch_npu

    monkeypatch.setattr(torch_npu, "npu_swiglu", lambda x: x.chunk(2, -1)[0] * 3)
    with pytest.warns(UserWarning, match="slower form. With the CANN kernels, its logits are off by"):
        model = snugfit.load(stored, device="npu:0", context=64)
    assert decoder_of(model).forward.name == "fused torch"


@pytest.mark.parametrize("later", [False, True])
def test_a_step_that_cannot_be_captured_runs_eagerly(simulated, stored, monkeypatch, later):
    expected = generated_logits(model := snugfit.load(stored, device="npu:0", context=64))[:, 0]
    monkeypatch.setattr(torch.npu.NPUGraph, "replay", lambda self: None)
    with pytest.warns(UserWarning, match="cannot be captured, so it runs eagerly.*when it is replayed"):
        found = engine_logits(model if later else snugfit.load(stored, device="npu:0", context=64))
    assert relative_error(found, expected) < 1e-4


def test_a_family_that_computes_with_its_caches_length_is_not_captured(kind, tmp_path):
    original = save_tiny(tmp_path, "llama4_text", no_rope_layers=[1, 0], floor_scale=4, **TWO)
    with pytest.warns(UserWarning, match="length of its cache"):
        model = snugfit.load(tmp_path, device=f"{kind}:0", context=64)
    assert relative_error(engine_logits(model), generated_logits(original)[:, 0]) < 1e-4


def test_the_simulator_freezes_and_refuses_what_a_real_capture_does(simulated):
    device, factor = torch.device("npu:0"), 2
    x, total, other = torch.ones(4, device=device), torch.zeros(4, device=device), torch.ones(4, device="npu:1")
    recording = Recording(Pools())
    y = recording.capture(
        [device], lambda: between(lambda: x.cpu() + 1, (4,), x.dtype, device) + total.add_(x * factor)
    )
    assert total.tolist() == [0] * 4
    factor = 5
    x.fill_(3)
    recording.replay()
    assert y.tolist() == [10] * 4
    for work in (
        x.sum().item,
        x.cpu,
        x.nonzero,
        lambda: x[x > 0],
        lambda: torch.tensor([1.0], device=device),
        torch.npu.synchronize,
    ):
        with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
            Recording(Pools()).capture([device], work)
    with pytest.raises(RuntimeError, match="one device"):
        Recording(Pools()).capture([device], other.neg)
    with pytest.raises(RuntimeError, match="non-default stream"):
        torch.npu.NPUGraph().capture_begin()
    total = None
    with pytest.raises(RuntimeError, match="has been freed"):
        recording.replay()


def test_a_named_limit_caps_the_allocator_while_the_model_lives(kind, eight_blocks):
    needed = snugfit.plan(eight_blocks, device=f"{kind}:0", context=32).devices[0].peak_bytes
    model = snugfit.load(eight_blocks, device=f"{kind}:0", memory=needed, context=32)
    with pytest.raises(RuntimeError, match="out of memory"):
        torch.empty(needed, dtype=torch.uint8, device=kind)
    assert engine_logits(model).isfinite().all()
    del model
    gc.collect()
    assert len(torch.empty(2 * needed, dtype=torch.uint8, device=kind))
