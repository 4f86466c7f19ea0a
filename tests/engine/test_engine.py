"""`snugfit.Engine`: continuous batching, prefix caching, cancelling and threads."""

import copy
import io
import json
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers
from checks import load_with
from peft import LoraConfig, get_peft_model
from tiny import save_tiny, token_ids

import snugfit
from snugfit import DoesNotFitError, InputError
from snugfit.engine.load import engine_parts

GREEDY = {"temperature": 0, "ignore_eos": True}
PROMPTS = ["a", "Why is the sky blue?", "héllo, wörld", "b" * 150, "c" * 70, "Why is the sea blue?"]
SYSTEM = {"role": "system", "content": "Be brief. " * 10}


def user(text):
    return {"role": "user", "content": text}


def ids(replies):
    return [reply.token_ids for reply in replies]


def steps_of(engine):
    """A list that gains each step's spans."""
    runner, steps = engine_parts(engine.model).core.runner, []
    execute = runner.execute
    runner.execute = lambda step: steps.append(step.spans) or execute(step)
    return steps


def uncached(engine, prompt, **options):
    engine.reset_prefix_cache()
    return engine.chat(prompt, **options)


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    for family in ("gemma2", "jamba", "gpt2"):
        save_tiny(folder / family, family, max_position_embeddings=256)
    return folder


def test_it_gives_the_tokens_of_transformers(llama):
    engine, prompt = snugfit.Engine(llama), token_ids()
    for options in ({"do_sample": False}, {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "top_k": 0}):
        torch.manual_seed(5)
        expected = engine.model.generate(prompt, max_new_tokens=20, eos_token_id=None, **options)[0, -20:].tolist()
        sampling = {"temperature": options.get("temperature", 0), "top_p": options.get("top_p"), "seed": 5}
        assert engine.chat(prompt[0].tolist(), max_new_tokens=20, ignore_eos=True, **sampling).token_ids == expected


@pytest.mark.parametrize("options", [{}, {"cache_bits": 8}, {"tier": "streamed", "page_cache": False}], ids=str)
def test_each_sequence_has_its_own_settings_and_the_answer_that_it_gets_alone(stored, options):
    engine = snugfit.Engine(load_with(stored, batch=3, context=256, forward_tokens=16, **options))
    assert engine.plan.to_dict()["runner"] == "native"
    settings = [{"temperature": n % 3 / 2, "seed": n, "max_new_tokens": 70 - 13 * n} for n in range(6)]
    alone = [uncached(engine, prompt, ignore_eos=True, **own) for prompt, own in zip(PROMPTS, settings, strict=True)]
    steps = steps_of(engine)
    requests = [engine.submit(prompt, ignore_eos=True, **own) for prompt, own in zip(PROMPTS, settings, strict=True)]
    assert ids(request.result() for request in requests) == ids(alone)
    assert max(map(len, steps)) == 3
    assert max(sum(len(span.tokens) for span in spans) for spans in steps) <= 3 * 16


def test_a_batch_does_not_wait_for_its_longest_answer(stored):
    steps = steps_of(engine := snugfit.Engine(stored, batch=2, context=256))
    longest = engine.submit("a", max_new_tokens=100, **GREEDY)
    engine.generate([letter * 40 for letter in "bcdef"], max_new_tokens=10, **GREEDY)
    assert len(longest.result().token_ids) == len(steps) == 100
    assert sum({len(span.tokens) > 1 for span in spans} == {False, True} for spans in steps) == 4  # beside decoding


@pytest.mark.parametrize("family", ["gemma2", "jamba", "gpt2"])
def test_other_families_share_forward_passes(families, family):
    engine = snugfit.Engine(families / family, batch=3, context=256)
    alone = [uncached(engine, prompt, max_new_tokens=30, **GREEDY) for prompt in PROMPTS]
    passes = steps_of(engine)
    if not engine.plan.native:  # a step of the native runner is one pass
        passes = []
        engine.model.register_forward_hook(lambda *_: passes.append(1))
    assert ids(engine.generate(PROMPTS, max_new_tokens=30, **GREEDY)) == ids(alone)
    assert len(passes) < 80


@pytest.mark.parametrize("family", ["llama", "gemma2", "jamba"])
def test_a_later_turn_computes_only_its_new_tokens(stored, families, family):
    engine, prompt = snugfit.Engine(stored if family == "llama" else families / family, context=256), [7, 8, 9]
    for turn in range(10):
        reply = engine.chat(prompt, max_new_tokens=6, **GREEDY)
        assert reply.cached_tokens == (len(prompt) - 11 if turn else 0)
        last, prompt = prompt, [*prompt, *reply.token_ids, *range(20 + turn, 30 + turn)]
    assert uncached(engine, last, max_new_tokens=6, **GREEDY).token_ids == reply.token_ids


