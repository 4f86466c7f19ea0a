"""GGUF files, judged by the gguf library's reader and by a real llama.cpp."""

import json
import os
import warnings
from unittest import mock

import gguf
import pytest
import torch
from checks import dense_state, edit_json, logits, relative_error
from exports import as_stock, export, llama_cpp_predictions, llama_cpp_tokens, needs_llama_cpp, save_adapter
from hypothesis import given
from hypothesis import strategies as st
from tiny import save_tiny, tiny_tokenizer, token_ids
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import snugfit
from snugfit import InputError
from snugfit.exporting import gguf_blocks, gguf_file
from snugfit.quant.regrid import holds, regrid
from snugfit.quant.rtn import round_to_nearest
from snugfit.quantizing.calibration import BUILT_IN
from snugfit.spec.scheme import WIDTHS, Scheme

TEXT = BUILT_IN.read_text(encoding="utf-8")
HARD = "It's 1234567,  I'LL say:\n\n\tcamelCase  HTTPServer (x+=1);\r\n a/b 你好，世界 😀 é </s> end   "  # noqa: RUF001
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ROPE = {"rope_theta": 100.0, "original_max_position_embeddings": 32}
LONGROPE = {"rope_type": "longrope", "partial_rotary_factor": 0.5, "long_factor": [1, 2, 3, 5], "short_factor": [1] * 4}
GRANITE = {"attention_multiplier": 0.4, "embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 2.0}
DELTA_NET = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
DELTA_NET |= {"layer_types": ["linear_attention", "full_attention"] * 2}
SMALL_CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}


def fields(path):
    return {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}


