"""GGUF files that llama.cpp has quantized, as snugfit's models: tokens, perplexity, size, memory and speed."""

import argparse
import json
import os
import re
import subprocess
from pathlib import Path

import harness
import torch
from harness import GRANITE, LARGE, MIB, Scorecard, in_turns

import snugfit
from snugfit.engine.load import engine_parts
from snugfit.jobs.evaluation import window_logits

TYPES, CONTEXT, TOKENS = ("Q4_0", "Q4_K_M", "Q8_0", "IQ4_XS"), 512, 64


def run(*line: object) -> str:
    done = subprocess.run([*map(str, line)], capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def perplexity(engine: snugfit.Engine, ids: list[int], windows: int) -> float:
    """As llama-perplexity takes it: over the second half of each window, whose first token is given."""
    losses, guard = [], engine_parts(engine.model).core.guard
    for window in torch.tensor(ids[: windows * CONTEXT]).view(-1, CONTEXT).tolist():
        runs = window_logits(guard, window)
        own = [torch.nn.functional.cross_entropy(logits.float(), wanted, reduction="none") for logits, wanted in runs]
        losses.append(torch.cat(own)[CONTEXT // 2 :])
    return float(torch.cat(losses).mean().exp())


def check_file(card: Scorecard, path: Path, programs: Path, text: Path, windows: int) -> None:
    name, threads = path.stem, len(os.sched_getaffinity(0))
    stored = path.with_suffix(".stored")
    converting = harness.snugfit("quantize", path, "-o", stored, "--memory", "768MiB")
    engine = snugfit.Engine(stored, device="cpu", context=CONTEXT, forward_tokens=128)
    ids = engine.tokenizer(text.read_text(encoding="utf-8"), verbose=False).input_ids
    listed = run(programs / "llama-tokenize", "-m", path, "-f", text, "--ids", "--no-escape", "--log-disable")
    same = ids == json.loads(re.findall(r"^\[.*\]$", listed, re.MULTILINE)[-1])
    scored = run(
        programs / "llama-perplexity", "-m", path, "-f", text, "-c", CONTEXT, "--chunks", windows, "-t", threads
    )
    theirs, ours = float(re.findall(r"PPL = ([\d.]+)", scored)[-1]), perplexity(engine, ids, windows)
    size = converting.result["size_bytes"] / path.stat().st_size
    peak = converting.result["measured_peak_bytes"]["cpu"]  # a child's ru_maxrss starts at this large process's size
    card.row(
        name,
        same,
        f"{ours:.3f}",
        f"{theirs:.3f}",
        f"{size:.3f}",
        f"{converting.seconds:.0f}",
        peak // MIB,
    )
    card.target(f"{name}, the same tokens", same, least=1)
    card.target(f"{name}, perplexity / llama.cpp's", ours / theirs, least=0.99, most=1.01)
    if not name.endswith("Q4_K_M"):
        return

    def bench(flash: int) -> float:
        line = programs / "llama-bench", "-m", path, "-p", 0, "-n", TOKENS, "-r", 1, "-t", threads, "-fa", flash
        return float(
            json.loads(subprocess.check_output([*map(str, line), "-o", "json"], stderr=subprocess.DEVNULL))[0]["avg_ts"]
        )

    def decode() -> float:
        return engine.chat(ids[:2], max_new_tokens=TOKENS, temperature=0, ignore_eos=True).decode_tokens_per_second

    own, *peer = in_turns(decode, lambda: bench(0), lambda: bench(1), rounds=3)
    card.target(f"{name}, stored / the file", size, most=1.12)
    card.target(f"{name}, converting's peak / 768 MiB", peak / (768 * MIB), most=1)
    card.target(f"{name}, {own:.1f} tokens/s / llama.cpp's {max(peer):.1f}", own / max(peer), least=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="WikiText-2's test set")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="The folder of a native build's programs.")
    parser.add_argument("--work", type=Path, required=True, help="A new folder.")
    parser.add_argument("--windows", type=int, default=4)
    arguments, card = parser.parse_args(), Scorecard("gguf")
    card.header("File", "Same tokens", "Perplexity", "llama.cpp", "Stored / file", "Converting, s", "Peak, MiB")
    for model in (LARGE, GRANITE):
        dense = snugfit.export(model, arguments.work / f"{Path(model).name}.gguf").path
        for kind in TYPES:
            run(arguments.llama_cpp / "llama-quantize", dense, path := dense.with_stem(f"{dense.stem}-{kind}"), kind)
            check_file(card, path, arguments.llama_cpp, arguments.text, arguments.windows)
    card.finish()


if __name__ == "__main__":
    main()
