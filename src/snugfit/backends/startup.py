"""Imports torch and its device extensions, so that a broken extension only disables its own devices."""

import os
import sys
from importlib import import_module

from snugfit.backends.extensions import import_failure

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
    from snugfit.backends.registry import VENDORS  # it imports torch

    for backend in VENDORS:
        backend.load()
