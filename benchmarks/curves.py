"""KL against bytes, beside llama.cpp's K and IQ types. It needs llama-quantize on PATH.

Each point is kept in --work, so a second run measures only what is missing. Delete a point's file to measure it again.
"""

import argparse
import json
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from math import exp, log
from pathlib import Path

import ggml_types
import llamacpp
import numpy as np
import torch
from harness import GRANITE, LARGE, Scorecard
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import snugfit

GPT2 = "openai-community/gpt2"
WINDOW = 512
JUDGED_MODULES = ("argparse", "difflib", "shutil", "statistics", "tarfile", "threading", "inspect", "smtplib")
PEER_MODULES = ("calendar", "pathlib", "subprocess", "pickle")  # for its importance matrix, with as much prose
PEER_TYPES = ("IQ4_XS", "Q4_K_S", "Q4_K_M", "Q3_K_M", "IQ3_XS", "IQ3_XXS")
# Half of GPT-2's bytes are its embedding, so the peer gets a second choice for that, and the smaller types are quick.
GPT2_TYPES = (*PEER_TYPES, "Q5_K_M", "IQ2_M", "IQ2_XS", *(f"{kind}+Q8_0" for kind in (*PEER_TYPES, "IQ2_M")))
MOST = {"default": 0.8, "best": 0.6}  # of the peer's KL
GPT2_MOST = {"default": 0.55, "best": 0.35}

Predict = Callable[[list[int]], torch.Tensor]


@dataclass(frozen=True)
class Point:
    label: str
    nbytes: int
    prose: float
    code: float

    @property
    def kl(self) -> float:
        return (self.prose + self.code) / 2


