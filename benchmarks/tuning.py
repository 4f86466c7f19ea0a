"""Preferences beside TRL, adapters on experts beside PEFT, packing, and a first run with no options.

python benchmarks/tuning.py TEXT GSM8K-TRAIN.jsonl [losses] [dpo] [rewards] [experts] [packing] [first]
"""

import json
import re
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from statistics import harmonic_mean, median
from typing import Any

from harness import GRANITE, LARGE, MIB, SMALL, Scorecard, python, snugfit
from training import HERE, STEPS, in_turns, metrics

PLACES = [
    "Arden",
    "Belmor",
    "Corvane",
    "Dunlow",
    "Eskar",
    "Fenwick",
    "Galdor",
    "Hesper",
    "Ilmar",
    "Jorund",
    "Kestrel",
    "Lorn",
]
ANIMALS = ["otter", "heron", "badger", "lynx", "falcon", "marten", "beaver", "raven", "stoat", "bison", "crane", "newt"]
DISHES = ["soup", "tarts", "eels", "oatcakes", "figs", "walnuts", "leeks", "bread", "kelp", "corn", "pears", "yams"]
TINY = "import sys, pathlib; sys.path.insert(0, sys.argv[1]); import tiny; tiny.save_tiny(pathlib.Path(sys.argv[2]))"


