"""Speed and memory on one accelerator, with random weights at published shapes. It needs no network.

Each part runs in a process of its own, so that peaks are apart and a failure costs only that part. Where there is a
GPU, run `snugfit devices --check` and `pytest tests/accelerators` first. `--small` only shows that the script works.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from harness import MIB, Scorecard

PARTS = ("kernels", "llama", "experts", "hosted", "prefill", "training", "cpu")
LEAST_TOKENS_PER_SECOND = {"llama": 260, "experts": 150, "hosted": 35}  # on an H100 or an H200 with 16 host cores


def report(card: Scorecard, part: str, found: dict[str, float]) -> None:
    for name, value in found.items():
        card.row(part, name, f"{value / MIB:,.0f} MiB" if name.endswith("bytes") else f"{value:,.4g}")
    if part in LEAST_TOKENS_PER_SECOND:
        card.target(f"{part}: tokens/s", found["tokens/s"], least=LEAST_TOKENS_PER_SECOND[part])
        card.target(f"{part}: forecast / measured", found["forecast"] / found["tokens/s"])
        card.target(f"{part}: plan / reserved peak", found["planned bytes"] / found["peak bytes"], least=1, most=1.1)
    if part == "prefill":
        card.target("Prefill: 4 bits / bfloat16", found["4 bits"] / found["bfloat16"], least=0.85)
    if part == "training":
        card.target("QLoRA / PEFT's LoRA", found["QLoRA"] / found["PEFT"], least=1.3)
    if part == "cpu":
        card.target("CPU decode: share of memory bandwidth", found["GB/s of weights"] / found["GB/s of plain reads"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="a folder for the models, which take 22 GB")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--small", action="store_true", help="tiny shapes")
    options, card = parser.parse_args(), Scorecard()
    card.header("Part", "Figure", "Measured")
    for part in options.parts:
        line = Path(__file__).with_name("accelerator_parts.py"), part, options.work, options.device, int(options.small)
        done = subprocess.run([sys.executable, *map(str, line)], stdout=subprocess.PIPE, check=False)
        if done.returncode:
            card.target(f"{part}: finished", 0, least=1)
        else:
            report(card, part, json.loads(done.stdout.splitlines()[-1]))
    card.finish()


if __name__ == "__main__":
    main()
