"""`quantize`, `export` and `quantize_module`."""

import warnings
from dataclasses import replace
from typing import TypeVar

import torch
from torch import nn

from snugfit.api.aliases import Columns, Devices, PathLike
from snugfit.backends.registry import CPU, open_devices
from snugfit.backends.survey import abilities_of, common_dtypes
from snugfit.data.examples import DataOptions
from snugfit.data.locate import open_data
from snugfit.distributed.controller import Controller
from snugfit.exporting.report import Exported
from snugfit.formats.stored.manifest import MANIFEST_FILE, read_manifest
from snugfit.hub.model_files import ModelFiles
from snugfit.io.paths import output_path
from snugfit.jobs.generated_calibration import generated
from snugfit.jobs.quantization import quantize_within, quantizing_devices
from snugfit.loading.launch import cluster_hardware, run_on_ranks
from snugfit.loading.sources import base_of_adapter, open_model
from snugfit.modeling.source import Source
from snugfit.planner.imports import forms_for
from snugfit.planner.quantize_time import QUICK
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
from snugfit.spec.progress import QUIET, Progress, check_listener
from snugfit.spec.settings import KEEP, Recipe, parse_threads, parse_width
from snugfit.spec.sizes import parse_size
from snugfit.spec.targets import FORMATS, GGUF, parse_target, parse_type
from snugfit.system.cores import restoring_threads, use_threads

ModuleT = TypeVar("ModuleT", bound=nn.Module)


@restoring_threads()
def quantize(
    model: PathLike,
    output: PathLike,
    *,
    bits: int | str | None = None,
    size: str | int | None = None,
    group_size: int | None = None,
    layout: str | None = None,
    method: str = "default",
    target: str | None = None,
    calibration: PathLike | None = None,
    adapter: PathLike | None = None,
    force_adapter: bool = False,
    columns: Columns = None,
    encoding: str | None = None,
    memory: str | int | None = None,
    device: Devices | None = "auto",
    threads: int | None = None,
    ranks: int | None = None,
    dtype: str | torch.dtype = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
    progress: Progress = QUIET,
) -> Report:
    """Writes a folder that `load` opens, at `bits` (4 if neither is given) or in `size` bytes of weights.

    `calibration` is data as `train` takes it, or "generated" for text that the model writes. An interrupted call
    continues from its last finished block when it is made again. `target` is the command's `--for`. An `adapter` is
    merged first.
    """
    check_listener(progress)
    if bits is not None and size is not None:
        raise InputError("Give either bits or a size, not both.")
    runtime = parse_target(target)
    usual = runtime.widths[0] if runtime else 4
    width = None if size is not None else parse_width(usual if bits is None else bits)
    size_bytes = None if size is None else parse_size(size)
    recipe = Recipe(method, group_size or 0, layout or Recipe.layout)
    if runtime:
        runtime.check_options(width, method, group_size, layout)
    if calibration is not None and not recipe.calibrated and size is None:
        raise InputError(f"The {method} method uses no calibration. Leave it out, or choose default or best.")
    model, fit = base_of_adapter(model, parse_options(**locals()))
    folder, names, limits = output_path(output), fit.devices, fit.limits
    reworked = method != Recipe.method or any(each is not None for each in (group_size, layout, calibration))
    if ranks is not None:
        check_count("ranks", ranks, 1, MAX_RANKS)

    def work(controller: Controller) -> Report:
        text = None if calibration is not None else built_in()
        if calibration is not None and calibration != "generated":
            text = from_data(open_data(calibration, DataOptions(columns, encoding, limits.host), progress=progress))
        devices = quantizing_devices(controller, names, limits, ranks)
        source, _ = open_model(model, fit, common_dtypes(devices))
        hardware = cluster_hardware(controller, limits, devices, source.anatomy.dtype, fit.threads)
        text = text or generated(replace(hardware, accelerators=hardware.accelerators[:1], hosts=1, ranks=None))
        if kept := _kept_form(source, bits, size is not None or runtime is not None or reworked):
            job = Job(source, QUICK, None, kept=kept)
            return quantize_within(job, text, folder, replace(hardware, accelerators=()), controller.size, controller)
        settled = recipe_for(source, runtime, recipe, group_size)
        if (folder / MANIFEST_FILE).is_file():  # the same command finds its result, wherever that was made
            settled = settled.like(read_manifest(folder).settings)
        job = Job(source, settled.on(abilities_of(devices)), text.name, width, False, size_bytes, runtime)
        count = controller.size if controller.size > 1 else ranks or max(len(devices), 1)
        return quantize_within(job, text, folder, hardware, count, controller)

    if fit.adapter is None:
        return run_on_ranks(work, names, limits, progress)
    from snugfit.exporting.merging import quantize_merged  # no other verb's limit should pay for gguf

    def merged(files: ModelFiles) -> Report:
        nonlocal model, fit
        model, fit = files, replace(fit, adapter=None, force_adapter=False, revision=None)
        return run_on_ranks(work, names, limits, progress)

    settings = [width, size_bytes, method, group_size, layout, target, calibration and str(calibration)]
    return quantize_merged(model, fit, folder, settings, merged, progress)


