"""Exports in the programs they are for. It needs llama.cpp's programs on PATH, built for this processor."""

import argparse
import json
import math
import re
import subprocess
import tempfile
from pathlib import Path

from harness import MEDIUM, MIB, SMALL, Scorecard, python, snugfit

WINDOW = 512
CALIBRATION = Path(__file__).parents[1] / "src/snugfit/quantizing/calibration.txt"
# As llama-perplexity scores: the second half of each window, whose first token is the model's BOS if it has one.
PERPLEXITY = """
import json, sys, torch, snugfit
from transformers import AutoModelForCausalLM, AutoTokenizer
folder, path, count, window = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
ids, losses = tokenizer(open(path, encoding="utf-8", newline="").read(), verbose=False).input_ids, []
for row in torch.tensor(ids[: count * window]).view(count, window):
    row[:1] = torch.tensor(tokenizer("").input_ids[:1] or row[:1].tolist())
    with torch.no_grad():
        logits = model(row[None], use_cache=False).logits[0, window // 2 : -1]
    losses.append(float(torch.nn.functional.cross_entropy(logits, row[window // 2 + 1 :])))
print(json.dumps({"loss": sum(losses) / count, "ids": ids}))
"""


def tool(*arguments: object) -> str:
    line = [*map(str, arguments)]
    return subprocess.run(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=True).stdout.decode(
        errors="replace"
    )


class Trial:
    def __init__(self, name: str, folder: Path, options: argparse.Namespace, card: Scorecard) -> None:
        self.name, self.folder, self.options, self.card = name, folder, options, card
        self.label, self.text = Path(name).name, folder / "text.txt"
        self.text.write_text(options.prose.read_text().strip())

    def export(self, model: object, name: str, format: str) -> Path:
        options = "--format", format, "--memory", "640MiB", "--json"
        run = python("-m", "snugfit", "export", model, "-o", self.folder / name, *options)
        planned = run.result["planned_peak_bytes"]["cpu"]
        self.card.target(
            f"{self.label}, {name}: peak of {run.peak_bytes // MIB} MiB / plan", run.peak_bytes / planned, most=1
        )
        self.card.target(f"{self.label}, {name}: changes, in {run.seconds:.0f} s", len(run.result["changes"]), most=0)
        return self.folder / name

    def quantize(self, target: str, method: str = "default") -> Path:
        snugfit(
            "quantize", self.name, "-o", path := self.folder / f"{target}-{method}", "--for", target, "--method", method
        )
        return path

    def in_python(self, folder: Path) -> tuple[float, list[int]]:
        found = python("-c", PERPLEXITY, folder, self.text, self.options.windows, WINDOW).result
        return math.exp(found["loss"]), found["ids"]

    def in_llama_cpp(self, label: str, path: Path) -> tuple[float, float]:
        """Perplexity, and KL from the dense model."""
        log = tool(
            "llama-perplexity",
            "-m",
            path,
            "-c",
            WINDOW,
            "--kl-divergence-base",
            self.folder / "base",
            "--kl-divergence",
        )
        perplexity, kl = (float(re.findall(rf"Mean +{key} *: *([\d.]+)", log)[0]) for key in (r"PPL\(Q\)", "KLD"))
        self.card.row(self.label, label, f"{path.stat().st_size / MIB:.1f}", f"{perplexity:.3f}", f"{kl:.4f}")
        return perplexity, kl

    def gguf(self) -> None:
        dense, matrix, size = self.export(self.name, "dense.gguf", "gguf"), self.folder / "imatrix.gguf", ("-c", WINDOW)
        saving = "--chunks", self.options.windows, "--kl-divergence-base", self.folder / "base"
        tool("llama-perplexity", "-m", dense, "-f", self.text, *size, *saving)
        tool("llama-imatrix", "-m", dense, "-f", CALIBRATION, "-o", matrix, *size, "--chunks", 8)
        peers = {}
        for label, extra in (("llama-quantize", ()), ("llama-quantize, imatrix", ("--imatrix", matrix))):
            # Its head would be Q6_K in some models. At Q8_0 it is as large as ours, and no worse.
            tool(
                "llama-quantize",
                *extra,
                "--output-tensor-type",
                "q8_0",
                dense,
                path := self.folder / "peer.gguf",
                "Q4_0",
            )
            peers[label] = self.in_llama_cpp(label, path)[1], path.stat().st_size
        for method in self.options.methods:
            path = self.export(stored := self.quantize("gguf", method), f"{method}.gguf", "gguf")
            (perplexity, kl), (own, ids) = self.in_llama_cpp(f"snugfit, {method}", path), self.in_python(stored)
            self.card.target(f"{self.label}, {method}: perplexity, llama.cpp / snugfit", perplexity / own, 0.98, 1.02)
            for label, (peer_kl, peer_bytes) in peers.items():
                if path.stat().st_size > peer_bytes + 4096:
                    raise SystemExit(f"snugfit's file is larger than that of {label}.")
                self.card.target(f"{self.label}, {method}: KL / {label}", kl / peer_kl, most=1)
        listed = tool("llama-tokenize", "-m", dense, "-f", self.text, "--ids", "--no-escape", "--log-disable")
        theirs = json.loads(listed.splitlines()[-1])
        same = sum(map(int.__eq__, ids, theirs)) / max(len(ids), len(theirs))
        self.card.target(f"{self.label}: share of {len(ids):,} tokens that are the same", same, least=1)

    def folders(self) -> None:
        """In stock transformers, which for vllm-ascend also rounds activations as that would."""
        dense = self.export(self.name, "hf", "hf")
        self.card.row(self.label, "dense, in transformers", "", f"{self.in_python(dense)[0]:.3f}", "")
        for target in ("vllm", "vllm-ascend"):
            path = self.export(stored := self.quantize(target), target, "compressed-tensors")
            size, own, theirs = (
                sum(f.stat().st_size for f in path.iterdir()),
                *(self.in_python(f)[0] for f in (stored, path)),
            )
            self.card.row(self.label, f"for {target}, in transformers", f"{size / MIB:.1f}", f"{theirs:.3f}", "")
            most = 1.02 if target == "vllm" else None
            self.card.target(f"{self.label}, {target}: perplexity, transformers / snugfit", theirs / own, most=most)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prose", type=Path, help="a text file, such as WikiText-2's test set")
    parser.add_argument("--models", nargs="+", default=[SMALL, MEDIUM])
    parser.add_argument("--methods", nargs="+", default=["default"])
    parser.add_argument("--parts", nargs="+", choices=["gguf", "folders"], default=["gguf", "folders"])
    parser.add_argument("--windows", type=int, default=8)
    options, card = parser.parse_args(), Scorecard("gguf", "compressed-tensors")
    card.header("Model", "Made by", "MiB", "Perplexity", "KL")
    for name in options.models:
        with tempfile.TemporaryDirectory(dir=Path(__file__).parent) as folder:
            for part in options.parts:
                getattr(Trial(name, Path(folder), options, card), part)()
    card.finish()


if __name__ == "__main__":
    main()
