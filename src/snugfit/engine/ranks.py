"""The engine on the ranks that `snugfit run` has.

With one replica, rank 0 schedules and samples, and sends each step to the others. With several, each replica
answers its own share of the prompts, and its ranks take the same steps because they have the same seeds.
"""

import secrets
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from torch import Tensor

from snugfit.distributed.controller import Controller, Worker
from snugfit.distributed.remote_calls import remote
from snugfit.engine.chat_format import ChatFormat
from snugfit.engine.engine import Engine
from snugfit.engine.load import engine_parts, with_engine
from snugfit.engine.prompts import Prompt
from snugfit.engine.request import Reply
from snugfit.loading.assembly import prepare
from snugfit.loading.launch import start_ranks
from snugfit.loading.planning import Planned
from snugfit.modeling.tokenizer import Tokenizer
from snugfit.runners.step import Runner, Step
from snugfit.spec.settings import Sampling

BATCHES_PER_SHARE = 8  # a replica gets this many batches' worth of prompts at a time


def start_engine(controller: Controller, planned: Planned, tokenizer: Tokenizer | None = None) -> Engine:
    """Loads the model on every rank, and returns rank 0's engine. It uses `tokenizer` if that is loaded already."""
    start_ranks(controller, planned.plan)
    controller.call(_load, planned, secrets.randbits(62), tokenizer=tokenizer)
    engine: Engine = controller.worker.work
    if controller.size > 1 and planned.plan.mesh.dp == 1:
        core = engine_parts(engine.model).core
        core.runner = _OnEveryRank(controller, core.runner)
    return engine


def replies(controller: Controller, engine: Engine, prompts: Iterable[tuple[Prompt, Sampling]]) -> Iterator[Reply]:
    """In order."""
    mesh, rest = engine.plan.mesh, iter(prompts)
    if mesh.dp == 1:
        yield from engine.replies(rest)
    while some := list(islice(rest, BATCHES_PER_SHARE * engine.plan.workload.batch * mesh.dp)):
        found = controller.call(_answer_share, some)[: mesh.tp * mesh.dp : mesh.tp]
        yield from (found[index % mesh.dp][index // mesh.dp] for index in range(len(some)))


class _OnEveryRank:
    takes_branches = False
    all_native = False

    def __init__(self, controller: Controller, own: Runner) -> None:
        self._controller, self._own = controller, own

    def refresh(self, give_back: Callable[[], bool]) -> bool:
        return False  # nothing else uses these models

    def execute(self, step: Step) -> list[Tensor]:
        return self._controller.call(_execute, step, own=self._own)[0]


@remote
def _load(worker: Worker, planned: Planned, seed: int, tokenizer: Tokenizer | None = None) -> None:
    finish = prepare(planned, worker.progress, worker.groups)
    # Before the weights, since parsing it takes more memory than keeping it.
    form = ChatFormat(planned.source.require_tokenizer() if tokenizer is None else tokenizer, planned)
    parts = engine_parts(model := with_engine(planned, finish(), seed + worker.groups.place.replica))
    parts.format = form
    if planned.plan.mesh.size > 1 and planned.plan.mesh.dp == 1:
        parts.core.runner.refresh(lambda: False)
    worker.work = Engine(model)


@remote
def _execute(worker: Worker, step: Step, own: Runner | None = None) -> list[Tensor]:
    """Only rank 0 needs the logits."""
    outputs = (own or engine_parts(worker.work.model).core.runner).execute(step)
    return outputs if own else []


@remote
def _answer_share(worker: Worker, prompts: list[tuple[Prompt, Sampling]]) -> list[Reply]:
    return list(worker.work.replies(prompts[worker.groups.place.replica :: worker.groups.mesh.dp]))
