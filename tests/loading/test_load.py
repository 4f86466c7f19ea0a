"""A loaded model is a transformers model."""

import pytest
import torch
from checks import dequantized, generated_logits, load_with, logits, relative_error
from tiny import save_tiny, tiny_model, tiny_tokenizer, token_ids
from transformers import LlamaForCausalLM, pipeline

import snugfit
from snugfit import DoesNotFitError, InputError, SnugfitError
from snugfit.kernels.cpu import native

GREEDY = {"do_sample": False, "max_new_tokens": 10, "eos_token_id": None}


def test_a_model_that_fits_is_exactly_the_stock_one(llama):
    model = snugfit.load(llama)
    assert type(model) is LlamaForCausalLM
    assert torch.equal(logits(model), logits(tiny_model("llama")))


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 3}, {"use_cache": False}], ids=str
)
def test_generate_equals_stock_transformers(llama, options):
    model, ids = snugfit.load(llama, forward_tokens=8, batch=2, context=64), token_ids().repeat(1, 2)
    for _ in range(2):
        assert torch.equal(*(each.generate(ids, **GREEDY, **options) for each in (model, tiny_model("llama"))))


def test_a_padded_batch(llama):
    ids, mask = token_ids(2, 30), torch.ones(2, 30, dtype=torch.int64)
    mask[0, :11] = 0
    models = snugfit.load(llama, batch=2, forward_tokens=8), tiny_model("llama")
    assert torch.equal(*(model.generate(ids, attention_mask=mask, **GREEDY) for model in models))


def test_a_cache_that_the_caller_keeps_is_not_overwritten(llama):
    model = snugfit.load(llama)
    kept = model.generate(token_ids(), return_dict_in_generate=True, **GREEDY).cache.layers[0]
    keys = kept.keys.clone()
    model.generate(token_ids() + 1, **GREEDY)
    assert torch.equal(kept.keys, keys)


def test_pipeline(stored):
    model, tokenizer = snugfit.load(stored), tiny_tokenizer()
    (result,) = pipeline("text-generation", model, tokenizer=tokenizer)("hello", return_tensors=True, **GREEDY)
    assert (
        result["generated_token_ids"] == model.generate(**tokenizer("hello", return_tensors="pt"), **GREEDY)[0].tolist()
    )


def test_gradients_pass_through_packed_weights(llama):
    model = snugfit.load(llama, bits=8)
    inputs = torch.randn(1, 5, 64, requires_grad=True)
    found, expected = (
        torch.autograd.grad(each(inputs_embeds=inputs).logits.square().sum(), inputs)[0]
        for each in (model, dequantized(tiny_model("llama"), model))
    )
    assert relative_error(found, expected) < 1e-3


def test_without_the_kernel_it_says_so_and_is_right(stored, monkeypatch):
    monkeypatch.setattr(native, "INSTRUCTION_SETS", ())
    with pytest.warns(UserWarning, match="slower"):
        model = snugfit.load(stored)
    assert relative_error(generated_logits(model), generated_logits(dequantized(tiny_model("llama"), model))) < 1e-5


def test_the_planned_context_is_enforced(llama):
    model = snugfit.load(llama, context=32)
    with pytest.raises(InputError, match=r"prompt is 40 tokens.*context of 32"):
        model.generate(token_ids(length=40), **GREEDY)
    with pytest.raises(InputError, match="batch=4"):
        model.generate(token_ids(4), **GREEDY)
    with pytest.warns(UserWarning, match="planned context"):
        assert model.generate(token_ids(length=28), **GREEDY).shape == (1, 32)


def test_a_forward_pass_past_the_limit_is_refused(llama):
    model = snugfit.load(llama, memory=snugfit.plan(llama).peak_bytes + 2**26)
    with pytest.raises(DoesNotFitError, match="forward_tokens=200"):
        model(token_ids(2000, 200))
    with pytest.raises(DoesNotFitError, match="forward_tokens=200"):
        model.model(token_ids(2000, 200))
    embeddings = torch.randn(20, 200, 64)
    assert model(inputs_embeds=embeddings, logits_to_keep=1).logits.shape == (20, 1, 300)
    with pytest.raises(DoesNotFitError, match="gradients"):
        model(inputs_embeds=embeddings.requires_grad_(), logits_to_keep=1)


def test_scores_past_the_limit_are_refused(tmp_path):
    save_tiny(tmp_path, vocab_size=100_000)
    model = snugfit.load(tmp_path, memory=snugfit.plan(tmp_path).memory.total + 2**26)
    options = {"output_scores": True, "return_dict_in_generate": True}
    assert len(model.generate(token_ids(), **GREEDY, **options).scores) == 10
    with pytest.raises(DoesNotFitError, match="scores"):
        model.generate(token_ids(), max_new_tokens=200, **options)


def test_what_cannot_work_is_refused(stored):
    model = snugfit.load(stored)
    with pytest.raises(SnugfitError, match="cannot be changed"):
        model.lm_head.weight.mul_(2)
    with pytest.raises(SnugfitError, match="stays where"):
        model.lm_head.to("meta")
    with pytest.raises(InputError, match="stored at 4 bits"):
        snugfit.load(stored, bits=8)


def test_float16_overflow_is_named(tmp_path):
    model = save_tiny(tmp_path / "hot")
    with torch.no_grad():
        model.model.layers[2].mlp.down_proj.weight *= 1e4
        model.model.layers[2].mlp.up_proj.weight *= 1e3
    model.save_pretrained(tmp_path / "hot")
    with pytest.raises(SnugfitError, match=r"layers\.2 overflowed"):
        logits(snugfit.load(tmp_path / "hot", dtype="float16", bits=4))
    assert logits(snugfit.load(tmp_path / "hot", dtype="bfloat16", bits=4)).isfinite().all()


@pytest.mark.parametrize("tier", [None, "streamed"])
def test_dense_weights_are_in_no_batched_product(llama, tier):
    model = load_with(llama, tier, bits=None, batch=2)
    with torch.profiler.profile(record_shapes=True) as profile, torch.no_grad():
        model(token_ids(2), logits_to_keep=1)
    products = [(event.name, event.input_shapes[1]) for event in profile.events() if event.name.endswith("mm")]
    assert {name for name, shape in products if shape[-1:] == [300]} == {"aten::mm"}
