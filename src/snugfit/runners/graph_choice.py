"""Chooses how a model's decode step is captured, by trying each way against transformers' own forward."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from snugfit.backends.registry import backend_for
from snugfit.distributed.groups import Groups
from snugfit.distributed.stages import Stages
from snugfit.kernels.layers import Layers
from snugfit.modeling.block_spec import model_spec
from snugfit.modeling.longrope import LongRope
from snugfit.runners.device_forward import DeviceForward
from snugfit.runners.graph_decoder import GraphDecoder
from snugfit.runners.module_state import Programs, fingerprint, is_hooked, is_intercepted
from snugfit.runners.spec_forward import SpecForward
from snugfit.runners.static_forward import StaticForward
from snugfit.spec.blocks import ModelSpec
from snugfit.spec.plan import Plan

Trial = Callable[[GraphDecoder], str | None]  # returns the fault, if any


class GraphChoice:
    """Make it once the model has all of snugfit's own wrappers, and before anything else can change it."""

    def __init__(self, model: Any, plan: Plan, rope: LongRope, groups: Groups, stages: Stages | None) -> None:
        self._model, self._plan, self._rope, self._groups, self._stages = model, plan, rope, groups, stages
        self._spec = model_spec(model)
        wrapped = [module for module in model.modules() if "forward" in vars(module) and is_intercepted(module)]
        self._wrappers = {module: vars(module)["forward"] for module in wrapped}
        self._programs: Programs[None] = Programs(model, exempt=wrapped)
        self._tried = False
        self._make: Callable[[], DeviceForward] | None = None
        self._state: list[object] = []
        self._decoder: GraphDecoder | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tried": False, "_make": None, "_state": [], "_decoder": None}  # graphs cannot be copied

    def decoder(self, trial: Trial) -> GraphDecoder | None:
        """For the model as it is now. None while a hook or a change means that its Python must run for each token."""
        if not self._is_steady():
            return None
        if not self._tried:
            self._tried = True
            self._choose(trial)
        elif (state := fingerprint(self._model)) != self._state and self._make:
            self._decoder = None
            self._state, self._decoder = state, self._new(self._make)
        return self._decoder

    def _choose(self, trial: Trial) -> None:
        faults = []
        for name, make in self._ways():
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The decode step cannot be captured")
                fault = trial(decoder := self._new(make))
            if not fault:
                self._make, self._decoder, self._state = make, decoder, fingerprint(self._model)
                break
            del decoder
            faults.append(f"With {name}, {fault}.")
        if faults:
            outcome = "is captured in a slower form" if self._make else "cannot be captured, so it runs eagerly"
            warnings.warn(f"The decode step {outcome}. {' '.join(faults)}", stacklevel=1)

    def _ways(self) -> Iterator[tuple[str, Callable[[], DeviceForward]]]:
        """Fastest first."""
        model, plan, spec = self._model, self._plan, self._spec
        if isinstance(spec, ModelSpec) and spec.has_device_form:
            for layers in (*backend_for(plan.accelerators[0].name).fast_layers(), Layers()):
                yield (
                    f"the {layers.name} kernels",
                    partial(SpecForward, model, spec, plan, self._rope, self._stages, layers),
                )
        else:
            yield "transformers' forward", partial(StaticForward, model, plan.workload.batch)

    def _new(self, make: Callable[[], DeviceForward]) -> GraphDecoder:
        with torch.inference_mode():
            return GraphDecoder(make(), self._plan, self._rope, self._groups)

    def _is_steady(self) -> bool:
        for module in self._model.modules():
            ours = module in self._wrappers and vars(module).get("forward") is self._wrappers[module]
            if module.training or (is_hooked(module) if ours else is_intercepted(module)):
                return False
        return self._programs.refresh()
