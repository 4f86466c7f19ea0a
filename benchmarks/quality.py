"""KL divergence from the float32 model, through each library's own layers, on prose and on code."""

import argparse
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import peers
import torch
from harness import MEDIUM, MIB, SMALL, Scorecard
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import snugfit

WINDOW = 512
CODE_MODULES = ("argparse", "difflib", "shutil", "statistics", "tarfile", "threading", "inspect", "smtplib")


@dataclass(frozen=True)
class Score:
    kl: dict[str, float]
    linear_bytes: int  # of the block linears
    total_bytes: int  # a peer's other tensors count at 16 bits


class Judge:
    def __init__(self, name: str, prose: Path, count: int, card: Scorecard) -> None:
        self.name, self.card = name, card
        tokenizer = AutoTokenizer.from_pretrained(name)
        texts = [Path(argparse.__file__).with_name(f"{module}.py").read_text() for module in CODE_MODULES]
        # From the middle of each module, past its licence and its opening prose.
        code = [tokenizer(text[len(text) // 2 :][: 16 * WINDOW], verbose=False).input_ids[:WINDOW] for text in texts]
        ids = tokenizer(prose.read_text()[: 8 * WINDOW * count], verbose=False).input_ids[: WINDOW * count]
        self.windows = {"prose": torch.tensor(ids).view(count, WINDOW), "code": torch.tensor(code[:count])}
        dense = self.dense()
        self.parameters = dense.num_parameters()
        self.truth = {kind: [predict(dense, window) for window in found] for kind, found in self.windows.items()}

    def dense(self) -> PreTrainedModel:
        return AutoModelForCausalLM.from_pretrained(self.name, dtype=torch.float32)

    def peer(self, label: str, bits: int | None) -> Score:
        model = self.dense()
        layers = peers.replace_linears(model, partial(peers.hqq, bits) if bits else peers.nf4)
        size = sum(map(peers.hqq_bytes if bits else peers.nf4_bytes, layers))
        others = self.parameters - sum(layer.in_features * layer.out_features for layer in layers)
        return self._score(label, model, size, size + 2 * others)

    def ours(self, label: str, **options: object) -> Score:
        with tempfile.TemporaryDirectory(dir=Path(__file__).parent) as folder:
            report = snugfit.quantize(self.name, Path(folder, "model"), device="cpu", **options)
            model = snugfit.load(report.path, device="cpu", dtype="float32", context=WINDOW, forward_tokens=WINDOW)
            files = sum(path.stat().st_size for path in report.path.glob("*.safetensors"))
            return self._score(label, model, sum(p.nbytes for p in report.params if p.role == "linear"), files)

    def _score(self, label: str, model: PreTrainedModel, linear_bytes: int, total_bytes: int) -> Score:
        kl = {}
        for kind, windows in self.windows.items():
            pairs = zip(self.truth[kind], windows, strict=True)
            kl[kind] = (
                sum(float((true.exp() * (true - predict(model, ids))).sum()) for true, ids in pairs) / windows.numel()
            )
        sizes = (f"{size / MIB:.1f}" for size in (linear_bytes, total_bytes))
        self.card.row(Path(self.name).name, label, *sizes, *(f"{value:.4f}" for value in kl.values()))
        return Score(kl, linear_bytes, total_bytes)

    def compare(self, label: str, ours: Score, peer: Score, most: float, same_linears: bool = True) -> None:
        if ours.total_bytes > peer.total_bytes or (same_linears and ours.linear_bytes > peer.linear_bytes):
            raise SystemExit(f"{label}: snugfit used more bytes than the peer.")
        for kind in ours.kl:
            self.card.target(f"{Path(self.name).name}, {kind}: {label}", ours.kl[kind] / peer.kl[kind], most=most)


def predict(model: PreTrainedModel, ids: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return model(ids[None], use_cache=False).logits[0].log_softmax(-1)


def judge_model(judge: Judge) -> None:
    hqq4, hqq3, nf4 = (
        judge.peer("hqq library, 4 bits", 4),
        judge.peer("hqq library, 3 bits", 3),
        judge.peer("NF4", None),
    )
    default = judge.ours("default, 4 bits", bits=4)
    judge.compare("default / hqq", default, hqq4, 0.6)
    judge.compare("default / NF4", default, nf4, 1)
    judge.compare("best / hqq", judge.ours("best, 4 bits", bits=4, method="best"), hqq4, 0.4)
    judge.compare("best / hqq, 3 bits", judge.ours("best, 3 bits", bits=3, method="best"), hqq3, 0.3)
    judge.compare("--method hqq / hqq", judge.ours("--method hqq, 4 bits", bits=4, method="hqq"), hqq4, 1.05)
    mixed = judge.ours("default, --size of 4 bits", size=default.total_bytes)
    judge.compare("--size / uniform", mixed, default, 0.85, same_linears=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prose", type=Path, help="a text file, such as WikiText-2's test set")
    parser.add_argument("--models", nargs="+", default=[SMALL, MEDIUM, "openai-community/gpt2"])
    parser.add_argument("--windows", type=int, default=16, help="of prose; code has at most 8")
    options, card = parser.parse_args(), Scorecard("hqq", "bitsandbytes")
    card.header("Model", "Method", "Block linears, MiB", "Whole, MiB", "KL, prose", "KL, code")
    for name in options.models:
        judge_model(Judge(name, options.prose, options.windows, card))
    card.finish()


if __name__ == "__main__":
    main()
