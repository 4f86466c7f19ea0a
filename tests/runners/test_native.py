"""The native runner against transformers' own forward, for each family that has a spec."""

import copy
import importlib.util
import inspect
import sys

import pytest
import torch
from checks import dequantized, engine_logits, generated_logits, load_with, relative_error
from peft import LoraConfig, PeftModel, get_peft_model
from tiny import save_tiny, tiny_config, tiny_model, token_ids
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.models.llama import modeling_llama

import snugfit
from snugfit.engine.load import engine_parts
from snugfit.kernels.cpu import native
from snugfit.modeling import known_parts
from snugfit.modeling.block_spec import model_spec
from snugfit.modeling.code_identity import recognize
from snugfit.runners.step import Span, Step

LENGTH, CHUNK = 150, 16  # windows are 12 tokens, so a ring of 64 wraps round twice
ORIGINAL = {"original_max_position_embeddings": 32, "rope_theta": 1e4}
LONGROPE = ORIGINAL | {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [4.0] * 6}
NAMED = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {},
    "mixtral": {},
    "qwen2": {"use_sliding_window": True, "max_window_layers": 2},
    "qwen2_moe": {},
    "qwen3": {},
    "qwen3_moe": {"norm_topk_prob": True},
    "granite": {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 6.0},
    "granitemoe": {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "attention_multiplier": 0.1},
    "olmoe": {"clip_qkv": 0.8},
    "gpt_oss": {"swiglu_limit": 0.7},
    "gemma2": {"attn_logit_softcapping": 0.3, "final_logit_softcapping": 1.5},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "phi3": {"rope_parameters": LONGROPE | {"partial_rotary_factor": 0.75}, "original_max_position_embeddings": 32},
    "smollm3": {},
    "qwen3_5_text": {"linear_value_head_dim": 64},
    "qwen3_5_moe_text": {},
}
# Each of these has a part that none above has.
OTHERS = {
    "qwen3_next": {},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "conv_bias": True},
    "cohere2": {},
    "glm4_moe": {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "use_qk_norm": True},
    "olmo3": {},
    "starcoder2": {"hidden_act": "gelu"},
    "ernie4_5_moe": {},  # Python calls its mixture
    "ministral3": {"rope_parameters": ORIGINAL | {"rope_type": "yarn", "factor": 8.0, "llama_4_scaling_beta": 0.5}},
}
SHAPES = NAMED | OTHERS
FAST = {"bits": 8, "method": "rtn"}
GREEDY = {"do_sample": False, "eos_token_id": None}


def native_logits(model, length=LENGTH):
    """Of every token: in chunks, and then one at a time."""
    runner, ids = engine_parts(model).core.runner, token_ids(length=length)[0].tolist()
    runner.refresh()
    assert runner._native
    starts = [*range(0, length - 20, CHUNK), *range(length - 20, length)]
    spans = [Span(0, 0, a, ids[a:b], b - a, total=length) for a, b in zip(starts, [*starts[1:], length], strict=True)]
    return torch.cat([runner.execute(Step([], [], [0], [span]))[0] for span in spans])


def stock_logits(model, length=LENGTH):
    with torch.no_grad():
        return model(token_ids(length=length)).logits[0]


def save(folder, family):
    original = tiny_model(family, **copy.deepcopy(SHAPES.get(family, {})))
    for name, buffer in original.named_buffers():
        if name.endswith(("correction_bias", "expert_bias")):
            buffer.normal_(std=0.2)
    original.save_pretrained(folder)
    return original


def load(folder, tier=None, **options):
    return load_with(folder, tier, context=256, forward_tokens=CHUNK, **options)


def check(family, folder):
    original = save(folder, family)
    assert relative_error(native_logits(load(folder, bits=None)), stock_logits(original)) < 2e-5, family
    return original


@pytest.mark.sample(3)
@pytest.mark.parametrize("family", SHAPES)
def test_a_spec_follows_transformers_past_its_window_and_its_rotary_switch(family, tmp_path):
    check(family, tmp_path)


