"""Resident 4-bit speed through `model.generate`, beside a natively compiled llama.cpp at Q4_0, in turns."""

import argparse
import ctypes
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import llamacpp
import torch
from decode import Clock
from harness import LARGE, MIB, SMALL, Scorecard, in_turns
from transformers import AutoTokenizer, DynamicCache, PreTrainedModel

import snugfit
from snugfit.system.host import allocate

ROUNDS, NEW_TOKENS = 7, 48
SHORT, PROMPT, LONG = 16, 256, 4000

Trial = Callable[[], float]  # tokens/s


def read_bandwidth(folder: Path) -> Trial:
    """Bytes a second at which these threads can merely read memory, in the best of several patterns."""
    library = folder / "bandwidth.so"
    flags = "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"
    subprocess.run(["cc", *flags, Path(__file__).with_name("bandwidth.c"), "-o", library], check=True)
    read, memory = ctypes.CDLL(str(library)).read_memory, allocate(1024 * MIB).fill_(1)

    def once(streams: int, ahead: int) -> float:
        start = time.perf_counter()
        read(ctypes.c_void_p(memory.data_ptr()), ctypes.c_long(len(memory)), streams, ahead, torch.get_num_threads())
        return len(memory) / (time.perf_counter() - start)

    return lambda: max(once(streams, ahead) for streams in (1, 2, 4) for ahead in (0, 2048))


def generate(model: PreTrainedModel, ids: list[int], tokens: int, cache: DynamicCache) -> list[float]:
    """The times of the start and of each token. The cache goes back to all of the prompt but its last token."""
    clock, prompt, start = Clock(), torch.tensor([ids]), time.perf_counter()
    options = {"do_sample": False, "eos_token_id": None, "attention_mask": torch.ones_like(prompt)}
    with torch.inference_mode():
        model.generate(prompt, max_new_tokens=tokens, streamer=clock, cache=cache, **options)
        cache.crop(-tokens)
    return [start, *clock.times[1:]]


def ours(name: str, ids: list[int], decoding: bool) -> tuple[Trial, int]:
    model = snugfit.load(name, bits=4, context=len(ids) + NEW_TOKENS + 1, device="cpu")
    with torch.inference_mode():
        cache = model.generate(torch.tensor([ids[:1]]), max_new_tokens=1, return_dict_in_generate=True).cache

    def trial() -> float:
        if not decoding:
            cache.crop(-cache.get_seq_length())
        start, first, *rest = generate(model, ids, NEW_TOKENS if decoding else 1, cache)
        return len(rest) / (rest[-1] - first) if decoding else len(ids) / (first - start)

    return trial, model.snugfit_plan.anatomy.weight_bytes


def theirs(path: Path, ids: list[int], decoding: bool, flash_attention: bool) -> Trial:
    engine = llamacpp.Engine(path, len(ids) + NEW_TOKENS + 1, flash_attention)
    first = engine.next_token(ids)

    def trial() -> float:
        engine.rewind(len(ids) * decoding)
        token, start = first, time.perf_counter()
        for _ in range(NEW_TOKENS - 1 if decoding else 1):
            token = engine.next_token([token] if decoding else ids)
        return (NEW_TOKENS - 1 if decoding else len(ids)) / (time.perf_counter() - start)

    return trial


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--small", default=SMALL)
    parser.add_argument("--keep", type=Path, help="a folder to keep llama.cpp's files in, for the next run")
    options, card = parser.parse_args(), Scorecard("llama-cpp-python")
    text = Path(argparse.__file__).read_text()  # any text will do
    cases = [
        ("Decode", options.model, SHORT, True, 1.2),
        (f"Decode after {LONG:,} tokens", options.model, LONG, True, 1.3),
        ("Decode, small model", options.small, SHORT, True, 1.0),
        (f"Prompt of {PROMPT} tokens", options.model, PROMPT, False, 2.0),
    ]
    with tempfile.TemporaryDirectory(dir=Path(__file__).parent) as scratch:
        bandwidth, convert = (
            read_bandwidth(Path(scratch)),
            partial(llamacpp.quantized, folder=options.keep or Path(scratch)),
        )
        card.header("Tokens/s", "snugfit", "llama.cpp", "with flash attention", "Our MiB", "Its MiB", "Memory, GB/s")
        for label, name, length, decoding, least in cases:
            ids, path = AutoTokenizer.from_pretrained(name)(text[:25_000]).input_ids[:length], convert(name)
            assert len(ids) == length
            (trial, nbytes), peer_bytes = ours(name, ids, decoding), llamacpp.weight_bytes(path)
            peers = (theirs(path, ids, decoding, flash) for flash in (False, True))
            speed, *others, ceiling = in_turns(trial, *peers, bandwidth, rounds=ROUNDS)
            sizes = (f"{size / MIB:.1f}" for size in (nbytes, peer_bytes))
            card.row(label, *(f"{each:.1f}" for each in (speed, *others)), *sizes, f"{ceiling / 1e9:.1f}")
            card.target(f"{label}: snugfit / llama.cpp at its faster", speed / max(others), least=least)
            if length == SHORT:
                card.target(f"{label}: bytes / llama.cpp's", nbytes / peer_bytes, most=1)
            if label == "Decode":
                card.target("Decode: share of memory bandwidth", speed * nbytes / ceiling, least=0.8)
    card.finish()


if __name__ == "__main__":
    main()