class Judge:
    def __init__(self, name: str, prose: Path, count: int, work: Path) -> None:
        self.name, self.count, self.folder = name, count, work / Path(name).name
        self.folder.mkdir(parents=True, exist_ok=True)
        self._prose, self._tokenizer = prose.read_text(), AutoTokenizer.from_pretrained(name)

    def peer(self, kind: str) -> Point:
        def measure() -> tuple[int, Predict]:
            ggml_types.load_dequantized(model := self._dense(), path := self._peer_file(kind))
            return llamacpp.weight_bytes(path), partial(_logits, model)

        return self._point(kind, measure)

    def ours(self, label: str) -> Point:
        """`label` is a method and a width, or a size in bytes: `best 3`, `default 900MB`."""
        method, amount = label.split()

        def measure() -> tuple[int, Predict]:
            options = {"bits": int(amount)} if amount.isdigit() else {"size": amount}
            shutil.rmtree(path := self.folder / "model", ignore_errors=True)
            snugfit.quantize(self.name, path, device="cpu", method=method, **options)
            model = snugfit.load(path, device="cpu", dtype="float32", context=WINDOW, forward_tokens=WINDOW)
            return sum(file.stat().st_size for file in path.glob("*.safetensors")), partial(_logits, model)

        return self._point(label, measure)

    def in_llama_cpp(self, kind: str) -> tuple[Point, Point]:
        """snugfit's file of that type, and llama-quantize's."""

        def ours() -> Path:
            (path := self.folder / "ours.gguf").unlink(missing_ok=True)
            snugfit.export(self.name, path, "gguf", type=kind)
            return path

        def measure(make: Callable[[], Path]) -> tuple[int, Predict]:
            return llamacpp.weight_bytes(path := make()), ggml_types.Runner(path, WINDOW)

        theirs = self._point(f"{kind} of llama-quantize", partial(measure, partial(self._peer_file, kind)))
        return self._point(f"{kind} of snugfit", partial(measure, ours)), theirs

    def _point(self, label: str, measure: Callable[[], tuple[int, Predict]]) -> Point:
        if not (path := self.folder / f"{label}.json").exists():
            truth, (nbytes, predict) = self._truth, measure()
            pairs = zip(truth, self._windows(0, JUDGED_MODULES[: self.count]), strict=True)
            kls = torch.stack([_kl(true, predict(ids)) for true, ids in pairs])
            path.write_text(json.dumps(asdict(Point(label, nbytes, *kls.view(2, -1).mean(1).tolist()))))
        return Point(**json.loads(path.read_text()))

    def _peer_file(self, kind: str) -> Path:
        dense, importance, path = (self.folder / f"{name}.gguf" for name in ("dense", "importance", kind))
        if not dense.exists():
            ggml_types.write_dense(self.name, dense)
        if not importance.exists():
            ggml_types.write_importance(self.name, self._windows(len(self._prose) // 2, PEER_MODULES), importance)
        if not path.exists():
            ggml_types.quantize(dense, importance, kind, path)
        return path

    @cached_property
    def _truth(self) -> list[torch.Tensor]:
        if not (path := self.folder / f"truth-{self.count}.pt").exists():
            model = self._dense()
            torch.save([_logits(model, ids) for ids in self._windows(0, JUDGED_MODULES[: self.count])], path)
        return torch.load(path, mmap=True)

    def _windows(self, start: int, modules: tuple[str, ...]) -> list[list[int]]:
        """One of prose for each module, far apart, and then one from the middle of each module."""
        texts = [self._prose[start + index * 50_000 :] for index in range(len(modules))]
        for module in modules:
            text = Path(argparse.__file__).with_name(f"{module}.py").read_text()
            texts.append(text[len(text) // 2 :])
        return [self._tokenizer(text[: 16 * WINDOW], verbose=False).input_ids[:WINDOW] for text in texts]

    def _dense(self) -> PreTrainedModel:
        return AutoModelForCausalLM.from_pretrained(self.name, dtype=torch.float32)


def _logits(model: PreTrainedModel, ids: list[int]) -> torch.Tensor:
    with torch.no_grad():
        return model(torch.tensor([ids]), use_cache=False).logits[0]


def _kl(true: torch.Tensor, found: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.kl_div(
        found.log_softmax(-1), true.log_softmax(-1), log_target=True, reduction="batchmean"
    )


def frontier(points: list[Point]) -> list[Point]:
    """The points that no smaller one beats."""
    ordered = sorted(points, key=lambda point: point.nbytes)
    return [point for index, point in enumerate(ordered) if all(point.kl < other.kl for other in ordered[:index])]


def kl_at(curve: list[Point], nbytes: int) -> float | None:
    """Interpolated in log KL, or None beyond the curve's ends."""
    if not curve[0].nbytes <= nbytes <= curve[-1].nbytes:
        return None
    return exp(np.interp(nbytes, [point.nbytes for point in curve], [log(point.kl) for point in curve]))


def plot(results: dict[str, tuple[list[Point], list[Point]]], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "snugfit", "font.size": 9}
    figure, panels = pyplot.subplots(1, len(results), figsize=(4 * len(results), 3.8), squeeze=False, layout="tight")
    for axes, (name, (curve, ours)) in zip(panels[0], results.items(), strict=True):
        lines = {"llama.cpp": curve} | {f"snugfit {m}": [p for p in ours if p.label.startswith(m)] for m in MOST}
        for (label, points), colour in zip(lines.items(), ("#777777", "#1f77b4", "#d95f02"), strict=True):
            ordered = sorted(points, key=lambda point: point.nbytes)
            axes.plot([p.nbytes / 1e6 for p in ordered], [p.kl for p in ordered], "o-", color=colour, label=label)
        for point in curve:
            axes.annotate(point.label, (point.nbytes / 1e6, point.kl), (4, 3), textcoords="offset points", size=6.5)
        axes.set(title=name, xlabel="Weights, MB", ylabel="KL from the float32 model", yscale="log")
        axes.grid(alpha=0.25, which="both")
        axes.legend(loc="upper right")
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prose", type=Path, help="a text file, such as WikiText-2's test set")
    parser.add_argument("--work", type=Path, required=True, help="a folder for the points and the peer's files")
    parser.add_argument("--models", nargs="+", default=[GPT2, LARGE, GRANITE])
    parser.add_argument("--types", nargs="+", help="the peer's")
    parser.add_argument(
        "--ours", nargs="*", default=["default 4", "best 4", "best 3"], help="methods with bits or sizes"
    )
    parser.add_argument("--exports", nargs="*", default=["Q4_K_M", "IQ4_XS"])
    parser.add_argument("--windows", type=int, default=2, help="of prose, and of code: at most 8")
    parser.add_argument("--plot", type=Path, help="an SVG file to write")
    options, card, results = parser.parse_args(), Scorecard("gguf", "llama-cpp-python"), {}
    card.header("Model", "Made by", "MB", "KL, prose", "KL, code")

    def shown(point: Point) -> Point:
        card.row(short, point.label, f"{point.nbytes / 1e6:.1f}", f"{point.prose:.4f}", f"{point.code:.4f}")
        return point

    for name in options.models:
        judge, short = Judge(name, options.prose, options.windows, options.work), Path(name).name
        kinds = options.types or (GPT2_TYPES if name == GPT2 else PEER_TYPES)
        curve = frontier([shown(judge.peer(kind)) for kind in kinds])
        results[short] = curve, [shown(judge.ours(label)) for label in options.ours]
        for point in results[short][1]:
            if peer := kl_at(curve, point.nbytes):
                most = (GPT2_MOST if name == GPT2 else MOST)[point.label.split()[0]]
                card.target(f"{short}, {point.label}: KL / llama.cpp's at equal bytes", point.kl / peer, most=most)
        for kind in options.exports if name != GRANITE else ():
            ours, theirs = map(shown, judge.in_llama_cpp(kind))
            card.target(f"{short}, {kind} in llama.cpp: KL / llama-quantize's", ours.kl / theirs.kl, most=0.75)
            card.target(f"{short}, {kind}: bytes / llama-quantize's", ours.nbytes / theirs.nbytes, most=1.001)
    if options.plot:
        plot(results, options.plot)
    card.finish()


if __name__ == "__main__":
    main()
