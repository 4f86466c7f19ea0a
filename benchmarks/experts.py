"""Mixtures of experts that are mostly on disk, with the page cache bypassed."""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from statistics import median

from harness import GRANITE, MIB, Scorecard, python

QWEN_LIMIT_BYTES = 4096 * MIB
WARM_TOKENS, TIMED_TOKENS = 48, 96


def busy_seconds(path: Path) -> float:
    """How long the disk that holds `path` has had requests in flight."""
    device = path.stat().st_dev
    return int(Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat").read_text().split()[9]) / 1000


def forget(*files: Path) -> None:
    """Drops them from the page cache."""
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def decode(folder: Path, limit_bytes: int, prompt: list[int]) -> dict[str, object]:
    """In a process of its own. The first tokens fill the expert cache, and are not timed."""
    import torch

    import snugfit
    from snugfit.weights.install import matrices_of

    model = snugfit.load(folder, memory=limit_bytes, context=512, page_cache=False, device="cpu")
    forget(*folder.glob("*.safetensors"))
    cache = next((matrix.cached.cache for matrix in matrices_of(model) if matrix.cached), None)
    marks = []

    def mark(*_: object, **__: object) -> bool:
        marks.append(
            {"seconds": time.perf_counter(), "busy": busy_seconds(folder), **(cache.counts() if cache else {})}
        )
        return False

    ids, tokens = torch.tensor([prompt]), WARM_TOKENS + TIMED_TOKENS
    options = {"do_sample": False, "eos_token_id": None, "attention_mask": torch.ones_like(ids)}
    output = model.generate(ids, max_new_tokens=tokens, stopping_criteria=[mark], **options)
    plan, spent = model.snugfit_plan, {key: value - marks[WARM_TOKENS - 1][key] for key, value in marks[-1].items()}
    stacks = sum(param.nbytes for param in plan.anatomy.matrices if param.experts)
    away = sum(plan.away(p, p.nbytes) for p in plan.anatomy.matrices if p.experts and p.name in plan.streamed)
    facts = {"planned": plan.peak_bytes, "forecast": plan.tokens_per_second, "away": away / stacks}
    return spent | facts | {"tokens": output[0, len(prompt) :].tolist()}


def measure(label: str, folder: Path, limit_bytes: int, prompt: list[int], card: Scorecard) -> dict[str, float]:
    run = python(__file__, "--decode", folder, limit_bytes, *prompt)
    found = run.result | {"peak": run.peak_bytes}
    found["speed"], found["busy"] = TIMED_TOKENS / found["seconds"], found["busy"] / found["seconds"]
    reads = (
        f"{found['hits'] / (found['hits'] + found['misses']):.0%}",
        f"{found['read_bytes'] / found['seconds'] / 1e9:.2f}",
    )
    sizes = (f"{found[key] / MIB:.0f}" for key in ("peak", "planned"))
    speeds = f"{found['speed']:.2f}", f"{found['forecast']:.2f}"
    card.row(label, f"{found['away']:.0%}", *speeds, *reads, f"{found['busy']:.0%}", *sizes)
    card.target(f"{label}: peak / plan", found["peak"] / found["planned"], most=1)
    return found  # type: ignore[no-any-return]


def qwen(folder: Path, method: str, card: Scorecard) -> None:
    stored = folder / "Qwen3-30B-A3B-replay"
    python(Path(__file__).with_name("replay.py"), stored, method)
    found = measure("Qwen3-30B-A3B in 4 GiB", stored, QWEN_LIMIT_BYTES, [0], card)
    assert found["tokens"] == list(range(1, 1 + WARM_TOKENS + TIMED_TOKENS)), "the model did not follow its script"
    card.target("Qwen3-30B-A3B in 4 GiB: the disk is busy", found["busy"], least=0.85)


def granite(folder: Path, method: str, rounds: int, card: Scorecard) -> None:
    case = python(__file__, "--prepare", folder, method).result
    stored, limit, prompt = Path(case["stored"]), case["limit"], case["prompt"]
    ours = [measure("Granite, half of its experts", stored, limit, prompt, card) for _ in range(rounds)]
    card.target(
        "Granite: answers that are the resident run's", median(f["tokens"] == case["tokens"] for f in ours), least=1
    )


def prepare(folder: Path, method: str) -> dict[str, object]:
    """Quantizes Granite, and finds the limit that leaves half of its experts on disk."""
    import torch
    from transformers import AutoTokenizer

    import snugfit

    stored = snugfit.quantize(GRANITE, folder / f"Granite-{method}", bits=4, method=method, device="cpu").path
    messages = [{"role": "user", "content": "Tell me a long story about a lighthouse."}]
    inputs = AutoTokenizer.from_pretrained(GRANITE).apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    plan = snugfit.plan(stored, context=512, device="cpu")
    limit = plan.peak_bytes - sum(param.nbytes for param in plan.anatomy.matrices if param.experts) // 2
    with torch.inference_mode():
        model, prompt = snugfit.load(stored, context=512, device="cpu"), inputs["input_ids"][0].tolist()
        output = model.generate(**inputs, max_new_tokens=WARM_TOKENS + TIMED_TOKENS, do_sample=False, eos_token_id=None)
    return {"stored": str(stored), "limit": limit, "prompt": prompt, "tokens": output[0, len(prompt) :].tolist()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("qwen", "granite"))
    parser.add_argument("--keep", type=Path, help="a folder to keep the models in (18 GB), for the next run")
    parser.add_argument("--method", default="default", help="to quantize the Granite mixture with")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--decode", nargs="+", help=argparse.SUPPRESS)
    parser.add_argument("--prepare", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.decode:
        folder, limit, *prompt = options.decode
        return print(json.dumps(decode(Path(folder), int(limit), [*map(int, prompt)])))
    if options.prepare:
        return print(json.dumps(prepare(Path(options.prepare[0]), options.prepare[1])))
    card = Scorecard()
    card.header(
        "Decode", "Experts on disk", "Tokens/s", "Forecast", "Hits", "Read, GB/s", "Disk busy", "Peak, MiB", "Planned"
    )
    with tempfile.TemporaryDirectory(dir=Path(__file__).parent) as scratch:
        if options.only != "qwen":
            granite(options.keep or Path(scratch), options.method, options.rounds, card)
        if options.only != "granite":
            qwen(options.keep or Path(scratch), options.method, card)
    return card.finish()


if __name__ == "__main__":
    main()
