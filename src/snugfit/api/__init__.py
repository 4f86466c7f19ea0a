"""The Python interface. Keywords mean what the command's options of the same name do: see docs/use.md."""

from snugfit.api.converting import export, quantize, quantize_module
from snugfit.api.evaluating import evaluate
from snugfit.api.running import load, plan
from snugfit.api.tuning import train
from snugfit.engine.engine import Engine
from snugfit.engine.request import Reply, Request
from snugfit.exporting.report import Exported
from snugfit.jobs.evaluation import Evaluation, TaskResults
from snugfit.modeling.quantizer import SnugfitConfig
from snugfit.quantizing.report import Report
from snugfit.spec.plan import Plan
from snugfit.training.run import Trained

__all__ = [
    "Engine",
    "Evaluation",
    "Exported",
    "Plan",
    "Reply",
    "Report",
    "Request",
    "SnugfitConfig",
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
