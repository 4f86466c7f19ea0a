"""Fine-tuning beside PEFT: speed, memory, the cost of offloading, and the loss reached.

python benchmarks/training.py TEXT TRAIN.jsonl HELD_OUT.jsonl [qlora] [full] [device] [cost] [quality]
"""

import json
import os
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from subprocess import PIPE, Popen
from typing import Any

from harness import LARGE, MEDIUM, MIB, SMALL, Scorecard, python

HERE = Path(__file__).parent
STEPS = 3  # the first is left out of every speed, since it takes its memory's pages
TURN_SECONDS = 0.2
QUALITY_STEPS, QUALITY_BATCH, HELD_OUT_ROWS = 30, 4, 50


@dataclass(frozen=True)
class Trained:
    result: dict[str, Any]
    rates: list[float]
    peak_bytes: int

    @property
    def planned_bytes(self) -> int:
        return self.result["plan"]["devices"][0]["peak_bytes"]


def train(model: str, data: Path, *options: object, device: str = "cpu", **environment: str) -> Trained:
    with tempfile.TemporaryDirectory(dir=Path.home()) as folder:  # on a disk, which the temporary folder may not be
        line = "train", model, "--data", data, "-o", folder, "--device", device, "--json", *options
        run = python("-m", "snugfit", *line, **environment)
        lines = metrics(Path(folder))
    peak = run.peak_bytes if device == "cpu" else next(iter(run.result["measured_peak_bytes"].values()))
    return Trained(run.result, [line["tokens_per_second"] for line in lines[1:]], peak)


def in_turns(model: str, data: Path, warm: int, steps: int, *variants: tuple[object, ...]) -> list[Trained]:
    """One run for each set of options. They take turns of a fifth of a second, while the others are stopped.

    The machine's speed drifts by more than the differences to be measured, and this way it drifts for all alike.
    """
    with ExitStack() as stack:
        folders = [Path(stack.enter_context(tempfile.TemporaryDirectory(dir=Path.home()))) for _ in variants]
        children, seconds = [], [0.0] * len(variants)
        for folder, options in zip(folders, variants, strict=True):
            line = "train", model, "--data", data, "-o", folder, "--device", "cpu", "--json", "--steps", steps, *options
            children.append(stack.enter_context(Popen([sys.executable, "-m", "snugfit", *map(str, line)], stdout=PIPE)))
            stack.callback(children[-1].send_signal, signal.SIGCONT)
            children[-1].send_signal(signal.SIGSTOP)
        for goal in (warm, steps):
            while behind := [index for index, folder in enumerate(folders) if len(metrics(folder)) < goal]:
                for index in behind:
                    if children[index].poll() is not None:
                        sys.exit(f"Failed: {variants[index]}")
                    start = time.perf_counter()
                    children[index].send_signal(signal.SIGCONT)
                    time.sleep(TURN_SECONDS)
                    children[index].send_signal(signal.SIGSTOP)
                    seconds[index] += (time.perf_counter() - start) * (goal == steps)
        runs = []
        for child, folder, spent in zip(children, folders, seconds, strict=True):
            child.send_signal(signal.SIGCONT)
            result, tokens = json.load(child.stdout), sum(line["tokens"] for line in metrics(folder)[warm:])
            runs.append(Trained(result, [tokens / spent], os.wait4(child.pid, 0)[2].ru_maxrss * 1024))
    return runs


def metrics(folder: Path) -> list[dict[str, float]]:
    path = folder / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def show(card: Scorecard, name: str, run: Trained, limit_mib: float | None = None) -> None:
    speed = f"{median(run.rates):.1f}" if run.rates else ""
    card.row(name, speed, f"{run.peak_bytes / MIB:,.0f}", f"{run.planned_bytes / MIB:,.0f}")
    card.target(f"{name}: plan / peak", run.planned_bytes / run.peak_bytes, least=1)
    if limit_mib:
        card.target(f"{name}: peak / limit", run.peak_bytes / MIB / limit_mib, most=1)


