"""The parts of accelerator.py. Each prints its figures as JSON.

python benchmarks/accelerator_parts.py PART WORK DEVICE SMALL
"""

import json
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from decode import Clock
from shapes import LLAMA_8B, SHAPES, Shape
from synthetic import write_stored
from transformers import AutoModelForCausalLM, PreTrainedConfig

import snugfit
from snugfit.backends.registry import backend_for
from snugfit.backends.survey import measured_peaks
from snugfit.io.spill import Spill
from snugfit.loading.assembly import obtain_weights
from snugfit.loading.device_probe import FILLER, PROBE_BYTES, replayed_seconds
from snugfit.loading.planning import plan_here, require_fit
from snugfit.offload.device_loader import DeviceLoader
from snugfit.spec.anatomy import Param
from snugfit.spec.mesh import Degrees
from snugfit.spec.options import parse_options
from snugfit.spec.progress import QUIET
from snugfit.spec.scheme import Scheme, compact
from snugfit.spec.tuning import Schedule, Tuning
from snugfit.training.micro_batches import split_batch
from snugfit.training.step import Scale, Step, take_step
from snugfit.training.tokens import Tokens
from snugfit.training.trainer import build_trainer

QWEN = SHAPES["Qwen3-30B-A3B"]
TINY = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 64, "vocab_size": 512, "head_dim": 16}
LLAMA_PRODUCTS = {"qkv": (6144, 4096), "o": (4096, 4096), "gate and up": (28672, 4096), "down": (4096, 14336)}
SCHEMES = [*(Scheme(bits, channel_scales=True) for bits in (4, 5, 8)), compact(4)]
ROUNDS = 3

Figures = dict[str, float]


@dataclass(frozen=True)
class Bench:
    work: Path
    device: torch.device
    small: bool

    @property
    def context(self) -> int:
        return 32 if self.small else 2048

    def config(self, shape: Shape) -> PreTrainedConfig:
        return (
            replace(shape, settings={**shape.settings, **TINY}).config(1)
            if self.small
            else shape.config(shape.full_layers)
        )

    def stored(self, shape: Shape) -> Path:
        folder = self.work / f"{shape.model_type}{'-small' * self.small}"
        return write_stored(self.config(shape), folder, layout="affine")

    def dense(self) -> Any:
        with self.device:
            return AutoModelForCausalLM.from_config(self.config(LLAMA_8B), dtype=torch.bfloat16)

    def ids(self, length: int) -> torch.Tensor:
        return torch.randint(TINY["vocab_size"], (1, length))

    def seconds(self, work: Callable[[], object]) -> float:
        """The median, after a run that warms it up."""
        times = []
        for _ in range(1 + ROUNDS):
            start = time.perf_counter()
            work()
            backend_for(self.device).synchronize(self.device)
            times.append(time.perf_counter() - start)
        return median(times[1:])


def kernels(bench: Bench) -> Figures:
    """GB/s of weights, replayed over more of them than the device's cache holds."""
    loader, found = DeviceLoader(bench.device, 2**24), {}
    buffer = loader.allocate(2**16 if bench.small else 2 * PROBE_BYTES).fill_(FILLER)
    found["copy, read and written"] = (
        len(buffer) / replayed_seconds(partial(torch.Tensor.copy_, *buffer.chunk(2)), bench.device) / 1e9
    )
    for name, shape in ({"tiny": (64, 256)} if bench.small else LLAMA_PRODUCTS).items():
        for scheme in SCHEMES if name in ("down", "tiny") else SCHEMES[:1]:
            param = Param("", shape, "bfloat16", "", "linear", scheme=scheme)
            pieces = buffer.split(param.device_bytes())[:-1]
            for kernel in loader.backend.fast_kernels(bench.device):
                if not kernel.accepts(scheme, param.cols, torch.bfloat16):
                    continue
                weights = [loader.packed(kernel, scheme, *shape, torch.bfloat16, piece) for piece in pieces]
                for tokens in (1, 2, 8) if scheme == SCHEMES[0] else (1,):
                    x = torch.randn(tokens, param.cols).to(bench.device, torch.bfloat16)
                    seconds = replayed_seconds(partial(_multiply_each, x, weights), bench.device)
                    found[f"{name}, {scheme.speed_key}, {kernel.name}, {tokens}"] = (
                        len(weights) * param.nbytes / seconds / 1e9
                    )
    return found


def _multiply_each(x: torch.Tensor, weights: list[Any]) -> None:
    for weight in weights:
        weight.kernel.multiply(x, weight)


