"""Judges policies for the expert cache, and prefetching, on the real Granite mixture's choices of experts."""

import argparse
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness import GRANITE, Scorecard
from transformers import AutoTokenizer

import snugfit

EXPERTS, TOP_K = 32, 8
CONVERSATIONS, ANSWER_TOKENS = 10, 160
JOINED = 4  # layers that make one of a sparser mixture
SHARES = (0.125, 0.25, 0.5, 0.75)


@dataclass(frozen=True)
class Trace:
    """Conversations, one after another. Experts are listed best first."""

    chosen: np.ndarray  # [tokens, layers, top k]
    guessed: np.ndarray  # the same, by each router from the residual that the block before routes, as prefetching does
    prompt: np.ndarray  # [tokens]: whether the token is in a prompt
    experts: int = EXPERTS

    def sparser(self) -> "Trace":
        """8 of 128 experts, as in Qwen3-30B-A3B: each layer has the best two of four of Granite's, side by side."""

        def join(ids: np.ndarray) -> np.ndarray:
            parts = (
                np.roll(ids, 5 * index, axis=1)[..., : TOP_K // JOINED] + index * EXPERTS for index in range(JOINED)
            )
            return np.stack(list(parts), axis=-1).reshape(ids.shape)

        return Trace(join(self.chosen), join(self.guessed), self.prompt, JOINED * EXPERTS)

    def passes(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Each forward pass's tokens, and the share of them that use each expert: [layers, experts]."""
        starts = [0, *(np.flatnonzero(~(self.prompt[1:] & self.prompt[:-1])) + 1)]
        for start, stop in zip(starts, [*starts[1:], len(self.prompt)], strict=True):
            yield slice(start, stop), np.eye(self.experts)[self.chosen[start:stop]].sum(2).mean(0)


def record(folder: Path, method: str | None = None) -> Trace:
    """Of the model's own answers to varied prompts."""
    if not (path := folder / "routing.npz").exists():
        np.savez(path, **_record(method))
    return Trace(**np.load(path))


def _note(inputs: list[torch.Tensor], _: object, arguments: tuple[torch.Tensor]) -> None:
    inputs.append(arguments[0])


def _record(method: str | None) -> dict[str, np.ndarray]:
    model, tokenizer = (
        snugfit.load(GRANITE, bits=4, method=method, context=2048),
        AutoTokenizer.from_pretrained(GRANITE),
    )
    lines = Path(__file__).with_name("prompts.jsonl").read_text().splitlines()[:CONVERSATIONS]
    found: dict[str, list[torch.Tensor]] = {"chosen": [], "guessed": [], "prompt": []}
    torch.manual_seed(0)
    for line in lines:
        messages = [{"role": "user", "content": json.loads(line)["prompt"]}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**prompt, max_new_tokens=ANSWER_TOKENS, do_sample=True, temperature=0.7)
        routed: list[torch.Tensor] = []
        with torch.no_grad(), ExitStack() as hooks:
            for block in model.model.layers:
                hooks.enter_context(block.post_attention_layernorm.register_forward_pre_hook(partial(_note, routed)))
            output = model(ids, output_router_logits=True, output_hidden_states=True, logits_to_keep=1, use_cache=False)
            blocks = zip(model.model.layers, [output.hidden_states[0], *routed], strict=False)
            early = [b.block_sparse_moe.router(b.post_attention_layernorm(x[0]))[0] for b, x in blocks]
        for name, logits in (("chosen", output.router_logits), ("guessed", early)):
            found[name].append(torch.stack([*logits], dim=1).topk(TOP_K).indices)
        found["prompt"].append(torch.arange(ids.shape[1]) < prompt["input_ids"].shape[1])
    return {name: torch.cat(parts).numpy() for name, parts in found.items()}


Policy = Callable[[np.ndarray, np.ndarray, slice], np.ndarray]  # new priorities, from the old and a pass's shares


def decayed(half_life: float, most_tokens: int, heat: np.ndarray, shares: np.ndarray, tokens: slice) -> np.ndarray:
    """As csrc/expert_cache.cpp. A prompt counts as `most_tokens` at most."""
    kept = 0.5 ** (min(tokens.stop - tokens.start, most_tokens) / half_life)
    return heat * kept + (1 - kept) * shares


def recent(used: np.ndarray, shares: np.ndarray, tokens: slice) -> np.ndarray:
    return np.where(shares > 0, tokens.stop + shares / 2, used)


def fixed(trace: Trace) -> Policy:
    counts = np.eye(trace.experts)[trace.chosen[~trace.prompt]].sum((0, 2))
    return lambda *_: counts


def clairvoyant(trace: Trace) -> Policy:
    """Belady's: what is needed soonest stays."""
    layers, soonest = (
        np.arange(trace.chosen.shape[1])[:, None],
        np.full((len(trace.chosen) + 1, trace.chosen.shape[1], trace.experts), 1e9),
    )
    for token in reversed(range(len(trace.chosen))):
        soonest[token] = soonest[token + 1]
        if not trace.prompt[token]:
            soonest[token][layers, trace.chosen[token]] = token
    return lambda old, shares, tokens: -soonest[tokens.stop]


def replay(trace: Trace, policy: Policy, share: float) -> tuple[float, float, float]:
    """While decoding: the hit rate; how often the likeliest guess among absent experts is needed; and how often
    there is such a guess."""
    layers, slots = trace.chosen.shape[1], round(share * trace.experts)
    priority, held = np.zeros((layers, trace.experts)), np.zeros((layers, trace.experts), bool)
    rows, hits, guesses = np.arange(layers), [], []
    for tokens, shares in trace.passes():
        if not trace.prompt[tokens.start]:
            hits.append(held[shares > 0].mean())
            absent = ~held[rows[:, None], guessed := trace.guessed[tokens.start]]
            guesses += (shares[rows, guessed[rows, absent.argmax(1)]] > 0)[absent.any(1)].tolist()
        priority, present = policy(priority, shares, tokens), held | (shares > 0)
        best = np.argsort(np.where(present, -priority, np.inf), axis=1)[:, :slots]
        held = np.zeros_like(held)
        held[rows[:, None], best] = present[rows[:, None], best]
    return float(np.mean(hits)), float(np.mean(guesses)), len(guesses) / len(hits) / layers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a folder to keep the trace in")
    parser.add_argument("--method", help="to quantize with")
    options, card = parser.parse_args(), Scorecard()
    with tempfile.TemporaryDirectory() as scratch:
        granite = record(options.keep or Path(scratch), options.method)
    for trace in (granite, granite.sparser()):
        policies: dict[str, Policy] = {"Least recently used": recent}
        policies |= {f"Half-life of {life} tokens": partial(decayed, life, 16) for life in (4, 16, 64, 256)}
        policies |= {f"Half-life 16, a prompt counts as {n}": partial(decayed, 16, n) for n in (1, 1000)}
        policies |= {"The best fixed set, in hindsight": fixed(trace), "Belady's bound": clairvoyant(trace)}
        card.header(f"Hits, {TOP_K} of {trace.experts}", *(f"{share:.1%} kept" for share in SHARES))
        for name, policy in policies.items():
            card.row(name, *(f"{replay(trace, policy, share)[0]:.1%}" for share in SHARES))
        found = [replay(trace, partial(decayed, 16, 16), share) for share in SHARES]
        card.row("A prefetched expert is needed", *(f"{right:.0%} of {often:.0%}" for _, right, often in found))


if __name__ == "__main__":
    main()
