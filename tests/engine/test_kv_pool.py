"""The pool's bookkeeping, against a model of the runner in which a cached key is the prefix that it stands for."""

from types import SimpleNamespace

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from snugfit.engine.kv_pool import KVPool
from snugfit.runners.kv_storage import move_tokens
from snugfit.runners.step import Span

BATCH, CONTEXT = 3, 400
ANATOMY = SimpleNamespace(rewinds=True, standard_cache=True)
PLAN = SimpleNamespace(kv_tokens=BATCH * CONTEXT, workload=SimpleNamespace(batch=BATCH), anatomy=ANATOMY)
PROMPTS = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 130)), min_size=1, max_size=3)  # runs of one token


@settings(max_examples=150)
@given(st.lists(st.tuples(PROMPTS, st.integers(1, 150)), max_size=25))
def test_every_slot_keeps_its_own_keys_through_moves_and_evictions(requests):
    pool, memory, running = KVPool(PLAN), [None] * PLAN.kv_tokens, []
    while requests or running:
        if requests and len(running) < BATCH:
            runs, chunk = requests.pop()
            tokens = [token for token, count in runs for _ in range(count)]
            running.append((pool.acquire(tokens, CONTEXT), tokens, chunk))
        work = [(s, Span(s.id, 0, len(s.tokens), tokens[len(s.tokens) :][:chunk])) for s, tokens, chunk in running]
        step = pool.step(work)
        for source, target, count in step.moves:
            memory[target : target + count] = memory[source : source + count]
        for span, (_, tokens, _) in zip(step.spans, running, strict=True):
            for position in range(span.past, span.length):
                memory[span.offset + position] = bytes(tokens[: position + 1])
        for span, (_, tokens, _) in zip(step.spans, running, strict=True):
            assert memory[span.offset :][: span.length] == [bytes(tokens[: n + 1]) for n in range(span.length)]
        assert len(memory) == PLAN.kv_tokens
        for each in [each for each in running if each[0].tokens == each[1]]:
            pool.release(each[0])
            running.remove(each)


def test_short_conversations_share_the_room_of_one_long_one():
    pool, chats = KVPool(PLAN), [[token] * 60 for token in range(12)]
    for tokens in chats:
        pool.step([(slot := pool.acquire(tokens, CONTEXT), Span(slot.id, 0, 0, tokens))])
        pool.release(slot)
    for tokens in chats:
        slot = pool.acquire([*tokens, 99], CONTEXT)
        assert slot.tokens == tokens
        pool.release(slot)


@given(st.integers(0, 400), st.integers(0, 400), st.integers(0, 600))
def test_overlapping_ranges_move_whole(source, target, count):
    keys = torch.arange(1000.0).view(1, 1, -1, 1)
    expected = keys.clone()
    expected[0, 0, target : target + count] = keys[0, 0, source : source + count]
    move_tokens([(keys, keys.clone())], source, target, count)
    assert torch.equal(keys, expected)