def qlora(card: Scorecard, text: Path, *_: Path) -> None:
    shared = "--context", 512, "--batch", 1, "--bits", 4, "--memory"
    resident, streamed = in_turns(LARGE, text, 1, STEPS, (*shared, "2GiB"), (*shared, "1.25GiB"))
    peer = python(HERE / "peft_peer.py", "speed", LARGE, text, STEPS)
    show(card, "QLoRA, 1.7B, in 2 GiB", resident, 2048)
    show(card, "In 1.25 GiB", streamed, 1280)
    rate = median(peer.result["rates"][1:])
    card.row(f"PEFT LoRA, {peer.result['dtype']}", f"{rate:.1f}", f"{peer.peak_bytes / MIB:,.0f}", "")
    card.target("QLoRA / PEFT", median(resident.rates) / rate, least=2)
    card.target("Streamed / resident", median(streamed.rates) / median(resident.rates), least=0.9)


def full(card: Scorecard, text: Path, *_: Path) -> None:
    options = "--task", "full", "--context", 512, "--batch", 1, "--steps", STEPS, "--offload", "disk"
    show(card, "Full, 360M, in 2 GiB", train(MEDIUM, text, *options, "--memory", "2GiB"), 2048)


def device(card: Scorecard, text: Path, *_: Path) -> None:
    """The simulator is too slow to time. It counts bytes as an allocator would."""
    options = "--task", "full", "--context", 512, "--batch", 1, "--steps", 1, "--recompute", "--offload"
    simulator = {"PYTHONPATH": str(HERE.parent / "tests" / "simulated")}
    kept, away = (train(SMALL, text, *options, where, device="npu:0", **simulator) for where in ("none", "cpu"))
    show(card, "Full, 135M, simulated NPU", kept)
    show(card, "The same, optimizer in host memory", away)
    card.target("Device memory saved by offload", 1 - away.peak_bytes / kept.peak_bytes, least=0.6)


def cost(card: Scorecard, text: Path, *_: Path) -> None:
    """The first update, in the second step, takes the state's pages. So small a difference needs more steps."""
    shared = "--task", "full", "--context", 512, "--batch", 8, "--micro-batch", 1, "--offload"
    kept, away = in_turns(SMALL, text, 2, 2 * STEPS + 2, (*shared, "none"), (*shared, "disk"))
    show(card, "Full, 135M, 4,096 tokens a step", kept)
    show(card, "The same, optimizer on disk", away)
    card.target("Time with / without offload to disk", kept.rates[0] / away.rates[0], most=1.02)


def quality(card: Scorecard, _: Path, examples: Path, held_out: Path) -> None:
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as some:
        some.writelines(held_out.read_text().splitlines(keepends=True)[:HELD_OUT_ROWS])
        some.flush()
        options = "--bits", 4, "--steps", QUALITY_STEPS, "--batch", QUALITY_BATCH, "--eval-data", some.name
        ours = train(SMALL, examples, *options)
        peer = python(HERE / "peft_peer.py", "quality", SMALL, examples, some.name, QUALITY_STEPS, QUALITY_BATCH).result
    show(card, "QLoRA, 135M, on the examples", ours)
    for name, result in (("snugfit", ours.result), ("PEFT with NF4", peer)):
        card.row(f"Held-out loss, {name}: {result['initial_eval_loss']:.4f} to {result['eval_loss']:.4f}", "", "", "")
    card.target("Held-out loss after / before", ours.result["eval_loss"] / ours.result["initial_eval_loss"], most=0.999)
    card.target("Held-out loss / PEFT's", ours.result["eval_loss"] / peer["eval_loss"], most=1.03)


def main() -> None:
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    parts = {part.__name__: part for part in (qlora, full, device, cost, quality)}
    card = Scorecard("peft", "bitsandbytes")
    card.header("Work", "Tokens/s", "Peak, MiB", "Planned, MiB")
    for name in sys.argv[4:] or parts:
        parts[name](card, *map(Path, sys.argv[1:4]))
    card.finish()


if __name__ == "__main__":
    main()
