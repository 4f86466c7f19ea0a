"""A spawned rank's entry point: `python -m snugfit.distributed.worker_main FOLDER RANK SIZE DEVICE SOCKET`."""

import ctypes
import gc
import os
import shutil
import signal
import socket
import sys
import threading
import warnings
from importlib import import_module
from pathlib import Path

from snugfit.distributed.failure import Failure
from snugfit.distributed.peers import Peer
from snugfit.distributed.watchdog import Watchdog
from snugfit.io.streams import open_missing_streams

_PR_SET_PDEATHSIG = 1  # from linux/prctl.h


def main(folder: str, rank: int, size: int, name: str, descriptor: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # rank 0 decides when to stop, and may need this rank to save
    open_missing_streams()
    os.set_inheritable(descriptor, False)
    # When rank 0 dies, rank 1 is resumed even if it is stopped, to clean up. The others are killed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT if rank == 1 else signal.SIGKILL)
    threading.Thread(target=_exit_with_parent, args=(folder, rank), daemon=True).start()
    # A silent rank 0 may only be suspended by Ctrl-Z, which does not reach this process.
    watchdog = Watchdog(rank, [Peer(0, socket.socket(fileno=descriptor))], lambda failure: None, watches_silence=False)
    watchdog.start(interrupts=False)
    warnings.simplefilter("ignore")  # warnings in calls are forwarded to rank 0
    try:
        _work(watchdog, Path(folder), rank, size, name)
    except Exception as error:
        watchdog.blame(error)
    threading.Event().wait()  # for rank 0 to kill this process


def _work(watchdog: Watchdog, folder: Path, rank: int, size: int, name: str) -> None:
    gc.disable()
    import_module("snugfit.backends.startup").import_torch()
    import torch.distributed as dist

    from snugfit.backends.registry import CPU, open_devices
    from snugfit.distributed.controller import Controller
    from snugfit.distributed.world import RankInfo, init_world
    from snugfit.spec.hardware import Limits
    from snugfit.system.host import tune_allocators, unmap_library_code

    import_module("snugfit.modeling.source")
    gc.freeze()
    gc.enable()
    tune_allocators()
    controller, store = Controller(), dist.FileStore(str(folder / "store"))
    controller.watchdog = watchdog
    controller.worker.rank_info, (controller.worker.device,) = (
        RankInfo(rank, size, size),
        open_devices([name], Limits()) or (CPU,),
    )
    unmap_library_code()
    store.set(f"ready/{rank}", "")
    init_world(store, controller.worker.rank_info, controller.worker.device)
    controller.follow(verbose=os.environ.get("TRANSFORMERS_VERBOSITY") != "error")


def _exit_with_parent(folder: str, rank: int) -> None:
    """Rank 0 kills its ranks before it closes their stdin, so end of input means that it has died."""
    os.read(0, 1)
    if rank == 1:
        shutil.rmtree(folder, ignore_errors=True)
        Failure(0, "it was killed.").announce()
    os._exit(1)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4], int(sys.argv[5]))