@pytest.mark.parametrize("batch", [1, 3])
def test_conversations_share_their_system_prompt(stored, batch):
    steps = steps_of(engine := snugfit.Engine(stored, batch=batch, context=256, forward_tokens=16))
    chats = [[SYSTEM, user(letter * 50)] for letter in "xyz"]
    replies = engine.generate(chats, max_new_tokens=8, **GREEDY)
    assert [reply.cached_tokens > len(SYSTEM["content"]) - 32 for reply in replies] == [False, True, True]
    computed = sum(len(span.tokens) for spans in steps for span in spans)
    assert computed == sum(reply.prompt_tokens - reply.cached_tokens + 7 for reply in replies)
    assert ids(replies) == ids(uncached(engine, chat, max_new_tokens=8, **GREEDY) for chat in chats)


@pytest.mark.parametrize("family", ["gemma2", "jamba"])
def test_state_that_cannot_be_rewound_is_computed_again(families, family):
    engine = snugfit.Engine(families / family, context=256)
    engine.chat([SYSTEM, user("x" * 50)], max_new_tokens=4, **GREEDY)
    second = engine.chat([SYSTEM, user("y")], max_new_tokens=8, **GREEDY)
    assert second.cached_tokens == 0
    assert second.token_ids == uncached(engine, [SYSTEM, user("y")], max_new_tokens=8, **GREEDY).token_ids


def test_a_changed_model_does_not_reuse_its_prefixes(stored):
    engine = snugfit.Engine(model := snugfit.load(stored))
    plain = engine.chat(PROMPTS[3], max_new_tokens=12, **GREEDY)
    torch.manual_seed(0)
    tuned = get_peft_model(model, LoraConfig(target_modules=["v_proj"], init_lora_weights=False, lora_alpha=64)).eval()
    adapted = engine.chat(PROMPTS[3], max_new_tokens=12, **GREEDY)
    with tuned.disable_adapter():
        disabled = engine.chat(PROMPTS[3], max_new_tokens=12, **GREEDY)
    assert (adapted.cached_tokens, disabled.cached_tokens) == (0, 0)
    assert adapted.token_ids != plain.token_ids == disabled.token_ids
    with pytest.raises(InputError, match="not this PeftModel"):
        snugfit.Engine(tuned)


@pytest.mark.parametrize("change", ["norm", "adapter", "hook"])
def test_a_change_that_leaves_little_trace_is_noticed(stored, change):
    model, options = snugfit.load(stored), {"max_new_tokens": 12, **GREEDY}
    get_peft_model(model, LoraConfig(target_modules=["v_proj"], init_lora_weights=False)).eval()
    engine, block = snugfit.Engine(model), model.model.layers[0]
    request = engine.submit(prompt := token_ids()[0], **options)
    if change == "hook":  # it is there for the request's end, and gone before the next
        request.next_delta()
        with block.register_forward_hook(lambda module, args, output: -output):
            prompt = torch.cat([prompt, torch.tensor(request.result().token_ids)])
    else:
        request.result()
    if change == "norm":
        block.input_layernorm.weight.data = block.input_layernorm.weight.data * -2
    elif change == "adapter":
        block.self_attn.v_proj.lora_B["default"].weight.data.mul_(-9)
    reply = engine.chat(prompt, **options)
    expected = model.generate(prompt[None], max_new_tokens=12, do_sample=False, eos_token_id=None)[0, -12:]
    assert (reply.cached_tokens, reply.token_ids) == (0, expected.tolist())


def test_a_waiting_request_does_not_get_the_error_of_a_running_one(stored):
    engine = snugfit.Engine(stored)
    first, second = (engine.submit(text, max_new_tokens=1, **GREEDY) for text in "ab")
    with mock.patch.object(engine.model.lm_head, "forward", side_effect=[OSError("disk"), torch.eye(300)[7:8]]):
        assert second.result().token_ids == [7]
    with pytest.raises(OSError, match="disk"):
        first.result()


def test_nothing_is_left_of_an_unread_stream_or_an_interrupted_generate(stored):
    steps = steps_of(engine := snugfit.Engine(stored))
    with pytest.raises(KeyboardInterrupt) as _kept:
        engine.model.generate(
            token_ids(), max_new_tokens=5, logits_processor=[mock.Mock(side_effect=KeyboardInterrupt)]
        )
    engine.stream("a", **GREEDY)
    engine.chat("b", max_new_tokens=3, **GREEDY)
    assert len(steps) == 3


def test_a_stream_is_the_reply_in_pieces_and_stops_before_a_stop_string(stored):
    engine, options = snugfit.Engine(stored), {"max_new_tokens": 60, "temperature": 1, "seed": 1, "ignore_eos": True}
    text = engine.chat("hi", **options).text
    assert "".join(pieces := list(engine.stream("hi", **options))) == text
    assert len(pieces) > 10
    stop = next(text[at : at + 2] for at in range(10, len(text)) if text[at : at + 2].isascii())
    cut = engine.chat("hi", stop=stop, **options)
    assert (cut.text, cut.stop_reason) == (text[: text.index(stop)], "eos")