def kinds(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def error_in_llama_cpp(path, model):
    ids, found = llama_cpp_predictions(path, TEXT[:400], 64)
    expected = logits(model, ids)[0, 32:-1]
    return relative_error(found - found.mean(-1, keepdim=True), expected - expected.mean(-1, keepdim=True))


@given(
    st.sampled_from(WIDTHS),
    st.sampled_from([0, 32, 64, 96]),
    st.sampled_from(["none", "signed", "strict"]),
    st.sampled_from(gguf_blocks.AFFINE_FORMS),
    st.integers(1, 20),
    st.integers(1, 5),
)
def test_blocks_decode_to_the_grid_that_was_stored(bits, group_size, symmetry, form, rows, blocks):
    stored, cols = Scheme(bits, group_size, symmetry=symmetry), 32 * blocks
    grid = round_to_nearest(torch.randn(rows, cols, generator=torch.Generator().manual_seed(rows)), stored)
    if holds(form.scheme, stored, cols):
        moved = regrid(grid, stored, form.scheme)
        found = gguf.dequantize(gguf_blocks.encode(moved, form.scheme).numpy(), gguf.GGMLQuantizationType[form.name])
        torch.testing.assert_close(torch.tensor(found), form.decode(moved), rtol=0, atol=1e-6)
        slack = 4e-3 * form.scheme.float_zeros  # offsets are rounded to float16
        torch.testing.assert_close(torch.tensor(found), grid.dequantize(stored), rtol=0, atol=slack)
    else:
        assert bits >= form.scheme.bits


@pytest.mark.sample(4)
@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24}),
        ("llama", {"rope_parameters": LLAMA3 | ROPE, "tie_word_embeddings": True}),
        pytest.param(
            "llama",
            {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}},
            marks=pytest.mark.full,
        ),
        pytest.param("mistral", {"sliding_window": None}, marks=pytest.mark.full),
        pytest.param("mixtral", {"sliding_window": None}, marks=pytest.mark.full),
        pytest.param("qwen2", {}, marks=pytest.mark.full),
        pytest.param(
            "qwen2",
            {"rope_parameters": {"rope_type": "yarn", "factor": 8.0, "beta_fast": 32, "beta_slow": 1} | ROPE},
            marks=pytest.mark.full,
        ),
        pytest.param("qwen3", {}, marks=pytest.mark.full),
        ("qwen3_moe", {"norm_topk_prob": True}),
        pytest.param("gemma", {}, marks=pytest.mark.full),
        pytest.param("gemma2", SMALL_CAPS | {"query_pre_attn_scalar": 24}, marks=pytest.mark.full),
        ("gemma3_text", {"layer_types": ["sliding_attention", "full_attention"] * 2, "query_pre_attn_scalar": 24}),
        ("gpt2", {}),
        pytest.param("granite", GRANITE, marks=pytest.mark.full),
        ("granitemoe", GRANITE),
        pytest.param("smollm3", {}, marks=pytest.mark.full),
        pytest.param("phi3", {"sliding_window": None}, marks=pytest.mark.full),
        ("phi3", {"rope_parameters": LONGROPE | ROPE, "original_max_position_embeddings": 32, "sliding_window": None}),
        ("gpt_oss", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}),
        pytest.param("qwen2_moe", {}, marks=pytest.mark.full),
        ("qwen3_5_text", DELTA_NET),
        pytest.param("qwen3_5_moe_text", DELTA_NET, marks=pytest.mark.full),
        pytest.param(
            "llama",
            {"rope_parameters": LONGROPE | ROPE | {"partial_rotary_factor": 1.0}, "head_dim": 8},
            marks=pytest.mark.full,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_llama_cpp_predicts_what_transformers_does_and_so_does_the_file_read_back(tmp_path, family, changes):
    save_tiny(dense := tmp_path / "dense", family, **changes)
    stored = snugfit.quantize(dense, tmp_path / "stored", target="gguf", method="rtn").path
    # With packed weights, llama.cpp rounds activations to 8 bits, which may also change the choice of an expert.
    for model, error in ((dense, 3e-3), (stored, 0.08)):
        result = snugfit.export(model, model.with_suffix(".gguf"), "gguf")
        assert result.exact
        stock = as_stock(dense, model)
        assert error_in_llama_cpp(result.path, stock) < error
        with warnings.catch_warnings(action="error"):
            read = snugfit.load(result.path, dtype="float32", context=64, forward_tokens=64)
        torch.testing.assert_close(dense_state(read), stock.state_dict(), rtol=1e-6, atol=1e-6)
        ids = token_ids(length=48)
        assert relative_error(logits(read, ids), logits(stock, ids)) < (1e-5 if model == dense else error)


@needs_llama_cpp
def test_a_merged_adapter_runs_in_llama_cpp(llama, stored, tmp_path):
    adapter = save_adapter(llama, tmp_path / "adapter")
    result = export(stored, tmp_path / "out.gguf", "gguf", adapter=adapter)
    assert {change.form for change in result.changes} == {"Q8_0"}
    merged, plain = as_stock(llama, stored, adapter=adapter), as_stock(llama, stored)
    assert 3 * error_in_llama_cpp(result.path, merged) < error_in_llama_cpp(result.path, plain)


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("quantizing", "kind", "actions"),
    [
        ({"target": "gguf"}, "Q4_0", set()),
        ({"target": "gguf", "bits": 5, "method": "best"}, "Q5_0", set()),
        ({"target": "gguf", "size": 170_000}, None, set()),
        ({"method": "rtn", "bits": 3}, "Q4_0", {"requantized"}),  # the head, at 8 bits with zero-points
        ({"method": "hqq"}, "Q4_1", {"rounded", "requantized"}),
        ({}, "Q8_0", {"requantized"}),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_each_matrix_gets_the_smallest_type_that_keeps_its_codes(
    llama, tmp_path, monkeypatch, quantizing, kind, actions
):
    monkeypatch.setattr(gguf_file, "STEP_BYTES", 20_000)
    stored = snugfit.quantize(llama, tmp_path / "stored", **quantizing).path
    result, name = export(stored, tmp_path / "out.gguf", "gguf"), "blk.3.ffn_down.weight"
    assert {change.action for change in result.changes} == actions
    assert kinds(result.path)[name] == kind if kind else len(set(kinds(result.path).values()) - {"F32"}) > 1
    (tensor,) = (tensor for tensor in gguf.GGUFReader(result.path).tensors if tensor.name == name)
    expected = as_stock(llama, stored).model.layers[3].mlp.down_proj.weight
    error = relative_error(torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)), expected)
    assert error <= max((1.001 * change.worst_error for change in result.changes), default=0) < 0.01


def test_a_matrix_of_another_width_stays_dense(tmp_path):
    save_tiny(tmp_path / "dense", intermediate_size=100)
    report = snugfit.quantize(tmp_path / "dense", tmp_path / "stored", target="gguf")
    assert sum("no group" in param.reason for param in report.dense) == 4
    result = snugfit.export(report.path, tmp_path / "out.gguf", "gguf")
    assert result.exact
    assert [kinds(result.path)[f"blk.0.ffn_{name}.weight"] for name in ("up", "down")] == ["Q4_0", "F32"]


