"""`snugfit.load`, in one process or on each of torchrun's ranks, and the engine that a loaded model carries."""

import os
import random
import secrets
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from snugfit.distributed.controller import Controller, Worker
from snugfit.distributed.remote_calls import remote
from snugfit.distributed.torchrun import torchrun_rank
from snugfit.engine.chat_format import ChatFormat
from snugfit.engine.core import EngineCore
from snugfit.engine.hf_generate import route_generate
from snugfit.engine.speculative import Speculator
from snugfit.loading.assembly import Loaded, prepare
from snugfit.loading.launch import run_on_ranks, start_ranks
from snugfit.loading.planning import Planned, plan_here, require_fit
from snugfit.modeling.skeleton import Model
from snugfit.planner.text_memory import grammar_bytes
from snugfit.runners.model_runner import ModelRunner
from snugfit.spec.errors import DoesNotFitError, InputError
from snugfit.spec.mesh import Degrees
from snugfit.spec.options import Options
from snugfit.spec.progress import Progress
from snugfit.spec.sizes import format_size
from snugfit.system.forks import ForkSafeLock

if TYPE_CHECKING:
    from snugfit.engine.constraint import Constraints

_PARTS = "_snugfit_engine"
_LOADED: list[Model] = []  # a model cannot be sent between ranks, so each finds its own here


class EngineParts:
    """What every `Engine` on one model shares."""

    def __init__(self, core: EngineCore, form: Callable[[], ChatFormat], seed: int | None) -> None:
        self.core, self._form = core, form
        self.encoding = ForkSafeLock()  # a tokenizer's settings change from one call to the next
        self._seeds = None if seed is None else random.Random(seed)
        self._constraints: tuple[list[int], Constraints] | None = None  # with the stop tokens that they were made for

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_constraints": None}  # which cannot be copied

    @cached_property
    def format(self) -> ChatFormat:
        return self._form()

    def constraints(self, stops: list[int]) -> "Constraints":
        """Made on first use. A plan that did not count them must have that much to spare."""
        if self._constraints and self._constraints[0] == stops:
            return self._constraints[1]
        plan = self.core.guard.plan
        needed = grammar_bytes(plan.anatomy.vocab_size, plan.workload.batch) * (not plan.workload.constrained)
        if needed > plan.limit_bytes - plan.memory.total:
            raise DoesNotFitError(
                f"A schema or an enforced tool call takes {format_size(needed)}, which the limit does not leave. "
                "Give Engine the model's name and not a loaded model, so that the plan counts it."
            )
        with self.encoding.lock:
            from snugfit.engine.constraint import Constraints

            self._constraints = None
            self._constraints = stops, Constraints(self.format, plan.anatomy.vocab_size, stops)
            return self._constraints[1]

    def next_seed(self) -> int:
        """For a request that has none."""
        return secrets.randbits(63) if self._seeds is None else self._seeds.getrandbits(63)


def with_engine(planned: Planned, loaded: Loaded, seed: int | None = None) -> Model:
    """Ranks that each run an engine on the same requests need the same `seed`."""
    guard, plan, draft = loaded.guard, loaded.plan, loaded.draft.guard if loaded.draft else None
    speculator = Speculator(guard, draft) if plan.workload.draft_tokens else None
    core = EngineCore(guard, ModelRunner(guard), speculator)
    tokenizer = planned.source.require_tokenizer
    vars(loaded.model)[_PARTS] = EngineParts(core, lambda: ChatFormat(tokenizer(), planned), seed)
    if not planned.plan.shares and (
        speculator or plan.native or ((plan.fused or plan.captured) and plan.anatomy.rewinds)
    ):
        route_generate(guard, speculator)
    return loaded.model


def engine_parts(model: Model) -> EngineParts:
    if not isinstance(parts := vars(model).get(_PARTS), EngineParts):
        raise InputError(
            f"Engine takes a name, a folder, or what snugfit.load returned, not this {type(model).__name__}."
        )
    return parts


def load_model(model: str | os.PathLike[str], fit: Options, progress: Progress) -> Model:
    def work(controller: Controller) -> None:
        planned = plan_here(model, fit, controller)
        start_ranks(controller, require_fit(planned.source.name, planned.plan))
        controller.call(_load, planned, secrets.randbits(63))

    if max(fit.degrees.tp or 1, fit.degrees.pp or 1) == 1:
        planned = plan_here(model, replace(fit, degrees=Degrees()))
        require_fit(planned.source.name, planned.plan)
        planned.source.origin.companions()
        return with_engine(planned, prepare(planned, progress)())
    if torchrun_rank() is None:
        raise InputError(
            "A model in parts needs a program on each rank. Start yours with torchrun, or use `snugfit run`."
        )
    run_on_ranks(work, fit.devices, fit.limits, progress)
    return _LOADED.pop()


@remote
def _load(worker: Worker, planned: Planned, seed: int) -> None:
    _LOADED.append(with_engine(planned, prepare(planned, worker.progress, worker.groups)(), seed))
    worker.keeps_model = True
