"""The compiled block against transformers' own forward, on the same packed weights."""

import copy
import gc

import pytest
import torch
from checks import engine_logits, generated_logits, load_with, logits, relative_error
from tiny import save_tiny, token_ids
from transformers import DynamicCache, StaticCache

import snugfit
from snugfit.engine.load import engine_parts
from snugfit.kernels.cpu import native
from snugfit.modeling import known_parts
from snugfit.modeling.kv_cache import Int8Layer
from snugfit.quant.cache_rows import decode_rows, encode_rows
from snugfit.runners.module_state import replacement_of

SHAPES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "head_dim": 40},
    "mistral": {},  # a window of 12
    "qwen2": {"use_sliding_window": True, "max_window_layers": 2},
    "qwen3": {"head_dim": 128, "num_key_value_heads": 1},
    "gpt_oss": {},  # experts, sinks, and eager attention's masks
}
FAST = {"bits": 8, "method": "rtn"}  # at 8 bits, rounding the activations hides no mistake


@pytest.fixture(scope="module", params=SHAPES)
def folder(request, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param)
    save_tiny(root / "original", request.param, **SHAPES[request.param])
    return snugfit.quantize(root / "original", root / "stored", device="cpu", **FAST).path


@pytest.fixture(scope="module")
def wide(llama, tmp_path_factory):
    return snugfit.quantize(llama, tmp_path_factory.mktemp("wide") / "stored", device="cpu", **FAST).path


@pytest.fixture
def calls(monkeypatch):
    """Each call of a native program."""
    log, run = [], native._native.run
    monkeypatch.setattr(native._native, "run", lambda *arguments: log.append(1) or run(*arguments))
    return log


def general(model):
    for module in model.modules():
        if replacement_of(module):
            del module.forward
    engine_parts(model).core.guard.compiled.native = None
    return model


@pytest.mark.sample(2)
def test_each_block_is_one_call_and_follows_the_general_path(folder, calls):
    model, plain = snugfit.load(folder), general(snugfit.load(folder))
    assert model.snugfit_plan.fused
    calls.clear()
    assert relative_error(logits(model, token_ids(3, 150)), logits(plain, token_ids(3, 150))) < 5e-4
    assert len(calls) == 2 * 4 + 1  # the cache that transformers makes is updated in Python, and the norm is one more
    calls.clear()
    assert relative_error(generated_logits(model), generated_logits(plain)) < 5e-4
    sliding = sum(DynamicCache(config=model.config).is_sliding)  # a layer that slides is updated in Python
    assert len(calls) == 4 * (4 + sliding + 1)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_in_sixteen_bits_it_is_at_least_as_close_to_float32(wide, dtype):
    truth = generated_logits(snugfit.load(wide))
    models = snugfit.load(wide, dtype=dtype), general(snugfit.load(wide, dtype=dtype))
    ours, theirs = (relative_error(generated_logits(model), truth) for model in models)
    assert ours < theirs < 0.03


@pytest.mark.sample(3)
@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"dtype": "float16"}, {"cache_bits": 8}], ids=str)
def test_the_vector_block_equals_the_scalar_twin(folder, options, monkeypatch):
    if "cache_bits" in options and "mistral" in folder.parent.name:
        with pytest.raises(snugfit.InputError, match="no plain keys"):  # every layer slides
            snugfit.load(folder, **options)
        return
    expected = generated_logits(snugfit.load(folder, **options))
    monkeypatch.setattr(native, "INSTRUCTION_SETS", ("scalar", "scalar"))
    assert torch.equal(generated_logits(snugfit.load(folder, **options)), expected)


