"""The engine: continuous batching beside static batches of `model.generate`, and what the prefix cache saves."""

import argparse
import json
import time
from pathlib import Path

import torch
from harness import MEDIUM, Scorecard

import snugfit

BATCH, REQUESTS, SHORTEST, LONGEST = 8, 32, 8, 256
GREEDY = {"temperature": 0, "ignore_eos": True}
QUESTIONS = [json.loads(line)["prompt"] for line in Path(__file__).with_name("prompts.jsonl").read_text().splitlines()]


def static(engine: snugfit.Engine, prompts: list[list[int]], lengths: list[int]) -> None:
    """Each batch runs until its longest answer ends."""
    for start in range(0, len(prompts), BATCH):
        rows = prompts[start : start + BATCH]
        width = max(map(len, rows))
        ids = torch.tensor([row[:1] * (width - len(row)) + row for row in rows])
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])
        options = {"do_sample": False, "eos_token_id": None, "max_new_tokens": max(lengths[start : start + BATCH])}
        with torch.inference_mode():
            engine.model.generate(ids, attention_mask=mask, **options)


def batching(card: Scorecard, name: str) -> None:
    engine = snugfit.Engine(name, bits=4, batch=BATCH, context=LONGEST + 128, device="cpu")
    prompts = [engine.tokenizer(f"{n}. {QUESTIONS[n % len(QUESTIONS)]}").input_ids for n in range(REQUESTS)]
    order = torch.randperm(REQUESTS, generator=torch.Generator().manual_seed(0))
    lengths = torch.linspace(SHORTEST, LONGEST, REQUESTS).int()[order].tolist()
    start = time.perf_counter()
    requests = [engine.submit(ids, max_new_tokens=n, **GREEDY) for ids, n in zip(prompts, lengths, strict=True)]
    replies = [request.result() for request in requests]
    middle = time.perf_counter()
    static(engine, prompts, lengths)
    ours, theirs = sum(lengths) / (middle - start), sum(lengths) / (time.perf_counter() - middle)
    card.row("Tokens/s, continuous and static batches", f"{ours:.1f}", f"{theirs:.1f}")
    card.target("Continuous / static batches", ours / theirs, least=1.5)
    alone = [engine.chat(ids, max_new_tokens=n, **GREEDY) for ids, n in zip(prompts, lengths, strict=True)]
    same = sum(first.token_ids == second.token_ids for first, second in zip(replies, alone, strict=True))
    card.target("Answers that equal their run alone", same / REQUESTS, least=1)


def prefixes(card: Scorecard, name: str) -> None:
    engine = snugfit.Engine(name, bits=4, device="cpu")
    ids = engine.tokenizer(Path(argparse.__file__).read_text()[:20_000]).input_ids[:1000]  # any text will do
    system = {"role": "system", "content": engine.tokenizer.decode(ids)}
    messages, before = [system], 0
    for question in QUESTIONS[:10]:
        messages.append({"role": "user", "content": question})
        reply = engine.chat(messages, temperature=0, max_new_tokens=24)
        messages.append({"role": "assistant", "content": reply.text})
        new, before = reply.prompt_tokens - before, reply.prompt_tokens + len(reply.token_ids)
    other = engine.chat([system, {"role": "user", "content": QUESTIONS[10]}], max_new_tokens=1)
    cases = ("Turn 10", reply, new), ("A second conversation", other, other.prompt_tokens - len(ids))
    for label, each, fresh in cases:
        computed = each.prompt_tokens - each.cached_tokens
        card.row(f"{label}: tokens computed, and of the prompt", computed, each.prompt_tokens)
        card.target(f"{label}: tokens computed beyond the new ones", computed - fresh, most=32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MEDIUM)
    name, card = parser.parse_args().model, Scorecard()
    card.header("Measure", "", "")
    batching(card, name)
    prefixes(card, name)
    card.finish()


if __name__ == "__main__":
    main()