def written(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def turn(role: str, text: str) -> list[dict[str, str]]:
    return [{"role": role, "content": text}]


def pairs(problems: Path, count: int, start: int = 0) -> list[dict[str, Any]]:
    """The rejected solution ends with another number than it has worked out."""
    rows = map(json.loads, problems.read_text().splitlines()[start : start + count])
    return [
        {
            "prompt": turn("user", row["question"]),
            "chosen": turn("assistant", row["answer"]),
            "rejected": turn(
                "assistant", re.sub(r"\d(?=\d*\Z)", lambda n: str(int(n[0]) % 9 + 1), row["answer"], count=1)
            ),
        }
        for row in rows
    ]


def train(model: object, data: Path, output: Path, *options: object) -> Any:
    return snugfit("train", model, "--data", data, "-o", output, *options)


def losses(card: Scorecard, work: Path, _: Path, problems: Path) -> None:
    """Every step takes all six rows, so that their order does not matter."""
    python("-c", TINY, HERE.parent / "tests", tiny := work / "tiny")
    short = [{key: turn(v[0]["role"], v[0]["content"][-60:]) for key, v in row.items()} for row in pairs(problems, 6)]
    judged = [{"prompt": row["prompt"], "completion": row["chosen"], "label": n % 3 > 0} for n, row in enumerate(short)]
    for objective, rows in (("dpo", short), ("kto", judged)):
        data = written(work / f"{objective}.jsonl", rows)
        peer = python(HERE / "trl_peer.py", objective, "full", tiny, data, 5, 6, 1e-3).result
        written(data, sorted(rows, key=lambda row: peer["order"].index(row["prompt"])))
        options = "--task", "full", "--steps", 5, "--batch", 6, "--lr", 1e-3, "--schedule", "constant", "--warmup", 0
        train(tiny, data, work / objective, *options, "--dtype", "float32")
        ours = [line["loss"] for line in metrics(work / objective)]
        card.row(f"{objective}, the fifth loss", f"{ours[-1]:.5f}", f"{peer['losses'][-1]:.5f}")
        apart = max(abs(own - other) for own, other in zip(ours, peer["losses"], strict=True))
        card.target(f"{objective}, the losses' largest difference, in thousandths", 1000 * apart, most=1)


def compare(card: Scorecard, name: str, run: Any, output: Path, peer: Any, rate: float, limit_mib: int) -> float:
    """Returns the ratio of the speeds."""
    own = harmonic_mean([line["tokens_per_second"] for line in metrics(output)[1:]])
    card.row(f"{name}, tokens/s", f"{own:.1f}", f"{rate:.1f}")
    card.row(f"{name}, peak MiB", run.peak_bytes // MIB, peer.peak_bytes // MIB)
    card.target(f"{name}, peak / limit", run.peak_bytes / MIB / limit_mib, most=1)
    card.target(f"{name}, plan / peak", run.result["plan"]["devices"][0]["peak_bytes"] / run.peak_bytes, least=1)
    return own / rate


def dpo(card: Scorecard, work: Path, _: Path, problems: Path) -> None:
    data = written(work / "pairs.jsonl", pairs(problems, 2 * STEPS))
    run = train(LARGE, data, work / "dpo-large", "--bits", 4, "--memory", "2GiB", "--steps", STEPS, "--batch", 2)
    peer = python(HERE / "trl_peer.py", "dpo", "lora", LARGE, data, STEPS, 2, 2e-5)
    ratio = compare(card, "DPO, 1.7B", run, work / "dpo-large", peer, peer.result["rate"], 2048)
    card.target("DPO, speed / TRL's", ratio, least=1.3)
    card.target("DPO, peak / TRL's", run.peak_bytes / peer.peak_bytes, most=1 / 3)


def rewards(card: Scorecard, work: Path, _: Path, problems: Path) -> None:
    data, tests = written(work / "a.jsonl", pairs(problems, 80)), written(work / "b.jsonl", pairs(problems, 40, 80))
    train(SMALL, data, work / "rewards", "--bits", 4, "--eval-data", tests, "--epochs", 1, "--batch", 4, "--lr", 1e-4)
    accuracy = metrics(work / "rewards")[-1]["eval_reward_accuracy"]
    card.target("DPO, 135M, held-out reward accuracy, where chance is 0.5", accuracy, least=0.65)


def experts(card: Scorecard, work: Path, text: Path, _: Path) -> None:
    options = "--bits", 4, "--memory", "1.5GiB", "--context", 512, "--batch", 1, "--steps", STEPS, "--rank", 4
    run = train(GRANITE, text, work / "experts", "--targets", "experts", *options)
    peer = python(HERE / "peft_peer.py", "speed", GRANITE, text, STEPS, work / "experts")
    ratio = compare(card, "Granite's experts", run, work / "experts", peer, median(peer.result["rates"][1:]), 1536)
    card.target("Granite's experts, speed / PEFT's", ratio, least=2)
    errors = python(HERE / "expert_gradients.py", work / "experts", text, work).result
    card.row("Their gradients' error, and PEFT's in bfloat16", *(f"{errors[x]:.1%}" for x in ("4 bits", "bfloat16")))
    card.target("Their gradients' error on the dequantized model, in thousandths", 1000 * errors["dequantized"], most=1)


def packing(card: Scorecard, work: Path, _: Path, problems: Path) -> None:
    data, found = written(work / "plain.jsonl", map(json.loads, problems.read_text().splitlines()[:200])), []
    flags, options = ("--pack", "--no-pack"), ("--bits", "none", "--dtype", "float32")
    for flag in flags:
        train(SMALL, data, work / flag, flag, *options, "--steps", 4)
        found.append(metrics(work / flag))
    shares = [sum(x["padding"] for x in run) / sum(x["padding"] + x["tokens"] for x in run) for run in found]
    card.row("Padding, packed and not", *(f"{share:.1%}" for share in shares))
    timed = in_turns(SMALL, data, 1, 4, *((flag, *options) for flag in flags))
    card.row("Tokens/s, packed and not", *(f"{run.rates[0]:.0f}" for run in timed))
    card.target("Padding, packed", shares[0], most=0.03)
    apart = max(abs(own["loss"] / other["loss"] - 1) for own, other in zip(*found, strict=True))
    card.target("The losses' largest relative difference, in thousandths", 1000 * apart, most=0.1)


def first(card: Scorecard, work: Path, *_: Path) -> None:
    """The facts are made up, so that the model cannot know them."""
    facts = {f"Which animal is on the flag of {p}?": f"The {a}." for p, a in zip(PLACES, ANIMALS, strict=True)}
    facts |= {f"What do people eat in {p}?": f"They eat {d}." for p, d in zip(PLACES, DISHES, strict=True)}
    data = written(work / "facts.jsonl", ({"prompt": asked, "completion": answer} for asked, answer in facts.items()))
    run = train(SMALL, data, work / "first")
    answers = snugfit("run", work / "first", "--input", data, "--temperature", 0, "--max-new-tokens", 16).results
    right = sum(found["text"] == taught for found, taught in zip(answers, facts.values(), strict=False))
    card.row("A first run on 24 rows: steps, and seconds", run.result["steps"], round(run.seconds))
    card.target("Answered as taught", right, least=20)


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    parts = {part.__name__: part for part in (losses, dpo, rewards, experts, packing, first)}
    card = Scorecard("peft")
    card.header("Work", "snugfit", "Beside")
    with tempfile.TemporaryDirectory(dir=Path.home()) as work:  # on a disk, which the temporary folder may not be
        for name in sys.argv[3:] or parts:
            parts[name](card, Path(work), *map(Path, sys.argv[1:3]))
    card.finish()


if __name__ == "__main__":
    main()
