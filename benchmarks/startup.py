"""A warm start beside the imports alone, and the forecast beside the speed that follows it, in turns."""

import argparse
import subprocess
import sys
import time
from statistics import median

from harness import LARGE, SMALL, Scorecard, snugfit

ROUNDS = 5
IMPORTS = "import torch; from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM; print()"


def first_output(*arguments: str) -> float:
    """Seconds from launch to the first byte of standard output."""
    start, line = time.perf_counter(), [sys.executable, "-u", *arguments]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        assert child.stdout is not None
        first, seconds = child.stdout.read(1), time.perf_counter() - start
        child.stdout.read()
    if child.returncode or not first:
        sys.exit(f"Failed: {' '.join(line)}")
    return seconds


def forecast(model: str, *options: object) -> tuple[float, float]:
    run = "--prompt", "Why is the sky blue?", "--ignore-eos", "--temperature", 0, "--max-new-tokens", 64
    predicted = snugfit("plan", model, *options).result["tokens_per_second"]
    return predicted, median(snugfit("run", model, *options, *run).result["decode_tokens_per_second"] for _ in range(3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--small", default=SMALL)
    options, card = parser.parse_args(), Scorecard()
    answer = "run", options.model, "--bits", "4", "--device", "cpu", "--prompt", "Hi", "--max-new-tokens", "1"
    launches = {
        "Imports": ("-c", IMPORTS),
        "Imports with the garbage collector off": ("-c", f"import gc; gc.disable(); {IMPORTS}"),
        "First token": ("-m", "snugfit", *answer),
        "--help": ("-m", "snugfit", "--help"),
    }
    rounds = [[first_output(*arguments) for arguments in launches.values()] for _ in range(1 + ROUNDS)]
    seconds = dict(zip(launches, map(median, zip(*rounds[1:], strict=True)), strict=True))
    card.header("From launch", "Seconds")
    for label, found in seconds.items():
        card.row(label, f"{found:.2f}")
    card.target("First token less the imports, seconds", seconds["First token"] - seconds["Imports"], most=1.5)
    card.target("--help, seconds", seconds["--help"], most=0.3)
    card.header("Tokens/s", "Forecast", "Measured")
    for model, bits in ((options.model, 4), (options.small, 4), (options.small, "none")):
        predicted, measured = forecast(model, "--bits", bits)
        card.row(label := f"{model}, --bits {bits}", f"{predicted:.1f}", f"{measured:.1f}")
        card.target(f"Forecast / measured: {label}", predicted / measured, least=0.75, most=1.25)
    card.finish()


if __name__ == "__main__":
    main()
