"""Time and peak memory of quantizing: beside the hqq library, beside a busy process, and on a deeper checkpoint."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from harness import LARGE, MEDIUM, MIB, SMALL, Run, Scorecard, python, snugfit

LIMIT_BYTES = 768 * MIB
DEPTH = 10


def fetch(name: str) -> str:
    from huggingface_hub import snapshot_download

    return snapshot_download(name, allow_patterns=["*.json", "*.txt", "model*.safetensors"])


def hqq_library(name: str) -> int:
    """Loads and quantizes. It is not asked to save."""
    import peers
    from transformers import AutoModelForCausalLM

    return len(peers.replace_linears(AutoModelForCausalLM.from_pretrained(name), partial(peers.hqq, 4)))


def deepen(name: str, folder: str) -> int:
    """Writes a Llama checkpoint with its blocks repeated DEPTH times."""
    from safetensors.torch import load_file, save_file

    source, output, index = Path(fetch(name)), Path(folder), {}
    shutil.copytree(source, output, ignore=shutil.ignore_patterns("*.safetensors"))
    config, tensors = json.loads((source / "config.json").read_text()), load_file(source / "model.safetensors")
    blocks = config["num_hidden_layers"]
    for repeat in range(DEPTH):
        shard = {} if repeat else {key: tensor for key, tensor in tensors.items() if ".layers." not in key}
        for key in (key for key in tensors if ".layers." in key):
            _, _, number, rest = key.split(".", 3)
            shard[f"model.layers.{int(number) + repeat * blocks}.{rest}"] = tensors[key]
        save_file(shard, output / f"model-{repeat}.safetensors")
        index |= dict.fromkeys(shard, f"model-{repeat}.safetensors")
    (output / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    (output / "config.json").write_text(json.dumps(config | {"num_hidden_layers": blocks * DEPTH}))
    return blocks * DEPTH


def timed(name: str, output: str) -> list[float]:
    """The seconds of quantizing, without starting Python, and their forecast."""
    import torch

    from snugfit import quantize
    from snugfit.loading.speed_probe import known_speeds
    from snugfit.modeling.source import open_source
    from snugfit.planner.quantize_time import quantize_seconds
    from snugfit.quantizing.host_products import uses_int16
    from snugfit.spec.settings import Recipe

    anatomy, start = open_source(name).anatomy, time.perf_counter()
    quantize(name, output, device="cpu")
    seconds = time.perf_counter() - start
    shutil.rmtree(output)
    return [seconds, quantize_seconds(anatomy, Recipe(), False, known_speeds(), torch.get_num_threads(), uses_int16())]


def beside_a_busy_process(card: Scorecard, name: str, folder: str) -> None:
    """On two cores, which the children inherit."""
    model, allowed = python(__file__, "fetch", name).result, os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:2])
    idle, forecast = python(__file__, "timed", model, f"{folder}/idle").result
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            busy, _ = python(__file__, "timed", model, f"{folder}/busy").result
        finally:
            neighbour.kill()
    os.sched_setaffinity(0, allowed)
    card.row(f"{Path(name).name} on two cores", f"{idle:.1f}", "", "")
    card.row("beside a busy process", f"{busy:.1f}", "", "")
    card.target("beside a busy process: speed / idle speed", idle / busy, least=0.45)
    card.target("forecast / measured seconds", forecast / idle, least=0.5, most=2)


def quantize(card: Scorecard, label: str, model: object, folder: str, *options: object) -> Run:
    output = Path(folder, str(time.monotonic_ns()))
    run = snugfit("quantize", model, "-o", output, "--memory", LIMIT_BYTES, *options)
    shutil.rmtree(output)
    card.row(
        label,
        f"{run.seconds:.0f}",
        *(f"{n / MIB:,.0f}" for n in (run.peak_bytes, run.result["planned_peak_bytes"]["cpu"])),
    )
    card.target(f"{label}: peak / plan", run.peak_bytes / run.result["planned_peak_bytes"]["cpu"], most=1)
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--shallow", default=MEDIUM, help="a Llama model in one file, to deepen")
    parser.add_argument("--small", default=SMALL, help="to quantize beside a busy process")
    parser.add_argument("--only-busy", action="store_true", help="measure nothing else")
    options = parser.parse_args()
    card = Scorecard() if options.only_busy else Scorecard("hqq")
    card.header("Work", "Seconds", "Peak RSS, MiB", "Planned, MiB")
    with tempfile.TemporaryDirectory(dir=Path(__file__).parent) as folder:
        beside_a_busy_process(card, options.small, folder)
        if options.only_busy:
            card.finish()
        model = python(__file__, "fetch", options.model).result
        peer = python(__file__, "hqq_library", model)
        card.row("hqq library", f"{peer.seconds:.0f}", f"{peer.peak_bytes / MIB:,.0f}", "")
        default, own = (quantize(card, f"--method {m}", model, folder, "--method", m) for m in ("default", "hqq"))
        card.target("default: peak / 768 MiB", default.peak_bytes / LIMIT_BYTES, most=1)
        card.target("default: speed / the hqq library's", peer.seconds / default.seconds, least=1)
        card.target("--method hqq: speed / the library's", peer.seconds / own.seconds, least=3)
        python(__file__, "deepen", options.shallow, f"{folder}/deep")
        shallow = quantize(card, Path(options.shallow).name, options.shallow, folder)
        deep = quantize(card, f"{DEPTH} times as deep", f"{folder}/deep", folder)
        card.target("deep / shallow: peak", deep.peak_bytes / shallow.peak_bytes, most=1.1)
        card.target("deep / shallow: seconds", deep.seconds / shallow.seconds, most=1.1 * DEPTH)
    card.finish()


if __name__ == "__main__":
    # Steps that need torch run in children, so that this process stays small.
    steps = {step.__name__: step for step in (fetch, hqq_library, deepen, timed)}
    if sys.argv[1:2] and sys.argv[1] in steps:
        print(json.dumps(steps[sys.argv[1]](*sys.argv[2:])))
    else:
        main()
