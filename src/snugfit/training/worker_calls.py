"""The training calls that rank 0 runs on every rank. With one process they are plain calls."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from torch import Tensor

from snugfit.backends.survey import explaining_out_of_memory
from snugfit.distributed.controller import Worker
from snugfit.distributed.remote_calls import remote
from snugfit.io.spill import Spill
from snugfit.loading.assembly import share_out
from snugfit.loading.planning import Planned
from snugfit.modeling.skeleton import quiet
from snugfit.spec.errors import InputError
from snugfit.spec.plan import Plan
from snugfit.spec.progress import Advance
from snugfit.spec.tuning import CHECKPOINTS_FOLDER
from snugfit.training.checkpoint_tensors import Entry, write_share
from snugfit.training.checkpoints import Checkpoints
from snugfit.training.folder import LOCK_FILE
from snugfit.training.micro_batches import Batch
from snugfit.training.monitor import watching
from snugfit.training.step import NotFiniteError, Step, Taken, likeliest_tokens, log_probabilities, take_step
from snugfit.training.trainer import build_trainer
from snugfit.weights.install import without_adapters


@remote
def begin(
    worker: Worker, planned: Planned, seed: int, folder: Path, step: int, stop: Callable[[], None] | None = None
) -> Plan | None:
    """Loads the model, and the checkpoint of `step` if there is one. `stop` is called before each matmul.

    Rank 0 returns the plan, with the bit widths that quantizing chose.
    """
    groups, stack = worker.groups, worker.stack
    if not (folder / LOCK_FILE).exists():
        raise InputError(f"It does not see {folder}. The output must be on a file system that all hosts share.")
    weights, plan, own = share_out(planned, worker.progress, groups)
    spills = stack.enter_context(Spill(folder)), stack.enter_context(Spill(folder))
    stack.enter_context(quiet())
    with explaining_out_of_memory(own.accelerator_peaks):
        worker.work = trainer = build_trainer(planned.source, weights, own, seed, spills, worker.progress, groups)
        if step:
            restore(worker, folder / CHECKPOINTS_FOLDER, step)
    stack.enter_context(watching(trainer.model, own, stop))
    return None if groups.rank else plan


@remote
def restore(worker: Worker, folder: Path, step: int) -> None:
    saved, optimizer = Checkpoints(folder).open(step), worker.work.optimizer
    saved.verify(worker.groups.rank, worker.groups.mesh.size)
    optimizer.discard()
    for trained in optimizer.tensors:
        saved.restore(trained)
    worker.work.forget_norms()


@remote
def step(worker: Worker, step: Step, advance: Advance = lambda amount: None) -> Taken:
    with explaining_out_of_memory(worker.work.plan.accelerator_peaks):
        return take_step(worker.work, step, advance)


@remote
def score(worker: Worker, batch: Batch, adapted: bool) -> Tensor:
    """Each sequence's log-probability, with the adapter or without."""
    adapters = nullcontext() if adapted else without_adapters(worker.work.model)
    with explaining_out_of_memory(worker.work.plan.accelerator_peaks), adapters:
        return log_probabilities(worker.work, batch, lambda amount: None)


@remote
def predict(worker: Worker, batch: Batch) -> Tensor:
    with explaining_out_of_memory(worker.work.plan.accelerator_peaks):
        return likeliest_tokens(worker.work, batch)


@remote
def save(worker: Worker, folder: Path) -> tuple[dict[str, Entry], str | None]:
    """Writes this rank's shard. Any gradients of a step that was abandoned are dropped.

    A tensor that is not finite is reported in the second result: raising on one rank alone would end the job.
    """
    worker.work.optimizer.discard()
    try:
        return write_share(folder / f"rank-{worker.groups.rank}.safetensors", worker.work.optimizer.tensors), None
    except NotFiniteError as error:
        return {}, str(error)


@remote
def signalled(worker: Worker) -> bool:
    return worker.signalled()
