"""`model.generate` on the engine, speculating or not, must give the tokens that transformers' own loop does."""

from collections import Counter
from functools import wraps

import pytest
import torch
from checks import load_with
from hypothesis import given
from hypothesis import strategies as st
from tiny import save_tiny, token_ids
from transformers import DynamicCache, PreTrainedTokenizerFast

import snugfit
from snugfit import InputError
from snugfit.engine import speculative
from snugfit.engine.load import engine_parts
from snugfit.engine.speculative import look_up
from snugfit.runners.step import Branch, Span, Step

LONG = {"max_new_tokens": 40, "eos_token_id": None}
WAYS = [
    {"do_sample": False},
    {"do_sample": True, "temperature": 0.3, "top_k": 0},
    {"do_sample": True, "top_p": 0.5, "repetition_penalty": 1.3},
]


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    """A tiny model's draft tokens would never seem worth making."""
    monkeypatch.setattr(speculative, "least_chance", lambda plan, drafted, count: 1e-6 if drafted else 1e-3)


def both(model, ids, **options):
    """Ours, and then transformers'."""
    for generate in (model.generate, lambda *args, **more: type(model).generate(model, *args, **more)):
        torch.manual_seed(3)
        yield generate(ids, **options)


@pytest.mark.parametrize("guesser", [None, "lookup", "draft", "both"])
def test_the_tokens_are_those_of_plain_decoding(llama, stored, guesser):
    draft = stored if guesser in ("draft", "both") else None
    model = snugfit.load(llama, bits=8, method="rtn", draft=draft, lookup=guesser in ("lookup", "both"))
    for way in WAYS:
        assert torch.equal(*both(model, token_ids().repeat(1, 2), **way, **LONG))


@pytest.mark.parametrize("family", ["mistral", "gpt2"])
def test_sliding_windows_and_the_general_path_take_guesses_back(family, tmp_path):
    save_tiny(tmp_path / "model", family)
    draft = snugfit.quantize(tmp_path / "model", tmp_path / "draft", method="rtn", device="cpu").path
    model = snugfit.load(tmp_path / "model", draft=draft, forward_tokens=8)
    for length in (30, 35, 5):
        for way in WAYS[:2]:
            assert torch.equal(*both(model, token_ids(length=length), **way, **LONG))


def test_a_draft_with_another_vocabulary_size_leaves_the_distribution_alone(stored, tmp_path):
    save_tiny(tmp_path / "other", vocab_size=280)
    model, ids = snugfit.load(stored, draft=tmp_path / "other"), torch.tensor([[290, 5, 299]])
    options = {"do_sample": True, "top_k": 3, "max_new_tokens": 3, "eos_token_id": None}
    with torch.no_grad():
        first = model(ids).logits[0, -1].topk(3)
        second = model(torch.cat([ids.expand(3, -1), first.indices[:, None]], dim=1)).logits[:, -1].topk(3)
    chances = first.values.softmax(-1)[:, None] * second.values.softmax(-1)
    torch.manual_seed(0)
    seen = Counter(tuple(model.generate(ids, **options)[0, 3:5].tolist()) for _ in range(300))
    counts = torch.tensor(
        [[seen[int(a), int(b)] for b in row] for a, row in zip(first.indices, second.indices, strict=True)]
    )
    assert counts.sum() == 300
    assert ((counts - 300 * chances) ** 2 / (300 * chances)).sum() < 26  # chi-squared, 8 degrees, 0.1%


def test_right_guesses_save_passes_over_a_streamed_model(cli, stored):
    arguments = "run", stored, "--prompt", "hi", "--max-new-tokens", 40, "--ignore-eos", "--temperature", 1, "--json"
    plain, drafted = (cli(*arguments, "--seed", 1, *more).json for more in ((), ("--draft", stored)))
    assert drafted["token_ids"] == plain["token_ids"]
    assert drafted["guessed_tokens"] >= drafted["accepted_tokens"] > 30  # its twin's first choice is never wrong
    model, passes = load_with(stored, "streamed", draft=stored, page_cache=False), []
    model.lm_head.register_forward_hook(lambda *_: passes.append(1))
    model.generate(token_ids(), **LONG)
    assert len(passes) < 12


def test_a_stop_among_the_guesses_leaves_the_cache_right(stored):
    model, ids = snugfit.load(stored, draft=stored), token_ids()
    whole, cache = model.generate(ids, do_sample=False, **LONG), DynamicCache(config=model.config)
    cut = model.generate(ids, do_sample=False, max_new_tokens=40, eos_token_id=int(whole[0, 24]), cache=cache)
    assert cut.shape[1] <= 25
    assert cache.get_seq_length() == cut.shape[1] - 1
    assert torch.equal(model.generate(cut, do_sample=False, max_length=60, eos_token_id=None, cache=cache), whole)


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"use_cache": False}, {"num_return_sequences": 2}], ids=str)
def test_other_ways_to_decode_stay_with_transformers(stored, options):
    model = snugfit.load(stored, lookup=True)
    assert torch.equal(*both(model, token_ids(), do_sample=True, max_new_tokens=5, **options))


