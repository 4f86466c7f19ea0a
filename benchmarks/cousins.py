"""What an adapter, bfloat16, each width and a busy neighbour cost, as ratios of speeds that are measured in turns."""

import argparse
import gc
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from harness import LARGE, Scorecard, in_turns
from safetensors.torch import save_file
from trials import CONTEXT, PROMPT, Ours, prose

import snugfit
from snugfit.spec.anatomy import Anatomy
from snugfit.spec.scheme import WIDTHS

RANK = 16
PARTS = ("adapter", "bfloat16", "widths", "busy")
# It also stops if this process is killed.
SPIN = """import os
parent = os.getppid()
print(flush=True)
while os.getppid() == parent: sum(range(100_000))"""


def write_adapter(anatomy: Anatomy, folder: Path) -> None:
    """In PEFT's format, on every projection. Neither half is zero, so no product can be skipped."""
    random, tensors, modules = torch.Generator().manual_seed(0), {}, set()
    for param in anatomy.params:
        if param.role == "linear" and param.name in anatomy.linears:
            module = param.name.removesuffix(".weight")
            modules.add(module.rpartition(".")[2])
            for half, shape, size in (("A", (RANK, param.cols), param.cols**-0.5), ("B", (param.rows, RANK), 0.002)):
                tensors[f"base_model.model.{module}.lora_{half}.weight"] = torch.randn(shape, generator=random) * size
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": RANK, "lora_alpha": 2 * RANK}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"target_modules": sorted(modules)}))


@contextmanager
def busy_neighbour() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", SPIN], stdout=subprocess.PIPE) as child:
        assert child.stdout is not None
        try:
            child.stdout.readline()
            yield
        finally:
            child.kill()


class Bench:
    def __init__(self, name: str, method: str | None, rounds: int, card: Scorecard) -> None:
        self.name, self.method, self.rounds, self.card, self.ids = name, method, rounds, card, prose(name)

    def load(self, **options: Any) -> Ours:
        return Ours(snugfit.load(self.name, context=CONTEXT, device="cpu", **options), self.ids)

    def report(self, label: str, ours: Ours, decode: float, prompt: float | None = None) -> None:
        read = f"{decode * ours.token_bytes / 1e9:.1f}"
        self.card.row(label, f"{decode:.1f}", read, "" if prompt is None else f"{prompt:.1f}")

    def adapter(self) -> None:
        plain = self.load(bits=4, method=self.method)
        with tempfile.TemporaryDirectory() as folder:
            write_adapter(plain.anatomy, Path(folder))
            adapted = self.load(bits=4, method=self.method, adapter=folder)
            without, speed = in_turns(plain.decode, adapted.decode, rounds=self.rounds)
        self.report("4 bits, no adapter", plain, without)
        self.report(f"4 bits, an adapter of rank {RANK}", adapted, speed)
        self.card.target("With an adapter / without", speed / without, least=0.85)

    def bfloat16(self) -> None:
        narrow, wide = self.load(bits=8, method="rtn"), self.load(bits=None, dtype="bfloat16")
        quantized, speed = in_turns(narrow.decode, wide.decode, rounds=self.rounds)
        self.report("8 bits, beside bfloat16", narrow, quantized)
        self.report("bfloat16", wide, speed)
        self.card.target("bfloat16 / 8 bits", speed / quantized, least=0.47)

    def widths(self) -> None:
        models = [self.load(bits=bits, method="rtn") for bits in WIDTHS]
        decoding = in_turns(*(ours.decode for ours in models), rounds=self.rounds)
        prompts = in_turns(*(ours.prompt for ours in models), rounds=self.rounds)
        for bits, ours, decode, prompt in zip(WIDTHS, models, decoding, prompts, strict=True):
            self.report(f"{bits} bits, rtn", ours, decode, prompt)

    def busy(self) -> None:
        ours = self.load(bits=4, method=self.method)

        def crowded() -> float:
            with busy_neighbour():
                return ours.decode()

        idle, speed = in_turns(ours.decode, crowded, rounds=self.rounds)
        self.report("4 bits, idle", ours, idle)
        self.report("4 bits, beside a busy process", ours, speed)
        self.card.target("Beside a busy process / idle", speed / idle, least=0.45)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--only", action="append", choices=PARTS, help="may be repeated")
    parser.add_argument("--rounds", type=int, default=5, help="after one that warms up")
    parser.add_argument("--method", help="to quantize with, for the adapter and the busy process")
    options, card = parser.parse_args(), Scorecard()
    bench = Bench(options.model, options.method, options.rounds, card)
    card.header("", "Decode, tokens/s", "GB/s of the model's weights", f"Prompt of {PROMPT}, tokens/s")
    for part in options.only or PARTS:
        getattr(bench, part)()
        gc.collect()
    card.finish()


if __name__ == "__main__":
    main()
