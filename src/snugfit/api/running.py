"""`load` and `plan`."""

from dataclasses import replace

import torch

from snugfit.api.aliases import Devices, PathLike
from snugfit.engine.load import load_model
from snugfit.loading.outlook import alternatives, first_run
from snugfit.loading.planning import check_weights, plan_elsewhere, plan_here
from snugfit.modeling.skeleton import Model
from snugfit.spec.checks import check_choice
from snugfit.spec.options import parse_options
from snugfit.spec.plan import Plan
from snugfit.spec.progress import QUIET, Progress, check_listener
from snugfit.spec.tuning import DEFAULT_BATCH, TASKS, Patterns, parse_tuning
from snugfit.system.cores import restoring_threads


def load(
    model: PathLike,
    *,
    memory: str | int | None = None,
    bits: int | str | None = "auto",
    context: int | None = None,
    device: Devices = "auto",
    threads: int | None = None,
    batch: int = 1,
    forward_tokens: int | None = None,
    cache_bits: int | str | None = "auto",
    page_cache: bool | None = None,
    draft: PathLike | None = None,
    lookup: bool = False,
    vision: bool | None = None,
    adapter: PathLike | None = None,
    force_adapter: bool = False,
    tp: int | None = None,
    pp: int | None = None,
    method: str | None = None,
    group_size: int | None = None,
    layout: str | None = None,
    dtype: str | torch.dtype = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
    progress: Progress = QUIET,
) -> Model:
    """A transformers model that keeps every device within `memory`. Its plan is `model.snugfit_plan`.

    The plan covers `generate` on `batch` sequences of up to `context` tokens. To call the model itself on long
    inputs and get all their logits, name their length as `forward_tokens`. With a `draft` model or `lookup`,
    `generate` uses speculative decoding, and its output's distribution stays the same.

    With `tp` or `pp`, every rank that torchrun started calls this, and then uses its model with the same inputs and
    the same seed.

    `threads` sets torch's thread count, which stays for the whole process.

    Raises DoesNotFitError, before any weights are downloaded, if no plan fits.
    """
    fit = parse_options(**locals())
    check_listener(progress)
    return load_model(model, fit, progress)


@restoring_threads()
def plan(
    model: PathLike,
    *,
    memory: str | int | None = None,
    bits: int | str | None = "auto",
    context: int | None = None,
    device: Devices = "auto",
    threads: int | None = None,
    batch: int | None = None,
    forward_tokens: int | None = None,
    cache_bits: int | str | None = "auto",
    page_cache: bool | None = None,
    draft: PathLike | None = None,
    lookup: bool = False,
    vision: bool | None = None,
    adapter: PathLike | None = None,
    force_adapter: bool = False,
    method: str | None = None,
    group_size: int | None = None,
    layout: str | None = None,
    dtype: str | torch.dtype = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
    hardware: PathLike | None = None,
    compare: bool = False,
    task: str = "infer",
    rank: int = 16,
    dropout: float = 0.0,
    targets: Patterns = None,
    freeze: Patterns = None,
    offload: str = "auto",
    micro_batch: int | None = None,
    recompute: bool | None = None,
    objective: str = "auto",
    pack: bool | None = None,
    dora: bool = False,
    tp: int | None = None,
    pp: int | None = None,
    dp: int | None = None,
    shard: bool | None = None,
) -> Plan:
    """What `load` would do, or `train` for a `task`, here or on `hardware`, with no weights downloaded. See `fits`.

    With `compare`, its `choices` has the plan at each width.

    With several accelerators it may choose tensor parallelism, as `snugfit run` does. `load` starts no ranks, so its
    plan is then the one for `tp=1, pp=1, dp=1`.
    """
    check_choice("task", task, ("infer", *TASKS))
    settings = rank, None, dropout, targets, freeze, offload, micro_batch, recompute, objective, pack, dora
    tuning = None if task == "infer" else parse_tuning(task, *settings)
    batch = batch if batch is not None else DEFAULT_BATCH if tuning else 1
    fit = parse_options(**locals())
    fit = replace(fit, starts_ranks=True)
    planned = plan_here(model, fit) if hardware is None else plan_elsewhere(model, fit, hardware)
    check_weights(planned.source)
    made = replace(planned.plan, first_run=first_run(planned, here=hardware is None))
    made = replace(made, choices=alternatives(planned, here=hardware is None)) if compare else made
    if hardware is None or memory is not None:
        return made
    return replace(made, advice=tuple(line.replace("--memory ", "--hardware ") for line in made.advice))
