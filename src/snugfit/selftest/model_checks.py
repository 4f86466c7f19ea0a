"""Checks that run and train a tiny model, against the host in float32."""

import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from snugfit.backends.registry import CPU
from snugfit.backends.survey import common_dtypes
from snugfit.io.spill import Spill
from snugfit.kernels.verification import relative_error
from snugfit.loading.assembly import obtain_weights, prepare
from snugfit.loading.planning import plan_here, require_fit
from snugfit.modeling.skeleton import quiet
from snugfit.modeling.source import open_source
from snugfit.planner.accelerators import all_in_tier
from snugfit.quantizing.calibration import built_in
from snugfit.quantizing.job import Job
from snugfit.quantizing.pipeline import convert
from snugfit.selftest.sample_model import write_sample
from snugfit.selftest.verdict import Check, require
from snugfit.spec.mesh import Degrees
from snugfit.spec.options import parse_options
from snugfit.spec.progress import QUIET
from snugfit.spec.settings import Recipe
from snugfit.spec.tuning import Schedule, Tuning
from snugfit.training.micro_batches import split_batch
from snugfit.training.step import Scale, Step, take_step
from snugfit.training.tokens import Tokens
from snugfit.training.trainer import build_trainer

MODEL_TOLERANCE = 0.05  # of the logits' norm, after eight blocks in 16 bits; and of a loss or a gradient's norm
_TIERS = {None: "resident", "pinned": "from host memory", "hosted": "on the host", "streamed": "from disk"}


def model_checks(folder: Path, devices: Sequence[torch.device]) -> Iterator[tuple[str, str, Check]]:
    write_sample(folder / "dense")
    job = Job(open_source(folder / "dense"), Recipe("rtn"), built_in().name, 4)
    convert(job, built_in(), folder / "packed", CPU, 0, QUIET)
    expected = _generate(folder / "packed", [], "float32", None)[0]
    for group in ([], devices) if devices else ([],):
        name = f"{group[0].type} x {len(group)}" if group else str(CPU)
        for tier in (None, "pinned", "hosted", "streamed") if group else (None, "streamed"):
            yield name, f"tiny model, {_TIERS[tier]}", partial(_model, folder / "packed", group, tier, expected)
        for task, kind in (("lora", "packed"), ("full", "dense")):
            yield name, f"training step, {task}", partial(_training, folder / kind, group, task)


def _training(folder: Path, devices: Sequence[torch.device], task: str) -> str:
    """Two steps, so that the second shows the first one's update. The optimizer is offloaded."""
    expected, _ = _train(folder, [], "float32", Tuning(task, recompute=False))
    found, dtype = _train(folder, devices, "auto", Tuning(task, offload="cpu" if devices else "disk", recompute=True))
    error = float((found / expected - 1).abs().max())
    require(None if error <= MODEL_TOLERANCE else f"its loss or gradient is off by {error:.1%}")
    require(None if found[1, 0] < found[0, 0] else "its loss did not fall")
    return f"{dtype}, within {error:.1%} of the host in float32"


def _train(folder: Path, devices: Sequence[torch.device], dtype: str, tuning: Tuning) -> tuple[Tensor, str]:
    """Returns each step's loss and gradient norm, and the dtype that was used."""
    planned = plan_here(
        folder,
        parse_options(device=list(devices) or CPU, context=16, dtype=dtype, tuning=tuning, degrees=Degrees(1, 1, 1)),
    )
    weights, plan = obtain_weights(planned.source, planned.fit, require_fit(planned.source.name, planned.plan), QUIET)
    example, schedule = Tokens(torch.arange(3, 19), torch.ones(16, dtype=torch.bool)), Schedule(2, None, 2e-4)
    with Spill(folder) as state, Spill(folder) as inputs, quiet():
        trainer = build_trainer(planned.source, weights, plan, 0, (state, inputs), QUIET)
        step = Step(split_batch([[example]], plan), example.label_count, None, schedule, schedule.lr, 0, Scale())
        steps = [(-float(scores), norm) for scores, norm, *_ in (take_step(trainer, step) for _ in range(2))]
    return torch.tensor(steps), trainer.training.dtype


def _model(folder: Path, devices: Sequence[torch.device], tier: str | None, expected: Tensor) -> str:
    dtype = "bfloat16" if "bfloat16" in common_dtypes(devices) else "float16"
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "The decode step")
        logits, speed = _generate(folder, devices, dtype, tier)
    require(" ".join(str(each.message) for each in caught if "decode step" in str(each.message)))
    error = relative_error(logits, expected)
    require(None if error <= MODEL_TOLERANCE else f"its logits are off by {error:.1%}")
    return f"{dtype}, within {error:.1%} of the host in float32; {speed:.0f} tokens/s"


def _generate(folder: Path, devices: Sequence[torch.device], dtype: str, tier: str | None) -> tuple[Tensor, float]:
    """The logits of a prompt and of fixed tokens after it, and the speed. Every matrix is in `tier`, if given."""
    fit = parse_options(device=list(devices) or CPU, context=128, dtype=dtype)
    planned = plan_here(folder, fit)
    plan = require_fit(planned.source.name, planned.plan)
    plan = all_in_tier(plan, tier, slots=4) if tier else plan
    model = prepare(replace(planned, plan=plan), QUIET)().model
    ids, steps, start = torch.arange(3, 83, device=model.device)[None], 8, time.perf_counter()
    with quiet():
        result = model.generate(  # type: ignore[operator]
            ids,
            max_new_tokens=steps,
            do_sample=False,
            prefix_allowed_tokens_fn=lambda _, so_far: [len(so_far)],
            output_logits=True,
            return_dict_in_generate=True,
        )
    return torch.stack(result.logits).cpu(), steps / (time.perf_counter() - start)
