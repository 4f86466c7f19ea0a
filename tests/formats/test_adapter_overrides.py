"""Adapters that are more than LoRA on linear layers give PEFT's logits, when they run and when they are exported."""

import json
from dataclasses import replace

import pytest
import torch
from checks import dense_state, edit_json, engine_logits, generated_logits, load_with, logits, relative_error
from exports import export, llama_cpp_predictions, needs_llama_cpp
from overrides import ADDED, KINDS, NEW_TOKENS, every_token, save_overriding
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tiny import save_tiny, tiny_config, tiny_tokenizer
from transformers import AutoModelForImageTextToText
from tuning import stock, train, write_pairs

import snugfit
from snugfit import InputError
from snugfit.formats.stored.model_cache import cache_root
from snugfit.loading.assembly import prepare
from snugfit.loading.planning import plan_here
from snugfit.spec.options import parse_options
from snugfit.spec.progress import QUIET
from snugfit.spec.settings import Mixed


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folders = {tied: tmp_path_factory.mktemp("base") for tied in (False, True)}
    for tied, folder in folders.items():
        save_tiny(folder, tie_word_embeddings=tied, attention_bias=True)
    return folders


@pytest.mark.sample(5)
@pytest.mark.filterwarnings("ignore:.*new rows")  # with LoRA on one of two untied layers, PEFT saves only that one
@pytest.mark.parametrize("added", [0, ADDED])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_it_runs_and_merges_as_in_peft(bases, tmp_path, kind, tied, added):
    peft = save_overriding(bases[tied], adapter := tmp_path / "adapter", kind, added)
    expected = logits(peft, ids := every_token(peft))
    assert relative_error(logits(snugfit.load(bases[tied], adapter=adapter), ids), expected) < 1e-5
    merged = stock(export(bases[tied], tmp_path / "out", "hf", adapter=adapter).path)
    assert relative_error(logits(merged, ids), expected) < 1e-5


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("family", "kind", "added"),
    [
        ("gemma3_text", "embedding lora", ADDED),  # scales its embeddings
        ("gemma3_text", "tokens", ADDED),
        ("gemma4_text", "tokens", ADDED),  # has a second embedding
        ("gemma3n_text", "saved embedding", ADDED),
        ("phi", "saved head", ADDED),  # its head has a bias
        ("llama", "saved both", -8),  # a padded vocabulary, cut to the tokenizer's
        ("gpt2", "saved layers", 0),  # holds its matrices transposed
        ("mixtral", "saved layers", 0),  # with routers and stacked experts
    ],
)
def test_other_families(tmp_path, family, kind, added):
    save_tiny(base := tmp_path / "base", family)
    peft = save_overriding(base, adapter := tmp_path / "adapter", kind, added)
    expected = logits(peft, ids := every_token(peft))
    for tier in (None, "streamed"):
        assert relative_error(logits(load_with(base, tier, adapter=adapter), ids), expected) < 1e-5
    merged = stock(export(base, tmp_path / "out", "hf", adapter=adapter).path)
    assert relative_error(logits(merged, ids), expected) < 1e-5
    for name, tensor in dense_state(snugfit.load(base, adapter=adapter, bits=8, method="rtn")).items():
        assert relative_error(tensor, merged.state_dict()[name]) < 0.02, name


