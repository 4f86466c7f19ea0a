"""The Python interface. Keywords mean what the command's options of the same name do: see docs/use.md."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import nn

from snugfit.backends.registry import CPU, open_devices
from snugfit.backends.survey import common_dtypes
from snugfit.data.examples import DataOptions
from snugfit.data.locate import open_data
from snugfit.distributed.controller import Controller
from snugfit.engine.engine import Engine
from snugfit.engine.load import load_model
from snugfit.engine.request import Reply, Request
from snugfit.exporting.report import Exported
from snugfit.io.paths import output_path, user_path
from snugfit.io.text import TextFile
from snugfit.jobs.evaluation import MAX_TEXT_BYTES, Evaluation, evaluate_text
from snugfit.jobs.generated_calibration import generated
from snugfit.jobs.quantization import quantize_within, quantizing_devices
from snugfit.loading.launch import cluster_hardware, run_on_ranks
from snugfit.loading.planning import check_weights, plan_elsewhere, plan_here, start_devices
from snugfit.loading.sources import open_model, open_other
from snugfit.modeling.quantizer import SnugfitConfig
from snugfit.modeling.skeleton import Model
from snugfit.quantizing.calibration import built_in, from_data
from snugfit.quantizing.in_place import Calibrate, quantize_in_place
from snugfit.quantizing.job import Job
from snugfit.quantizing.report import Report
from snugfit.quantizing.targets import recipe_for
from snugfit.spec.checks import check_choice, check_count
from snugfit.spec.errors import InputError, ResultWarning
from snugfit.spec.hardware import Limits, parse_devices
from snugfit.spec.mesh import MAX_RANKS
from snugfit.spec.options import parse_options
from snugfit.spec.plan import Plan
from snugfit.spec.progress import QUIET, Progress, check_listener
from snugfit.spec.settings import MAX_CONTEXT, Recipe, parse_width
from snugfit.spec.sizes import parse_size
from snugfit.spec.targets import FORMATS, GGUF, parse_target
from snugfit.spec.tuning import DEFAULT_BATCH, DEFAULT_RATES, TASKS, Patterns, Schedule, parse_tuning
from snugfit.training import run as training
from snugfit.training.datasets import open_datasets
from snugfit.training.datasets import preview as preview_examples
from snugfit.training.loop import Routine
from snugfit.training.monitor import Signals
from snugfit.training.run import Trained

__all__ = [
    "Engine",
    "Evaluation",
    "Exported",
    "Plan",
    "Reply",
    "Report",
    "Request",
    "SnugfitConfig",
    "Trained",
    "evaluate",
    "export",
    "load",
    "plan",
    "quantize",
    "quantize_module",
    "train",
]

PathLike = str | os.PathLike[str]
Devices = str | torch.device | Sequence[str | torch.device]
Columns = str | Mapping[str, str] | None
MAX_PREVIEW = 10**6
ModuleT = TypeVar("ModuleT", bound=nn.Module)


def load(
    model: PathLike,
    *,
    memory: str | int | None = None,
    bits: int | str | None = "auto",
    context: int | None = None,
    device: Devices = "auto",
    batch: int = 1,
    forward_tokens: int | None = None,
    cache_bits: int | str | None = "auto",
    page_cache: bool | None = None,
    draft: PathLike | None = None,
    lookup: bool = False,
    adapter: PathLike | None = None,
    force_adapter: bool = False,
    tp: int | None = None,
    pp: int | None = None,
    method: str | None = None,
    group_size: int | None = None,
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

    Raises DoesNotFitError, before any weights are downloaded, if no plan fits.
    """
    fit = parse_options(**locals())
    check_listener(progress)
    return load_model(model, fit, progress)


def plan(
    model: PathLike,
    *,
    memory: str | int | None = None,
    bits: int | str | None = "auto",
    context: int | None = None,
    device: Devices = "auto",
    batch: int | None = None,
    forward_tokens: int | None = None,
    cache_bits: int | str | None = "auto",
    page_cache: bool | None = None,
    draft: PathLike | None = None,
    lookup: bool = False,
    adapter: PathLike | None = None,
    force_adapter: bool = False,
    method: str | None = None,
    group_size: int | None = None,
    dtype: str | torch.dtype = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
    hardware: PathLike | None = None,
    task: str = "infer",
    rank: int = 16,
    dropout: float = 0.0,
    targets: Patterns = None,
    freeze: Patterns = None,
    offload: str = "auto",
    micro_batch: int | None = None,
    recompute: bool | None = None,
    tp: int | None = None,
    pp: int | None = None,
    dp: int | None = None,
    shard: bool | None = None,
) -> Plan:
    """What `load` would do, or `train` for a `task`, here or on `hardware`, with no weights downloaded. See `fits`."""
    check_choice("task", task, ("infer", *TASKS))
    settings = rank, None, dropout, targets, freeze, offload, micro_batch, recompute
    tuning = None if task == "infer" else parse_tuning(task, *settings)
    batch = batch if batch is not None else DEFAULT_BATCH if tuning else 1
    fit = parse_options(**locals())
    planned = plan_here(model, fit) if hardware is None else plan_elsewhere(model, fit, hardware)
    check_weights(planned.source)
    made = planned.plan
    if hardware is None or memory is not None:
        return made
    return replace(made, advice=tuple(line.replace("--memory ", "--hardware ") for line in made.advice))