@pytest.mark.full
def test_so_does_every_family_that_gets_the_native_runner_and_quantized_too(tmp_path):
    checked = []
    for family in sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        try:
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(tiny_config(family))
        except Exception:  # it has no tiny form
            continue
        if not isinstance(model_spec(model), str):
            original, model = check(family, tmp_path / family), load(tmp_path / family, **FAST)
            expected = stock_logits(dequantized(original, model), 40)
            for found in (native_logits(model, 40), stock_logits(model, 40)):
                assert (found - expected).norm(dim=1).median() < 1e-3 * expected.norm(dim=1).median(), family
            checked.append(family)
    assert len(checked) >= 55


@pytest.fixture(scope="module", params=["gpt_oss", "qwen3_5_moe_text", "ernie4_5_moe"])
def quantized(request, tmp_path_factory):
    """(original, stored)"""
    root = tmp_path_factory.mktemp(request.param)
    original = save(root / "original", request.param)
    return original, snugfit.quantize(root / "original", root / "stored", device="cpu", **FAST).path


def test_quantized_it_follows_the_dequantized_model_and_equals_the_scalar_twin(quantized, monkeypatch):
    original, stored = quantized
    found = native_logits(model := load(stored), 60)
    assert relative_error(found, stock_logits(dequantized(original, model), 60)) < 1e-3
    monkeypatch.setattr(native, "INSTRUCTION_SETS", ("scalar", "scalar"))
    assert torch.equal(native_logits(load(stored), 60), found)


@pytest.mark.sample(2)
def test_threads_chunks_and_streaming_change_nothing(quantized):
    expected, stored = native_logits(load(quantized[1])), quantized[1]
    assert torch.equal(native_logits(load(stored, "streamed")), expected)
    assert torch.equal(native_logits(load(stored, "streamed", page_cache=False)), expected)  # experts one by one
    try:
        length = LENGTH - 7 * ("ernie" not in str(stored))  # its router is torch's, whose sums depend on the chunk
        assert torch.equal(native_logits(load(stored, threads=5), length), expected[:length])
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("options", [FAST, {"bits": 3, "method": "rtn"}, {"bits": None, "dtype": "float16"}], ids=str)
def test_a_token_is_one_native_call(tmp_path, monkeypatch, options):
    save(tmp_path, "qwen3_5_moe_text")
    model, calls, run = load(tmp_path, **options), [], native._native.run
    monkeypatch.setattr(native._native, "run", lambda *arguments: calls.append(1) or run(*arguments))
    model.generate(token_ids(length=5), max_new_tokens=7, **GREEDY)
    assert len(calls) == 7


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_unquantized_in_sixteen_bits_it_is_closer_to_float32_than_transformers(tmp_path, dtype):
    stock = save(tmp_path, "qwen3").to(getattr(torch, dtype))
    found, theirs = native_logits(load(tmp_path, bits=None, dtype=dtype)), stock_logits(stock)
    truth = stock_logits(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=getattr(torch, dtype)).float())
    assert relative_error(found, truth) < relative_error(theirs, truth)
    assert torch.equal(native_logits(load(tmp_path, "streamed", bits=None, dtype=dtype)), found)


def test_torch_can_multiply_by_dense_weights_instead(tmp_path):
    original, model = save(tmp_path, "mixtral"), load(tmp_path, bits=None)
    runner = engine_parts(model).core.runner
    runner.refresh()
    program = runner.guard.compiled.native.program((64,) * 4, torch_dense=True)
    runner._native._programs = program, program
    assert len(program.steps) > 12
    assert relative_error(native_logits(model), stock_logits(original)) < 2e-5


