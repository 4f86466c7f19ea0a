"""Gives a loaded model its native programs: the whole model's, and fused ones for transformers' forward."""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn

from snugfit.backends.registry import backend_for
from snugfit.kernels.cpu.program import Workspace
from snugfit.kernels.dispatch import vector_kernel
from snugfit.kernels.layers import Layers
from snugfit.kernels.verification import random_inputs
from snugfit.modeling.block_spec import block_spec, expert_specs, model_spec
from snugfit.modeling.skeleton import Model, find_blocks
from snugfit.runners.device_experts import DeviceExperts
from snugfit.runners.fused import Fused, FusedBlock, FusedExperts, FusedNorm
from snugfit.runners.native_model import NativeModel
from snugfit.runners.trial import TOKENS, fault_of, try_block, try_experts, try_grouped, try_outer
from snugfit.spec.blocks import Attention, BlockSpec, ModelSpec
from snugfit.spec.plan import Plan

TRIAL_STRIDE = 7  # between the positions of a trial's tokens, so that the rotation shows


@dataclass
class Compiled:
    space: Workspace = field(default_factory=Workspace)
    expert_space: Workspace = field(default_factory=Workspace)  # experts may run in the middle of a block's program
    native: NativeModel | None = None
    blocks: list[FusedBlock] = field(default_factory=list)

    def trim(self) -> None:
        self.space.trim()
        self.expert_space.trim()


class _Trials:
    """Each kind of part is tried once."""

    def __init__(self) -> None:
        self._faults: dict[object, str | None] = {}

    def passes(self, module: nn.Module, spec: Hashable, trial: Callable[[], str | None]) -> bool:
        if (key := (type(module), spec)) not in self._faults and self._faults.setdefault(key, fault_of(trial)):
            warnings.warn(
                f"The native form of {type(module).__name__} failed its trial, so a slower path takes its place: "
                f"{self._faults[key]}.",
                stacklevel=1,
            )
        return not self._faults[key]


def compile_model(model: Model, plan: Plan) -> Compiled:
    """On the host an unquantized model gets no fused modules, so a direct call computes what transformers does."""
    compiled, trials, kernel = Compiled(), _Trials(), vector_kernel()
    if plan.accelerators:
        _group_experts(model, plan, trials)
    if not (kernel and (plan.native or plan.compiled)):
        return compiled
    whole = model_spec(model)
    native = NativeModel(model, whole, kernel) if isinstance(whole, ModelSpec) else None
    fused: list[Fused] = []
    sound = True
    for layer, block in enumerate(find_blocks(model).values()):
        if "forward" in vars(block):  # another stage has it
            continue
        spec = block_spec(block)
        if spec and (native or spec.fusable):
            tried = trials.passes(block, spec, partial(_try_block, block, spec, native, layer, kernel))
            fused += [FusedBlock(block, spec, kernel, compiled.space)] if tried and spec.fusable else []
            sound &= tried
        for found in expert_specs(block) if plan.compiled else ():
            module, experts = block.get_submodule(found.path), replace(found, path="")
            if trials.passes(module, experts, partial(try_experts, module, experts, kernel)):
                fused.append(FusedExperts(module, experts, kernel, compiled.expert_space))
    dtype = getattr(torch, plan.anatomy.dtype)
    if native and plan.native and sound and trials.passes(model, None, partial(try_outer, native, dtype)):
        compiled.native = native
        fused.append(FusedNorm(model.get_submodule(native.spec.norm.path), native.spec.norm, kernel, compiled.space))
    for each in fused if plan.compiled else ():
        vars(each.module)["forward"] = each.forward
        compiled.blocks += [each] if isinstance(each, FusedBlock) else []
    return compiled


def _group_experts(model: Model, plan: Plan, trials: _Trials) -> None:
    for name, device_name in plan.block_devices.items():
        block, device, dtype = model.get_submodule(name), torch.device(device_name), getattr(torch, plan.anatomy.dtype)
        for spec in expert_specs(block):
            for layers in (*backend_for(device).fast_layers(), Layers()):
                experts = DeviceExperts(module := block.get_submodule(spec.path), spec, layers, plan)
                if trials.passes(module, (spec, layers.name), partial(try_grouped, experts, spec, dtype, device)):
                    vars(module)["forward"] = experts.forward
                    break


def _try_block(block: nn.Module, spec: BlockSpec, native: NativeModel | None, layer: int, kernel: str) -> str | None:
    if native:
        tables = native.rotary(range(0, TOKENS * TRIAL_STRIDE, TRIAL_STRIDE), torch.float32)
        return try_block(block, spec, tables[native.place(layer).table], kernel)
    assert isinstance(spec.mixer, Attention)
    angles: Tensor = random_inputs(TOKENS, spec.mixer.head_size // (2 if spec.mixer.rotary == "short" else 1))[None]
    return try_block(block, spec, (angles.cos(), angles.sin()), kernel)