def test_a_cancelled_request_frees_its_slot_at_once(stored):
    steps = steps_of(engine := snugfit.Engine(stored))
    running, waiting = engine.submit("a", **GREEDY), engine.submit("b", **GREEDY)
    waiting.cancel()
    for _ in running:
        break
    assert [each.result().stop_reason for each in (running, waiting)] == ["cancelled"] * 2
    assert (len(running.result().token_ids), waiting.result().token_ids) == (before := len(steps), [])
    engine.chat("c", max_new_tokens=3, **GREEDY)
    assert len(steps) == before + 3


def test_threads_share_the_steps(stored):
    engine, options = snugfit.Engine(stored, batch=4, context=256), {"max_new_tokens": 60, "ignore_eos": True}
    jobs = [(prompt, seed) for seed in range(3) for prompt in PROMPTS]
    expected = [engine.chat(prompt, seed=seed, temperature=1, **options).text for prompt, seed in jobs]
    steps = steps_of(engine)
    verbosity = transformers.logging.get_verbosity()
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda job: "".join(engine.stream(job[0], seed=job[1], temperature=1, **options)), jobs)
        assert list(found) == expected
    assert max(map(len, steps)) > 1
    assert transformers.logging.get_verbosity() == verbosity


def test_a_failed_step_ends_its_sequences_and_the_engine_goes_on(stored):
    engine = snugfit.Engine(stored, batch=2)
    expected = engine.chat("a", max_new_tokens=9, **GREEDY).token_ids
    first, second, third = (engine.submit(text, max_new_tokens=9, **GREEDY) for text in "cba")
    with (
        mock.patch.object(engine.model.lm_head, "forward", side_effect=OSError("disk")),
        pytest.raises(OSError, match="disk"),
    ):
        first.result()
    with pytest.raises(OSError, match="disk"):
        second.result()
    assert third.result().token_ids == expected


def test_generate_and_the_engine_share_one_kv_cache(stored):
    engine = snugfit.Engine(model := snugfit.load(stored))
    expected = engine.chat(PROMPTS[4], max_new_tokens=30, **GREEDY)
    options = {"max_new_tokens": 5, "do_sample": False}
    own, pieces = model.generate(token_ids(), **options), engine.stream(PROMPTS[4], max_new_tokens=30, **GREEDY)
    first = next(pieces)
    assert torch.equal(model.generate(token_ids(), **options), own)  # in the middle of the engine's answer
    assert first + "".join(pieces) == expected.text
    held = model.generate(token_ids(), return_dict_in_generate=True, **options)
    with pytest.raises(DoesNotFitError, match="earlier `generate`"):
        engine.chat("a")
    del held
    for each in (engine, snugfit.Engine(copy.deepcopy(model))):
        assert each.chat(PROMPTS[4], max_new_tokens=30, **GREEDY).token_ids == expected.token_ids


def test_a_full_chat_keeps_its_system_prompt(stored):
    steps = steps_of(engine := snugfit.Engine(stored, context=256))
    turns = [[user(f"Question {n}?"), {"role": "assistant", "content": f"Answer {n}."}] for n in range(20)]
    messages = [SYSTEM, *(message for turn in turns for message in turn), user("Last?")]
    with pytest.warns(UserWarning, match="oldest turns"):
        engine.chat(messages, max_new_tokens=20)
    prompt = engine.tokenizer.decode(steps[0][0].tokens)
    assert [text in prompt for text in (SYSTEM["content"], "Question 0?", "Answer 19.", "Last?")] == [1, 0, 1, 1]
    with pytest.raises(InputError, match="leaves no room"):
        engine.generate([messages])


def test_repeats_of_a_prompt_differ_under_one_seed(stored):
    engine, options = snugfit.Engine(stored, batch=2), {"temperature": 1, "max_new_tokens": 12, "ignore_eos": True}
    first, other, again = ids(engine.generate(["a", "b", "a"], seed=7, **options))
    assert [first, other] == ids(engine.chat(prompt, seed=7, **options) for prompt in "ab")
    assert again != first


def test_run_reuses_the_turns_of_a_chat(cli, stored, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("one\ntwo\n"))
    outcome = cli("run", stored, "--system", SYSTEM["content"], "--max-new-tokens", 1, "--json")
    first, second = map(json.loads, outcome.out.splitlines())
    assert second["cached_tokens"] >= first["prompt_tokens"] > len(SYSTEM["content"])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda engine: engine.chat([]), InputError, "empty"),
        (lambda engine: engine.chat([5, 10**6]), InputError, "token 1,000,000"),
        (lambda engine: engine.chat([{"role": "wizard", "content": "a"}]), InputError, "wizard"),
        (lambda engine: engine.chat("a", temprature=1), TypeError, "temprature"),
        (lambda engine: engine.chat("a", stop=[""]), InputError, "stop takes"),
        (lambda engine: engine.generate([1, 2]), InputError, "A prompt is text"),
        (lambda engine: engine.generate("abc"), InputError, "list of prompts"),
        (lambda engine: snugfit.Engine(engine.model, batch=2), InputError, "loaded already"),
        (lambda engine: snugfit.Engine("any", memroy=2), TypeError, "memroy"),
    ],
    ids=range(9),
)
def test_bad_input_is_named(stored, call, error, message):
    with pytest.raises(error, match=message):
        call(snugfit.Engine(stored))
