"""The limit holds, and the logits are right, whatever the caller does with a loaded model."""

import copy
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from checks import load_with, relative_error
from faults import Child
from tiny import save_tiny, tiny_tokenizer, token_ids
from transformers import DynamicCache

import snugfit
from snugfit import DoesNotFitError
from snugfit.spec.sizes import MIB

GREEDY = {"do_sample": False, "max_new_tokens": 4, "eos_token_id": None}


def tight(folder, spare_bytes, **options):
    options = {"bits": "none", "cache_bits": "none", **options}
    return snugfit.load(folder, memory=snugfit.plan(folder, **options).memory.total + spare_bytes, **options)


@pytest.mark.parametrize("options", [{"do_sample": True, "num_return_sequences": 64}, {"num_beams": 64}], ids=str)
def test_more_sequences_than_planned_run_only_if_they_fit(tmp_path, options):
    save_tiny(tmp_path, vocab_size=40_000, num_hidden_layers=1)
    model = tight(tmp_path, 48 * MIB)
    assert len(model.generate(token_ids(length=3), do_sample=True, num_return_sequences=4, max_new_tokens=2)) == 4
    with pytest.raises(DoesNotFitError, match=r"64 sequences at once.*batch=64"):
        model.generate(token_ids(length=3), max_new_tokens=2, **options)


@pytest.fixture(scope="module")
def wide_cache(tmp_path_factory):
    """Its KV cache takes 1 MiB a token."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 16, "num_attention_heads": 16, "num_key_value_heads": 16}
    save_tiny(folder := tmp_path_factory.mktemp("wide"), head_dim=512, **sizes)
    return folder


def test_a_static_cache_counts_at_its_full_size(wide_cache):
    model = tight(wide_cache, 32 * MIB, context=32)
    with pytest.raises(DoesNotFitError, match="larger context"):
        model.generate(token_ids(), max_new_tokens=2, cache_implementation="static", max_cache_len=256)


def test_a_copy_of_a_cache_holds_only_its_tokens(stored):
    model, ids, options = snugfit.load(stored), token_ids(), {"max_new_tokens": 6, "do_sample": False}
    first = model.generate(ids, return_dict_in_generate=True, **options)
    copied = copy.deepcopy(first.cache)
    assert all(layer.keys.untyped_storage().nbytes() == layer.keys.nbytes for layer in copied.layers)
    assert torch.equal(*(model.generate(first.sequences, cache=each, **options) for each in (copied, first.cache)))


def test_a_hook_that_unfuses_the_blocks_is_counted(tmp_path):
    save_tiny(tmp_path, max_position_embeddings=2**15, num_attention_heads=64, head_dim=128, num_hidden_layers=1)
    options = {"context": 2**15, "bits": 4, "method": "rtn"}
    snugfit.load(tmp_path, **options | {"context": 64})
    model = snugfit.load(tmp_path, memory=snugfit.plan(tmp_path, **options).memory.total + 2**25, **options)
    prompt = token_ids(length=2000)[0].tolist()
    assert snugfit.Engine(model).chat(prompt[:300], max_new_tokens=1).token_ids
    model.model.layers[0].self_attn.register_forward_hook(lambda *_: None)
    with pytest.raises(DoesNotFitError, match="off the fused blocks"):
        snugfit.Engine(model).chat(prompt, max_new_tokens=1)


def test_a_second_kv_cache_counts_while_it_lives(wide_cache):
    model, options = tight(wide_cache, 40 * MIB, context=96), GREEDY | {"return_dict_in_generate": True}
    kept = [model.generate(token_ids(length=90), **options), model.generate(token_ids(length=8), **options)]
    with pytest.raises(DoesNotFitError, match="KV cache of an earlier call"):
        model.generate(token_ids(length=90), **options)
    kept.clear()
    assert model.generate(token_ids(length=90), **options).sequences.shape == (1, 94)


@pytest.mark.parametrize(("keyword", "step"), [("cache", 32), ("past_key_values", 32), ("cache", 1)])
@torch.no_grad()
def test_a_callers_own_cache_cannot_grow_past_the_limit(wide_cache, keyword, step):
    model = tight(wide_cache, 24 * MIB, context=32)
    cache = DynamicCache(config=model.config)
    with pytest.raises(DoesNotFitError, match="larger context"):  # noqa: PT012
        for _ in range(128 // step):
            model(token_ids(length=step), logits_to_keep=1, **{keyword: cache})
    assert 32 <= cache.get_seq_length() < 96


def test_threads_take_turns(stored):
    model, inside, overlaps = snugfit.load(stored), threading.Lock(), []
    expected = model.generate(token_ids(), **GREEDY)

    def watch(ids, scores):
        overlaps.append(not inside.acquire(timeout=0))
        threading.Event().wait(0.01)
        overlaps[-1] or inside.release()
        return scores

    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda _: model.generate(token_ids(), logits_processor=[watch], **GREEDY), range(3)))
    assert all(torch.equal(each, expected) for each in found)
    assert overlaps == [False] * 12


def forked_answer(folder, options):
    torch.set_num_threads(2)
    model, queue = load_with(folder, "streamed", **options), multiprocessing.get_context("fork").Queue()
    expected = model.generate(token_ids(), **GREEDY).tolist()
    worker = multiprocessing.get_context("fork").Process(
        target=lambda: queue.put(model.generate(token_ids(), **GREEDY).tolist())
    )
    worker.start()
    try:
        return queue.get(timeout=60) == expected == model.generate(token_ids(), **GREEDY).tolist()
    finally:
        worker.kill()


@pytest.mark.sample(2)
@pytest.mark.parametrize("options", [{"bits": "none"}, {"bits": 4}, {"bits": 4, "page_cache": False}], ids=str)
def test_the_child_of_a_fork_answers(llama, options):
    assert Child(forked_answer, llama, options).result() is True


@pytest.fixture(scope="module", params=["phi3", "llama"])
def longrope(request, tmp_path_factory):
    """Its factors change past 24 tokens."""
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 24, "factor": 8.0}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [1.0 + 3 * index for index in range(8)]}
    own = {"original_max_position_embeddings": 24, "sliding_window": None} if request.param == "phi3" else {}
    folder = tmp_path_factory.mktemp("longrope")
    return folder, save_tiny(folder, request.param, rope_parameters=rope, max_position_embeddings=192, **own)


@pytest.mark.parametrize("length", [10, 22, 24, 40])
@torch.no_grad()
def test_longrope_gives_the_logits_of_the_whole_sequence_at_every_step(longrope, length):
    folder, stock = longrope
    model, ids = snugfit.load(folder, context=64, forward_tokens=8), token_ids(length=length)
    found = model.generate(ids, output_logits=True, return_dict_in_generate=True, **GREEDY | {"max_new_tokens": 5})
    for step, logits in enumerate(found.logits):
        assert relative_error(logits, stock(found.sequences[:, : length + step]).logits[:, -1]) < 1e-4, step


@torch.no_grad()
def test_longrope_in_an_evaluation(longrope, tmp_path):
    folder, stock = longrope
    (tmp_path / "text").write_text(text := "The quick brown fox jumps over the lazy dog. " * 4)
    ids = torch.tensor([tiny_tokenizer().encode(text)])
    expected = stock(ids, labels=ids).loss.exp().item()
    with mock.patch("snugfit.planner.search.CHUNK", 8):
        assert snugfit.evaluate(folder, tmp_path / "text", context=192).perplexity == pytest.approx(expected, rel=1e-4)