def test_the_template_stop_tokens_and_sampling_survive(llama, own, tmp_path):
    edit_json((source := own(llama)) / "generation_config.json", eos_token_id=[7, 1, 8, 9], do_sample=True, top_p=0.5)
    result = snugfit.export(source, tmp_path / "out.gguf", "gguf")
    found = fields(result.path)
    assert found["tokenizer.chat_template"] == tiny_tokenizer().chat_template
    assert [found[f"tokenizer.ggml.{name}_token_id"] for name in ("eos", "eot", "eom")] == [1, 7, 8]
    assert found["general.sampling.top_p"] == 0.5
    assert "[9]" in result.notes[0]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"repetition_penalty": 1.25}, [0, 0, 1, 0, 1.25]), ({"do_sample": True, "min_p": 0.125}, [1, 0, 1, 0.125, 1])],
)
def test_every_sampling_value_in_effect_is_written(llama, own, tmp_path, settings, expected):
    edit_json((source := own(llama)) / "generation_config.json", **settings)
    found = fields(snugfit.export(source, tmp_path / "out.gguf", "gguf").path)
    assert [
        found[f"general.sampling.{key}"] for key in ("temp", "top_k", "top_p", "min_p", "penalty_repeat")
    ] == expected


def test_the_repetition_penalty_covers_the_context_and_stop_strings_get_a_note(llama, own, tmp_path):
    edit_json((source := own(llama)) / "generation_config.json", repetition_penalty=1.25, stop_strings=["Q:"])
    with pytest.warns(UserWarning, match=r"cannot hold stop strings.*\['Q:'\]"):
        assert (
            fields(snugfit.export(source, tmp_path / "a.gguf", "gguf").path)["general.sampling.penalty_last_n"] == 256
        )
    assert "general.sampling.penalty_last_n" not in fields(snugfit.export(llama, tmp_path / "b.gguf", "gguf").path)


def test_tokens_that_take_in_spaces_get_a_note(llama, own, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([AddedToken("<turn>", rstrip=True, special=True)], special_tokens=True)
    tokenizer.save_pretrained(source := own(llama))
    with pytest.warns(UserWarning, match="such as '<turn>' take in the spaces"):
        snugfit.export(source, tmp_path / "out.gguf", "gguf")


def test_a_turn_ends_with_the_stop_token_that_the_template_has(llama, own, tmp_path):
    tokenizer, source = tiny_tokenizer(), own(llama)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|endoftext|>", "<end_of_turn>"]})
    text_end, turn_end = tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<end_of_turn>"])
    tokenizer.chat_template = "{{ messages[0].content }}<end_of_turn>"
    tokenizer.save_pretrained(source)
    edit_json(source / "generation_config.json", eos_token_id=[text_end, 7, turn_end])
    found = fields(snugfit.export(source, tmp_path / "out.gguf", "gguf").path)
    assert [found[f"tokenizer.ggml.{name}_token_id"] for name in ("eos", "eot", "eom")] == [1, turn_end, 7]


def test_a_file_in_the_models_own_folder_is_known_again(llama, own):
    first = snugfit.export(source := own(llama), source / "out.gguf", "gguf")
    assert snugfit.export(source, first.path, "gguf").size_bytes == first.size_bytes


def test_a_draft_that_was_cut_is_begun_again(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(gguf_file, "STEP_BYTES", 20_000)
    expected, write = snugfit.export(llama, tmp_path / "whole.gguf", "gguf").path, gguf_file.GgufWriter._write_tensors

    def until_the_last(self, path, weights, tensors, tail_bytes):
        if tail_bytes == sum(tensor.room for tensor in tensors):
            os.truncate(path, path.stat().st_size - 4096)
            raise KeyboardInterrupt
        write(self, path, weights, tensors, tail_bytes)

    with mock.patch.object(gguf_file.GgufWriter, "_write_tensors", until_the_last), pytest.raises(KeyboardInterrupt):
        snugfit.export(llama, tmp_path / "out.gguf", "gguf")
    assert snugfit.export(llama, tmp_path / "out.gguf", "gguf").path.read_bytes() == expected.read_bytes()


def trained_tokenizer(style):
    """Built as those of Llama 2, Gemma, Llama 3, Qwen, Mistral NeMo and SmolLM are."""
    words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}COUNT| ?[^\s\p{L}\p{N}]+[\r\n]*"
    words += r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    upper, lower = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    cased = rf"{upper}*{lower}+|{upper}+{lower}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    patterns = {"llama-bpe": words.replace("COUNT", "{1,3}"), "qwen2": words.replace("COUNT", ""), "tekken": cased}
    pieces, specials = style in ("spaced", "unspaced"), ["<unk>", "<s>", "</s>"]
    core = Tokenizer(models.BPE(ignore_merges=style in ("llama-bpe", "tekken")))
    if pieces:
        core.pre_tokenizer = pre_tokenizers.Metaspace()
    elif style in patterns:
        split = pre_tokenizers.Split(Regex(patterns[style]), "isolated")
        core.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    else:
        digits = [pre_tokenizers.Digits(individual_digits=True)] * (style == "smollm")
        core.pre_tokenizer = pre_tokenizers.Sequence([*digits, pre_tokenizers.ByteLevel(False)])
    alphabet, fallback = pre_tokenizers.ByteLevel.alphabet() * (not pieces), [f"<0x{byte:02X}>" for byte in range(256)]
    options = {"special_tokens": specials + fallback * pieces, "initial_alphabet": alphabet, "show_progress": False}
    core.train_from_iterator([TEXT, HARD[:60] * 9], trainers.BpeTrainer(vocab_size=1500, **options))
    if pieces:
        core = sentencepiece_like(json.loads(core.to_str())["model"]["vocab"], style == "spaced")
    if style != "qwen2":
        core.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    core.add_tokens([AddedToken("<think>", normalized=False)])
    return PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", bos_token="<s>", eos_token="</s>")


def sentencepiece_like(vocab, spaced):
    """Any two pieces that make a third merge, in the third's order."""
    splits = ((piece[:at], piece[at:]) for piece in sorted(vocab, key=vocab.get)[259:] for at in range(1, len(piece)))
    merges = [pair for pair in splits if set(pair) <= vocab.keys()]
    core = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * spaced + [normalizers.Replace(" ", "▁")])
    core.decoder = decoders.ByteFallback()
    return core


