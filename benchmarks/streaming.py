"""A model in too little memory, through the command: beside accelerate's disk offload, and the disk's own speed."""

import argparse
import mmap
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from harness import LARGE, MIB, SMALL, Run, Scorecard, python, snugfit

LIMIT_BYTES, CONTEXT, ROUNDS = 1024 * MIB, 512, 3
PEER_BUDGETS_MIB = range(600, 0, -100)  # the largest whose peak is within our limit counts
PROMPTS = Path(__file__).with_name("prompts.jsonl")


def disk_bandwidth(files: list[Path]) -> float:
    """Bytes a second past the page cache, on the model's own files, in the best of several ways to read."""

    def read(path: Path, step: int) -> None:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
        with mmap.mmap(-1, step, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as buffer:
            buffer.madvise(mmap.MADV_HUGEPAGE)
            for offset in range(0, path.stat().st_size, step):
                os.preadv(descriptor, [buffer], offset)
        os.close(descriptor)

    def rate(threads: int, step: int) -> float:
        start = time.perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(read, files, [step] * len(files)))
        return sum(path.stat().st_size for path in files) / (time.perf_counter() - start)

    return max(rate(threads, step) for threads, step in ((1, 16 * MIB), (4, 4 * MIB), (8, MIB)))


def accelerate(model: str, budget_mib: int) -> Run:
    with tempfile.TemporaryDirectory(dir=Path(__file__).parent) as folder:
        return python(Path(__file__).with_name("offloaded.py"), model, budget_mib, folder)


def pooled(answers: list[dict]) -> float:
    """Tokens a second over answers that were decoded one after another."""
    counts = [len(answer["token_ids"]) - 1 for answer in answers]
    return sum(counts) / sum(n / a["decode_tokens_per_second"] for n, a in zip(counts, answers, strict=True))


class Bench:
    def __init__(self, model: str, draft: str, card: Scorecard) -> None:
        self.model, self.draft, self.card, self.peak_bytes = model, draft, card, 0
        self.forecasts: dict[str, list[float]] = {}

    def run(self, *options: object, tokens: int = 24) -> Run:
        fit = "--bits", 4, "--memory", LIMIT_BYTES, "--max-new-tokens", tokens, "--temperature", 0
        run = snugfit("run", self.model, *fit, *options)
        self.peak_bytes = max(self.peak_bytes, run.peak_bytes)
        return run

    def one(self, cache: str) -> tuple[float, int]:
        """Tokens a second, and bytes streamed for each."""
        result = self.run("--context", CONTEXT, cache, "--ignore-eos", "--prompt", "Why is the sky blue?").result
        speed, plan = result["decode_tokens_per_second"], result["plan"]
        self.forecasts.setdefault(cache, []).append(plan["tokens_per_second"] / speed)
        return speed, plan["streamed_bytes_per_token"]

    def warm(self) -> None:
        self.one("--page-cache")  # quantizes, if need be
        budget = next(size for size in PEER_BUDGETS_MIB if accelerate(self.model, size).peak_bytes <= LIMIT_BYTES)
        rounds = [(self.one("--page-cache")[0], accelerate(self.model, budget)) for _ in range(ROUNDS)]
        ours, theirs = median(speed for speed, _ in rounds), median(run.result for _, run in rounds)
        peer = f"accelerate, {budget} MiB budget, {rounds[0][1].peak_bytes / MIB:.0f} MiB peak"
        self.card.row("Page cache warm", f"{ours:.2f}", f"{theirs:.2f}", peer)
        self.card.target("Page cache warm / accelerate", ours / theirs, least=5)

    def bypassed(self, files: list[Path]) -> None:
        rounds = [(*self.one("--no-page-cache"), disk_bandwidth(files)) for _ in range(ROUNDS)]
        speed, nbytes, disk = map(median, zip(*rounds, strict=True))
        limit = f"{nbytes / MIB:.0f} MiB a token at the disk's {disk / 1e9:.2f} GB/s"
        self.card.row("Page cache bypassed", f"{speed:.2f}", f"{disk / nbytes:.2f}", limit)
        self.card.target("Page cache bypassed / the disk's limit", speed * nbytes / disk, least=0.85)

    def drafted(self, folder: Path) -> None:
        (prompts := folder / "few.jsonl").write_text("".join(PROMPTS.read_text().splitlines(keepends=True)[:6]))
        options = "--context", CONTEXT, "--no-page-cache", "--input", prompts, "--batch", 1
        plain, drafted = (self.run(*options, *more, tokens=48).results for more in ((), ("--draft", self.draft)))
        same = [a["token_ids"] == b["token_ids"] for a, b in zip(plain, drafted, strict=True)]
        self.card.row("With a draft", f"{pooled(drafted):.2f}", f"{pooled(plain):.2f}", "without")
        self.card.target("With a draft / without", pooled(drafted) / pooled(plain), least=1.8)
        self.card.target("Answers that the draft leaves the same", sum(same) / len(same), least=1)

    def batched(self) -> None:
        answers = self.run("--no-page-cache", "--ignore-eos", "--input", PROMPTS, "--batch", 16, tokens=32).results
        speed, alone = sum(answer["decode_tokens_per_second"] for answer in answers), self.one("--no-page-cache")[0]
        self.card.row(f"{len(answers)} prompts at once", f"{speed:.2f}", f"{alone:.2f}", "one")
        self.card.target("16 prompts / one", speed / alone, least=6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--draft", default=SMALL)
    options, card = parser.parse_args(), Scorecard("accelerate")
    bench = Bench(options.model, options.draft, card)
    card.header("Decode in 1 GiB", "Tokens/s", "Beside", "")
    bench.warm()
    entries = python("-m", "snugfit", "cache", "list", "--json").result["entries"]
    folder = next(Path(entry["path"]) for entry in entries if entry["model"] == options.model)
    bench.bypassed(sorted(folder.glob("*.safetensors")))
    with tempfile.TemporaryDirectory() as scratch:
        bench.drafted(Path(scratch))
    bench.batched()
    for cache, ratios in bench.forecasts.items():
        card.target(f"Forecast / measured, {cache}", median(ratios), least=0.75, most=1.25)
    card.target("Largest peak / limit", bench.peak_bytes / LIMIT_BYTES, most=1)
    card.finish()


if __name__ == "__main__":
    main()