def quantize(
    model: PathLike,
    output: PathLike,
    *,
    bits: int | str | None = None,
    size: str | int | None = None,
    group_size: int | None = None,
    method: str = "default",
    target: str | None = None,
    calibration: PathLike | None = None,
    columns: Columns = None,
    encoding: str | None = None,
    memory: str | int | None = None,
    device: Devices | None = "auto",
    ranks: int | None = None,
    dtype: str | torch.dtype = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
    progress: Progress = QUIET,
) -> Report:
    """Writes a folder that `load` opens, at `bits` (4 if neither is given) or in `size` bytes of weights.

    `calibration` is data as `train` takes it, or "generated" for text that the model writes. An interrupted call
    continues from its last finished block when it is made again. `target` is the command's `--for`.
    """
    check_listener(progress)
    if bits is not None and size is not None:
        raise InputError("Give either bits or a size, not both.")
    runtime = parse_target(target)
    usual = runtime.widths[0] if runtime else 4
    width = None if size is not None else parse_width(usual if bits is None else bits)
    size_bytes = None if size is None else parse_size(size)
    recipe = Recipe(method, group_size or 0)
    if runtime:
        runtime.check_options(width, method, group_size)
    if calibration is not None and not recipe.calibrated and size is None:
        raise InputError(f"The {method} method uses no calibration. Leave it out, or choose default or best.")
    fit = parse_options(**locals())
    folder, names, limits = output_path(output), fit.devices, fit.limits
    if ranks is not None:
        check_count("ranks", ranks, 1, MAX_RANKS)

    def work(controller: Controller) -> Report:
        text = None if calibration is not None else built_in()
        if calibration is not None and calibration != "generated":
            text = from_data(open_data(calibration, DataOptions(columns, encoding, limits.host), progress=progress))
        devices = quantizing_devices(controller, names, limits, ranks)
        source, _ = open_model(model, fit, common_dtypes(devices))
        hardware = cluster_hardware(controller, limits, devices, source.anatomy.dtype)
        text = text or generated(replace(hardware, accelerators=hardware.accelerators[:1], hosts=1, ranks=None))
        job = Job(source, recipe_for(source, runtime, method, group_size), text.name, width, False, size_bytes, runtime)
        count = controller.size if controller.size > 1 else ranks or max(len(devices), 1)
        return quantize_within(job, text, folder, hardware, count, controller)

    return run_on_ranks(work, names, limits, progress)


def evaluate(
    model: PathLike,
    text: PathLike,
    *,
    reference: PathLike | None = None,
    adapter: PathLike | None = None,
    force_adapter: bool = False,
    max_tokens: int | None = None,
    encoding: str | None = None,
    memory: str | int | None = None,
    bits: int | str | None = "auto",
    context: int | None = None,
    device: Devices = "auto",
    cache_bits: int | str | None = "auto",
    page_cache: bool | None = None,
    method: str | None = None,
    group_size: int | None = None,
    dtype: str | torch.dtype = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
    progress: Progress = QUIET,
) -> Evaluation:
    """Perplexity on the file `text`, in windows of `context` tokens, of the model that `load` would give.

    With a `reference`, which runs at the precision it is stored in, also the KL divergence from it.
    """
    fit = parse_options(**locals())
    check_listener(progress)
    if max_tokens is not None:
        check_count("max-tokens", max_tokens, 2, MAX_CONTEXT)
    content = TextFile(user_path(text), MAX_TEXT_BYTES, encoding)
    devices = start_devices(fit)
    source, fit = open_model(model, fit, common_dtypes(devices))
    original = None if reference is None else open_other(reference, source, fit, common_dtypes(devices))
    return evaluate_text(source, original, fit, devices, content, max_tokens, progress)


