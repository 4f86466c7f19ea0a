"""Mixtures of experts and other families at 4 bits, beside a natively compiled llama.cpp at Q4_0, in turns.

The Granite mixture has its real weights. The others have random ones at their published widths.
"""

import argparse
import gc
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import llamacpp
from gguf_peers import granite_q4_0, random_q4_0
from harness import GRANITE as GRANITE_ID
from harness import MIB, Scorecard, in_turns
from shapes import SHAPES
from synthetic import generator, write_stored
from trials import CONTEXT, NEW_TOKENS, PROMPT, PROMPT_COUNT, SHORT, Ours, prompts, prose

import snugfit

GRANITE = "Granite-3.1-1B-A400M"


@dataclass(frozen=True)
class Pair:
    """One model in both engines' formats."""

    ours: str | Path
    theirs: Path
    ids: list[int]  # to cut prompts from
    full_layers: int
    targets: tuple[float, float]  # to decode, and for a prompt
    method: str | None = None


class Theirs:
    """As `Ours`, on the same prompts."""

    def __init__(self, path: Path, ids: list[int], flash_attention: bool) -> None:
        self._engine = llamacpp.Engine(path, CONTEXT, flash_attention)
        self._short, self._long = prompts(ids, SHORT), prompts(ids, PROMPT)
        self.answer: list[int] = []

    def decode(self) -> float:
        self._engine.rewind(0)
        self.answer, start = [self._engine.next_token(next(self._short))], time.perf_counter()
        for _ in range(NEW_TOKENS):
            self.answer.append(self._engine.next_token(self.answer[-1:]))
        return NEW_TOKENS / (time.perf_counter() - start)

    def prompt(self) -> float:
        self._engine.rewind(0)
        ids, start = next(self._long), time.perf_counter()
        self._engine.next_token(ids)
        return PROMPT / (time.perf_counter() - start)


def prepare(name: str, folder: Path, layers: int | None, method: str | None) -> Pair:
    folder.mkdir(parents=True, exist_ok=True)
    if name == GRANITE:
        path = granite_q4_0(GRANITE_ID, folder / f"{name}-Q4_0.gguf")
        return Pair(GRANITE_ID, path, prose(GRANITE_ID), 24, (1.3, 2.5), method)
    config = SHAPES[name].config(layers)
    stored = write_stored(config, folder / f"{name}-{config.num_hidden_layers}-layers")
    path = random_q4_0(stored, folder / f"{stored.name}-Q4_0.gguf")
    ids = generator().integers(config.vocab_size, size=PROMPT_COUNT * PROMPT).tolist()
    return Pair(stored, path, ids, SHAPES[name].full_layers, (1.2, 2.0))


def compare(name: str, pair: Pair, rounds: int, card: Scorecard) -> list[object]:
    """Prints the speeds, and returns a row about the work behind them."""
    ours = Ours(snugfit.load(pair.ours, bits=4, method=pair.method, context=CONTEXT, device="cpu"), pair.ids)
    engines: list[Ours | Theirs] = [ours, *(Theirs(pair.theirs, pair.ids, flash) for flash in (False, True))]
    anatomy = ours.anatomy
    depth = f"{len(anatomy.blocks)} of {pair.full_layers}"
    for work, least in zip(("decode", "prompt"), pair.targets, strict=True):
        speed, *others = in_turns(*(getattr(engine, work) for engine in engines), rounds=rounds)
        card.row(f"{name}, {work}", depth, *(f"{each:.1f}" for each in (speed, *others)))
        card.target(f"{name}, {work}: snugfit / llama.cpp at its faster", speed / max(others), least=least)
    head_bytes = sum(param.nbytes for param in anatomy.params if param.role == "head")
    sizes = (f"{size / MIB:.0f}" for size in (ours.token_bytes, llamacpp.token_bytes(pair.theirs)))
    # An answer that repeated itself would keep its experts in the processor's cache.
    distinct = (len(set(engine.answer[:NEW_TOKENS])) if anatomy.active_experts else "" for engine in engines[:2])
    return [name, *sizes, f"{head_bytes / ours.token_bytes:.0%}", *distinct]


def main() -> None:
    names = [GRANITE, *SHAPES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=names, help="may be repeated")
    parser.add_argument("--rounds", type=int, default=5, help="after one that warms up")
    parser.add_argument("--keep", type=Path, help="a folder to keep the generated models in (32 GB), for the next run")
    parser.add_argument("--method", help="to quantize the Granite mixture with")
    parser.add_argument("--layers", type=int, help="another depth for the random models")
    options, card, notes = parser.parse_args(), Scorecard("llama-cpp-python"), []
    card.header("Tokens/s", "Layers", "snugfit", "llama.cpp", "with flash attention")
    for name in options.only or names:
        with tempfile.TemporaryDirectory(dir=Path(__file__).parent) as scratch:
            pair = prepare(name, options.keep or Path(scratch), options.layers, options.method)
            notes.append(compare(name, pair, options.rounds, card))
            gc.collect()
    card.header("Decoding", "Our MiB a token", "Its MiB", "Our head's share", f"Distinct of our {NEW_TOKENS}", "Of its")
    for note in notes:
        card.row(*note)
    card.finish()


if __name__ == "__main__":
    main()
