"""Quantizes a module that is already in memory, in place."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.kernels.cpu.quantizing import round_stage
from snugfit.offload.device_loader import DeviceLoader
from snugfit.planner.bit_allocation import widths_by_role
from snugfit.quant.solver import Solver
from snugfit.quant.statistics import Statistics, take_sample
from snugfit.quantizing.report import Report
from snugfit.spec.anatomy import Param
from snugfit.spec.errors import InputError
from snugfit.spec.progress import Progress
from snugfit.spec.scheme import ITEM_BYTES
from snugfit.spec.settings import Recipe
from snugfit.weights.install import aliases, install, refuse_saving, weight_tensor
from snugfit.weights.matrix import Matrix, ResidentMatrix
from snugfit.weights.roles import classify
from snugfit.weights.weight_tensor import WeightTensor

TILE_WEIGHTS = 2**22  # unpacked at a time on an accelerator

Calibrate = Callable[[Any], object]  # runs typical inputs through the module


def quantize_in_place(
    module: nn.Module, bits: int, recipe: Recipe, device: torch.device, calibrate: Calibrate | None, progress: Progress
) -> Report:
    if recipe.method == "best" and calibrate is None:
        raise InputError("The best method needs calibrate, a function that runs typical inputs through the module.")
    names = aliases(module)
    widths = widths_by_role(params := _describe(module, names), bits, recipe)
    params = [replace(p, scheme=recipe.scheme(widths[p.name])) if p.is_matrix else p for p in params]
    matrices = [param for param in params if param.scheme]
    _check(module, matrices)
    seen = _observe(module, matrices, names, recipe, calibrate) if calibrate and recipe.calibrated else {}
    if any(param.experts for param in matrices) and hasattr(module, "set_experts_implementation"):
        module.set_experts_implementation("eager")  # type: ignore[operator]  # one expert at a time, packed
    refuse_saving(module)
    errors = {}
    with progress.task("Quantizing", len(matrices)) as advance, torch.no_grad():
        for param in matrices:
            weight = module.get_parameter(param.name)
            solver = Solver(param, recipe.method, device, round_stage=round_stage)
            parts = _solve(param, weight, solver, seen.pop(param.name, None))
            install(
                module,
                names[param.name],
                weight_tensor(_on_same_device(ResidentMatrix(param, parts), weight), weight.device),
            )
            errors[param.name] = solver.error
            advance(1)
    return Report(tuple(params), errors)


def _describe(module: nn.Module, names: dict[str, list[str]]) -> list[Param]:
    """An arbitrary module cannot be traced, so roles come from layers' classes. A wrong one only costs speed."""
    params, uses = [], {}
    for name, tensor in module.named_parameters():
        dtype = str(tensor.dtype).removeprefix("torch.")
        if isinstance(tensor, WeightTensor):
            raise InputError(f"{name} is quantized already.")
        if dtype in ITEM_BYTES:
            params.append(Param(name, tuple(tensor.shape), dtype, name.rsplit(".", 2)[0]))
            if found := {use for alias in names.get(name, ()) if (use := _use(module, alias, tensor))}:
                uses[name] = found
    head = getattr(getattr(module, "get_output_embeddings", lambda: None)(), "weight", None)
    head_name = next((name for name, tensor in module.named_parameters() if tensor is head), None)
    largest = max((param.rows for param in params if "lookup" in uses.get(param.name, ())), default=0)
    return [
        param
        if param.name in uses or len(param.shape) < 2
        else replace(param, reason="not a linear layer or an embedding")
        for param in classify(params, uses, head_name, largest)
    ]


def _use(module: nn.Module, name: str, tensor: Tensor) -> str | None:
    path, _, leaf = name.rpartition(".")
    owner = module.get_submodule(path)
    if isinstance(owner, nn.Linear | nn.MultiheadAttention) and leaf.endswith("weight"):
        return "multiply"
    if isinstance(owner, nn.Embedding) and owner.max_norm is None:
        return "lookup"
    if type(owner).__name__ == "Conv1D" and leaf == "weight":  # transformers' linear layer of [in, out]
        return "reversed"
    if tensor.dim() == 3 and type(owner).__name__.endswith("Experts"):
        return "reversed" if getattr(owner, "is_transposed", False) else "multiply"
    return None


def _check(module: nn.Module, matrices: list[Param]) -> None:
    """Runs before anything changes, so that a failure leaves the module as it was."""
    if not matrices:
        raise InputError(f"This {type(module).__name__} has no linear layer or embedding large enough to quantize.")
    for param in matrices:
        weight = module.get_parameter(param.name).detach()
        if weight.is_meta:
            raise InputError(f"{param.name} is on the meta device, so it has no values to quantize.")
        if not all(bound.isfinite() for bound in weight.aminmax()):
            raise InputError(f"{param.name} holds NaN or infinity.")


def _observe(
    module: nn.Module, matrices: list[Param], names: dict[str, list[str]], recipe: Recipe, calibrate: Calibrate
) -> dict[str, Statistics]:
    def record(param: Param, owner: nn.Module, args: tuple[Any, ...]) -> None:
        if args and isinstance(args[0], Tensor) and args[0].is_floating_point() and args[0].shape[-1] == param.cols:
            keep = _in_memory if recipe.method == "best" else None
            seen[param.name].add(take_sample(args[0], param.sketch_rank, keep))

    seen = {param.name: Statistics(param.cols, param.sketch_rank) for param in matrices if not param.experts}
    with ExitStack() as hooks, torch.no_grad():
        for param in matrices:
            for path, _, leaf in (name.rpartition(".") for name in names[param.name]):
                if leaf == "weight" and not param.experts:
                    hooks.enter_context(module.get_submodule(path).register_forward_pre_hook(partial(record, param)))
        calibrate(module)
    if broken := [name for name, statistics in seen.items() if not statistics.finite]:
        raise InputError(f"The inputs of {broken[0]} were not finite during calibration.")
    return seen


def _in_memory(inputs: Tensor) -> Callable[[], Tensor]:
    return lambda: inputs


def _solve(param: Param, weight: Tensor, solver: Solver, statistics: Statistics | None) -> dict[str, Tensor]:
    pieces = defaultdict(list)
    oriented = weight.detach().mT if param.transposed else weight.detach()
    for matrix in oriented if param.experts else [oriented]:
        for part, piece in solver.solve(partial(_rows, matrix), statistics):
            pieces[part].append(piece)
    return {part: torch.cat(pieces[part]).view(layout.shape) for part, layout in param.layouts().items()}


def _on_same_device(matrix: ResidentMatrix, weight: Tensor) -> Matrix:
    """The packed matrix on the dense one's device."""
    if weight.is_cpu:
        return matrix
    loader, param = DeviceLoader(weight.device, TILE_WEIGHTS), matrix.param
    buffer = loader.allocate(param.device_bytes())
    return loader.resident(param, lambda expert, start, stop: matrix.weight(expert).slab(start, stop), buffer)


def _rows(matrix: Tensor, start: int, stop: int) -> Tensor:
    return matrix[start:stop]
