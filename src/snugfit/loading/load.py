"""`snugfit.load`, in one process or on each of torchrun's ranks."""

import os
from dataclasses import replace

from snugfit.distributed.controller import Controller, Worker
from snugfit.distributed.remote_calls import remote
from snugfit.distributed.torchrun import torchrun_rank
from snugfit.loading.assembly import prepare
from snugfit.loading.launch import run_on_ranks, start_ranks
from snugfit.loading.planning import Planned, plan_here, require_fit
from snugfit.modeling.skeleton import Model
from snugfit.spec.errors import InputError
from snugfit.spec.mesh import Degrees
from snugfit.spec.options import Options
from snugfit.spec.progress import Progress

_LOADED: list[Model] = []  # a model cannot be sent between ranks, so each finds its own here


def load_model(model: str | os.PathLike[str], fit: Options, progress: Progress) -> Model:
    def work(controller: Controller) -> None:
        planned = plan_here(model, fit, controller)
        start_ranks(controller, require_fit(planned.source.name, planned.plan))
        controller.call(_load, planned)

    if max(fit.degrees.tp or 1, fit.degrees.pp or 1) == 1:
        planned = plan_here(model, replace(fit, degrees=Degrees()))
        require_fit(planned.source.name, planned.plan)
        planned.source.origin.companions()
        return prepare(planned, progress)().model
    if torchrun_rank() is None:
        raise InputError(
            "A model in parts needs a program on each rank. Start yours with torchrun, or use `snugfit run`."
        )
    run_on_ranks(work, fit.devices, fit.limits, progress)
    return _LOADED.pop()


@remote
def _load(worker: Worker, planned: Planned) -> None:
    _LOADED.append(prepare(planned, worker.progress, worker.groups)().model)
    worker.keeps_model = True
