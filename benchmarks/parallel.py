"""Several ranks: device memory with and without offload, the weights on each rank, and the speed of replicas.

python benchmarks/parallel.py TEXT [offload] [weights] [replicas]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
from harness import LARGE, MEDIUM, MIB, SMALL, Scorecard, snugfit
from training import HERE, train


def offload(card: Scorecard, text: Path) -> None:
    """As PaddlePaddle's: 2 x 2 x 2, with every block computed twice. The simulator counts bytes, and is slow."""
    options = "--task", "full", "--tp", 2, "--pp", 2, "--dp", 2, "--no-shard", "--recompute", "--context", 128
    simulator = {"PYTHONPATH": str(HERE.parent / "tests" / "simulated"), "SIMULATED_DEVICES": "8"}
    peaks = {}
    for where in ("none", "cpu"):
        run = train(
            SMALL, text, *options, "--batch", 4, "--steps", 1, "--offload", where, device="npu:0-7", **simulator
        )
        planned = {device["name"]: device["peak_bytes"] for device in run.result["plan"]["devices"]}
        measured = {name: peak for name, peak in run.result["measured_peak_bytes"].items() if name != "cpu"}
        peaks[where] = max(measured.values())
        card.row(f"135M at 2 x 2 x 2, offload {where}: the fullest device", f"{peaks[where] / MIB:.0f} MiB")
        card.target(
            f"Offload {where}: least plan / peak", min(planned[n] / peak for n, peak in measured.items()), least=1
        )
    card.target("Device memory saved by offload", 1 - peaks["cpu"] / peaks["none"], least=0.6)


def resident_sets(*arguments: object) -> tuple[dict, list[int]]:
    """The result of `snugfit run`, and the peak of each of its processes."""
    line, peaks = [sys.executable, "-m", "snugfit", "run", *map(str, arguments), "--device", "cpu", "--json"], {}
    with tempfile.TemporaryFile() as output, subprocess.Popen(line, stdout=output) as leader:
        while leader.poll() is None:
            for process in (own := psutil.Process(leader.pid), *own.children()):
                status = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()
                peaks[process.pid] = int(status[0]) * 1024 if status else peaks.get(process.pid, 0)
            time.sleep(0.1)
        output.seek(0)
        return json.load(output), [*peaks.values()]


def weights(card: Scorecard, _: Path) -> None:
    """What a rank holds is its peak, less all that one process holds besides its weights."""
    options = "--prompt", "Why is the sky blue?", "--max-new-tokens", 16, "--temperature", 0, "--context", 64
    for model, bits in ((LARGE, 4), (MEDIUM, "none")):
        alone = snugfit("run", model, *options, "--bits", bits)
        whole, name = alone.result["plan"]["devices"][0]["weight_bytes"], model.split("-")[1]
        for axis in ("--tp", "--pp"):
            result, peaks = resident_sets(model, *options, "--bits", bits, axis, 2)
            planned = max(rank["weight_bytes"] for rank in result["plan"]["ranks"]) / whole
            measured = (max(peaks) - (alone.peak_bytes - whole)) / whole
            speeds = f"{result['decode_tokens_per_second']:.1f} tokens/s"
            speeds += f", {alone.result['decode_tokens_per_second']:.1f} alone"
            card.row(
                f"{name}, {axis} 2: weights on a rank", f"{planned:.1%} planned, {measured:.1%} measured; {speeds}"
            )
            card.target(
                f"{name}, {axis} 2: plan / peak", result["plan"]["devices"][0]["peak_bytes"] / sum(peaks), least=1
            )
            card.target(
                f"{name}, {axis} 2: weights on a rank", max(planned, measured), most=0.6 if model == LARGE else None
            )


def replicas(card: Scorecard, text: Path) -> None:
    """In the order ABBA."""
    rates: dict[int, list[float]] = {1: [], 2: []}
    for count in (1, 2, 2, 1):
        options = "--bits", 4, "--context", 512, "--batch", 2, "--micro-batch", 1, "--steps", 4, "--dp", count
        rates[count] += train(SMALL, text, *options, OMP_NUM_THREADS=str(count)).rates
    for count, found in rates.items():
        card.row(f"QLoRA, 135M, {count} x one thread", f"{median(found):.1f} tokens/s")
    card.target("Two replicas / one", median(rates[2]) / median(rates[1]), least=1.7)


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    parts, card = {part.__name__: part for part in (offload, weights, replicas)}, Scorecard()
    card.header("Work", "Figure")
    for name in sys.argv[2:] or parts:
        parts[name](card, Path(sys.argv[1]))
    card.finish()


if __name__ == "__main__":
    main()