def _kept_form(source: Source, bits: int | str | None, reworked: bool) -> str:
    """A quantized checkpoint keeps its codes, unless another width or way to quantize it is asked for."""
    if source.imported is None or reworked:
        return ""
    return next(iter(forms_for(source.imported, KEEP if bits is None else parse_width(bits))), "")


@restoring_threads()
def export(
    model: PathLike,
    output: PathLike,
    format: str | None = None,
    *,
    type: str | None = None,
    method: str | None = None,
    adapter: PathLike | None = None,
    force_adapter: bool = False,
    target: str | None = None,
    bits: int | str | None = None,
    base_bits: int | str | None = "auto",
    memory: str | int | None = None,
    threads: int | None = None,
    dtype: str | torch.dtype = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
    progress: Progress = QUIET,
) -> Exported:
    """Writes the model as `hf`, `gguf` or `compressed-tensors`, within `memory`, with any `adapter` merged.

    The result's `changes` say what was not written exactly, and what that cost. Each of those and of its `notes`
    is also a warning. `target` is the command's `--for`. `type` is one of llama.cpp's, such as Q4_K_M, which `method`
    solves. With that, or an `output` that ends in .gguf, `format` may be left out.
    """
    from snugfit.exporting.export import export_within, open_job  # no other verb's limit should pay for gguf

    check_listener(progress)
    if type is not None and target is not None:
        raise InputError("Give either --type or --for, not both.")
    if format is None and type is None and not str(output).lower().endswith(".gguf"):
        raise InputError(f"Give --format: {', '.join(FORMATS)}.")
    check_choice("format", format := GGUF if format is None else format, FORMATS)
    width, bits = None if bits is None else parse_width(bits), base_bits
    path, fit = output_path(output, format == GGUF), parse_options(**locals() | {"method": None})
    job = open_job(model, format, parse_type(type) or parse_target(target), width, method, fit)
    result = export_within(job, format, path, fit, progress)
    for message in (*map(str, result.changes), *result.notes):
        warnings.warn(message, ResultWarning, stacklevel=3)
    return result


@restoring_threads()
def quantize_module(
    module: ModuleT,
    bits: int = 4,
    device: str | torch.device | None = None,
    *,
    method: str = "default",
    group_size: int = Recipe.group_size,
    layout: str = Recipe.layout,
    calibrate: Calibrate | None = None,
    threads: int | None = None,
    progress: Progress = QUIET,
) -> ModuleT:
    """Quantizes the linear layers, experts and embeddings of any module in place, one at a time on `device`.

    Each packed weight goes back to where its dense one was. `calibrate(module)`, if given, should run typical
    inputs through the module. Returns the module, whose `snugfit_report` says what was done.
    """
    check_listener(progress)
    if not isinstance(module, nn.Module):
        raise InputError(f"quantize_module takes an nn.Module, not a {type(module).__name__}.")
    width, recipe = parse_width(bits), Recipe(method, group_size, layout)
    names = parse_devices(device or CPU)
    if len(names or ()) > 1:
        raise InputError(f"Quantizing uses one device, not {', '.join(names or ())}.")
    (compute,) = open_devices(names, Limits(), most=1) or (CPU,)
    use_threads(parse_threads(threads))
    devices = (compute, *(tensor.device for tensor in module.parameters() if not tensor.is_meta))
    recipe = recipe.on(abilities_of([device for device in devices if device != CPU]))
    vars(module)["snugfit_report"] = quantize_in_place(module, width, recipe, compute, calibrate, progress)
    return module
