"""Imports the library quickly, in a process that is the command's own."""

import gc
import sys
from importlib import import_module

from snugfit.backends.startup import import_torch


def import_library() -> None:
    """A third of the time that torch and transformers take goes to collecting garbage among objects that all stay."""
    fresh = "torch" not in sys.modules and gc.isenabled()
    if fresh:
        gc.disable()
    try:
        import_torch()
        import_module("snugfit.api")
    finally:
        if fresh:
            gc.freeze()  # later collections skip them too
            gc.enable()
