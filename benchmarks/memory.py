"""Peak resident memory against the limit and the plan: from empty caches, and then with the context full."""

import argparse
import tempfile
from pathlib import Path

from harness import LARGE, MIB, Run, Scorecard, snugfit

CASES = (("2GiB", 2048), ("1GiB", 512))


def record(card: Scorecard, name: str, run: Run) -> None:
    plan = run.result["plan"]
    planned, limit = (plan["devices"][0][key] for key in ("peak_bytes", "limit_bytes"))
    sizes = (f"{size / MIB:,.0f}" for size in (plan["disk_bytes"], planned, run.peak_bytes))
    card.row(name, plan["bits"], *sizes, f"{run.seconds:.0f}", f"{run.result['decode_tokens_per_second']:.1f}")
    card.target(f"{name}: peak / limit", run.peak_bytes / limit, most=1)
    card.target(f"{name}: plan / peak", planned / run.peak_bytes, least=1, most=1.15)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE)
    model, card = parser.parse_args().model, Scorecard()
    card.header("Run", "Bits", "Streamed, MiB", "Planned, MiB", "Peak RSS, MiB", "Seconds", "Decode, tokens/s")
    for memory, context in CASES:
        with tempfile.TemporaryDirectory(dir=Path(__file__).parent) as folder:
            caches = {"SNUGFIT_CACHE": f"{folder}/snugfit", "HF_HUB_CACHE": f"{folder}/hub"}
            run = "run", model, "--memory", memory, "--context", context, "--seed", 0
            cold = snugfit(*run, "--prompt", "Why is the sky blue?", "--max-new-tokens", 100, **caches)
            record(card, f"{memory}, cold", cold)
            full = snugfit(*run, "--prompt", "sky" + " blue" * (context - 64), "--ignore-eos", "--top-p", 0.9, **caches)
            record(card, f"{memory}, context full", full)
    card.finish()


if __name__ == "__main__":
    main()
