"""`train`."""

import os
from dataclasses import replace
from functools import partial

import torch

from snugfit.api.aliases import Columns, Devices, PathLike
from snugfit.backends.survey import common_dtypes
from snugfit.data.examples import DataOptions
from snugfit.distributed.controller import Controller
from snugfit.formats.peft.base_model import read_base
from snugfit.io.paths import output_path, user_path
from snugfit.loading.launch import run_on_ranks
from snugfit.loading.planning import start_devices
from snugfit.loading.sources import open_model
from snugfit.spec.checks import check_count, check_number
from snugfit.spec.errors import InputError
from snugfit.spec.options import parse_options
from snugfit.spec.progress import QUIET, Progress, check_listener
from snugfit.spec.tuning import DEFAULT_BATCH, DEFAULT_BETA, DEFAULT_RATES, Patterns, Schedule, parse_tuning
from snugfit.system.cores import restoring_threads
from snugfit.training import run as training
from snugfit.training.datasets import open_datasets
from snugfit.training.datasets import preview as preview_examples
from snugfit.training.job import Job
from snugfit.training.loop import Routine
from snugfit.training.monitor import Signals
from snugfit.training.run import Trained

MAX_PREVIEW = 10**6


@restoring_threads()
def train(
    model: PathLike,
    data: PathLike,
    output: PathLike | None = None,
    *,
    task: str = "lora",
    objective: str = "auto",
    beta: float | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    lr: float | None = None,
    schedule: str = "cosine",
    warmup: float = 0.03,
    weight_decay: float = 0.0,
    clip: float = 1.0,
    rank: int = 16,
    alpha: float | None = None,
    dropout: float = 0.0,
    dora: bool = False,
    router_loss: float = 0.0,
    adapter: PathLike | None = None,
    force_adapter: bool = False,
    targets: Patterns = None,
    freeze: Patterns = None,
    offload: str = "auto",
    micro_batch: int | None = None,
    recompute: bool | None = None,
    pack: bool | None = None,
    tp: int | None = None,
    pp: int | None = None,
    dp: int | None = None,
    shard: bool | None = None,
    seed: int = 0,
    save_every: int | None = None,
    eval_data: PathLike | None = None,
    eval_every: int | None = None,
    columns: Columns = None,
    encoding: str | None = None,
    raw: bool = False,
    tensorboard: bool = False,
    preview: int | None = None,
    memory: str | int | None = None,
    bits: int | str | None = "auto",
    context: int | None = None,
    device: Devices = "auto",
    threads: int | None = None,
    batch: int = DEFAULT_BATCH,
    page_cache: bool | None = None,
    method: str | None = None,
    group_size: int | None = None,
    layout: str | None = None,
    dtype: str | torch.dtype = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
    progress: Progress = QUIET,
) -> Trained:
    """Fine-tunes within `memory`, and leaves in `output` a PEFT adapter (`lora`) or a checkpoint (`full`).

    The data's shape picks the `objective`. Without `steps` or `epochs`, its size picks the length and the rate.
    The same call goes on from the last checkpoint. Ctrl-C and SIGTERM save one before they take effect.
    With `preview` it trains nothing, and the result's `preview` has that many examples as the model would see them.
    """
    check_listener(progress)
    tuning = parse_tuning(
        task, rank, alpha, dropout, targets, freeze, offload, micro_batch, recompute, objective, pack, dora
    )
    tuning = replace(tuning, router_loss=router_loss)
    fit = parse_options(**locals())
    course = Schedule(steps, epochs, DEFAULT_RATES[task] if lr is None else lr, schedule, warmup, weight_decay, clip)
    routine = Routine(seed, save_every, eval_every)
    if eval_every is not None and eval_data is None:
        raise InputError("--eval-every needs --eval-data.")
    if beta is not None:
        check_number("beta", beta, 1e-6, 1e3)
    reading = DataOptions(columns, encoding, fit.limits.host, objective=objective)
    opening = partial(open_datasets, data, eval_data, reading, raw, progress)
    if preview is not None:
        check_count("preview", preview, 1, MAX_PREVIEW)
        examples, report = preview_examples(opening(), *open_model(model, fit), preview, progress)
        return Trained(user_path(output or "."), 0, None, None, None, report, None, {}, examples)
    if output is None:
        raise InputError("Name a folder for the result with --output.")
    folder, signals = output_path(output), Signals()

    def work(controller: Controller) -> Trained:
        datasets = opening()
        own = replace(tuning, objective=datasets.train.objective)
        if own.objective == "sft" and beta is not None:
            raise InputError(f"--beta is for preferences, and {datasets.train.name} is learned as plain answers.")
        devices = start_devices(fit, controller)
        source, settled = open_model(model, replace(fit, tuning=own), common_dtypes(devices))
        assert settled.tuning is not None
        name = os.fspath(model) if settled.adapter == fit.adapter else read_base(user_path(model)).name or source.name
        more = tensorboard, None if own.objective == "sft" else beta or DEFAULT_BETA, lr is not None
        job = Job(name, source, settled, settled.tuning, devices, datasets, course, routine, *more)
        return training.train_into(folder, job, controller, signals)

    with signals, torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        return run_on_ranks(work, fit.devices, fit.limits, progress, following=signals.follow)
