"""A rank that snugfit started: `python -m snugfit.parallel.rank FOLDER RANK SIZE DEVICE`."""

import gc
import os
import shutil
import signal
import sys
import threading
import warnings
from importlib import import_module
from pathlib import Path


def main(folder: str, rank: int, size: int, name: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the leader decides when to stop, and may need this rank to save
    threading.Thread(target=_outlive_nobody, args=(folder, rank), daemon=True).start()
    warnings.simplefilter("ignore")  # the leader has the same to say
    gc.disable()
    import_module("snugfit.backends.startup").import_torch()
    import torch.distributed as dist

    from snugfit.backends.registry import CPU, open_devices
    from snugfit.devices.cpu import shed_code, tame_allocators
    from snugfit.parallel.launch import Seat, meet
    from snugfit.parallel.sentry import Sentry
    from snugfit.parallel.team import Team
    from snugfit.spec.hardware import Limits

    import_module("snugfit.hf.source")
    gc.freeze()
    gc.enable()
    tame_allocators()
    team, store = Team(), dist.FileStore(str(Path(folder, "store")))
    team.sentry = Sentry(store, rank, lambda failure: False)
    team.sentry.start()
    try:
        team.member.seat, (team.member.device,) = Seat(rank, size, size), open_devices([name], Limits()) or (CPU,)
        shed_code()
        store.set(f"ready/{rank}", "")
        meet(store, team.member.seat, team.member.device)
        team.follow(verbose=os.environ.get("TRANSFORMERS_VERBOSITY") != "error")
    except Exception as error:
        team.sentry.blame(error)
    threading.Event().wait()  # for the leader to end it


def _outlive_nobody(folder: str, rank: int) -> None:
    """The leader kills its ranks before it closes their input, so an end of input means that it has died."""
    os.read(0, 1)
    if rank == 1:
        shutil.rmtree(folder, ignore_errors=True)
        print("error: Rank 0 failed, so all have stopped: it was killed.", file=sys.stderr, flush=True)
    os._exit(1)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
