"""Jobs for a mesh, and how each is compared with one process."""

import json
from functools import cache

import torch
from checks import engine_logits, relative_error
from preferences import write_rows
from ranks import continued, generated, with_kernel
from tuning import PAIRS, SETTINGS, check_figures, metrics, train, weights, write_pairs

import snugfit

MESHES = {"tp": {"tp": 2}, "pp": {"pp": 2}, "dp": {"dp": 2, "shard": False}, "shard": {"dp": 2, "shard": True}}
OPTIONS = SETTINGS | {"steps": 3, "rank": 4}


def training_job(model, data, output, **options):
    job = {"verb": "train", "model": model, "data": data, "eval_data": _held_out(data), "output": output}
    return job | OPTIONS | options


def _held_out(data):
    if data.stem != "pairs":
        rows = map(json.loads, data.read_text().splitlines())
        return write_rows(data.with_stem(f"{data.stem}-held-out"), [*rows], "?")
    return write_pairs(data.with_name("held-out.jsonl"), [(f"{asked}?", answer) for asked, answer in PAIRS])


@cache
def _alone(model, data, output, task, device, steps, kind):
    options = OPTIONS | dict(kind) | {"task": task, "device": device, "steps": steps, "tp": 1, "pp": 1, "dp": 1}
    train(model, data, start := output.with_name(f"{output.name}-start"), **options | {"steps": 1, "lr": 1e-12})
    return train(model, data, output, eval_data=_held_out(data), **options), weights(start)


def check_training(job, tolerance=1e-4, device="cpu"):
    """Losses, gradient norms and updated weights. Returns the job's result."""
    output, task = job["output"], job.get("task", "lora")
    kernel, steps = job.get("kernel", True), job["steps"] or OPTIONS["steps"]
    kind = tuple((key, job[key]) for key in ("targets", "dora", "objective", "router_loss") if key in job)
    reference = output.with_name(f"alone-{job['model'].name}-{task}-{kernel}-{kind}")
    with with_kernel(kernel):
        alone, start = _alone(job["model"], job["data"], reference, task, device, steps, kind)
    result = json.loads(output.with_name(f"{output.name}-1.json").read_text())
    check_figures(output, [(line["loss"], line["grad_norm"]) for line in metrics(reference)], tolerance)
    for found, expected in zip(metrics(output), metrics(reference), strict=True) if "router_loss" in job else ():
        torch.testing.assert_close(found["router_loss"], expected["router_loss"], rtol=tolerance, atol=0)
    torch.testing.assert_close(result["eval_loss"], alone.eval_loss, rtol=tolerance, atol=0)
    assert relative_error(weights(output) - start, weights(reference) - start) < 100 * tolerance
    listed = [sorted(path.name for path in folder.iterdir()) for folder in (output, reference)]
    assert listed[0] == listed[1]
    return result


def check_logits(job, count, tolerance=1e-4):
    """Every rank has them. Returns the name of the engine's runner."""
    options = {key: value for key, value in job.items() if key not in ("verb", "model", "output", "tp", "pp")}
    alone = snugfit.load(job["model"], **options)
    expected = generated(alone), engine_logits(alone, neighbours=1), continued(alone)
    for rank in range(count):
        *found, runner = torch.load(f"{job['output']}-{rank}.pt")
        assert max(map(relative_error, found, expected)) < tolerance
    return runner