def test_a_token_does_not_depend_on_chunks_padding_or_threads(stored):
    model, ids, threads = snugfit.load(stored, batch=2), token_ids(2, 140), torch.get_num_threads()
    alone, mask = logits(model, ids[:1, 37:]), torch.ones_like(ids)
    mask[0, :37] = 0
    with torch.no_grad():
        padded = model(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
        cache = DynamicCache(config=model.config)
        try:
            torch.set_num_threads(3)
            parts = [model(part, cache=cache).logits for part in ids[:1, 37:].split([70, 1, 2, 30], dim=1)]
        finally:
            torch.set_num_threads(threads)
    assert padded.isfinite().all()
    assert torch.equal(padded[:1, 37:], alone)
    assert torch.equal(torch.cat(parts, dim=1), alone)


def test_other_masks_and_caches(wide):
    ids, holes = token_ids(2, 90), torch.rand(2, 90, generator=torch.Generator().manual_seed(0)) > 0.3
    holes[:, 0] = True

    @torch.no_grad()
    def results(model):
        static = StaticCache(config=model.config, max_cache_len=100)
        yield model(ids, attention_mask=holes).logits
        yield model(ids, attention_mask=torch.randn(2, 1, 90, 90, generator=torch.Generator())).logits
        yield model(ids, is_causal=False).logits
        yield from (model(part, cache=static).logits for part in ids.split([80, 9, 1], dim=1))

    for found, expected in zip(results(snugfit.load(wide)), results(general(snugfit.load(wide))), strict=True):
        assert relative_error(found, expected) < 5e-4


class Adapted(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, generator = base, torch.Generator().manual_seed(0)
        self.down = torch.randn(base.in_features, 4, generator=generator) / 8
        self.up = torch.randn(4, base.out_features, generator=generator)

    def forward(self, x):
        return self.base(x) + x @ self.down @ self.up


@pytest.mark.parametrize("tier", [None, "streamed"])
def test_adapters_run_inside_the_fused_block(wide, tier, calls):
    models = load_with(wide, tier), general(load_with(wide))
    before = generated_logits(models[0])
    for model in models:
        for name in ("0.self_attn.v_proj", "1.self_attn.o_proj", "2.mlp.gate_proj", "3.mlp.down_proj"):
            model.model.layers.set_submodule(name, Adapted(model.model.layers.get_submodule(name)))
    calls.clear()
    found = generated_logits(models[0])
    assert len(calls) == 4 * (4 * 2 + 1)
    assert relative_error(found, generated_logits(models[1])) < 5e-4 < 0.1 < relative_error(found, before)
    assert torch.equal(*(model.generate(token_ids(), max_new_tokens=6, do_sample=False) for model in models))


@pytest.mark.parametrize("name", ["model.layers.1", "model.layers.1.mlp", "model.layers.1.mlp.up_proj", "model", ""])
def test_hooks_see_every_token(stored, name):
    model, seen = snugfit.load(stored), []
    model.get_submodule(name).register_forward_hook(lambda *_: seen.append(1))
    model.generate(token_ids(), max_new_tokens=5, eos_token_id=None)
    assert len(seen) == 5


def test_changed_norms_count_and_a_copy_has_its_own(wide):
    model, plain = snugfit.load(wide), general(snugfit.load(wide))
    before, twin = logits(model), copy.deepcopy(model)
    for each in (model, plain):
        each.model.layers[0].input_layernorm.weight.mul_(2)
        each.model.layers[1].input_layernorm.weight.data = torch.ones(64)
    assert relative_error(logits(model), logits(plain)) < 5e-4
    assert torch.equal(logits(twin), before)
    streamed = load_with(wide, "streamed", draft=wide)
    expected, twin = streamed.generate(token_ids(), max_new_tokens=9), copy.deepcopy(streamed)
    del streamed
    gc.collect()
    assert torch.equal(twin.generate(token_ids(), max_new_tokens=9), expected)


@pytest.mark.parametrize(
    ("table", "key", "wrong"),
    [
        (known_parts.ATTENTIONS, "llama.LlamaAttention", {"rotary": "interleaved"}),
        (known_parts.BLOCKS, "llama.LlamaDecoderLayer", {"scale": 0.9}),
        (known_parts.HEADS, "llama.LlamaForCausalLM", {"logit_factor": 0.9}),
    ],
    ids=["rotary", "residual", "logits"],
)
def test_a_spec_that_fails_its_trial_is_left_to_transformers(wide, monkeypatch, table, key, wrong):
    expected = generated_logits(general(snugfit.load(wide)))
    monkeypatch.setitem(table, key, wrong)
    with pytest.warns(UserWarning, match="failed its trial"):
        model = snugfit.load(wide)
    assert relative_error(generated_logits(model), expected) < 5e-4
    assert relative_error(engine_logits(model), expected[:, 0]) < 5e-4


def test_experts_are_fused_in_a_block_of_an_unknown_kind(tmp_path, calls):
    save_tiny(tmp_path, "deepseek_v3")
    model, plain = snugfit.load(tmp_path, **FAST), general(snugfit.load(tmp_path, **FAST))
    calls.clear()
    assert relative_error(logits(model), logits(plain)) < 5e-4
    assert len(calls) == 3


def test_router_logits_are_still_returned(tmp_path):
    save_tiny(tmp_path, "mixtral")
    with torch.no_grad():
        assert len(snugfit.load(tmp_path, **FAST)(token_ids(), output_router_logits=True).router_logits) == 4


@pytest.mark.parametrize("size", [16, 40, 128])
def test_eight_bit_rows_are_within_half_a_step(size):
    states = torch.randn(2, 3, 5, size) * torch.rand(size) * 9
    states[0, 0, 0] = 0
    error = decode_rows(encode_rows(states), states) - states
    assert (error.abs() <= states.abs().amax(-1, keepdim=True) / 253).all()


def test_the_eight_bit_cache_is_smaller_and_the_same_on_both_paths(wide):
    narrow, plain = (snugfit.load(wide, cache_bits=8) for _ in range(2))
    full, found = snugfit.load(wide), generated_logits(narrow)
    assert narrow.snugfit_plan.memory.cache == pytest.approx(full.snugfit_plan.memory.cache * 20 / 64, abs=8)
    assert relative_error(found, generated_logits(general(plain))) < 2e-3
    assert 1e-4 < relative_error(found, generated_logits(full)) < 0.02
    cache = narrow.generate(token_ids(length=250), max_new_tokens=6, return_dict_in_generate=True).cache
    assert all(type(layer) is Int8Layer and layer.live_buffers() for layer in cache.layers)


def test_a_callers_cache_cannot_outgrow_an_eight_bit_plan(tmp_path):
    save_tiny(tmp_path, max_position_embeddings=2**18)
    options = {"context": 2**18, "cache_bits": 8, "forward_tokens": 20, **FAST}
    snugfit.load(tmp_path, context=64, **FAST)
    model = snugfit.load(tmp_path, memory=snugfit.plan(tmp_path, **options).peak_bytes + 2**26, **options)
    model.generate(token_ids(), max_new_tokens=2, cache=(cache := DynamicCache(config=model.config)))
    assert type(cache.layers[0]) is Int8Layer
    del cache
    wide = model(token_ids(), cache=DynamicCache(config=model.config)).cache
    for layer in wide.layers:  # as if it had grown to nearly the context
        layer.keys = layer.values = layer.keys[:, :, :1].expand(-1, -1, 2**18 - 100, -1)
    with pytest.raises(snugfit.DoesNotFitError, match="cache_bits=None"):
        model(token_ids(), cache=wide)