def test_the_draft_is_in_the_plan(llama, stored):
    plain, drafted = snugfit.plan(llama), snugfit.plan(llama, draft=stored)
    assert drafted.memory.draft > drafted.draft.anatomy.weight_bytes + drafted.draft.memory.cache
    assert drafted.memory.logits > plain.memory.logits
    assert snugfit.plan(llama, draft=llama).quantize_peak_bytes > plain.quantize_peak_bytes
    stages = snugfit.plan(llama, draft=stored, hardware="npu:0=1GiB,npu:1=1GiB").accelerators
    assert [stage.name for stage in stages if stage.memory.draft] == ["npu:0"]


def test_what_cannot_guess_is_refused(llama, own, tmp_path):
    save_tiny(tmp_path / "mamba", "mamba")
    with pytest.raises(InputError, match="cannot take back"):
        snugfit.plan(tmp_path / "mamba", lookup=True)
    with pytest.raises(InputError, match="cannot be a draft"):
        snugfit.plan(llama, draft=tmp_path / "mamba")
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder := own(llama))
    tokenizer.add_tokens(["quick"])
    tokenizer.save_pretrained(folder)
    with pytest.raises(InputError, match="another tokenizer"):
        snugfit.load(llama, draft=folder)


@given(st.lists(st.sampled_from([0, 1, 256, 65536]), max_size=30))
def test_look_up_continues_the_latest_of_the_longest_matches(tokens):
    matches = [
        (length, start + length)
        for length in (2, 3, 4, 8)
        for start in range(len(tokens) - length)
        if tokens[start : start + length] == tokens[-length:]
    ]
    assert look_up(tokens, 1, 0) == ([tokens[max(matches)[1]]] if matches else [])


def test_an_interruption_leaves_no_guess_in_the_cache(stored):
    model, lengths = snugfit.load(stored, draft=stored), []

    def interrupt(ids, scores):
        lengths.append(ids.shape[1])
        if len(lengths) == 3:
            raise KeyboardInterrupt
        return scores

    with pytest.raises(KeyboardInterrupt):
        model.generate(token_ids(), logits_processor=[interrupt], cache=(cache := DynamicCache()), **LONG)
    assert cache.get_seq_length() == lengths[-1] - 1


def test_a_wrapper_that_prepares_the_inputs_is_obeyed(stored):
    model, calls = snugfit.load(stored), []
    prepare = model.prepare_inputs_for_generation
    model.prepare_inputs_for_generation = wraps(prepare)(lambda *a, **k: calls.append(1) or prepare(*a, **k))
    model.generate(token_ids(), **LONG)
    assert len(calls) == 40


@pytest.mark.parametrize("cache_bits", [None, 8])
def test_a_branch_gives_exactly_the_logits_of_its_own_sequence(stored, cache_bits):
    runner = engine_parts(snugfit.load(stored, cache_bits=cache_bits, batch=2, context=128)).core.runner
    runner.refresh()

    def run(*spans, moves=()):
        return runner.execute(Step(list(moves), [], [], list(spans)))

    def alone(tokens):
        return run(Span(2, 180, 0, tokens))[0][0]

    start, branches = token_ids(length=61)[0].tolist(), [Branch(62, 11), Branch(65, 12), Branch(62, 13)]
    trunk = [5, 6, 7, 8, 9]
    run(Span(0, 70, 0, start))
    _, rows = run(Span(1, 0, 0, start[:9]), Span(0, 70, 61, trunk, 1, branches))
    assert torch.equal(rows[0], alone(start + trunk))
    for row, (position, token) in zip(rows[1:], branches, strict=True):
        assert torch.equal(row, alone([*(start + trunk)[:position], token]))
    (followed,) = run(Span(0, 70, 66, [4]), moves=[(70 + 67, 70 + 65, 1)])
    assert torch.equal(followed[0], alone([*start, 5, 6, 7, 8, 12, 4]))


@pytest.mark.sample(3)
@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("lookup", [False, True])
def test_a_batch_speculates_and_answers_as_it_would_without(family, lookup, tmp_path):
    save_tiny(tmp_path / "model", family)
    model, draft = (
        snugfit.quantize(tmp_path / "model", tmp_path / str(bits), bits=bits, method="rtn", device="cpu").path
        for bits in (8, 4)
    )
    prompts = ["ab" * 20, "c", "Why is the sky blue?", "ab" * 25, "d" * 9]
    plain, drafted = snugfit.Engine(model), snugfit.Engine(model, draft=draft, lookup=lookup, batch=3)
    for temperature in (0, 0.5):
        options = {"temperature": temperature, "seed": 4, "max_new_tokens": 50, "ignore_eos": True}
        expected, found = (engine.generate(prompts, **options) for engine in (plain, drafted))
        assert [reply.token_ids for reply in found] == [reply.token_ids for reply in expected]
        assert all(reply.accepted_tokens for reply in found)