def train(
    model: PathLike,
    data: PathLike,
    output: PathLike | None = None,
    *,
    task: str = "lora",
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
    targets: Patterns = None,
    freeze: Patterns = None,
    offload: str = "auto",
    micro_batch: int | None = None,
    recompute: bool | None = None,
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
    batch: int = DEFAULT_BATCH,
    page_cache: bool | None = None,
    method: str | None = None,
    group_size: int | None = None,
    dtype: str | torch.dtype = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
    progress: Progress = QUIET,
) -> Trained:
    """Fine-tunes within `memory`, and leaves in `output` a PEFT adapter (`lora`) or a checkpoint (`full`).

    The same call goes on from the last checkpoint. Ctrl-C and SIGTERM save one before they take effect.
    With `preview` it trains nothing, and the result's `preview` has that many examples as the model would see them.
    """
    check_listener(progress)
    tuning = parse_tuning(task, rank, alpha, dropout, targets, freeze, offload, micro_batch, recompute)
    fit = parse_options(**locals())
    course = Schedule(steps, epochs, DEFAULT_RATES[task] if lr is None else lr, schedule, warmup, weight_decay, clip)
    routine = Routine(seed, save_every, eval_every)
    if eval_every is not None and eval_data is None:
        raise InputError("--eval-every needs --eval-data.")
    opening = partial(open_datasets, data, eval_data, DataOptions(columns, encoding, fit.limits.host), raw, progress)
    if preview is not None:
        check_count("preview", preview, 1, MAX_PREVIEW)
        examples, report = preview_examples(opening(), open_model(model, fit)[0], fit, preview, progress)
        return Trained(user_path(output or "."), 0, None, None, None, report, None, {}, examples)
    if output is None:
        raise InputError("Name a folder for the result with --output.")
    folder, signals = output_path(output), Signals()

    def work(controller: Controller) -> Trained:
        datasets = opening()
        devices = start_devices(fit, controller)
        source, _ = open_model(model, fit, common_dtypes(devices))
        job = training.Job(os.fspath(model), source, fit, tuning, devices, datasets, course, routine, tensorboard)
        return training.train_into(folder, job, controller, signals)

    with signals, torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        return run_on_ranks(work, fit.devices, fit.limits, progress, following=signals.follow)


def export(
    model: PathLike,
    output: PathLike,
    format: str,
    *,
    adapter: PathLike | None = None,
    force_adapter: bool = False,
    target: str | None = None,
    bits: int | str | None = None,
    base_bits: int | str | None = "auto",
    memory: str | int | None = None,
    dtype: str | torch.dtype = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
    progress: Progress = QUIET,
) -> Exported:
    """Writes the model as `hf`, `gguf` or `compressed-tensors`, within `memory`, with any `adapter` merged.

    The result's `changes` say what was not written exactly, and what that cost. Each of those and of its `notes`
    is also a warning. `target` is the command's `--for`.
    """
    from snugfit.exporting.export import export_within, open_job  # no other verb's limit should pay for gguf

    check_listener(progress)
    check_choice("format", format, FORMATS)
    width, bits = None if bits is None else parse_width(bits), base_bits
    path, fit = output_path(output, format == GGUF), parse_options(**locals())
    job = open_job(model, format, parse_target(target), width, fit)
    result = export_within(job, format, path, fit.limits, progress)
    for message in (*map(str, result.changes), *result.notes):
        warnings.warn(message, ResultWarning, stacklevel=2)
    return result


def quantize_module(
    module: ModuleT,
    bits: int = 4,
    device: str | torch.device | None = None,
    *,
    method: str = "default",
    group_size: int = Recipe.group_size,
    calibrate: Calibrate | None = None,
    progress: Progress = QUIET,
) -> ModuleT:
    """Quantizes the linear layers, experts and embeddings of any module in place, one at a time on `device`.

    Each packed weight goes back to where its dense one was. `calibrate(module)`, if given, should run typical
    inputs through the module. Returns the module, whose `snugfit_report` says what was done.
    """
    check_listener(progress)
    if not isinstance(module, nn.Module):
        raise InputError(f"quantize_module takes an nn.Module, not a {type(module).__name__}.")
    width, recipe = parse_width(bits), Recipe(method, group_size)
    names = parse_devices(device or CPU)
    if len(names or ()) > 1:
        raise InputError(f"Quantizing uses one device, not {', '.join(names or ())}.")
    (compute,) = open_devices(names, Limits(), most=1) or (CPU,)
    vars(module)["snugfit_report"] = quantize_in_place(module, width, recipe, compute, calibrate, progress)
    return module