@pytest.mark.sample(2)
@needs_llama_cpp
@pytest.mark.parametrize("style", ["spaced", "unspaced", "llama-bpe", "qwen2", "tekken", "smollm", "gpt-2"])
def test_llama_cpp_gives_the_same_tokens(tmp_path, style):
    save_tiny(tmp_path / "dense", vocab_size=1600)
    trained_tokenizer(style).save_pretrained(tmp_path / "dense")
    path = snugfit.export(tmp_path / "dense", tmp_path / "out.gguf", "gguf").path
    assert fields(path)["tokenizer.ggml.pre"] == ("default" if "spaced" in style else style)
    text = f"{TEXT[:6000]}<think>{HARD}"
    ids, read = AutoTokenizer.from_pretrained(tmp_path / "dense")(text).input_ids, snugfit.Engine(path).tokenizer
    assert llama_cpp_tokens(path, text) == ids == read(text).input_ids
    assert read.decode(read(TEXT[:900] + HARD[:70]).input_ids, skip_special_tokens=True) == TEXT[:900] + HARD[:70]


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("mamba", {}, "convert_hf_to_gguf"),
        ("llama", {"hidden_act": "relu"}, "the activation relu"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("gemma2", {"tie_word_embeddings": False}, "a head of its own"),
    ],
)
def test_what_llama_cpp_would_run_wrongly_is_refused(tmp_path, family, changes, cause):
    save_tiny(tmp_path / "dense", family, **changes)
    with pytest.raises(InputError, match=cause):
        snugfit.export(tmp_path / "dense", tmp_path / "out.gguf", "gguf")


def test_a_tokenizer_that_llama_cpp_lacks_is_refused(llama, own, tmp_path):
    tokenizer, folder = tiny_tokenizer(), own(llama)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.save_pretrained(folder)
    with pytest.raises(InputError, match="splits words"):
        snugfit.export(folder, tmp_path / "out.gguf", "gguf")


def test_pieces_of_a_text_that_was_changed_first_are_refused(tmp_path):
    save_tiny(tmp_path / "dense", vocab_size=1600)
    core = (tokenizer := trained_tokenizer("spaced")).backend_tokenizer
    core.normalizer = normalizers.Sequence([normalizers.NFKC(), core.normalizer])
    tokenizer.save_pretrained(tmp_path / "dense")
    with pytest.raises(InputError, match="changes or splits the text"):
        snugfit.export(tmp_path / "dense", tmp_path / "out.gguf", "gguf")


def test_a_window_that_llama_cpp_ignores_bounds_the_context(tmp_path):
    save_tiny(tmp_path / "dense", "mistral")
    result = snugfit.export(tmp_path / "dense", tmp_path / "out.gguf", "gguf")
    assert fields(result.path)["llama.context_length"] == 12
    assert "sliding window" in result.notes[0]