@pytest.mark.sample(2)
@pytest.mark.parametrize("kind", ["saved both", "saved head", "dora on both", "tokens"])
def test_on_a_quantized_base_they_take_8_bits_and_the_cache_is_shared(bases, tmp_path, kind):
    base, options = bases[True], {"bits": 4, "method": "rtn", "dtype": "float32"}
    peft = save_overriding(base, adapter := tmp_path / "adapter", kind, ADDED)
    planned = snugfit.plan(base, adapter=adapter, **options)
    plain = dense_state(snugfit.load(base, **options))
    cached, model = sorted(cache_root().iterdir()), snugfit.load(base, adapter=adapter, **options)
    assert sorted(cache_root().iterdir()) == cached
    assert model.snugfit_plan.anatomy.params == planned.anatomy.params
    assert {p.scheme.bits for p in planned.anatomy.params if p.role in ("embedding", "head")} == {8}

    inner = {name: tensor for name, tensor in plain.items() if ".layers." in name}
    for name, tensor in peft.get_base_model().named_parameters():
        tensor.data = inner.get(name.replace(".base_layer", ""), tensor.data)
    expected = logits(peft, ids := every_token(peft))
    assert relative_error(logits(model, ids), expected) < 0.03
    for page_cache in (True, False):
        streamed = load_with(base, "streamed", adapter=adapter, page_cache=page_cache, **options)
        assert relative_error(logits(streamed, ids), logits(model, ids)) < 1e-3
    assert relative_error(engine_logits(model), generated_logits(model)[:, 0]) < 0.03

    stored = snugfit.quantize(base, tmp_path / "stored", bits=4, method="rtn").path
    assert torch.equal(logits(snugfit.load(stored, adapter=adapter), ids), logits(model, ids))
    for format, tolerance in (("hf", 1e-5), ("compressed-tensors", 0.03)):
        merged = stock(export(stored, tmp_path / format, format, adapter=adapter).path)
        assert relative_error(logits(merged, ids), expected) < tolerance
    again = snugfit.quantize(base, tmp_path / "again", adapter=adapter, bits=8, method="rtn").path
    assert logits(snugfit.load(again), ids).shape == expected.shape


def test_a_plan_for_mixed_widths_has_room_for_them(bases, tmp_path):
    save_overriding(bases[True], adapter := tmp_path / "adapter", "saved both", ADDED)
    planned = plan_here(bases[True], replace(parse_options(adapter=adapter), bits=Mixed(4.5)))
    assert planned.plan.mixed
    assert prepare(planned, QUIET)().plan.memory.weights <= planned.plan.memory.weights


@needs_llama_cpp
@pytest.mark.sample(2)
@pytest.mark.parametrize("kind", ["saved head", "head lora", "tokens"])
def test_llama_cpp_runs_it_with_the_new_tokens(tmp_path, kind):
    save_tiny(base := tmp_path / "base", tie_word_embeddings=True)
    peft = save_overriding(base, adapter := tmp_path / "adapter", kind, ADDED)
    path = export(base, tmp_path / "out.gguf", "gguf", adapter=adapter).path
    ids, found = llama_cpp_predictions(path, f"Some words, {NEW_TOKENS[0]} and {NEW_TOKENS[2]}. " * 20, 64)
    assert ids.max() == peft.config.vocab_size - ADDED + 2
    assert relative_error(found, logits(peft, ids)[0, 32:-1].log_softmax(-1)) < 2e-3


def test_evaluating_reads_the_new_tokens_and_scores_the_base_where_it_can(bases, pairs, tmp_path):
    save_overriding(base := bases[True], adapter := tmp_path / "adapter", "saved both", ADDED)
    options = {"bits": 4, "method": "rtn"}
    found = snugfit.evaluate(base, data=pairs, adapter=adapter, **options)
    assert found.answers_before == snugfit.evaluate(base, data=pairs, **options).answers != found.answers
    found = snugfit.evaluate(base, data=write_pairs(tmp_path / "new.jsonl", [("Hi", NEW_TOKENS[0])]), adapter=adapter)
    assert (found.tokens, found.answers_before) == (2, None)


def test_new_rows_that_were_not_saved_are_the_mean(bases, tmp_path):
    peft = save_overriding(base := bases[False], adapter := tmp_path / "adapter", "tokens", ADDED, whole=False)
    with pytest.warns(UserWarning, match="does not hold . new rows"):
        model = snugfit.load(base, adapter=adapter)
    assert relative_error(logits(model, ids := every_token(peft)), logits(peft, ids)) < 1e-5


def test_other_tokens_make_another_export(bases, tmp_path):
    save_overriding(bases[False], adapter := tmp_path / "adapter", "tokens")
    export(bases[False], tmp_path / "out", "hf", adapter=adapter)
    tokens = json.loads((config := adapter / "adapter_config.json").read_text())["trainable_token_indices"]
    edit_json(config, trainable_token_indices=tokens[::-1])
    with pytest.raises(InputError, match="export of another model"):
        export(bases[False], tmp_path / "out", "hf", adapter=adapter)