def test_an_adapter_stays_in_the_one_call(tmp_path):
    original = save(tmp_path / "base", "phi3")
    settings = LoraConfig(r=5, lora_alpha=7, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(copy.deepcopy(original), settings).save_pretrained(tmp_path / "adapter")
    model = load(tmp_path / "base", bits=None, adapter=tmp_path / "adapter")
    plain, found = stock_logits(original), native_logits(model)
    assert relative_error(found, stock_logits(PeftModel.from_pretrained(original, tmp_path / "adapter"))) < 2e-5
    assert relative_error(found, plain) > 0.1
    assert len(engine_parts(model).core.runner._native._programs[0].steps) == 1


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text", "lfm2"])
def test_generate_takes_state_from_a_callers_cache_and_gives_it_back(tmp_path, family):
    original, model, ids = save(tmp_path, family), load(tmp_path, bits=None), token_ids(length=90)
    cache = model.generate(ids[:, :30], max_new_tokens=1, return_dict_in_generate=True).cache  # transformers' loop
    longer = model.generate(ids, cache=cache, max_new_tokens=9, **GREEDY)
    assert torch.equal(longer, original.generate(ids, max_new_tokens=9, **GREEDY))
    with torch.no_grad():
        assert relative_error(model(longer[:, -1:], cache=cache).logits[0, 0], original(longer).logits[0, -1]) < 2e-5


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
def test_the_plan_counts_every_layers_state(tmp_path, family):
    original = save_tiny(tmp_path, family, num_hidden_layers=8)
    runner = engine_parts(model := load(tmp_path, bits=None)).core.runner
    native_logits(model, 40)
    plan, state = model.snugfit_plan, runner._native.slots.states[0]
    assert (
        plan.footprint.full_attention_bytes + sum(t.nbytes for t in state.layers if t is not None) <= plan.memory.cache
    )
    cache = original(token_ids(length=40), cache=DynamicCache(config=original.config)).cache
    if family == "gemma3_text":  # transformers' own cache, with blocks that the dry run skips
        traced = snugfit.plan(tmp_path, hardware="cuda:0=1GiB", context=40, dtype="float32", bits=None).footprint
        assert traced.cache_bytes >= sum(2 * layer.keys.nbytes for layer in cache.layers)


def test_the_plan_names_the_runner_and_the_reason(cli, tmp_path, llama):
    save_tiny(tmp_path, "deepseek_v3")
    assert "Runner: native." in cli("plan", llama).out
    assert "since DeepseekV3Attention has no native form" in cli("plan", tmp_path).out
    assert cli("plan", llama, "--json").json["runner_reason"] is None


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.model.layers[1].mlp.gate, "top_k", 1),
        lambda model: setattr(model.model.layers[0].self_attn, "scaling", 2.0),
        lambda model: setattr(model.config, "num_hidden_layers", 2),
    ],
    ids=["top_k", "scaling", "layers"],
)
def test_a_setting_that_is_changed_after_loading_counts(tmp_path, change):
    original, model = save(tmp_path, "qwen3_moe"), load(tmp_path, **FAST)
    dense, before = dequantized(original, model), engine_logits(model)
    change(model), change(dense)
    assert relative_error(stock_logits(model, 20), stock_logits(dense, 20)) < 1e-3
    assert relative_error(found := engine_logits(model), generated_logits(dense)[:, 0]) < 1e-3
    assert relative_error(found, before) > 0.01


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"sliding_window": 8}),
        ("llama", {"is_causal": False}),
        ("mixtral", {"layer_types": ["sliding_attention", "full_attention"] * 2}),
    ],
)
def test_masks_that_the_kernel_would_get_wrong_are_refused(family, changes):
    with torch.device("meta"):
        assert "masks" in model_spec(AutoModelForCausalLM.from_config(tiny_config(family, **changes)))


@pytest.mark.parametrize(("old", "new", "known"), [("", "", True), ("(-x2, x1)", "(x2, -x1)", False)])
def test_a_part_is_known_by_its_code_and_by_what_that_calls(tmp_path, monkeypatch, old, new, known):
    source = inspect.getsource(modeling_llama)
    assert old in source
    (path := tmp_path / "modeling_own.py").write_text(source.replace(old, new).replace("LlamaAttention", "Own"))
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("modeling_own", path))
    monkeypatch.setitem(sys.modules, "modeling_own", module)
    part = type("Own", (), {"__module__": "modeling_own"})()
    assert (recognize(part, known_parts.ATTENTIONS) is not None) == known