def decode(bench: Bench, shape: Shape, **options: Any) -> Figures:
    """One sequence after a short prompt. The peak is that of a prompt which fills the context."""
    model = snugfit.load(bench.stored(shape), context=bench.context, **{"device": str(bench.device)} | options)
    plan, count, rates = model.snugfit_plan, bench.context // 8, []
    greedy = partial(model.generate, do_sample=False, eos_token_id=None)
    for _ in range(1 + ROUNDS):
        greedy(bench.ids(16).to(model.device), max_new_tokens=1 + count, streamer=(clock := Clock()))
        rates.append(count / (clock.times[-1] - clock.times[1]))
    found = {"tokens/s": median(rates[1:]), "forecast": plan.tokens_per_second}
    found["GB/s of weights"] = found["tokens/s"] * sum(map(plan.anatomy.bytes_per_token, plan.anatomy.params)) / 1e9
    if not plan.accelerators:
        return found
    long = partial(greedy, bench.ids(bench.context - 2).to(model.device), max_new_tokens=2)
    found["prompt tokens/s"] = bench.context / bench.seconds(long)
    peaks = measured_peaks(plan.accelerator_peaks)
    return found | {"planned bytes": plan.devices[0].peak_bytes, "peak bytes": peaks[str(bench.device)]}


def prefill(bench: Bench) -> Figures:
    def rate(model: Any) -> float:
        ids = bench.ids(bench.context).to(bench.device)
        return bench.context / bench.seconds(partial(model.generate, ids, max_new_tokens=1, do_sample=False))

    packed = rate(snugfit.load(bench.stored(LLAMA_8B), device=str(bench.device), context=bench.context + 2))
    return {"4 bits": packed, "bfloat16": rate(bench.dense().eval())}


def training(bench: Bench) -> Figures:
    """Tokens/s of LoRA at rank 16 on every linear layer, with one example that fills the context in each step."""
    return {"QLoRA": bench.context / _qlora_seconds(bench), "PEFT": bench.context / _peft_seconds(bench)}


def _qlora_seconds(bench: Bench) -> float:
    options = {"device": str(bench.device), "context": bench.context, "batch": 1}
    planned = plan_here(bench.stored(LLAMA_8B), parse_options(**options, tuning=Tuning(), degrees=Degrees(1, 1, 1)))
    weights, plan = obtain_weights(planned.source, planned.fit, require_fit("It", planned.plan), QUIET)
    example, schedule = (
        Tokens(bench.ids(bench.context)[0], torch.ones(bench.context, dtype=torch.bool)),
        Schedule(9, None, 1e-5),
    )
    with Spill(bench.work) as state, Spill(bench.work) as inputs:
        trainer = build_trainer(planned.source, weights, plan, 0, (state, inputs), QUIET)
        step = Step(split_batch([example], plan), example.label_count, schedule, schedule.lr, 0, Scale())
        return bench.seconds(partial(take_step, trainer, step))


def _peft_seconds(bench: Bench) -> float:
    from peft import LoraConfig, get_peft_model
    from peft_peer import step

    model = get_peft_model(
        bench.dense(), LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    )
    model.gradient_checkpointing_enable({"use_reentrant": False})
    trained, ids = [p for p in model.parameters() if p.requires_grad], bench.ids(bench.context).to(bench.device)
    optimizer = torch.optim.AdamW(trained, weight_decay=0, fused=backend_for(bench.device).fuses_adamw)
    return bench.seconds(partial(step, model, optimizer, [(ids, ids)], 1e-5))


def cpu(bench: Bench) -> Figures:
    from speed import read_bandwidth

    with tempfile.TemporaryDirectory() as folder:
        return decode(bench, LLAMA_8B, device="cpu") | {"GB/s of plain reads": read_bandwidth(Path(folder))() / 1e9}


PARTS: dict[str, Callable[[Bench], Figures]] = {
    "kernels": kernels,
    "llama": partial(decode, shape=LLAMA_8B),
    "experts": partial(decode, shape=QWEN),
    "hosted": partial(decode, shape=QWEN, memory="8GB", threads=16),
    "prefill": prefill,
    "training": training,
    "cpu": cpu,
}

if __name__ == "__main__":
    part, work, device, small = sys.argv[1:]
    warnings.filterwarnings("error", ".*(slower path|slower form|runs eagerly)")  # which would be timed in its place
    Path(work).mkdir(parents=True, exist_ok=True)
    print(json.dumps(PARTS[part](Bench(Path(work), torch.device(device), small == "1"))))
