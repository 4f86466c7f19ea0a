"""Runs jobs on real processes under torchrun, many to one start, since starting takes longer than they do."""

import json
import os
import subprocess
import sys
import warnings
from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import psutil
import torch
from checks import engine_logits
from tiny import token_ids

import snugfit
from snugfit.distributed import stages
from snugfit.engine.load import engine_parts
from snugfit.kernels.cpu import native
from snugfit.runners.step import Span, Step
from snugfit.training.overlapped_reduction import OverlappedReduction


def torchrun(count, *arguments, **options):
    line = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        count,
        *arguments,
    ]
    environment = os.environ | {"SIMULATED_DEVICES": str(max(count, 4))}
    return subprocess.run([*map(str, line)], capture_output=True, text=True, env=environment, timeout=600, **options)


def on_ranks(count, jobs):
    """Each job has a `verb`, a `model`, an `output` and keywords. The result of `train` is put beside its output."""
    done = torchrun(count, __file__, json.dumps(jobs, default=str))
    assert done.returncode == 0, done.stderr[-6000:]


def generated(model):
    """The logits of a prompt, and of tokens after it through the cache."""
    ids = token_ids(2, 12).to(model.device)
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(
        model.generate(ids, attention_mask=torch.ones_like(ids), eos_token_id=None, **options).logits
    ).cpu()


def continued(model):
    """The logits of a second prompt that follows decoded tokens, as in a chat."""
    (runner := engine_parts(model).core.runner).refresh()
    ids, ends = token_ids(length=40)[0].tolist(), (0, 3, 4, 5, 40)
    steps = [Step([], [], [0], [Span(0, 0, past, ids[past:stop])]) for past, stop in pairwise(ends)]
    return [runner.execute(step)[0].cpu() for step in steps][-1]


def runner_of(model):
    """What its engine has really used."""
    used = vars(engine_parts(model).core.runner)
    return (
        "native"
        if used.get("_native")
        else "captured"
        if used.get("_decoder") and used["_decoder"]._graphs
        else "transformers"
    )


@contextmanager
def with_kernel(wanted):
    """Without it, products go through torch, which does not round their inputs."""
    with mock.patch.object(native, "INSTRUCTION_SETS", native.INSTRUCTION_SETS * wanted), warnings.catch_warnings():
        if not wanted:
            warnings.filterwarnings("ignore", ".*slower torch path")
        yield


@contextmanager
def stage_traffic():
    """The names of the sends and broadcasts, in order."""
    calls = []

    def recorded(name, call):
        return lambda *arguments, **options: calls.append(name) or call(*arguments, **options)

    wrapped = {name: recorded(name, getattr(torch.distributed, name)) for name in ("send", "broadcast")}
    with mock.patch.multiple(torch.distributed, **wrapped):
        yield calls


@contextmanager
def overlapped_buckets():
    """For each step, how many all-reduces had started when its backward pass ended."""
    counts, finish = [], OverlappedReduction.finish
    with mock.patch.object(OverlappedReduction, "finish", lambda own: counts.append(len(own._started)) or finish(own)):
        yield counts


def run(verb, model, output, **options):
    if verb == "load":
        with mock.patch.multiple(stages, LEAST_CPU_TOKENS=1, LEAST_DEVICE_TOKENS=1):  # the prompts are short
            loaded = snugfit.load(model, **options)
        from_generate = generated(loaded)
        with stage_traffic() as calls:
            from_engine = engine_logits(loaded, neighbours=1)
        if loaded.snugfit_plan.mesh.pp > 1 and os.environ["RANK"] == "0":
            assert calls[:3] == ["send"] * 3, calls  # it goes on while the next stage works
        found = from_generate, from_engine, continued(loaded), runner_of(loaded)
        torch.save(found, f"{output}-{os.environ['RANK']}.pt")
    elif verb == "quantize":
        snugfit.quantize(model, output, **options)
    else:
        with overlapped_buckets() as counts:
            result = snugfit.train(model, output=output, **options)
        with open(f"{output}-{os.environ['RANK']}.json", "w") as file:  # noqa: PTH123
            json.dump(result.to_dict() | {"overlapped": counts}, file)


def never(*arguments, **options):
    raise AssertionError("ranks must not exchange pickles")


if __name__ == "__main__":
    torch.distributed.distributed_c10d._object_to_tensor = never
    for job in json.loads(sys.argv[1]):
        print(job, file=sys.stderr, flush=True)
        with with_kernel(job.pop("kernel", True)):
            run(**job)
    assert {each.laddr.ip.removeprefix("::ffff:") for each in psutil.Process().net_connections()} <= {
        "127.0.0.1",
        "::1",
    }
