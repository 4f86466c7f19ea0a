"""Make a Hugging Face model fit the memory you have."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from snugfit.backends.startup import import_torch
from snugfit.integrations import plugin
from snugfit.spec.errors import DoesNotFitError, InputError, SnugfitError
from snugfit.spec.progress import Progress

if TYPE_CHECKING:
    from snugfit.api import (
        Engine,
        Evaluation,
        Exported,
        Plan,
        Reply,
        Report,
        Request,
        SnugfitConfig,
        TaskResults,
        Trained,
        evaluate,
        export,
        load,
        plan,
        quantize,
        quantize_module,
        train,
    )

__version__ = "0.1.0"
__all__ = [
    "DoesNotFitError",
    "Engine",
    "Evaluation",
    "Exported",
    "InputError",
    "Plan",
    "Progress",
    "Reply",
    "Report",
    "Request",
    "SnugfitConfig",
    "SnugfitError",
    "TaskResults",
    "Trained",
    "evaluate",
    "export",
    "load",
    "plan",
    "quantize",
    "quantize_module",
    "train",
]

plugin.install()


def __getattr__(name: str) -> Any:
    # On first use, since torch and transformers take seconds to import and `snugfit --help` needs neither.
    if name in __all__:
        import_torch()
        return getattr(import_module("snugfit.api"), name)
    raise AttributeError(f"module 'snugfit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