@pytest.mark.parametrize(
    ("kind", "key", "change", "message"),
    [
        ("saved both", "lm_head.weight", lambda t: t[:-1], "calls for"),
        ("saved both", "lm_head.weight", lambda t: t[:, :-1].contiguous(), "calls for"),
        ("saved both", "lm_head.weight", lambda t: t / 0, "not finite"),
        ("saved both", "score.weight", lambda t: torch.ones(2, 2), "has no tensor score.weight"),
        ("embedding lora", "model.embed_tokens.lora_embedding_B", lambda t: None, "is None"),
        ("embedding lora", "model.embed_tokens.lora_embedding_A", lambda t: None, "without the rest of its layer"),
        ("embedding lora", "model.norm.lora_embedding_A", lambda t: torch.ones(2, 2), "no row for each token"),
        ("tokens", "model.embed_tokens.token_adapter.trainable_tokens_delta", lambda t: t[:-1], "calls for"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(bases, tmp_path, kind, key, change, message):
    save_overriding(bases[False], adapter := tmp_path / "adapter", kind)
    tensors, key = load_file(path := adapter / "adapter_model.safetensors"), f"base_model.model.{key}"
    tensors[key] = change(tensors.get(key))
    save_file({key: tensor for key, tensor in tensors.items() if tensor is not None}, path)
    with pytest.raises(InputError, match=message):
        snugfit.load(bases[False], adapter=adapter)


@pytest.mark.parametrize("tokens", [None, [], [-1, 2, 3], ["1", 2, 3], {"other": [1, 2, 3]}, [1, 2, 2**40]])
def test_bad_token_indices_are_refused(bases, tmp_path, tokens):
    save_overriding(bases[False], adapter := tmp_path / "adapter", "tokens")
    edit_json(adapter / "adapter_config.json", trainable_token_indices=tokens)
    with pytest.raises(InputError, match="no valid trainable_token_indices"):
        snugfit.plan(bases[False], adapter=adapter)


def test_it_is_merged_before_it_trains_on(bases, pairs, tmp_path):
    save_overriding(bases[False], adapter := tmp_path / "adapter", "saved head")
    with pytest.raises(InputError, match=r"lm_head.weight, which snugfit runs but does not train. Merge it"):
        train(bases[False], pairs, tmp_path / "run", adapter=adapter)


def test_one_that_changes_a_vision_tower_reads_no_images(tmp_path):
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(tiny_config("gemma3", mm_tokens_per_image=4))
    model.save_pretrained(base := tmp_path / "base")
    tiny_tokenizer().save_pretrained(base)
    config = LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens"], init_lora_weights=False)
    (model := get_peft_model(model, config).eval()).get_input_embeddings().weight.data.neg_()
    model.save_pretrained(adapter := tmp_path / "adapter")
    assert relative_error(logits(snugfit.load(base, adapter=adapter)), logits(model)) < 1e-4
    with pytest.raises(InputError, match="adapts the vision tower too"):
        snugfit.plan(base, adapter=adapter, vision=True)


def test_a_tied_head_is_untied_also_for_keys_without_pefts_prefix(bases, tmp_path):
    peft = save_overriding(bases[True], adapter := tmp_path / "adapter", "head lora", whole=False)
    file = adapter / "adapter_model.safetensors"
    save_file({key.removeprefix("base_model.model."): value for key, value in load_file(file).items()}, file)
    merged = stock(export(bases[True], tmp_path / "out", "hf", adapter=adapter).path)
    assert relative_error(logits(merged), logits(peft)) < 1e-5


def test_gguf_names_the_adapter_that_unties_a_gemmas_head(tmp_path):
    save_tiny(base := tmp_path / "base", "gemma2", tie_word_embeddings=True)
    save_overriding(base, adapter := tmp_path / "adapter", "saved head")
    with pytest.raises(InputError, match="a head of its own, which the adapter gives it"):
        export(base, tmp_path / "out.gguf", "gguf", adapter=adapter)
