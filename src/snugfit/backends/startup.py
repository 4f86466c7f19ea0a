"""Imports torch and its device extensions so that a broken extension costs its devices and nothing else."""

import os
import sys
from functools import cache
from importlib import import_module

_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"


def import_torch() -> None:
    """Call it before anything imports transformers, which imports every extension that it finds installed."""
    before = os.environ.get(_AUTOLOAD)
    if "torch" not in sys.modules and before in (None, "1"):
        os.environ[_AUTOLOAD] = "0"  # otherwise an extension without its driver makes `import torch` raise
        try:
            import_module("torch")
        finally:
            os.environ.pop(_AUTOLOAD)
            os.environ.update({_AUTOLOAD: before} if before else {})
        for entry in import_module("importlib.metadata").entry_points(group="torch.backends"):
            if import_failure(entry.module.partition(".")[0]) is None:
                entry.load()()
    for backend in import_module("snugfit.backends.registry").VENDORS:
        backend.load()


@cache
def import_failure(package: str) -> Exception | None:
    """Imports `package`. If that fails it looks absent from then on, so that no other library trips over it."""
    try:
        import_module(package)
    except Exception as error:
        sys.modules[package] = None  # type: ignore[assignment]
        return error
    return None
